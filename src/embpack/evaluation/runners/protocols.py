"""What a runner is: the little that a method may ask of a model, whatever runtime holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor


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


Runner = LogitsRunner | VectorRunner | InfillRunner


@dataclass(frozen=True)
class Subject:
    """A runner, with what its folder or file says about it."""

    runner: Runner
    tokenizer: Any = None  # a transformers tokenizer
    source: str | None = None  # the hub name or folder of the float model that it was made from
    opened: Any = None  # what `open_model` gave, for a folder or a hub name
