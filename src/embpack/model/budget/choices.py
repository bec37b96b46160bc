"""The formats that one weight may take, what each costs in bytes and in error, and the pick."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from embpack.formats import TIER_BITS, AdaptiveFormat, AnyFormat
from embpack.model.weights import WeightFit
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.adaptive import coded_peaks, tier_scale_dtype
from embpack.quantizers.coding import ROW_ERROR, Coder
from embpack.quantizers.demand import coded_energy, make_transform, summarize
from embpack.quantizers.ladders import Ladder
from embpack.quantizers.rounding import error_metric
from embpack.quantizers.survey import Peaks, row_chunks, survey
from embpack.tables import Table

Price = Callable[[AnyFormat, int], int]  # the bytes of so many rows in the file that is bounded

_MOST_GAIN = 16.0
_TRIAL_VALUES, _LEAST_TRIAL_ROWS = 1 << 14, 16
_KEPT_DEMAND = 1e4


class Stakes(NamedTuple):
    """What the errors of one weight cost: `shares[i] * pivots[j]` for each unit of their square."""

    shares: Tensor
    pivots: Tensor
    power: Tensor  # each column's cost without error feedback
    kept: Tensor | None = None  # rows that get the widest tier


class Choice(ABC):
    """Attributes:
    least, most: Its bytes on the lowest rung and on the highest.
    longest: A format whose description is at least as long as that of the one it will take.
    """

    weight: WeightFit
    least: int
    most: int
    longest: AnyFormat

    def bytes_at(self, bits: int) -> int:
        """The least that it takes with codes at least so wide, if it can have them."""
        return self.least

    @abstractmethod
    def ladder(self, stakes: Stakes) -> Ladder:
        """Its costs are twice the loss over all the calibration calls."""

    @abstractmethod
    def take(self, ladder: Ladder, taken: Sequence[int]) -> None:
        """Tell the weight how it is to be fitted."""


class Pinned(Choice):
    """A weight whose width or budget the user gave."""

    def __init__(self, weight: WeightFit, price: Price) -> None:
        self.weight, (rows, width), settings = weight, weight.shape, weight.settings
        if settings.wants_adaptive:
            self.longest = _layout(width, dict.fromkeys(TIER_BITS, rows), settings)
            beyond = price(self.longest, rows) - self.longest.nbytes
            self.least = self.most = math.ceil((settings.budget or 0) * rows * width / 8) + beyond
        else:
            self.longest = settings.packed_format(width, survey(weight.matrix))
            self.least = self.most = price(self.longest, rows)

    def ladder(self, stakes: Stakes) -> Ladder:
        return Ladder(torch.ones(1), torch.ones(1, dtype=torch.long), [self.least], [0.0])

    def take(self, ladder: Ladder, taken: Sequence[int]) -> None:
        pass


class PackedChoice(Choice):
    """The whole matrix takes one of a runtime's formats."""

    def __init__(
        self, weight: WeightFit, rungs: Sequence[Settings], price: Price, *, is_folded: bool
    ) -> None:
        self.weight, self._rungs, self._is_folded = weight, rungs, is_folded
        (rows, width), peaks = weight.shape, survey(weight.matrix)
        formats = [rung.packed_format(width, peaks) for rung in rungs]
        self._sizes = [price(fmt, rows) for fmt in formats]
        self.least, self.most = min(self._sizes), max(self._sizes)
        self.longest = max(formats, key=lambda fmt: len(fmt.spec))
        weight.settings = rungs[0]

    def bytes_at(self, bits: int) -> int:
        sizes = zip(self._rungs, self._sizes, strict=True)
        return min((size for rung, size in sizes if (rung.bits or 0) >= bits), default=self.most)

    def ladder(self, stakes: Stakes) -> Ladder:
        """Each format's error is measured, on a sample of the rows."""
        matrix, pivots = self.weight.matrix, stakes.pivots.float()
        count = max(_LEAST_TRIAL_ROWS, _TRIAL_VALUES // matrix.shape[1])
        places = (torch.arange(count) + 0.5) / count  # rows are drawn by their shares
        ids = torch.searchsorted(stakes.shares.cumsum(0), places.double()).clamp(
            max=len(matrix) - 1
        )
        rows = matrix[ids.to(matrix.device)].to("cpu", torch.float32)
        if self._is_folded:
            gain = _gain(rows.double().square().mean(0), stakes.pivots)
            rows, pivots = rows / gain, pivots * gain.square()

        def error(rung: Settings) -> float:
            rounded = fit(rows, replace(rung, method="search", prune=False)).dequantize()
            return float((rounded - rows).double().square().mean(0) @ pivots.double())

        errors = list(map(error, self._rungs))
        return Ladder(torch.ones(1), torch.ones(1, dtype=torch.long), self._sizes, errors)

    def take(self, ladder: Ladder, taken: Sequence[int]) -> None:
        self.weight.settings = self._rungs[ladder.rungs[sum(taken)]]


class AdaptiveChoice(Choice):
    """Each row takes a width of its own."""

    def __init__(self, weight: WeightFit, settings: Settings, price: Price, *, fast: bool) -> None:
        self.weight, self._fast, (rows, width) = weight, fast, weight.shape
        weight.settings = self._settings = settings
        self._price = price
        summary = torch.stack([summarize(chunk) for _, chunk in row_chunks(weight.matrix)]).sum(0)
        self._transform = make_transform(summary, settings.seed)
        if not (weight.is_table or weight.looked_up):  # a mean costs a layer more than it saves
            self._transform = self._transform._replace(mean=torch.zeros(width))
        self._stored = sum(int(chunk.any(dim=1).sum()) for _, chunk in row_chunks(weight.matrix))
        self._tiers = settings.allowed_tiers
        self._sizes = [self._format({}).tier_format(bits).row_bytes for bits in self._tiers]
        self.least, self.most = self.bytes_at(0), self.bytes_at(TIER_BITS[-1])
        self.longest = self._format({0: rows - self._stored} | dict.fromkeys(self._tiers, rows))
        self._wanted = 0
        self._order = self._row_bits = torch.zeros(0, dtype=torch.long)

    def _format(self, tier_rows: dict[int, int]) -> AdaptiveFormat:
        fmt = _layout(self.weight.shape[1], tier_rows, self._settings)
        return replace(fmt, has_mean=not fmt.lean or bool(self._transform.mean.any()))

    def bytes_at(self, bits: int) -> int:
        rows = self.weight.shape[0]
        bits = next((tier for tier in self._tiers if tier >= bits), self._tiers[-1])
        return self._price(self._format({0: rows - self._stored, bits: self._stored}), rows)

    def ladder(self, stakes: Stakes) -> Ladder:
        matrix, transform = self.weight.matrix, self._transform
        spread = torch.zeros(matrix.shape[1], dtype=torch.float64)
        for start, rows in row_chunks(matrix):
            shares = stakes.shares[start : start + len(rows)]
            spread += shares @ (rows - transform.mean).double().square_()
        gain = _gain(spread, stakes.power if self._fast else None)
        self._transform = transform = transform._replace(gain=transform.gain.sign() * gain)
        costs = stakes.pivots * gain.double().square()
        # The rotation evens the columns out, which brings their costs to the geometric mean.
        cost = (
            stakes.power @ gain.double().square() / len(gain)
            if self._fast
            else costs.log().mean().exp()
        )
        energy = [coded_energy(rows, transform) * rows.any(dim=1) for _, rows in row_chunks(matrix)]
        demands = torch.cat(energy) * stakes.shares * cost
        if stakes.kept is not None:
            demands[stakes.kept] = demands[stakes.kept].sign() * demands.max() * _KEPT_DEMAND
        ascending, self._order = demands.sort(stable=True)
        errors = [ROW_ERROR[self._settings.codes][bits] for bits in self._tiers]
        self._wanted = int(ascending.count_nonzero())
        return Ladder(ascending, torch.ones_like(self._order), self._sizes, errors)

    def take(self, ladder: Ladder, taken: Sequence[int]) -> None:
        reach = [len(self._order), self._wanted, *taken, 0]
        counts = torch.tensor([more - fewer for more, fewer in pairwise(reach)])
        widths = torch.tensor([0, *(self._tiers[rung] for rung in ladder.rungs)], dtype=torch.uint8)
        self._row_bits = widths.new_empty(len(self._order))
        self._row_bits[self._order] = widths.repeat_interleave(counts)
        self.weight.encoder = self._encode

    def _encode(self, goal: Tensor, statistics: Statistics) -> Table:
        settings, peaks, metric = self.weight.settings, Peaks(), None
        if statistics.moment is not None and settings.method in (None, "calibrated"):
            # The moment counts the lookups too, so they need no damping of their own.
            metric = error_metric(replace(statistics, looked_up=False), goal.shape[1])
        for _, rows in row_chunks(goal):
            peaks |= coded_peaks(rows, self._transform)
        coder = Coder(self._transform, metric, codes=settings.codes, lean=settings.lean)
        table = coder.table(goal, self._row_bits, scale_dtype=tier_scale_dtype(peaks, settings))
        return table.to(self.weight.matrix.device, self.weight.matrix.dtype)


def _layout(width: int, tier_rows: dict[int, int], settings: Settings) -> AdaptiveFormat:
    return AdaptiveFormat(
        width=width,
        tier_rows=tuple(tier_rows.get(bits, 0) for bits in TIER_BITS),
        scale_dtype=settings.scale_dtype or torch.bfloat16,
        codes=settings.codes,
        lean=settings.lean,
    )


def _gain(spread: Tensor, cost: Tensor | None) -> Tensor:
    """What to divide the columns by, so that a row's spread times its errors' cost is least.

    With no `cost`, every column gets the same spread. That is best for a rotated row with error
    feedback, whose cost is a determinant that the gain changes alike for any inputs.
    """

    def logs(values: Tensor) -> Tensor:
        return (values + 1e-4 * values.mean() + 1e-300).log()

    gain = logs(spread) / 2 if cost is None else (logs(spread) - logs(cost)) / 4
    return (gain - gain.mean()).exp().clamp(1 / _MOST_GAIN, _MOST_GAIN).float()
