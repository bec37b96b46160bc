"""A transformers model that gives hidden states, and what all transformers models share."""

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from embpack.errors import InputError
from embpack.integrations.transformers.structure import (
    context_length,
    is_transformers_model,
    outermost_models,
    predicts_tokens,
    token_tables,
    usable_positions,
    vocabulary_size,
)
from embpack.nn import float_matrix
from embpack.quantizers import Statistics
from embpack.quantizers.hessian import blend
from embpack.sources.folders import own_tokenizer, save_folder
from embpack.tasks.base import UNLIMITED_TOKENS, WINDOW, Sampling, Task, even_sample, no_tokenizer
from embpack.tasks.calls import Call
from embpack.tasks.interface import Comparison, ExportedGraphs, ExportedModel, Interface, padded
from embpack.tasks.runners import BATCH, DEFAULT_SEQ_LEN, Runner, device_of
from embpack.tasks.sampling import kept_ids, made_up_inputs, token_prior
from embpack.tasks.tracing import (
    BATCH_AXES,
    TOKEN_AXES,
    Axes,
    Graph,
    Named,
    make_traceable,
    named_graph,
)
from embpack.texts import FilePath

SAMPLES_A_CALL, _TOKENS_A_CALL = 4, 288  # at least; each call reads all the weights


