"""Rounding with error feedback: later columns make up for what earlier ones lost (as in GPTQ)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.quantizers.statistics import Statistics

# Error that the observed inputs never meet still has a price, as a share of the typical one.
# The samples are few, and a row that is also looked up feeds all of its error to the model.
_DAMPING, _LOOKUP_DAMPING = 0.2, 1.0
_BLOCK = 32
_MOST_DOUBLE_WIDTH = (
    4096  # a wider metric is float32, and damped for that: its copies take gigabytes
)


def error_metric(statistics: Statistics, width: int) -> Tensor:
    """A positive definite matrix `M`: a row's error `e` costs `e @ M @ e`."""
    if statistics.moment is None or statistics.moment.shape != (width, width):
        raise InputError(f"calibration must give a moment of shape [{width}, {width}]")
    # float64, since GPT-2's largest direction is half a million times its median one.
    is_wide = width > _MOST_DOUBLE_WIDTH
    moment = statistics.moment.detach().to(
        "cpu", torch.float32 if is_wide else torch.float64, copy=True
    )
    if not moment.isfinite().all():
        raise InputError("the model gave NaN or infinity during calibration")
    power = moment.diagonal()
    if not power.any():
        return moment.zero_().fill_diagonal_(1)
    # The second term covers the rounding of a moment that was summed in float32.
    power += 0.01 * power[power > 0].median() + 1e-4 * power + 1e-6 * power.sum() * is_wide
    typical = torch.linalg.cholesky(moment).diagonal().square().median()
    moment /= typical
    power += _LOOKUP_DAMPING if statistics.looked_up else _DAMPING
    return moment


def factor_metric(metric: Tensor) -> tuple[Tensor, Tensor]:
    """`upper`, with ones on its diagonal, and `pivots`: `metric == upper * pivots @ upper.T`."""
    upper = torch.linalg.cholesky(metric.flip(0, 1)).flip(0, 1)
    roots = upper.diagonal().clone()
    return upper.div_(roots), roots.square()


class Feedback(NamedTuple):
    """For columns in the order of rounding."""

    carry: Tensor  # [width, width]: column j gives way by carry[j, i] times column i's error
    cost: Tensor  # [width]: the price of a column's squared error, once the rest have given way

    @classmethod
    def from_metric(cls, metric: Tensor) -> "Feedback":
        upper, pivots = factor_metric(metric)
        identity = torch.eye(len(metric), dtype=metric.dtype)
        carry = torch.linalg.solve_triangular(upper, identity, upper=True)
        return cls(carry.T.float().contiguous(), pivots.float())

    def within(self, columns: slice) -> "Feedback":
        return Feedback(self.carry[columns, columns], self.cost[columns])


def round_columns(columns: Tensor, carry: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
    """Round `[width, rows]` values to their `nearest` levels. The errors replace `columns`."""
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        if start:
            columns[start:stop].addmm_(carry[start:stop, :start], columns[:start], alpha=-1)
        for j in range(start, stop):
            column = columns[j]
            if j > start:
                column.addmv_(columns[start:j].T, carry[j, start:j], alpha=-1)
            levels[j] = level = nearest(column)
            column.sub_(level)
    return levels
