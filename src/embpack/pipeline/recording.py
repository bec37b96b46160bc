"""What is kept of the calls that `measure` sees: a bounded sample of them, and running sums."""

import heapq
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.pipeline.heldout import Holder
from embpack.pipeline.weights import PlannedWeight
from embpack.quantizers.hessian import Hessian, Statistics, blend
from embpack.quantizers.survey import CHUNK_VALUES
from embpack.tasks.calls import Call

MOST_CALLS = 2048


@dataclass
class Sample:
    """A recorded call. With a size, a backward pass says how much each of its tokens matters."""

    call: Call
    token_weights: Mapping[str, Tensor] | None = None  # by the name of each sequential weight
    tokens: int = 0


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
        self._kept: list[Any] = []  # a heap of (priority, tokens, sample)
        self._kept_tokens = 0
        self.latest: Sample | None = None
        self._latest_tokens = self._tokens_before = 0

    def begin(self, call: Call) -> None:
        call, continued = self._without_state(call, self.latest.call if self.latest else None)
        if not continued:
            self._file_latest()
        copy, self._tokens_before = call.copy(), self._latest_tokens
        self.latest = None if copy is None else Sample(copy)

    def count(self, tokens: int) -> None:
        self._latest_tokens = max(self._latest_tokens, self._tokens_before + tokens)

    def samples(self) -> list[Sample]:
        self._file_latest()
        return [sample for _, _, sample in sorted(self._kept)]

    def _file_latest(self) -> None:
        if self.latest is not None and self._latest_tokens:
            self.latest.tokens = self._latest_tokens
            heapq.heappush(self._kept, (self._random.random(), self._latest_tokens, self.latest))
            self._kept_tokens += self._latest_tokens
        self.latest, self._latest_tokens = None, 0
        while len(self._kept) > (1 if self._kept_tokens > self._most_tokens else MOST_CALLS):
            self._kept_tokens -= heapq.heappop(self._kept)[1]


def predicted_shares(logits: Tensor) -> Tensor:
    """Each class's probability, summed over the positions."""
    classes = logits.shape[-1]
    total = torch.zeros(classes, dtype=torch.float64)
    for chunk in logits.detach().reshape(-1, classes).split(max(1, CHUNK_VALUES // classes)):
        total += chunk.softmax(1, dtype=torch.float32).sum(0).cpu()
    if not total.isfinite().all():
        raise InputError("the model gave NaN or infinity during calibration")
    return total


class Usage:
    """Running sums for one weight: the inputs that it multiplies, its ids, and the predictions."""

    def __init__(self, weight: PlannedWeight) -> None:
        self._weight, self._rows = weight, weight.shape[0]
        self.holder = Holder()
        self.lookup_share = 0.5  # of the importance; the rest is the predictions'
        self._hessian: Hessian | None = None
        self._lookups: Tensor | None = None
        self._predicted: Tensor | None = None
        self._counted: Tensor | None = None

    @property
    def inputs(self) -> int:
        return 0 if self._hessian is None else self._hessian.count

    def add_inputs(self, x: Tensor) -> None:
        if self._hessian is None and self._weight.is_sequential:  # the fit makes the whole one
            self._hessian = Hessian(x.shape[1], block=1)
        self._hessian = self._hessian or Hessian(x.shape[1], dtype=torch.float64)
        self._hessian.add(x)

    def add_ids(self, ids: Tensor) -> None:
        ids = ids.flatten().long().cpu()
        ids = ids[(ids >= 0) & (ids < self._rows)]  # a subclass may give other values a meaning
        if self._lookups is None:
            with torch.inference_mode(False):  # later calls may come from outside that mode
                self._lookups = torch.zeros(self._rows, dtype=torch.long)
        self._lookups.index_add_(0, ids, torch.ones_like(ids))

    def count_all(self, ids: Any) -> None:
        """The ids of a whole text, of which only a sample was run."""
        self._counted = torch.bincount(ids, minlength=self._rows)[: self._rows]

    def add_predicted(self, shares: Tensor) -> None:
        self._predicted = shares if self._predicted is None else self._predicted + shares

    def statistics(self) -> Statistics:
        hessian = self._hessian.mean().double() if self._hessian and self.inputs else None
        predicted = Statistics(hessian=hessian, importance=self._predicted)
        seen = blend(predicted, Statistics(importance=self._lookups), self.lookup_share)
        return seen if self._counted is None else blend(seen, Statistics(importance=self._counted))
