"""Spends bytes where they remove the most error: on the rows of one table, or of a whole model."""

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


class Ladder:
    """Things that each stand on one rung, such as a table's rows on its tiers.

    `counts[i]` of them have `demands[i]`, which ascend. On rung `k` one takes `sizes[k]` bytes, and
    costs its demand times `errors[k]`. Those with a demand of 0 stay on the lowest rung.

    Attributes:
        rungs: The rungs that are worth their bytes, as indices into `sizes`, the smallest first.
        prices: The bytes of each step from one of those to the next.
        worths: The error that each step removes, for a byte. They fall.
    """

    def __init__(
        self, demands: Tensor, counts: Tensor, sizes: Sequence[int], errors: Sequence[float]
    ) -> None:
        def worth(low: int, high: int) -> float:
            return (errors[low] - errors[high]) / (sizes[high] - sizes[low])

        rungs: list[int] = []
        for rung in sorted(range(len(sizes)), key=lambda k: (sizes[k], errors[k])):
            if rungs and errors[rung] >= errors[rungs[-1]]:
                continue
            while len(rungs) > 1 and worth(*rungs[-2:]) < worth(rungs[-1], rung):
                rungs.pop()
            rungs.append(rung)
        self.rungs = rungs
        self.prices = [sizes[high] - sizes[low] for low, high in pairwise(rungs)]
        self.worths = [worth(*step) for step in pairwise(rungs)]
        self._demands = demands.double()
        self._from = torch.cat([counts.flip(0).cumsum(0).flip(0), counts.new_zeros(1)])

    def above(self, threshold: float) -> list[int]:
        """For each step, how many would remove at least `threshold` a byte by taking it."""
        least = threshold / torch.tensor(self.worths, dtype=torch.float64)
        return self._from[torch.searchsorted(self._demands, least)].tolist()

    def next_in_line(self, taken: int) -> tuple[float, int]:
        """Once `taken` have moved up: the highest demand that is left, and how many have it."""
        index = int((self._from > taken).sum()) - 1
        return (
            (float(self._demands[index]), int(self._from[index]) - taken) if index >= 0 else (0, 0)
        )

    def bytes_of(self, taken: Sequence[int]) -> int:
        return sum(count * price for count, price in zip(taken, self.prices, strict=True))


def climb(ladders: Sequence[Ladder], spare: int) -> list[list[int]]:
    """For each ladder, how many take each step up, for at most `spare` bytes in all.

    One threshold serves them all. What it leaves over goes to the best steps that still fit.
    """

    def taking(log_threshold: float) -> list[list[int]]:
        return [ladder.above(math.exp(log_threshold)) for ladder in ladders]

    low, high = -700.0, 690.0  # nearly all of float64
    for _ in range(56):
        middle = (low + high) / 2
        too_many = sum(map(Ladder.bytes_of, ladders, taking(middle))) > spare
        low, high = (middle, high) if too_many else (low, middle)
    taken = taking(high)
    _spend_the_rest(ladders, taken, spare - sum(map(Ladder.bytes_of, ladders, taken)))
    return taken


def _spend_the_rest(ladders: Sequence[Ladder], taken: list[list[int]], spare: int) -> None:
    queue: list[tuple[float, int, int, int]] = []

    def offer(index: int, step: int) -> None:
        demand, count = ladders[index].next_in_line(taken[index][step])
        if demand > 0:
            heapq.heappush(queue, (-demand * ladders[index].worths[step], index, step, count))

    for index, steps in enumerate(taken):
        for step in range(len(steps)):
            offer(index, step)
    while queue:
        _, index, step, count = heapq.heappop(queue)
        steps, price = taken[index], ladders[index].prices[step]
        waiting = steps[step - 1] - steps[step] if step else count
        if moving := min(count, waiting, spare // price):
            steps[step] += moving
            spare -= moving * price
            offer(index, step)
