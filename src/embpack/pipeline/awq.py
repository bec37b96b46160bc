"""Activation-aware scales: a Linear's input channels are divided, and its columns multiplied.

    y = (W * s) @ (x / s),  with  s = ((input energy + floor) / column energy) ** (1 / 4)

The function stays the same, while the columns that meet large inputs get finer steps. `1 / s`
folds into the norm or the Linear before, so it costs nothing at run time. This is AWQ (Lin et al.,
2023), with its exponent in closed form. Where the input is rounded too, the scales also bring its
largest channels down, as in SmoothQuant (Xiao et al., 2022).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from embpack.formats import Format
from embpack.formats.packing import pack_rows, unpack_rows
from embpack.integrations.transformers.blocks import Fold, divided
from embpack.nn import QuantizedModule, float_matrix, module_kind
from embpack.quantizers.hessian import diagonal_of, surveyed_blocks
from embpack.quantizers.survey import row_chunks
from embpack.tables import PackedTable, Table

LEAST_SCALE, MOST_SCALE = 1 / 8, 64.0
_DAMPING = 0.05
# In medians of the energy. Only a channel that stands out gains from a scale: among ordinary ones,
# scales follow the samples' noise, and widen each group's range.
_FLOOR = 5.0
_PEAK_CUTS = 12  # each halves the largest activation
_TOKEN_PEAK = 3.0  # a token's largest value, in its channel's standard deviations


class InputGrid(NamedTuple):
    """The integer grid that all channels of a Linear's input share."""

    bits: int
    peaks: Tensor | None  # each channel's; None if each token is scaled at run time


class Scales(NamedTuple):
    """A weight's table stands for `weight * columns / rows[:, None]`.

    Its columns have scales of their own, and its rows take those of the next Linear's columns.
    """

    columns: Tensor | None = None
    rows: Tensor | None = None

    def applied(self, values: Tensor, span: slice | Tensor = slice(None)) -> Tensor:
        """From the float weight's rows `span` to the table's."""
        values = values if self.columns is None else values * self.columns.to(values.device)
        return values if self.rows is None else values / self.rows.to(values.device)[span, None]

    def undone(self, values: Tensor) -> Tensor:
        """The way back, while the rows have no scales yet."""
        return values if self.columns is None else values / self.columns.to(values.device)


def _floored(values: Tensor) -> Tensor:
    """Positive, so that a dead channel gets an ordinary scale."""
    return values.clamp(min=1e-8 * float(values.max()) + 1e-30)


def _unexplained_energy(hessian: Tensor) -> Tensor:
    """The part of each channel's energy that the others do not predict. GPTQ undoes the rest."""
    energy = _floored(diagonal_of(hessian))
    damping = _DAMPING * energy.median() + 1e-5 * energy
    if hessian.dim() == 1:
        return (energy + damping).float().cpu()
    blocks = surveyed_blocks(hessian)
    damped = (
        b + own.diag() for b, own in zip(blocks, damping.tensor_split(len(blocks)), strict=True)
    )
    inverses = (torch.cholesky_inverse(torch.linalg.cholesky(block)) for block in damped)
    return 1 / torch.cat([inverse.diag() for inverse in inverses]).float().cpu()


def _per_channel(per_column: Tensor, fold: Fold, reduce: str) -> Tensor:
    if fold.channels is None:
        return per_column
    channels = fold.channels.to(per_column.device)
    empty = per_column.new_zeros(fold.width)
    return empty.scatter_reduce(0, channels, per_column, reduce, include_self=False)


def _normalized(scales: Tensor) -> Tensor:
    return (scales / scales.median()).clamp(LEAST_SCALE, MOST_SCALE)


def balancing_scales(energy: Tensor, columns: Tensor) -> Tensor:
    """From each channel's energy in the input, and in the weight's columns."""
    return _normalized((_floored(energy + _FLOOR * energy.median()) / _floored(columns)) ** 0.25)


def _weight_noise(weight: Tensor, fmt: Format, energy: Tensor) -> float:
    """Output noise, times 12, when each group's step follows its largest weight."""
    spare = (0, -fmt.width % fmt.group_width)
    peaks = pad(weight.abs(), spare).view(len(weight), fmt.groups, -1).amax(2)
    steps = peaks / 2 ** (fmt.bits - 1)
    return float(steps.square().sum(0) @ pad(energy, spare).view(fmt.groups, -1).sum(1))


