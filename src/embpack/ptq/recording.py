"""Keeps a bounded sample of the calls made during calibration, to be run again by the fit."""

import heapq
import random
from collections import UserDict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from embpack.model.structure import REWRITERS, Call

DEFAULT_FIT_TOKENS = 16384
MOST_CALLS = 2048
_PLAIN = (Tensor, int, float, str, slice, torch.dtype, torch.device, type(None))


def copy_call(call: Call) -> Call | None:
    """A copy that a forward may mutate. None if it holds an object that may carry state."""
    arguments = tree_map_only(UserDict, dict, (call.args, call.kwargs))
    if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(arguments)):
        return None
    return Call(call.module, *tree_map_only(Tensor, lambda x: x.detach().clone(), arguments))


class Recorder:
    """A uniform sample of the calls, of at most `most_tokens` unless one call alone has more.

    A call's tokens are the rows of the largest input that it gave a Linear.
    """

    def __init__(self, most_tokens: int, seed: int) -> None:
        self._most_tokens = most_tokens
        self._random = random.Random(seed)
        self.clear()

    def clear(self) -> None:
        self._kept: list[Any] = []  # a heap of (priority, tokens, call)
        self._kept_tokens = 0
        self._latest: Call | None = None
        self._latest_tokens = self._tokens_before = 0

    def begin(self, call: Call) -> None:
        continued = False
        for rewrite in REWRITERS:
            call, replaces = rewrite(call, self._latest)
            continued = continued or replaces
        if not continued:
            self._file_latest()
        self._latest, self._tokens_before = copy_call(call), self._latest_tokens

    def count(self, tokens: int) -> None:
        self._latest_tokens = max(self._latest_tokens, self._tokens_before + tokens)

    def discard_latest(self) -> None:
        self._latest, self._latest_tokens = None, 0

    def calls(self) -> list[Call]:
        self._file_latest()
        return [call for _, _, call in sorted(self._kept)]

    def _file_latest(self) -> None:
        if self._latest is not None and self._latest_tokens:
            heapq.heappush(self._kept, (self._random.random(), self._latest_tokens, self._latest))
            self._kept_tokens += self._latest_tokens
        self.discard_latest()
        while len(self._kept) > (1 if self._kept_tokens > self._most_tokens else MOST_CALLS):
            self._kept_tokens -= heapq.heappop(self._kept)[1]
