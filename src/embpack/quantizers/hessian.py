"""The layer-wise Hessian: what an error in a weight costs, to second order.

For inputs `x`, an error `e` in a row changes that row's output by `e @ x`, so it costs

    e @ H @ e,  with  H = mean(x xᵀ).

Rows count by their importance. This is the objective of Optimal Brain Compression (Frantar,
Singh and Alistarh, 2022), which GPTQ minimizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.errors import InputError

# Damping, as a share of the typical pivot. It prices directions that the few samples never took.
# A row that is also looked up feeds all of its error to the model, so it gets more.
_DAMPING, _LOOKUP_DAMPING = 0.2, 1.0
# In columns. It is so low because the tokens of one text are alike, and other texts are not.
_TOKEN_WORTH = 0.5
_LEAST_PANEL, _PANELS = 192, 16  # rows of the upper triangle that one product adds
_SURVEYED_WIDTH = 1024  # of the diagonal blocks whose pivots stand for the whole Hessian's


class Hessian:
    """The running sum of `x xᵀ`.

    With `block`, only diagonal blocks of about that width are kept, since the whole Hessians of
    all of a model's layers would not fit in memory. A `block` of 1 keeps the diagonal.
    """

    @torch.inference_mode(False)  # later inputs may come from outside that mode
    def __init__(
        self,
        width: int,
        *,
        block: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        zeros: Callable[..., Tensor] | None = None,
    ) -> None:
        blocks = -(-width // (block or width))
        size = -(-width // blocks)
        self.width, self.size, self.count = width, size, 0  # `size` is a block's width
        self._upper = (zeros or torch.zeros)(blocks, size, size, dtype=dtype, device=device)

    def add(self, x: Tensor) -> None:
        """Count the rows of `[inputs, width]`. The products run on the inputs' device."""
        (blocks, size, _), total = self._upper.shape, self._upper
        self.count += len(x)
        x = x.detach().to(total.dtype if x.is_cpu else torch.float32)
        if size == 1:
            total += x.square().sum(0).view(-1, 1, 1).to(total.device)
            return
        x = pad(x, (0, blocks * size - self.width)) if blocks * size > self.width else x
        pieces = x.reshape(-1, blocks, size).transpose(0, 1)
        for span in self._panels():  # it is symmetric, so the lower triangle is left out
            left, right = pieces[..., span].mT, pieces[..., span.start :]
            if blocks == 1 and x.device == total.device:
                total[0, span, span.start :].addmm_(left[0], right[0])
            else:
                total[:, span, span.start :] += (left @ right).to(total.device)

    def _panels(self) -> list[slice]:
        size = self._upper.shape[1]
        step = max(_LEAST_PANEL, -(-size // _PANELS))
        return [slice(at, at + step) for at in range(0, size, step)]

    def blocks(self) -> Tensor:
        """The sum's diagonal blocks, `[blocks, size, size]`. The last is padded with zeros.

        It is the sum's own memory, so change it only when nothing more is to be added.
        """
        for span in self._panels():
            self._upper[:, span.stop :, span] = self._upper[:, span, span.stop :].mT
        return self._upper

    def diagonal(self) -> Tensor:
        """The sum's."""
        return self._upper.diagonal(dim1=1, dim2=2).flatten()[: self.width]

    def mean(self) -> Tensor:
        """`[width, width]` if it is kept whole, and else its diagonal, `[width]`."""
        return (self.blocks()[0] if self.is_whole else self.diagonal()) / self.count

    @property
    def is_whole(self) -> bool:
        return len(self._upper) == 1


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What calibration learned about a weight's use. A quantizer uses the fields that are there.

    Attributes:
        hessian: `[width, width]`, or only its diagonal.
        importance: `[rows]`, how often each row is used, in any unit.
        kept: The ids of rows that get the widest tier, whatever their importance.
        looked_up: Whether a table with a Hessian also serves lookups, where every column counts.
        gram: `[blocks, size, size]`, the diagonal blocks of the Hessian's twin on the output side.
    """

    hessian: Tensor | None = None
    importance: Tensor | None = None
    kept: Tensor | None = None
    looked_up: bool = False
    gram: Tensor | None = None


def diagonal_of(hessian: Tensor) -> Tensor:
    return hessian if hessian.dim() == 1 else hessian.diagonal()


def shrinkage_for(width: int, tokens: float) -> float:
    """How far a Hessian from so many tokens is to move towards a diagonal one, from 0 to 1.

    Left as it is, it says that most directions cost next to nothing, only because no sample
    took them. GPTQ would move its errors there, and the allocator would count on that.
    """
    return width / (width + _TOKEN_WORTH * tokens)


def surveyed_blocks(hessian: Tensor) -> list[Tensor]:
    """Diagonal blocks, for estimates that are not worth a factor of the whole."""
    rows = hessian.tensor_split(-(-len(hessian) // _SURVEYED_WIDTH))
    return [each.tensor_split(len(rows), dim=1)[at] for at, each in enumerate(rows)]


def damped(statistics: Statistics, width: int, order: Tensor | None = None) -> Tensor:
    """A positive definite copy of the Hessian, in this order, whose typical pivot is about 1."""
    if statistics.hessian is None or statistics.hessian.shape not in ((width, width), (width,)):
        raise InputError(f"calibration must give a Hessian of shape [{width}, {width}]")
    # A table's is float64: in GPT-2's, the largest direction is half a million times the median.
    given = statistics.hessian.detach()
    is_double = given.dtype == torch.float64
    hessian = torch.empty_like(given, dtype=torch.float64 if is_double else torch.float32)
    order = torch.arange(width, device=given.device) if order is None else order
    for rows, out in zip(order.split(_LEAST_PANEL), hessian.split(_LEAST_PANEL), strict=True):
        out.copy_(given[rows].index_select(1, order) if given.dim() == 2 else given[rows])
    if not torch.stack(hessian.aminmax()).isfinite().all():
        raise InputError("the model gave NaN or infinity during calibration")
    diagonal = diagonal_of(hessian)
    if not diagonal.any():
        diagonal += 1
    # The last two terms cover the rounding errors of summing and of factoring in float32.
    floor = 0.01 * diagonal[diagonal > 0].median() + 2e-7 * diagonal.sum() * (not is_double)
    diagonal += floor + 1e-4 * diagonal
    pivots = diagonal
    if hessian.dim() == 2:
        factors = map(torch.linalg.cholesky, surveyed_blocks(hessian))
        pivots = torch.cat([factor.diagonal() for factor in factors]).square()
    hessian /= pivots.median()
    diagonal += _LOOKUP_DAMPING if statistics.looked_up else _DAMPING
    return hessian


def cholesky_(hessian: Tensor) -> Tensor:
    """The lower factor; on the CPU, in the Hessian's own memory. LAPACK's columns are its rows."""
    return torch.linalg.cholesky(hessian.mT, out=hessian.mT if hessian.is_cpu else None)


def checked_importance(
    importance: Tensor | Sequence[float], rows: int, *, first_row: int = 0
) -> Tensor:
    """`importance` on the CPU, if it is one finite, non-negative number a row."""
    values = torch.as_tensor(importance).detach().cpu()
    if values.shape != (rows,):
        raise InputError(
            f"importance needs one number for each of the {rows:,} rows, "
            f"got shape {list(values.shape)}"
        )
    if len(bad := (~(values.isfinite() & (values >= 0))).nonzero()):
        row = int(bad[0])
        raise InputError(
            "importance must be finite and not negative, "
            f"but row {first_row + row} has {values[row].item()}"
        )
    return values


def blend(first: Statistics, second: Statistics, share: float = 0.5) -> Statistics:
    """Statistics for use that is `share` like `second`, and otherwise like `first`."""

    def mix(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        if a is None or b is None:
            return b if a is None else a
        return torch.lerp(a.double(), b.double(), share)

    kept = [ids for ids in (first.kept, second.kept) if ids is not None]
    return Statistics(
        hessian=mix(first.hessian, second.hessian),
        importance=mix(_shares(first.importance), _shares(second.importance)),
        kept=torch.cat(kept).unique() if kept else None,
        looked_up=first.looked_up or second.looked_up,
    )


def _shares(importance: Tensor | None) -> Tensor | None:
    if importance is None or not importance.any():
        return None
    return importance.double() / importance.double().sum()
