"""Fits an adaptive table to a budget: a transform, a tier for each row, then the codes.

    row = mean + gain * unrotate(coded)

The rotation is the randomized Hadamard transform of QuIP# (Tseng et al., 2024). A row's demand is
its energy times its importance, which is what its relative error costs. The passes that come
before the tiers are chosen take any chunk of rows, so that a table can be streamed.
"""

from collections.abc import Iterator
from functools import reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from embpack.formats import Format, Transform
from embpack.quantizers.allocation import assign_tiers
from embpack.quantizers.hessian import Statistics, checked_importance, damped
from embpack.quantizers.settings import Settings
from embpack.quantizers.survey import Peaks, row_chunks
from embpack.quantizers.trellis import TierCoder, adaptive_format
from embpack.tables import AdaptiveTable

# Counts are noisy and use drifts, so a row that was never seen still gets this share of the mean.
IMPORTANCE_FLOOR = 0.05
# A row whose energy is this far from the typical one was stored in other units, as in a table
# that was joined from several. It is treated as an ordinary row.
_ODD_ENERGY = 1e6
MOST_GAIN = 16.0
_KEPT_DEMAND = 1e4  # times the largest; the steps between tiers differ by less than this

_ROWS, _STORED, _IMPORTANCE, _ENERGY, _LOG_ENERGY, _COLUMNS = range(6)


def fit_adaptive(weight: Tensor, settings: Settings, statistics: Statistics) -> AdaptiveTable:
    """The table, on the CPU, for a finite weight. Raises BudgetError if none is small enough."""
    weight, importance = weight.detach(), statistics.importance
    if importance is not None:
        importance = checked_importance(importance, len(weight))
    summary = torch.stack([summarize(*chunk) for chunk in _chunks(weight, importance)]).sum(0)
    transform = make_transform(summary, settings.seed)
    if _uses_hessian(settings, statistics):
        transform = balance_columns(transform, weight)
    parts = [row_demands(rows, transform, summary, n) for rows, n in _chunks(weight, importance)]
    # Either scale type that may be chosen for it takes two bytes.
    like = adaptive_format(transform, settings.scale_dtype or torch.float16, settings.codes)
    row_bits = assign_tiers(with_kept(torch.cat(parts), statistics.kept), like, settings)
    return fit_tiers(weight, settings, statistics, transform, row_bits)


def fit_tiers(
    weight: Tensor,
    settings: Settings,
    statistics: Statistics,
    transform: Transform,
    row_bits: Tensor,
) -> AdaptiveTable:
    """The table, on the CPU, once its transform and each row's width are settled."""
    peaks = reduce(or_, (coded_peaks(rows, transform) for _, rows in row_chunks(weight)))
    hessian = damped(statistics, weight.shape[1]) if _uses_hessian(settings, statistics) else None
    coder = TierCoder(transform, hessian, codes=settings.codes, search=settings.method != "minmax")
    gram, dtype = None if hessian is None else statistics.gram, tier_scale_dtype(peaks, settings)
    return coder.table(weight, row_bits, scale_dtype=dtype, gram=gram)


def _uses_hessian(settings: Settings, statistics: Statistics) -> bool:
    return statistics.hessian is not None and settings.method in (None, "calibrated")


def with_kept(demands: Tensor, kept: Tensor | None) -> Tensor:
    """Raises the demands of the `kept` rows so far that they reach the widest tier first."""
    if kept is not None:
        demands[kept] = demands[kept].sign() * demands.max() * _KEPT_DEMAND
    return demands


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


def summarize(rows: Tensor, importance: Tensor | None = None) -> Tensor:
    """A short float64 vector. The sum of the chunks' vectors is the table's summary."""
    # numpy adds in one order, where torch's sums depend on the number of threads.
    values = rows.float().contiguous().numpy()
    energy = np.einsum("ij,ij->i", values, values, dtype=np.float64)
    energy = energy[energy > 0]
    used = 0.0 if importance is None else importance.double().numpy().sum()
    totals = [len(rows), len(energy), used, energy.sum(), np.log(energy).sum()]
    return torch.from_numpy(np.concatenate([totals, values.sum(0, dtype=np.float64)]))


def make_transform(summary: Tensor, seed: int) -> Transform:
    """Centre and rotate."""
    stored = max(float(summary[_STORED]), 1.0)
    mean = summary[_COLUMNS:] / stored
    # A mean that is hardly more than chance saves nothing, and would drown the smallest rows.
    if mean.square().sum() < min(max(0.01, 4 / stored), 0.5) * summary[_ENERGY] / stored:
        mean = torch.zeros_like(mean)
    signs = torch.randint(2, (2, len(mean)), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return Transform(mean.float(), signs[0].float(), signs[1].float())


def transform_for(weight: Tensor, seed: int) -> Transform:
    return make_transform(torch.stack([summarize(x) for _, x in row_chunks(weight)]).sum(0), seed)


def balance_columns(transform: Transform, weight: Tensor) -> Transform:
    """Give every column the same spread, so that none takes the levels that the others need."""
    spread = torch.zeros(weight.shape[1], dtype=torch.float64)
    for _, rows in row_chunks(weight):
        centred = (rows[rows.any(dim=1)] - transform.mean).double()
        spread += torch.nn.functional.normalize(centred, dim=1, eps=1e-300).square_().sum(0)
    if not spread.any():
        return transform
    gain = (spread / spread.mean()).sqrt().clamp(1 / MOST_GAIN, MOST_GAIN)
    return transform._replace(gain=transform.gain * gain.float()).lean()


def coded_energy(rows: Tensor, transform: Transform) -> Tensor:
    """The squared length of each coded row, in float64. The rotation does not change it."""
    centred = (rows - transform.mean).div_(transform.gain)
    return torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square()


def row_demands(
    rows: Tensor, transform: Transform, summary: Tensor, importance: Tensor | None = None
) -> Tensor:
    """What each row's relative error costs: about 1 on average, and 0 for a row of zeros alone."""
    typical = (summary[_LOG_ENERGY] / summary[_STORED].clamp(min=1)).exp()
    demands = coded_energy(rows, transform) / typical
    demands[(demands < 1 / _ODD_ENERGY) | (demands > _ODD_ENERGY)] = 1
    if importance is not None and summary[_IMPORTANCE] > 0:
        demands *= importance.double() / summary[_IMPORTANCE] * summary[_ROWS] + IMPORTANCE_FLOOR
    return demands * rows.any(dim=1)
