"""What a method is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, option
from embpack.evaluation.options import Options

BLOCK = 256  # tokens whose logits are held at once
WINDOW = 512

Progress = Callable[[str], None]


def silent(message: str) -> None:
    """The progress callback of a caller that wants none."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """The two runners, and all that is needed to ask them something.

    The runners are of a kind that the method registered for. `reference` may be None, unless the
    method said that it needs one. A PyTorch runner keeps its module in `.model`.
    """

    model: Any
    reference: Any
    tokenizer: Any
    options: Options
    prepared: Any = None
    reference_tokenizer: Any = None  # another than `tokenizer` if the model was trimmed
    progress: Progress = silent

    @property
    def runners(self) -> list[Any]:
        """The model, then the reference if there is one."""
        return [self.model] if self.reference is None else [self.model, self.reference]

    @property
    def max_seq_len(self) -> int:
        """The longest sequence that both runners hold."""
        return min(runner.max_seq_len for runner in self.runners)

    @property
    def window(self) -> int:
        """How many tokens of a long text are scored together."""
        return min(WINDOW, self.max_seq_len)

    @property
    def chats(self) -> bool:
        """Whether prompts go into a chat template."""
        return self.options.chat_template and bool(getattr(self.tokenizer, "chat_template", None))

    @property
    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before every text."""
        return start_ids(self.tokenizer)

    def encode_prompt(self, prompt: str) -> Tensor:
        """The prompt's ids, in the chat template if there is one. Refuses one that does not fit."""
        if self.chats:
            prompt = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
        ids = self.tokenizer.encode(prompt, add_special_tokens=not self.chats, verbose=False)
        if not ids:
            raise InputError(f"the prompt {prompt!r} has no tokens")
        if len(ids) > self.max_seq_len:
            raise InputError(
                f"the prompt has {len(ids)} tokens{' with its chat template' if self.chats else ''}"
                f", more than the {self.max_seq_len} that fit ({option('max_seq_len')})"
            )
        return torch.tensor(ids)

    def logits(self, ids: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Feed a new sequence to `runners`; yield their logits, a block of positions at a time."""
        for runner in self.runners:
            runner.reset()
        for block in ids.split(BLOCK):
            logits = tuple(runner.feed(block).float() for runner in self.runners)
            require_comparable(logits[0], logits[-1])
            yield logits


def start_ids(tokenizer: Any) -> list[int]:
    start = [tokenizer.bos_token_id]
    return start if tokenizer.encode("a")[:1] == start else []


def require_comparable(ours: Tensor, reference: Tensor) -> None:
    if ours.shape != reference.shape:
        raise InputError(
            f"the model gives outputs of shape {list(ours.shape)} and the reference "
            f"{list(reference.shape)}: the reference must be the model that it was made from"
        )
