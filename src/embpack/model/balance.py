"""Chooses the per-channel scales that a fold moves from activations into weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.formats import Format
from embpack.model.structure import Fold
from embpack.model.weights import InputGrid

LEAST_SCALE, MOST_SCALE = 1 / 8, 64.0
_DAMPING = 0.05
_PEAK_CUTS = 12  # each halves the largest activation
_TOKEN_PEAK = 3.0  # a token's largest value, in its channel's standard deviations


def _floored(values: Tensor) -> Tensor:
    """Positive, so that a dead channel gets an ordinary scale."""
    return values.clamp(min=1e-8 * float(values.max()) + 1e-30)


def _unexplained_energy(moment: Tensor) -> Tensor:
    """The energy of each channel that the others cannot predict, nor so make up for."""
    energy = _floored(moment.diag())
    damped = moment + (_DAMPING * energy.median() + 1e-5 * energy).diag()
    return (1 / torch.cholesky_inverse(torch.linalg.cholesky(damped)).diag()).float()


def _per_channel(per_column: Tensor, fold: Fold, reduce: str) -> Tensor:
    if fold.channels is None:
        return per_column
    channels = fold.channels.to(per_column.device)
    empty = per_column.new_zeros(int(channels.max()) + 1)
    return empty.scatter_reduce(0, channels, per_column, reduce, include_self=False)


def _normalized(scales: Tensor) -> Tensor:
    return (scales / scales.median()).clamp(LEAST_SCALE, MOST_SCALE)


def _weight_noise(weight: Tensor, fmt: Format, energy: Tensor) -> float:
    """Output noise, times 12, when each group's step follows its largest weight."""
    spare = (0, -fmt.width % fmt.group_width)
    peaks = pad(weight.abs(), spare).view(len(weight), fmt.groups, -1).amax(2)
    steps = peaks / 2 ** (fmt.bits - 1)
    return float(steps.square().sum(0) @ pad(energy, spare).view(fmt.groups, -1).sum(1))


def choose_scales(
    fold: Fold,
    weights: Sequence[tuple[Tensor, Format]],
    moment: Tensor,
    grid: InputGrid | None,
) -> Tensor:
    """A scale for each of the producer's channels, for the least noise in the consumers' outputs.

    Weight noise is the columns' mean energy times the inputs', which is least when a scale is the
    fourth root of their ratio. Where the input is rounded too, its largest channels are then
    brought down for as long as that gains more than it costs the weights.
    """
    energy = _unexplained_energy(moment)
    columns = _floored(torch.stack([w.float().square().sum(0) for w, _ in weights]).sum(0))
    ratios = _per_channel(energy, fold, "sum") / _per_channel(columns, fold, "sum")
    scales = _normalized(ratios**0.25)
    if grid is None:
        return scales
    peaks = _TOKEN_PEAK * moment.diag().sqrt().float() if grid.peaks is None else grid.peaks
    peaks = _floored(_per_channel(peaks.to(moment.device), fold, "amax"))

    def noise(candidate: Tensor) -> float:
        step = (peaks / candidate).max() / 2 ** (grid.bits - 1)
        spread = fold.for_columns(candidate)
        of_weights = sum(_weight_noise(w * spread, fmt, energy / spread**2) for w, fmt in weights)
        return of_weights + float(step**2 * (columns @ spread**2))

    ceilings = ((peaks / scales).max() / 2**cut for cut in range(_PEAK_CUTS))
    return min((_normalized(scales.maximum(peaks / top)) for top in ceilings), key=noise)