def choose_scales(
    fold: Fold,
    weights: Sequence[tuple[Tensor, Format]],
    hessian: Tensor,
    grid: InputGrid | None,
) -> Tensor:
    """A scale for each of the producer's channels, for the least noise in the consumers' outputs.

    Weight noise is the columns' mean energy times the inputs', which is least when a scale is the
    fourth root of their ratio. Where the input is rounded too, its largest channels are then
    brought down for as long as that gains more than it costs the weights.
    """
    if fold.channels is not None and len(used := fold.channels.unique()) < fold.width:
        part = replace(fold, width=len(used), channels=torch.searchsorted(used, fold.channels))
        own = choose_scales(part, weights, hessian, grid)
        return own.new_ones(fold.width).index_copy(0, used, own)
    energy = _unexplained_energy(hessian)
    chunks = (rows for weight, _ in weights for _, rows in row_chunks(weight))
    columns = _floored(torch.stack([rows.square().sum(0) for rows in chunks]).sum(0))
    scales = balancing_scales(*(_per_channel(each, fold, "sum") for each in (energy, columns)))
    if grid is None:
        return scales
    peaks = _TOKEN_PEAK * diagonal_of(hessian).sqrt().float() if grid.peaks is None else grid.peaks
    peaks = _floored(_per_channel(peaks.cpu(), fold, "amax"))

    def noise(candidate: Tensor) -> float:
        step = (peaks / candidate).max() / 2 ** (grid.bits - 1)
        spread = fold.for_columns(candidate)
        costs = energy / spread**2
        of_weights = sum(_weight_noise(w.cpu() * spread, fmt, costs) for w, fmt in weights)
        return of_weights + float(step**2 * (columns @ spread**2))

    ceilings = ((peaks / scales).max() / 2**cut for cut in range(_PEAK_CUTS))
    return min((_normalized(scales.maximum(peaks / top)) for top in ceilings), key=noise)


def with_rows_divided(table: Table, scales: Tensor) -> Table:
    """A packed table's codes stay as they are."""
    assert isinstance(table, PackedTable)
    parts, divisors = unpack_rows(table.data, table.format), scales.to(table.device)[:, None]
    parts = parts._replace(scales=parts.scales.float() / divisors)
    if parts.offsets is not None:
        parts = parts._replace(offsets=parts.offsets.float() / divisors)
    return table.with_data(pack_rows(parts, table.format))


def exactly_foldable(scales: Tensor, fold: Fold, dtype: torch.dtype) -> Tensor:
    """Nearby scales, by which a 16-bit norm weight divides with no rounding."""
    weight = _gain(fold.producer, 0.0).to(scales.device)
    stored = divided(weight, scales, fold.offset).to(dtype).float()
    exact = (weight + fold.offset) / (stored + fold.offset)
    return exact.where(exact.isfinite() & (exact > 0), 1)


def _gain(norm: Any, offset: float) -> Tensor:
    return norm.weight.detach().float() + offset


def folded_scales(
    folds: list[Fold], reference_folds: list[Fold]
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """By module of a converted model: what its input, and its output, was divided by.

    A norm's scales are the ratio of its two weights; a Linear's are a least-squares fit of its
    rows to the reference's, whose error lies far below that of the codes.
    """
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    for ours, theirs in zip(folds, reference_folds, strict=False):
        if not all(isinstance(module, QuantizedModule) for module in ours.consumers):
            continue
        producer: Any = ours.producer
        if module_kind(producer) is None:
            scales = _gain(theirs.producer, ours.offset) / _gain(producer, ours.offset)
            scales = scales.nan_to_num(1, 1, 1)
        elif isinstance(producer, QuantizedModule):
            rows = float_matrix(theirs.producer) * inputs.get(producer, torch.ones(()))
            fit = rows.square().sum(1) / (rows * producer.table.dequantize(torch.float32)).sum(1)
            scales = outputs[producer] = fit.nan_to_num(1, 1, 1)
        else:
            continue
        inputs |= dict.fromkeys(ours.consumers, ours.for_columns(scales))
    return inputs, outputs
