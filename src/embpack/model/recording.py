"""Keeps a bounded sample of the calls made during calibration, to be run again by the fit."""

import heapq
import random
from collections.abc import Callable
from typing import Any

from embpack.model.intercept import Call

MOST_CALLS = 2048


class Recorder:
    """A uniform sample of the calls, of at most `most_tokens` unless one call alone has more.

    A call's tokens are the rows of the largest input that it gave a Linear.
    """

    def __init__(
        self,
        most_tokens: int,
        seed: int,
        without_state: Callable[[Call, Call | None], tuple[Call, bool]],
    ) -> None:
        self._without_state = without_state
        self._most_tokens = most_tokens
        self._random = random.Random(seed)
        self.clear()

    def clear(self) -> None:
        self._kept: list[Any] = []  # a heap of (priority, tokens, call)
        self._kept_tokens = 0
        self._latest: Call | None = None
        self._latest_tokens = self._tokens_before = 0

    def begin(self, call: Call) -> None:
        call, continued = self._without_state(call, self._latest)
        if not continued:
            self._file_latest()
        self._latest, self._tokens_before = call.copy(), self._latest_tokens

    def latest(self) -> Call | None:
        return self._latest

    def count(self, tokens: int) -> None:
        self._latest_tokens = max(self._latest_tokens, self._tokens_before + tokens)

    def calls(self) -> list[Call]:
        self._file_latest()
        return [call for _, _, call in sorted(self._kept)]

    def _file_latest(self) -> None:
        if self._latest is not None and self._latest_tokens:
            heapq.heappush(self._kept, (self._random.random(), self._latest_tokens, self._latest))
            self._kept_tokens += self._latest_tokens
        self._latest, self._latest_tokens = None, 0
        while len(self._kept) > (1 if self._kept_tokens > self._most_tokens else MOST_CALLS):
            self._kept_tokens -= heapq.heappop(self._kept)[1]
