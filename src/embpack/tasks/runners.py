"""What a runner is: the little that a method may ask of a model, whatever runtime holds it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from embpack.errors import InputError, InputTypeError, OutOfRangeError

DEFAULT_SEQ_LEN = 512
PREFILL_BLOCK = 256  # tokens a step
BATCH = 32  # texts a call

Medium = str | PathLike[str] | int  # a file of sound or an image, or the seed of a made-up one


@runtime_checkable
class LogitsRunner(Protocol):
    """A causal language model that holds one sequence of at most `max_seq_len` tokens."""

    max_seq_len: int

    def reset(self) -> None:
        """Forget the sequence."""

    def feed(self, ids: Tensor) -> Tensor:
        """Append 1-D `ids` to the sequence; return the logits after each, `[len(ids), vocab]`."""


@runtime_checkable
class VectorRunner(Protocol):
    """An encoder."""

    def embed(self, texts: Sequence[str]) -> Tensor:
        """One vector for each text, `[len(texts), width]`."""


@runtime_checkable
class InfillRunner(Protocol):
    """A masked or encoder-decoder language model, which sees its whole input at once."""

    def infill(self, text: str) -> Tensor:
        """Hide parts of the text, the same on every call; return their logits, `[n, vocab]`."""

    def complete(self, prompt: str | None, max_new_tokens: int) -> tuple[str, str]:
        """The prompt (one that suits the model, if None) and the model's likeliest answer."""


class Answer(NamedTuple):
    """What a task head makes of one text."""

    scores: Tensor  # `[choices made, options]`, before any softmax
    found: frozenset[str] = frozenset()  # its labels, entities or span, as a user reads them


@runtime_checkable
class AnswerRunner(Protocol):
    """A classifier, a reranker, a tagger or a model that finds answers in a text."""

    finds: str  # "labels", "entities" or "answers"
    takes_pairs: bool

    def answer(self, text: str, second: str | None = None) -> Answer:
        """For a text, or a pair such as a question and a passage."""


@runtime_checkable
class MediaRunner(Protocol):
    """A language model that writes about a sound or an image."""

    medium: str  # "sound" or "image"

    def describe(self, medium: Medium, max_new_tokens: int) -> list[int]:
        """The ids of its likeliest text, less the end token."""

    def logits_on(self, medium: Medium, ids: Sequence[int]) -> Tensor:
        """Its logits before each of the ids and after the last, `[len(ids) + 1, vocab]`."""


@runtime_checkable
class ImageRunner(Protocol):
    """The image tower of a dual encoder."""

    def embed_image(self, image: Medium) -> Tensor:
        """Its vector."""


Runner = LogitsRunner | VectorRunner | InfillRunner | AnswerRunner | MediaRunner


def compared_by(runner: Runner) -> tuple[str, ...]:
    """The evaluation methods that score what this runner gives. The first is the default."""
    if isinstance(runner, AnswerRunner):
        return ("answers",)
    if isinstance(runner, MediaRunner):
        return ("sqnr", "media", "prompt") if isinstance(runner, LogitsRunner) else ("media",)
    if isinstance(runner, ImageRunner):
        return ("similarity", "images")
    gives_logits = isinstance(runner, LogitsRunner | InfillRunner)
    return ("sqnr", "prompt") if gives_logits else ("similarity",)


def searches(runner: Runner) -> bool:
    """Whether its users find texts by their vectors, so that `retrieval` scores it too."""
    return compared_by(runner) == ("similarity",) and not getattr(runner, "is_by_token", False)


def device_of(model: Any) -> torch.device:
    """An export, which is no module, takes its inputs on the CPU."""
    if not isinstance(model, nn.Module):
        return torch.device("cpu")
    return next(iter([*model.parameters(), *model.buffers()])).device


class CachedRunner(ABC):
    """A LogitsRunner over a runtime that takes at most `block` tokens a step.

    It checks the length and the ids, since some runtimes answer bad ones with garbage.
    """

    def __init__(self, *, max_seq_len: int, vocab_size: int, block: int = 1):
        self.max_seq_len = max_seq_len
        self.vocab_size = vocab_size
        self.block = block
        self._position = 0

    @abstractmethod
    def step(self, ids: Tensor, position: int) -> Tensor:
        """Logits `[len(ids), vocab]` for 1-D ids from `position` on. Position 0 starts afresh."""

    def reset(self) -> None:
        self._position = 0

    def feed(self, ids: Tensor) -> Tensor:
        self._check(ids)
        logits = []
        for block in ids.long().split(self.block):
            logits.append(self.step(block, self._position).float())
            self._position += len(block)
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _check(self, ids: Tensor) -> None:
        if ids.dim() != 1 or len(ids) == 0:
            raise InputError(f"feed takes one or more ids in one dimension, got {list(ids.shape)}")
        length = self._position + len(ids)
        if length > self.max_seq_len:
            raise InputError(f"{length} tokens do not fit a KV cache of {self.max_seq_len}")
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if len(outside):
            raise OutOfRangeError(
                f"token id {int(outside[0])} is out of range for a vocabulary of "
                f"{self.vocab_size}: is the tokenizer this model's?"
            )


class PlainRunner(CachedRunner):
    """Any function from `[1, n]` ids to `[1, n, vocab]` logits. Each step reruns the sequence."""

    def __init__(self, model: Any, *, max_seq_len: int | None = None):
        self.model = model
        self._device = device_of(model)
        self._ids = torch.zeros(0, dtype=torch.long)
        vocab_size = self.step(torch.zeros(1, dtype=torch.long), 0).shape[1]
        max_seq_len = max_seq_len or DEFAULT_SEQ_LEN
        super().__init__(max_seq_len=max_seq_len, vocab_size=vocab_size, block=max_seq_len)

    @torch.no_grad()
    def step(self, ids: Tensor, position: int) -> Tensor:
        self._ids = torch.cat([self._ids[:position], ids])
        output = self.model(self._ids[None].to(self._device))
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, len(self._ids)):
            raise InputTypeError(
                f"{type(self.model).__name__} does not map [1, n] ids to [1, n, vocab] logits: "
                "pass a runner for it instead"
            )
        return logits[0, position:].cpu()
