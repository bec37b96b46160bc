"""A language model that reads one sequence and writes another."""

import json
from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from embpack.integrations.transformers.structure import context_length, predicts_tokens
from embpack.tasks.base import Sampling
from embpack.tasks.cache import PAST_AXES, PRESENT_AXES
from embpack.tasks.causal import added_mask, prompt_and_rest, steps_of
from embpack.tasks.encoder import EncoderRunner, TransformersTask, Vectors
from embpack.tasks.interface import Comparison, ExportedGraphs, ExportedModel, Interface, RunGraph
from embpack.tasks.runners import Runner
from embpack.tasks.sampling import generate, made_up_inputs
from embpack.tasks.tracing import (
    BATCH_AXES,
    PAST,
    PRESENT,
    TOKEN_AXES,
    Axes,
    Graph,
    Named,
    as_past,
    make_traceable,
    named_graph,
)

SENTINEL = "<extra_id_{}>"
SENTINELS = 100
SPAN, SPAN_STRIDE = 3, 9

ENCODER, DECODER = "encoder_model", "decoder_model_merged"
SOURCE_AXES: Axes = ("batch", "source_tokens")
_PARTS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")


class Seq2SeqRunner(EncoderRunner):
    """An encoder-decoder, teacher-forced: on T5's span corruption, or else on copying the text."""

    @torch.no_grad()
    def infill(self, text: str) -> Tensor:
        source = target = self._encode(text, truncate=True)
        sentinels = self._sentinels()
        if sentinels and len(source) > SPAN + 1:
            source, target = self._corrupt(source.tolist(), sentinels)
        return self.model(input_ids=source[None], labels=target[None]).logits[0].float().cpu()

    @torch.no_grad()
    def complete(self, prompt: str | None, max_new_tokens: int) -> tuple[str, str]:
        task = "translate English to German: " if self._sentinels() else ""
        prompt = prompt or f"{task}The old bridge is closed until Friday."
        ids = self._encode(prompt, truncate=False)[None]
        output = self.model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False)
        return prompt, self._tokenizer.decode(output[0], skip_special_tokens=True)

    def _sentinels(self) -> list[int]:
        ids = self._tokenizer.convert_tokens_to_ids([SENTINEL.format(i) for i in range(SENTINELS)])
        return [i for i in ids if i not in (None, self._tokenizer.unk_token_id)]

    def _corrupt(self, ids: list[int], sentinels: list[int]) -> tuple[Tensor, Tensor]:
        source: list[int] = []
        target: list[int] = []
        kept = 0
        starts = range(1, len(ids) - SPAN, SPAN_STRIDE)
        for start, sentinel in zip(starts, sentinels, strict=False):
            source += [*ids[kept:start], sentinel]
            target += [sentinel, *ids[start : start + SPAN]]
            kept = start + SPAN
        source += ids[kept:]
        return torch.tensor(source, device=self._device), torch.tensor(target, device=self._device)


def _encode(model: Any, **inputs: Tensor) -> Tensor:
    return model.get_encoder()(**inputs)[0]


def _decode(
    model: Any,
    input_ids: Tensor,
    encoder_hidden_states: Tensor,
    encoder_attention_mask: Tensor | None = None,
    **past: Tensor,
) -> tuple[Tensor, ...]:
    """One graph serves the first step and the later ones, with no branch.

    It projects the encoder's states that the cross-attention cache lacks: all of them at first,
    and then none. The last one always goes once more, since runtimes do not agree on empty tensors.
    """
    from transformers.cache_utils import EncoderDecoderCache
    from transformers.modeling_outputs import BaseModelOutput

    from embpack.integrations.transformers.caches import Cache, CrossLayer, GrowingLayer

    states = list(past.values())
    total = encoder_hidden_states.shape[1]
    lacking = torch.arange(states[2].shape[2], total + 1).clamp(max=total - 1)
    fresh = encoder_hidden_states.index_select(1, lacking)
    own = [GrowingLayer(*states[i : i + 2]) for i in range(0, len(states), 4)]
    cross = [CrossLayer(states[i], states[i + 1], total) for i in range(2, len(states), 4)]
    cache = EncoderDecoderCache(Cache(layers=own), Cache(layers=[]))
    cache.cross_attention_cache.layers = cross
    cache.is_updated = dict.fromkeys(range(len(cross)), False)
    encoded: Any = BaseModelOutput(last_hidden_state=cast(Any, fresh))
    if encoder_attention_mask is None:
        encoder_attention_mask = input_ids.new_ones(encoder_hidden_states.shape[:2])
    # In 4-D, or the model would cut it to `fresh`. Moonshine reads it from the encoder's output.
    encoded.attention_mask = added_mask(encoder_attention_mask)
    logits = model(
        encoder_outputs=encoded,
        decoder_input_ids=input_ids,
        cache=cache,
        use_cache=True,
        attention_mask=encoded.attention_mask,
    ).logits
    layers = (layer for pair in zip(own, cross, strict=True) for layer in pair)
    return logits, *(state for layer in layers for state in (layer.keys, layer.values))


