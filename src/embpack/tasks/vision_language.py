"""A causal language model that also reads images, such as LLaVA."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from embpack import progress
from embpack.errors import InputError, option
from embpack.tasks.base import Sampling
from embpack.tasks.cache import cache_axes, cache_over, empty_cache, has_state
from embpack.tasks.calls import Call
from embpack.tasks.causal import (
    MASK_AXES,
    CausalModel,
    CausalRunner,
    Generation,
    GrowingRunner,
    attends_both_ways,
    cached_call,
    own_logits,
    prompt_and_rest,
    steps_of,
)
from embpack.tasks.interface import Comparison, ExportedGraphs, Interface, RunGraph
from embpack.tasks.media import MediaInterface, WithMedia, made_up_pixels, read_image
from embpack.tasks.runners import Medium, Runner
from embpack.tasks.running import running
from embpack.tasks.sampling import sample_ids, until_end
from embpack.tasks.tracing import TOKEN_AXES, Axes, Graph, Named, make_traceable, named_graph

REQUEST = "Describe this picture."
_TEXTS_AN_IMAGE = 12
_PLAIN_IMAGES = ("llava", "vipllava", "paligemma", "gemma3", "aya_vision", "internvl")
_TILED_IMAGES = ("idefics3", "smolvlm")
EMBEDDER, IMAGE_ENCODER, DECODER = "embed_tokens", "vision_encoder", "decoder_model_merged"


def _embed(model: Any, input_ids: Tensor) -> Tensor:
    """The image's own id may lie past the table. The host overwrites its rows anyway."""
    table = model.get_input_embeddings()
    return table(input_ids.clamp(max=table.num_embeddings - 1))


def _see(model: Any, pixel_values: Tensor) -> Tensor:
    base = model.base_model
    if hasattr(base, "connector"):  # Idefics 3's and SmolVLM's own way drops tiles by their values
        features = base.connector(base.vision_model(pixel_values=pixel_values[0])[0])
    else:
        features = torch.cat(list(model.get_image_features(pixel_values).pooler_output))
    return features.reshape(-1, features.shape[-1])


