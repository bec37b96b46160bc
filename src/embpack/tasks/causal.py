"""A language model that continues a text, through a cache."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from embpack.errors import InputError, option
from embpack.integrations.transformers.structure import (
    context_length,
    position_limit,
    predicts_tokens,
    rotary_switch,
)
from embpack.tasks.base import Sampling
from embpack.tasks.cache import cache_axes, cache_over, empty_cache, has_state
from embpack.tasks.encoder import TransformersTask, Vectors
from embpack.tasks.interface import Comparison, ExportedGraphs, Interface, RunGraph
from embpack.tasks.runners import (
    DEFAULT_SEQ_LEN,
    PREFILL_BLOCK,
    CachedRunner,
    LogitsRunner,
    Runner,
    device_of,
)
from embpack.tasks.sampling import sample_ids, written_ids
from embpack.tasks.tracing import TOKEN_AXES, Axes, Graph, as_past, make_traceable

MASK_AXES: Axes = ("batch", "all_tokens")
_KEPT_LOGITS = 32  # a trial compares those of so many of its prompt's last tokens


class CausalRunner(CachedRunner):
    """A transformers model.

    Mode "kv" takes one token a step through a cache of fixed size; "hybrid" prefills in blocks.
    """

    def __init__(self, model: Any, *, mode: str = "hybrid", max_seq_len: int | None = None):
        limit = position_limit(model)
        if max_seq_len is None:
            max_seq_len = limit or DEFAULT_SEQ_LEN
            if mode == "kv":  # every step attends over the whole cache, however empty
                max_seq_len = min(max_seq_len, DEFAULT_SEQ_LEN)
        if limit and max_seq_len > limit:
            raise InputError(f"max_seq_len {max_seq_len} exceeds the model's {limit} positions")
        super().__init__(
            max_seq_len=max_seq_len,
            vocab_size=model.config.get_text_config().vocab_size,
            block=1 if mode == "kv" else PREFILL_BLOCK,
        )
        self.model = model
        self._fixed_size = mode == "kv"
        self._device = device_of(model)
        self._cache: Any = None

    @torch.no_grad()
    def step(self, ids: Tensor, position: int) -> Tensor:
        if position == 0:
            self._cache = self._empty_cache()
        output = self.model(input_ids=ids[None].to(self._device), cache=self._cache, use_cache=True)
        self._cache = getattr(output, "cache", None)
        if self._cache is None:
            raise InputError(f"{type(self.model).__name__} keeps no KV cache")
        return output.logits[0].cpu()

    def _empty_cache(self) -> Any:
        from transformers import StaticCache

        if self._fixed_size:
            return StaticCache(config=self.model.config, max_cache_len=self.max_seq_len)
        return None  # the model makes the growing cache that suits it


class GrowingRunner(CachedRunner):
    """An exported graph whose cache grows, and goes in and out with each step."""

    graph = "model"

    def __init__(self, run: RunGraph, *, max_seq_len: int, vocab_size: int) -> None:
        super().__init__(max_seq_len=max_seq_len, vocab_size=vocab_size, block=PREFILL_BLOCK)
        self._run, self._past = run, dict[str, Tensor]()

    def token_feeds(self, ids: Tensor, position: int) -> dict[str, Tensor]:
        return {"input_ids": ids[None]}

    def step(self, ids: Tensor, position: int) -> Tensor:
        end = position + len(ids)
        feeds = self.token_feeds(ids, position) | {
            "attention_mask": ids.new_ones(1, end),
            "position_ids": torch.arange(position, end)[None],
        }
        outputs = self._run(self.graph, feeds | self._past if position else feeds)
        self._past = as_past(outputs)
        return outputs["logits"][0]


def attends_both_ways(model: Any) -> bool:
    """Whether a prompt's tokens also attend to later ones, as PaliGemma's do."""
    config = model.config.get_text_config()
    return getattr(config, "use_bidirectional_attention", None) in (True, "all")


def one_way_refusal(model: Any) -> str | None:
    """For a target whose language models are always causal."""
    problem = f"{type(model).__name__} has a prompt that attends both ways, unlike this target's"
    return f"{problem}; use {option('target', 'onnx')}" if attends_both_ways(model) else None


def added_mask(attention_mask: Tensor) -> Tensor:
    """What attention adds to its scores to hide padding. transformers leaves it as it is."""
    return (1 - attention_mask[:, None, None, :]).float() * torch.finfo(torch.float32).min


def cached_call(model: Any, cache: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
    """The logits, and the tensors of a `cache_over` with the new tokens."""
    if attends_both_ways(model):  # a call's tokens are a prompt, or one token of the answer
        inputs["attention_mask"] = added_mask(inputs["attention_mask"])
    return model(**inputs, cache=cache, use_cache=True).logits, *cache.present()


class GrowingCacheLM(nn.Module):
    """`(input_ids, attention_mask, [position_ids,] past) -> (logits, *present)`, all sizes free.

    `past` is as `empty_cache` names it. Without `position_ids`, they are counted from the mask.
    """

    def __init__(self, model: Any):
        super().__init__()
        make_traceable(model)
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, *others: Any) -> tuple[Tensor, ...]:
        *given, past = others
        seen = mask.shape[1] - ids.shape[1]
        positions = given[0] if given else (mask.cumsum(1) - mask)[:, seen:]
        return self.call(past, input_ids=ids, attention_mask=mask, position_ids=positions)

    def call(self, past: Mapping[str, Tensor], **inputs: Tensor) -> tuple[Tensor, ...]:
        return cached_call(self.model, cache_over(past), **inputs)


def steps_of(ids: Tensor) -> tuple[Tensor, ...]:
    """Ids as generation feeds them: a prompt, then one token at a time."""
    singles = min(2, ids.shape[-1] - 1)
    return ids.split([ids.shape[-1] - singles] + [1] * singles, dim=-1)


def centred(logits: Tensor) -> Tensor:
    """What all tokens have in common changes no probability, and would hide errors."""
    is_allowed = logits > torch.finfo(torch.bfloat16).min / 2
    return logits - logits.where(is_allowed, torch.nan).nanmean(-1, keepdim=True)


def prompt_and_rest(logits: Sequence[Tensor]) -> list[Tensor]:
    """The steps' logits as two tensors, so that a fault in either is not averaged away."""
    prompt, rest = logits[0][..., -_KEPT_LOGITS:, :], torch.cat(list(logits[1:]), dim=-2)
    return [centred(prompt), centred(rest)]


