"""Fits an adaptive table to a budget: a transform, a tier for each row, then the codes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from embpack.formats import Format, Transform
from embpack.quantizers.allocation import BudgetError, assign_tiers
from embpack.quantizers.coding import Coder
from embpack.quantizers.demand import (
    balance_columns,
    coded_energy,
    make_transform,
    row_demands,
    summarize,
)
from embpack.quantizers.rounding import error_metric
from embpack.quantizers.settings import Settings
from embpack.quantizers.statistics import Statistics, checked_importance
from embpack.quantizers.survey import Peaks, row_chunks
from embpack.tables import AdaptiveTable

__all__ = ["BudgetError", "coded_peaks", "fit_adaptive", "tier_scale_dtype"]

# More than the worths of the first and the last step up differ, so kept rows finish first.
_KEPT_DEMAND = 1e4


def fit_adaptive(weight: Tensor, settings: Settings, statistics: Statistics) -> AdaptiveTable:
    """The table, on the CPU, for a finite weight. Raises BudgetError if none is small enough."""
    weight, width = weight.detach(), weight.shape[1]
    importance = statistics.importance
    if importance is not None:
        importance = checked_importance(importance, len(weight))
    summary = torch.stack([summarize(*chunk) for chunk in _chunks(weight, importance)]).sum(0)
    transform = make_transform(summary, settings.seed)
    calibrated = statistics.moment is not None and settings.method in (None, "calibrated")
    if calibrated:
        transform = balance_columns(transform, weight)
    coder = Coder(
        transform,
        error_metric(statistics, width) if calibrated else None,
        codes=settings.codes,
        lean=settings.lean,
        search=settings.method != "minmax",
    )

    peaks, parts = Peaks(), []
    for rows, used in _chunks(weight, importance):
        peaks |= coded_peaks(rows, transform)
        parts.append(row_demands(rows, transform, summary, used))
    demands = torch.cat(parts)
    if statistics.kept is not None:
        demands[statistics.kept] = demands[statistics.kept].sign() * demands.max() * _KEPT_DEMAND
    scale_dtype = tier_scale_dtype(peaks, settings)
    row_bits = assign_tiers(demands, scale_dtype, width, settings)
    return coder.table(weight, row_bits, scale_dtype=scale_dtype)


def coded_peaks(rows: Tensor, transform: Transform) -> Peaks:
    """Bounds on the peaks of the coded rows, from their lengths."""
    lengths = coded_energy(rows, transform).sqrt()
    lengths = lengths[(lengths > 0) & rows.any(dim=1)]
    if not len(lengths):
        return Peaks()
    return Peaks(float(lengths.min()) / rows.shape[1] ** 0.5, float(lengths.max()))


def tier_scale_dtype(peaks: Peaks, settings: Settings) -> torch.dtype:
    """The scale type that was asked for, else float16 if it serves every row, else bfloat16."""
    half_serves = peaks.fit(_tier_format(8, torch.float16, 1))
    dtype = settings.scale_dtype or (torch.float16 if half_serves else torch.bfloat16)
    peaks.require_no_overflow(_tier_format(8, dtype, 1))
    return dtype


def _tier_format(bits: int, scale_dtype: torch.dtype, width: int) -> Format:
    return Format(
        bits=bits, group_size="row", grid="centered", scale_dtype=scale_dtype, width=width
    )


def _chunks(weight: Tensor, importance: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    for start, rows in row_chunks(weight):
        yield rows, None if importance is None else importance[start : start + len(rows)]
