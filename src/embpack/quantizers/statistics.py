"""What calibration learns about how a table is used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from embpack.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Each field is optional: a quantizer uses what is there.

    Attributes:
        moment: `[width, width]`, the mean of `x x^T` over the inputs that the table multiplies.
        importance: `[rows]`, how often each row is used, in any unit.
        kept: The ids of rows that get the widest tier, whatever their importance.
        looked_up: Whether a table with a moment also serves lookups, where every column counts.
    """

    moment: Tensor | None = None
    importance: Tensor | None = None
    kept: Tensor | None = None
    looked_up: bool = False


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
        moment=mix(first.moment, second.moment),
        importance=mix(_shares(first.importance), _shares(second.importance)),
        kept=torch.cat(kept).unique() if kept else None,
        looked_up=first.looked_up or second.looked_up,
    )


def _shares(importance: Tensor | None) -> Tensor | None:
    if importance is None or not importance.any():
        return None
    return importance.double() / importance.double().sum()
