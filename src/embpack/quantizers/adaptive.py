"""Fits an adaptive table to a budget: a transform, a tier for each row, then the codes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from embpack.formats import Format, Transform
from embpack.quantizers.allocation import BudgetError, assign_tiers
from embpack.quantizers.demand import coded_energy, make_transform, row_demands, summarize
from embpack.quantizers.head import HeadCoder, balance_columns
from embpack.quantizers.ranges import encode_rows
from embpack.quantizers.rounding import error_metric
from embpack.quantizers.settings import Settings
from embpack.quantizers.statistics import Statistics, checked_importance
from embpack.quantizers.survey import CHUNK_VALUES, Peaks, row_chunks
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

    peaks, parts = Peaks(), []
    for rows, used in _chunks(weight, importance):
        peaks |= coded_peaks(rows, transform)
        parts.append(row_demands(rows, transform, summary, used))
    demands = torch.cat(parts)
    if statistics.kept is not None:
        demands[statistics.kept] = demands[statistics.kept].sign() * demands.max() * _KEPT_DEMAND
    scale_dtype = tier_scale_dtype(peaks, settings)
    row_bits = assign_tiers(demands, scale_dtype, width, settings)

    def encode_plainly(coded: Tensor, fmt: Format) -> Tensor:
        return encode_rows(coded, fmt, search=settings.method != "minmax", signed_scales=False)

    encode = HeadCoder(error_metric(statistics, width), transform).encode if calibrated else None
    packed = {
        bits: _encode_tier(
            weight,
            (row_bits == bits).nonzero()[:, 0],
            transform,
            _tier_format(bits, scale_dtype, width),
            encode or encode_plainly,
        )
        for bits in row_bits.unique().tolist()
        if bits
    }
    return AdaptiveTable.from_parts(transform, row_bits, packed, scale_dtype=scale_dtype)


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


def _encode_tier(
    weight: Tensor,
    ids: Tensor,
    transform: Transform,
    fmt: Format,
    encode: Callable[[Tensor, Format], Tensor],
) -> Tensor:
    step = max(1, CHUNK_VALUES // fmt.width)
    data = torch.empty(len(ids), fmt.row_bytes, dtype=torch.uint8)
    for chosen, out in zip(ids.split(step), data.split(step), strict=True):
        rows = weight[chosen.to(weight.device)].to("cpu", torch.float32).contiguous()
        out.copy_(encode(transform.code(rows), fmt))
    return data