def _decode(model: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
    past = {name: inputs.pop(name) for name in list(inputs) if name.startswith("past_")}
    return cached_call(model, cache_over(past), **inputs)


class _EmbeddingRunner(GrowingRunner):
    """The exported embedder and decoder. `image` is the prompt's places for it, and its rows."""

    graph = DECODER
    image: tuple[Tensor, Tensor] | None = None

    def token_feeds(self, ids: Tensor, position: int) -> dict[str, Tensor]:
        embeds = self._run(EMBEDDER, {"input_ids": ids[None]})["inputs_embeds"].clone()
        types = ids.new_zeros(1, position + len(ids))
        if self.image is not None:
            places, rows = self.image
            types[0, : len(places)] = places
            if position == 0:
                embeds[0, places] = rows
        return {"inputs_embeds": embeds, "token_type_ids": types}


class TextOnly(Generation):
    def notes(self) -> list[str]:
        return ["The file takes only text: it holds no image encoder."]


class Captions(MediaInterface):
    """An embedder, an image encoder and a decoder.

    The host puts `image_features` in the rows of `inputs_embeds` that have the image's id.
    """

    tag = "image-text-to-text"

    def refusal(self) -> str | None:
        getter, config = getattr(self.model, "get_image_features", None), self.model.config
        takes = set(inspect.signature(getter).parameters) if getter else set()
        depends_on_size = takes & {"image_grid_thw", "image_position_ids", "spatial_shapes"} or (
            "image_sizes" in takes and hasattr(config, "image_grid_pinpoints")
        )
        if getter is None or depends_on_size:
            problem = "cuts each image by its size"
        elif getattr(config.get_text_config(), "hidden_size_per_layer_input", 0):
            problem = "reads token ids in every layer"
        else:
            return None
        return (
            f"{type(self.model).__name__} {problem}, which an image encoder and a decoder cannot "
            f"express; {option('task', TextOnly.tag)} exports it for text alone"
        )

    @property
    def _marks_images(self) -> bool:
        """Gemma 3 is told which tokens are an image's, since those attend to each other."""
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        return takes_types and not attends_both_ways(self.model)

    @torch.no_grad()
    def make_graphs(self) -> list[Graph]:
        make_traceable(self.model)
        batch, tokens, seen = 2, 3, 4
        ids = torch.zeros(batch, tokens, dtype=torch.long)
        pixels = self.media_inputs(0)["pixel_values"]
        pixels = pixels[:1, :1] if pixels.dim() == 5 else pixels[:1]
        mask, past = ids.new_ones(batch, seen + tokens), empty_cache(self.model, batch, seen)
        inputs = {
            "inputs_embeds": (_embed(self.model, ids), TOKEN_AXES),
            "attention_mask": (mask, MASK_AXES),
            "position_ids": (torch.arange(seen, seen + tokens).repeat(batch, 1), TOKEN_AXES),
        }
        if self._marks_images:
            inputs["token_type_ids"] = (mask * 0, MASK_AXES)
        pasts, presents = cache_axes(past)
        inputs |= {name: (x, pasts[name]) for name, x in past.items()}
        parts: list[tuple[str, Any, dict[str, tuple[Tensor, Axes]], dict[str, Axes]]] = [
            (EMBEDDER, _embed, {"input_ids": (ids, TOKEN_AXES)}, {"inputs_embeds": TOKEN_AXES}),
            (IMAGE_ENCODER, _see, {"pixel_values": (pixels, ())}, {"image_features": ()}),
            (DECODER, _decode, inputs, {"logits": TOKEN_AXES} | presents),
        ]
        return [
            named_graph(name, Named(self.model, given, function), given, outputs)
            for name, function, given, outputs in parts
        ]

    def _found(self, steps: Sequence[Tensor], pixels: Tensor | None, run: RunGraph) -> list[Tensor]:
        total, image_id = sum(map(len, steps)), self.model.config.image_token_id
        rows = max(self.task.vocabulary, image_id + 1)
        runner = _EmbeddingRunner(run, max_seq_len=total, vocab_size=rows)
        runner.block = total  # an image's tokens must come in one step
        if pixels is not None:
            tiles = pixels.split(1, dim=1 if pixels.dim() == 5 else 0)
            features = [run(IMAGE_ENCODER, {"pixel_values": x})["image_features"] for x in tiles]
            runner.image = steps[0] == image_id, torch.cat(features)
        return prompt_and_rest([runner.feed(step) for step in steps])

    def trials(self, tokens: int) -> list[Comparison]:
        text, seen = steps_of(self.trial_ids(tokens)), self.media_inputs(1)
        pictured = (seen["input_ids"][0], *text[1:])
        first = {"pixel_values": seen["pixel_values"]}
        if self._marks_images:
            first["token_type_ids"] = (seen["input_ids"] == self.model.config.image_token_id).long()
        return [
            Comparison(
                "logits without an image",
                lambda model: own_logits(model, text),
                partial(self._found, text, None),
            ),
            Comparison(
                "logits with an image",
                lambda model: own_logits(model, pictured, **first),
                partial(self._found, pictured, seen["pixel_values"]),
            ),
        ]

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        """On text alone."""
        length, rows = graphs.details["max_seq_len"], graphs.details["vocabulary"]
        return _EmbeddingRunner(graphs.run, max_seq_len=length, vocab_size=rows)


class VisionLanguage(WithMedia, CausalModel):
    name = "vision-language"
    interfaces = (TextOnly, Captions)

    @classmethod
    def matches(cls, model: Any) -> bool:
        return (
            CausalModel.matches(model)
            and not getattr(model.config, "is_encoder_decoder", False)
            and getattr(model.config, "image_token_id", None) is not None
            and "pixel_values" in inspect.signature(type(model).forward).parameters
        )

    def processed(self, medium: Medium) -> Mapping[str, Any]:
        text = f"{self.processor.image_token}{REQUEST}"
        if self.processor.chat_template:
            content = [{"type": "image"}, {"type": "text", "text": REQUEST}]
            text = self.processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
        inputs = self.processor(images=read_image(medium), text=text, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "labels"}

    @torch.no_grad()
    def from_config(self, seed: int) -> dict[str, Tensor] | None:
        config = self.core.config
        vision: Any = getattr(config, "vision_config", None)
        if hasattr(vision, "temporal_patch_size"):  # Qwen's and GLM's: a row for each patch
            side, patch = 4 * vision.spatial_merge_size, vision.patch_size
            picture = made_up_pixels(seed, side * patch)
            patches = picture.unfold(1, patch, patch).unfold(2, patch, patch)
            rows = patches.permute(1, 2, 0, 3, 4).repeat(1, 1, 1, vision.temporal_patch_size, 1)
            seen = {"pixel_values": 2 * rows.reshape(side * side, -1) - 1}
            seen["image_grid_thw"], count = torch.tensor([[1, side, side]]), 16
        elif config.model_type in (*_PLAIN_IMAGES, *_TILED_IMAGES):
            side = torch.tensor(getattr(vision, "image_size", 0)).max().item()
            seen = {"pixel_values": 2 * made_up_pixels(seed, int(side))[None] - 1}
            if config.model_type in _TILED_IMAGES:
                seen["pixel_values"] = seen["pixel_values"][None]
            pixels = seen["pixel_values"].to(self.core.device, self.core.dtype)
            count = self.core.get_image_features(pixels).pooler_output[0].shape[-2]
        else:
            return None
        text = [3, 4] if self.tokenizer is None else self.tokenizer.encode(REQUEST)
        ids = torch.tensor([text[:1] + [config.image_token_id] * count + self._words(text[1:])])
        if "mm_token_type_ids" in inspect.signature(type(self.core).forward).parameters:
            seen["mm_token_type_ids"] = (ids == config.image_token_id).long()
        return {"input_ids": ids, **seen}

    def _words(self, ids: Sequence[int]) -> list[int]:
        """Without those that would stand for an image or a video that is not there."""
        places = {getattr(self.core.config, f"{each}_token_id", -1) for each in ("image", "video")}
        return [each for each in ids if each not in places]

    def continued(self, medium: Medium, ids: Sequence[int]) -> tuple[dict[str, Tensor], int]:
        """The inputs for an image with the ids as the answer, and how many of them are left."""
        inputs = self.media_inputs(medium)
        prompt = inputs["input_ids"]
        more = prompt.new_tensor([self._words(ids)])
        for name, x in inputs.items():
            if name in ("attention_mask", "token_type_ids", "mm_token_type_ids"):
                # PaliGemma's type 1 is the answer, and the others' is the image.
                is_one = name == "attention_mask" or self.core.config.model_type == "paligemma"
                inputs[name] = torch.cat([x, torch.full_like(more, is_one)], dim=1)
        return inputs | {"input_ids": torch.cat([prompt, more], dim=1)}, more.shape[1]

    def sample(self, sampling: Sampling) -> list[Call]:
        calls = super().sample(sampling)
        if sampling.text_only:
            return calls
        try:
            return calls + self.media_calls(self.made_up(sampling, _TEXTS_AN_IMAGE), sampling)
        except InputError as error:
            progress.note(f"Calibrating on text alone: {error}")
            return calls

    def media_calls(self, media: list[Medium], sampling: Sampling) -> list[Call]:
        self.media_inputs(media[0])  # refuses before the sampling
        texts = sample_ids(self.core, self.tokenizer, count=len(media), length=sampling.length // 4)
        pairs = zip(media, texts.tolist(), strict=True)
        return [Call(self.core, (), self.continued(image, ids)[0]) for image, ids in pairs]

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return VisionLanguageRunner(self, mode=mode, max_seq_len=max_seq_len)

    def default_interface(self, *, folder: bool) -> type[Interface] | None:
        # Qwen3.5 and the other hybrids cut each image by its size, so they go for their text.
        if folder and Captions in self.usable_interfaces() and not has_state(self.core):
            return Captions
        return super().default_interface(folder=folder)


class VisionLanguageRunner(CausalRunner):
    medium = "image"

    def __init__(self, task: VisionLanguage, **options: Any) -> None:
        super().__init__(task.model, **options)
        self._task = task

    @torch.no_grad()
    def describe(self, medium: Medium, max_new_tokens: int) -> list[int]:
        inputs = self._task.media_inputs(medium)
        with running(self.model):  # Qwen's would keep this image's positions for the next text
            output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return until_end(self.model, output[0, inputs["input_ids"].shape[1] :].tolist())

    @torch.no_grad()
    def logits_on(self, medium: Medium, ids: Sequence[int]) -> Tensor:
        inputs, count = self._task.continued(medium, ids)
        with running(self.model):
            return self.model(**inputs).logits[0, -count - 1 :].float().cpu()