def encoder_of(model: Any) -> Any:
    """The part of a transformers model that gives each token's last hidden state."""
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def mean_pooled(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask[..., None].float()
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def in_batches(embed: Callable[[Sequence[str]], Tensor], texts: Sequence[str]) -> Tensor:
    return torch.cat([embed(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)])


class EncoderRunner:
    """A transformers encoder. A text's vector is the mean of its last hidden states."""

    def __init__(self, model: Any, tokenizer: Any, *, max_seq_len: int | None = None):
        if tokenizer is None:
            raise no_tokenizer()
        if (reads := getattr(model, "main_input_name", "input_ids")) != "input_ids":
            raise InputError(f"embpack cannot compare a {type(model).__name__}: it reads {reads}")
        self.model = model
        self._tokenizer = tokenizer
        self._device = device_of(model)
        limit = usable_positions(model) or DEFAULT_SEQ_LEN
        self._length = min(max_seq_len or limit, limit)

    @classmethod
    def over(cls, graphs: ExportedGraphs, model: type[ExportedModel] = ExportedModel) -> Self:
        """The same runner for an export."""
        return cls(model(graphs), graphs.tokenizer, max_seq_len=graphs.details["max_seq_len"])

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        return in_batches(self._pool, texts)

    def _pool(self, texts: Sequence[str]) -> Tensor:
        inputs = tokenized(self._tokenizer, texts, self._length)
        ids, mask = (inputs[name].to(self._device) for name in ("input_ids", "attention_mask"))
        states = encoder_of(self.model)(input_ids=ids, attention_mask=mask)[0]
        return mean_pooled(states.float(), mask).cpu()

    def _encode(self, text: str, *, truncate: bool) -> Tensor:
        ids = self._tokenizer(text, truncation=truncate, max_length=self._length)["input_ids"]
        if len(ids) > self._length:
            raise InputError(f"the prompt has {len(ids)} tokens; the model takes {self._length}")
        return torch.tensor(ids, device=self._device)


class ExportedVectors:
    """An exported encoder. A file's graph gives the vectors, and a folder's each token's state."""

    def __init__(self, graphs: ExportedGraphs) -> None:
        if graphs.tokenizer is None:
            raise no_tokenizer()
        self._model, self._graphs = ExportedModel(graphs), graphs
        limit = usable_positions(self._model) or DEFAULT_SEQ_LEN  # as `EncoderRunner` cuts
        self._length = min(graphs.details["max_seq_len"], limit)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        return in_batches(self._vectors, texts)

    def _vectors(self, texts: Sequence[str]) -> Tensor:
        inputs = tokenized(self._graphs.tokenizer, texts, self._length)
        found, *_ = self._model(**inputs).values()
        return found if found.dim() == 2 else self._pool(found, inputs["attention_mask"])

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        return mean_pooled(states, mask)


def tokenized(
    tokenizer: Any, texts: Sequence[str], most: int, seconds: Sequence[str] | None = None
) -> dict[str, Tensor]:
    """One padded batch of texts, or of pairs, each cut to `most` tokens."""
    rows = tokenizer(list(texts), seconds, truncation=True, max_length=most)
    return padded(rows, tokenizer.pad_token_id, tokenizer.padding_side)


class TextEncoding(Interface):
    """One graph that reads whole texts, from their ids and mask."""

    @property
    @abstractmethod
    def outputs(self) -> dict[str, Axes]:
        """By their names in the model's own output."""

    @property
    def input_names(self) -> list[str]:
        inner = outermost_models(self.model)[0]
        given = "token_type_ids" in getattr(self.tokenizer, "model_input_names", ())
        takes = "token_type_ids" in inspect.signature(inner.forward).parameters
        # One type is enough if the tokenizer gives types. Otherwise the model must have two.
        has_types = getattr(inner.config, "type_vocab_size", 2 * given) > (not given)
        return ["input_ids", "attention_mask"] + ["token_type_ids"] * (takes and has_types)

    def own_call(self, model: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
        output = outermost_models(model)[0](**inputs)
        return tuple(getattr(output, name) for name in self.outputs)

    def traced_module(self) -> nn.Module:
        return Named(self.model, self.input_names, self.own_call)

    def make_graphs(self) -> list[Graph]:
        make_traceable(self.model, use_cache=False)
        zeros = torch.zeros(2, 3, dtype=torch.long)
        inputs = {n: (zeros + (n == "attention_mask"), TOKEN_AXES) for n in self.input_names}
        return [named_graph("model", self.traced_module(), inputs, self.outputs)]

    def trials(self, tokens: int) -> list[Comparison]:
        feeds = self.trial_batch(tokens)
        mask = feeds["attention_mask"]
        if "token_type_ids" in self.input_names:
            types = getattr(outermost_models(self.model)[0].config, "type_vocab_size", 2)
            feeds["token_type_ids"] = (mask.cumsum(1) > mask.sum(1, True) // 2) * mask * (types > 1)

        def unpadded(outputs: Any) -> list[Tensor]:
            pairs = zip(outputs, self.outputs.values(), strict=True)
            return [x[mask.bool()] if axes == TOKEN_AXES else x for x, axes in pairs]

        trial = Comparison(
            f"{' and '.join(self.outputs)} of {len(mask)} texts",
            lambda model: unpadded(self.own_call(model, **feeds)),
            lambda run: unpadded(map(run("model", feeds).get, self.outputs)),
        )
        return [trial]


class Vectors(TextEncoding):
    """The mean of the tokens' last states. A folder gives the states, which its loader pools."""

    tag = "feature-extraction"

    @property
    def is_pooled(self) -> bool:
        return not self.folder

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", "attention_mask"] if self.is_pooled else super().input_names

    @property
    def outputs(self) -> dict[str, Axes]:
        if self.is_pooled:
            return {"sentence_embedding": BATCH_AXES}
        return {"last_hidden_state": TOKEN_AXES}

    def own_call(self, model: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
        states = encoder_of(outermost_models(model)[0])(**inputs)[0]
        return (mean_pooled(states, inputs["attention_mask"]) if self.is_pooled else states,)

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        return ExportedVectors(graphs)


class TransformersTask(Task):
    prior_share: ClassVar[float] = 0.5  # of a row's importance, how much the token prior decides

    @classmethod
    def matches(cls, model: Any) -> bool:
        return is_transformers_model(model)

    def save(self, path: FilePath, tokenizer: Any = None) -> None:
        if self.model is not self.core:  # peft's wrapper, which no folder of ours describes
            return super().save(path, tokenizer)
        save_folder(self.model, path, tokenizer=tokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        with suppress(ValueError, ImportError):
            return own_tokenizer(self.core) if self._tokenizer is None else self._tokenizer
        return None

    @property
    def reads_tokens(self) -> bool:
        return self.core.main_input_name == "input_ids"

    def call(self, batch: Any) -> Call:
        """For ids, ids and their mask, or a tokenizer's output."""
        if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor):
            batch = dict(zip((self.core.main_input_name, "attention_mask"), batch, strict=False))
        given = batch if isinstance(batch, Mapping) else {self.core.main_input_name: batch}
        keywords = {
            key: torch.atleast_2d(torch.as_tensor(value)).to(self.core.device)
            for key, value in given.items()
            if value is not None and not isinstance(value, str)
        }
        answered = keywords.keys() & {"labels", "decoder_input_ids"} or not self.reads_tokens
        if getattr(self.core.config, "is_encoder_decoder", False) and not answered:
            keywords["decoder_input_ids"] = keywords["input_ids"]  # the decoder reads the text too
        return Call(self.core, (), keywords)

    def sample(self, sampling: Sampling) -> list[Call]:
        if not self.reads_tokens:
            return []
        samples = self.sample_batch(sampling)
        step = max(SAMPLES_A_CALL, _TOKENS_A_CALL // sampling.length)
        pieces = zip(*(tensor.split(step) for tensor in samples.values()), strict=True)
        return [self.call(dict(zip(samples, piece, strict=True))) for piece in pieces]

    def sample_batch(self, sampling: Sampling) -> dict[str, Tensor]:
        """The keywords of one call over all the samples."""
        length, generator = context_length(self.core, sampling.length), sampling.generator()
        ids = made_up_inputs(self.core, self.tokenizer, sampling.count, length, generator)
        return {"input_ids": ids}

    def text_calls(self, windows: list[Tensor], seed: int) -> list[Call]:
        largest, known = int(torch.cat(windows).max()), vocabulary_size(self.core)
        if largest >= known:
            raise InputError(
                f"the tokenizer gives id {largest}, but the model has {known:,} tokens"
            )
        length = context_length(self.core, WINDOW)
        pieces = (piece for window in even_sample(windows) for piece in window.split(length))
        return list(map(self.call, pieces)) if self.reads_tokens else []

    def with_prior(self, table: nn.Module, observed: Statistics) -> Statistics:
        if table not in (token_tables(self.core) or ()):
            return observed
        rows = len(float_matrix(table))
        guessed = self.tokenizer is not None or predicts_tokens(self.core)
        prior = Statistics(
            importance=token_prior(self.tokenizer, rows) if guessed else None,
            kept=kept_ids(self.core, self.tokenizer, rows),
        )
        return blend(observed, prior, self.prior_share)

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return EncoderRunner(self.model, self._tokenizer, max_seq_len=max_seq_len)

    def usable_interfaces(self) -> tuple[type[Interface], ...]:
        return tuple(i for i in super().usable_interfaces() if self.reads_tokens or i.reads_media)

    @property
    def token_limit(self) -> int:
        return usable_positions(self.core) or UNLIMITED_TOKENS

    @property
    def vocabulary(self) -> int:
        try:
            return len(self.core.get_input_embeddings().weight)
        except (NotImplementedError, AttributeError):  # a dual encoder has two
            return self.core.config.get_text_config().vocab_size


class Encoder(TransformersTask):
    """Any transformers model that no other task matches."""

    name = "encoder"
    interfaces = (Vectors,)

    def default_interface(self, *, folder: bool) -> type[Interface] | None:
        """None if the model has a head or a decoder, which its vectors would leave out."""
        has_head = re.search(r"For(?!PreTraining)[A-Z]|WithProjection$", type(self.core).__name__)
        if has_head or self.core.config.is_encoder_decoder:
            return None
        return super().default_interface(folder=folder)