def decoder_over(run: RunGraph, source: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """From the decoder's next ids to their logits, given an export and its encoder's inputs."""
    feeds = {"encoder_hidden_states": run(ENCODER, source)["last_hidden_state"]}
    if "input_ids" in source:
        feeds["encoder_attention_mask"] = source["attention_mask"]

    def step(ids: Tensor) -> Tensor:
        outputs = run(DECODER, {"input_ids": ids} | feeds)
        feeds.update(as_past(outputs))
        return outputs["logits"]

    return step


def _forced_tokens(settings: Any) -> dict[int, Any]:
    """By their positions. Whisper's language, at 1, is its own choice."""
    untimed = getattr(settings, "no_timestamps_token_id", None)
    if getattr(settings, "is_multilingual", False):
        return {2: getattr(settings, "task_to_id", {}).get("transcribe"), 3: untimed}
    return {1: settings.forced_bos_token_id if untimed is None else untimed}


class ExportedSeq2Seq(ExportedModel):
    def __init__(self, graphs: ExportedGraphs) -> None:
        from transformers import GenerationConfig

        super().__init__(graphs)
        self.generation_config = GenerationConfig(**graphs.details["generation"])
        self.main_input_name = graphs.details["main_input"]

    def _decoder(self, source: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        if "input_ids" in source:
            source.setdefault("attention_mask", torch.ones_like(source["input_ids"]))
        return decoder_over(self.run, source)

    def __call__(self, **inputs: Tensor) -> Any:
        if (labels := inputs.pop("labels", None)) is None:
            ids = inputs.pop("decoder_input_ids")
        else:
            ids = labels.roll(1, dims=1)
            if self.config.model_type not in ("mbart", "plbart"):  # they begin with their last
                ids[:, 0] = self.config.decoder_start_token_id
        return SimpleNamespace(logits=self._decoder(inputs)(ids))

    def generate(self, input_ids: Any = None, *, max_new_tokens: int, **given: Any) -> Any:
        """Greedily, with the forced tokens of BART and of Whisper."""
        settings, name = self.generation_config, self.main_input_name
        step = self._decoder({name: given.get(name, input_ids)})
        start, ends = settings.decoder_start_token_id, torch.tensor(settings.eos_token_id or [])
        ids = [self.config.decoder_start_token_id if start is None else start]
        forced = _forced_tokens(settings)
        while len(ids) <= max_new_tokens and (len(ids) == 1 or ids[-1] not in ends.flatten()):
            likeliest = int(step(torch.tensor([ids[-1:]]))[0, -1].argmax())
            ids.append(likeliest if forced.get(len(ids)) is None else forced[len(ids)])
        sequences = torch.tensor([ids])
        return {"sequences": sequences} if given.get("return_dict_in_generate") else sequences


class Seq2Seq(Interface):
    """The encoder, and the decoder with its own cache and that of its cross-attention."""

    @abstractmethod
    def example_source(self) -> dict[str, tuple[Tensor, Axes]]:
        """The encoder's inputs, for a batch of two."""

    @abstractmethod
    def trial_source(self, tokens: int) -> dict[str, Tensor]:
        """Other inputs for the encoder."""

    @torch.no_grad()
    def make_graphs(self) -> list[Graph]:
        make_traceable(self.model)
        source = self.example_source()
        is_fixed = all(axes == BATCH_AXES for _, axes in source.values())
        encoded = BATCH_AXES if is_fixed else SOURCE_AXES
        module = Named(self.model, source, _encode)
        encoder = named_graph(ENCODER, module, source, {"last_hidden_state": encoded})
        states, ids = module(*encoder.inputs), torch.zeros(2, 3, dtype=torch.long)
        inputs = {"input_ids": (ids, TOKEN_AXES), "encoder_hidden_states": (states, encoded)}
        if "attention_mask" in source:
            inputs["encoder_attention_mask"] = source["attention_mask"]
        outputs = {"logits": TOKEN_AXES}
        cache = self.model(**encoder.feeds(), decoder_input_ids=ids, use_cache=True).cache
        layers = cache.self_attention_cache.layers, cache.cross_attention_cache.layers
        for index, (own, cross) in enumerate(zip(*layers, strict=True)):
            tensors = own.keys, own.values, cross.keys, cross.values
            for part, x in zip(_PARTS, tensors, strict=True):
                past, present = PAST_AXES, PRESENT_AXES
                if part.startswith("encoder"):
                    past, present = ("batch", None, "past_source"), ("batch", None, *encoded[1:])
                inputs[f"{PAST}.{index}.{part}"] = x.new_zeros(2, x.shape[1], 4, x.shape[3]), past
                outputs[f"{PRESENT}.{index}.{part}"] = present
        return [encoder, named_graph(DECODER, Named(self.model, inputs, _decode), inputs, outputs)]

    def record(self) -> dict[str, Any]:
        generation = json.loads(self.model.generation_config.to_json_string())
        facts = {"generation": generation, "main_input": self.model.main_input_name}
        return super().record() | facts

    def trials(self, tokens: int) -> list[Comparison]:
        source = self.trial_source(tokens)
        rows = range(len(next(iter(source.values()))))
        ids = torch.stack([self.trial_ids(min(tokens, 8), row=row + 1) for row in rows])
        steps = steps_of(ids)

        def expected(model: nn.Module) -> list[Tensor]:
            logits = model(**source, decoder_input_ids=ids).logits
            return prompt_and_rest(logits.split([step.shape[1] for step in steps], dim=1))

        def found(run: RunGraph) -> list[Tensor]:
            return prompt_and_rest(list(map(decoder_over(run, source), steps)))

        return [Comparison("the decoder's logits, through its caches,", expected, found)]


class TextToText(Seq2Seq):
    tag = "text2text-generation"

    def example_source(self) -> dict[str, tuple[Tensor, Axes]]:
        ids = torch.zeros(2, 7, dtype=torch.long)
        return {"input_ids": (ids, SOURCE_AXES), "attention_mask": (ids + 1, SOURCE_AXES)}

    def trial_source(self, tokens: int) -> dict[str, Tensor]:
        return {name: x[:3] for name, x in self.trial_batch(tokens).items()}

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        return Seq2SeqRunner.over(graphs, ExportedSeq2Seq)


class EncoderDecoder(TransformersTask):
    name = "encoder-decoder"
    interfaces = (TextToText, Vectors)

    @classmethod
    def matches(cls, model: Any) -> bool:
        return predicts_tokens(model) and getattr(model.config, "is_encoder_decoder", False)

    def sample_batch(self, sampling: Sampling) -> dict[str, Tensor]:
        """It answers made-up inputs."""
        generator, length = sampling.generator(), context_length(self.core, sampling.length)
        count = sampling.count
        inputs = made_up_inputs(self.core, self.tokenizer, count, max(2, length // 2), generator)
        answers = generate(self.core, inputs, [[]] * count, length, generator)
        return {"input_ids": inputs, "decoder_input_ids": answers}

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return Seq2SeqRunner(self.model, self._tokenizer, max_seq_len=max_seq_len)
