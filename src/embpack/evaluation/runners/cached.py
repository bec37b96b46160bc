"""The bookkeeping that all runners with a KV cache share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from embpack.errors import InputError, OutOfRangeError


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