def fed_logits(runner: LogitsRunner, steps: Sequence[Tensor], piece: int) -> list[Tensor]:
    """The prompt goes in pieces, so that a long one's logits never all exist."""
    runner.reset()
    kept = [runner.feed(ids)[-_KEPT_LOGITS:].clone() for ids in steps[0].split(piece)]
    return prompt_and_rest([torch.cat(kept[-2:]), *map(runner.feed, steps[1:])])


def own_logits(model: Any, steps: Sequence[Tensor], **first: Tensor) -> list[Tensor]:
    """What the model itself gives for steps of 1-D ids. `first` goes with the prompt."""
    if not first and not attends_both_ways(model):  # one pass gives the same, and needs no cache
        singles = len(steps) - 1
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        options = {"logits_to_keep": _KEPT_LOGITS + singles} if can_skip else {}
        whole = model(input_ids=torch.cat(list(steps))[None], **options).logits[0]
        return prompt_and_rest(whole.split([len(whole) - singles, singles]))
    logits, cache, seen = [], None, 0
    for ids in steps:
        seen += len(ids)
        inputs = {"input_ids": ids[None], "attention_mask": ids.new_ones(1, seen)} | first
        output = model(**inputs, cache=cache, use_cache=True)
        logits.append(output.logits[0])
        cache, first = output.cache, {}
    return prompt_and_rest(logits)


class Generation(Interface):
    """Logits through a cache that grows. A target may keep the cache in its own way instead."""

    tag = "text-generation"

    def make_graphs(self) -> list[Graph]:
        batch, tokens, seen = 2, 3, 4
        module, past = GrowingCacheLM(self.model), empty_cache(self.model, batch, seen)
        ids = torch.zeros(batch, tokens, dtype=torch.long)
        mask = torch.ones(batch, seen + tokens, dtype=torch.long)
        positions = torch.arange(seen, seen + tokens).repeat(batch, 1)
        pasts, presents = cache_axes(past)
        given, inputs = [ids, mask], {"input_ids": TOKEN_AXES, "attention_mask": MASK_AXES}
        # A state can only go on from where it is, and the loaders disagree on Qwen3.5's positions.
        if not has_state(self.model):
            given, inputs = [*given, positions], inputs | {"position_ids": TOKEN_AXES}
        inputs, outputs = inputs | pasts, {"logits": TOKEN_AXES} | presents
        graph = Graph(
            module=module.eval(),
            inputs=(*given, past),
            input_names=list(inputs),
            output_names=list(outputs),
            axes=inputs | outputs,
        )
        return [graph]

    def trials(self, tokens: int) -> list[Comparison]:
        return [self.trial_on(self.trial_ids(tokens))]

    def trial_on(self, ids: Tensor) -> Comparison:
        steps, model = steps_of(ids), self.task.model
        # A call's length chooses LongRoPE's factors for all of its tokens.
        piece = len(ids) if rotary_switch(model) or attends_both_ways(model) else PREFILL_BLOCK

        def found(opened: Any) -> list[Tensor]:
            if not isinstance(opened, LogitsRunner):
                opened = GrowingRunner(
                    opened, max_seq_len=len(ids), vocab_size=self.task.vocabulary
                )
                opened.block = piece
            return fed_logits(opened, steps, piece)

        what = f"logits of {len(ids)} tokens, step by step,"
        return Comparison(what, lambda model: own_logits(model, steps), found)

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        length, rows = graphs.details["max_seq_len"], graphs.details["vocabulary"]
        return GrowingRunner(graphs.run, max_seq_len=length, vocab_size=rows)


class CausalModel(TransformersTask):
    name = "causal"
    interfaces: ClassVar[tuple[type[Interface], ...]] = (Generation, Vectors)
    prior_share = 0.15  # its samples are the most like real text

    @classmethod
    def matches(cls, model: Any) -> bool:
        return predicts_tokens(model) and model.can_generate()

    def sample_batch(self, sampling: Sampling) -> dict[str, Tensor]:
        length = context_length(self.core, sampling.length)
        wanted = int(sampling.count * sampling.written_share)
        written = written_ids(self.core, self.tokenizer, wanted, length)
        count = sampling.count - len(written)
        chats = min(sampling.chat_share * sampling.count / count, 1 / 2)
        own = sample_ids(
            *(self.core, self.tokenizer),
            count=count,
            length=length,
            seed=sampling.seed,
            chat_share=chats,
        )
        # Shuffled, so that the inputs which a fit holds out are of both kinds.
        order = torch.randperm(sampling.count, generator=sampling.generator())
        return {"input_ids": torch.cat([written, own])[order] if len(written) else own}

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return CausalRunner(self.model, mode=mode, max_seq_len=max_seq_len)
