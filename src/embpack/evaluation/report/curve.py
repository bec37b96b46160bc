"""Where the trials of a size search lie in the report's plot of size against loss."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

FLOOR = 1e-9  # a logarithmic axis cannot show zero
MARGIN = 0.2  # in bits, and in powers of ten


class Searched(Protocol):
    """What the page reads of a size search."""

    @property
    def goal(self) -> Any:
        """It has `loss`, `loss_name`, `figure` and `show(loss)`."""

    @property
    def trials(self) -> Sequence[Any]:
        """Each has `budget`, `nbytes`, `loss` and `unseen_loss`."""

    @property
    def chosen(self) -> Any:
        """One of the trials."""


def _log(loss: float) -> float:
    return math.log10(max(loss, FLOOR))


class Plot:
    width, height = 800, 320
    left, right, top, bottom = 70, 780, 15, 270

    def __init__(self, search: Searched) -> None:
        finite = (trial for trial in search.trials if math.isfinite(trial.loss))
        self.trials = sorted(finite, key=lambda trial: trial.budget)
        logs = [_log(each.loss) for each in (search.goal, *self.trials)]
        self._first, self._last = self.trials[0].budget - MARGIN, self.trials[-1].budget + MARGIN
        self._low, self._high = min(logs) - MARGIN, max(logs) + MARGIN

    def x(self, budget: float) -> float:
        share = (budget - self._first) / (self._last - self._first)
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, loss: float) -> float:
        share = (self._high - _log(loss)) / (self._high - self._low)
        return round(self.top + share * (self.bottom - self.top), 1)

    def budget_ticks(self) -> list[float]:
        step = 0.25 if self._last - self._first < 3 else 1
        ticks = range(math.ceil(self._first / step), math.floor(self._last / step) + 1)
        return [tick * step for tick in ticks]

    def loss_ticks(self) -> Iterator[float]:
        for power in range(math.floor(self._low), math.ceil(self._high)):
            for digit in (1, 2, 5) if self._high - self._low < 3 else (1,):
                if self._low <= power + math.log10(digit) <= self._high:
                    yield digit * 10.0**power
