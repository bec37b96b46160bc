"""The map between an adaptive table's coded rows and the rows that they stand for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def hadamard_matrix(size: int, device: torch.device | None = None) -> Tensor:
    """The orthonormal Walsh-Hadamard matrix, in Sylvester's order, of a power of two."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


def hadamard_factors(size: int) -> tuple[int, int]:
    """Two small sizes whose matrices have that of `size` as their Kronecker product."""
    outer = 1 << (size.bit_length() - 1) // 2
    return outer, size // outer


def hadamard_windows(width: int) -> tuple[int, int]:
    """How many leading and trailing columns are mixed. They overlap, so any width is covered."""
    leading = 1 << (width.bit_length() - 1)
    rest = width - leading
    return leading, min(leading, 2 << (rest - 1).bit_length()) if rest else 0


def _mix(rows: Tensor, start: int, size: int) -> Tensor:
    if size < 2:
        return rows
    outer, inner = (hadamard_matrix(n, rows.device).to(rows.dtype) for n in hadamard_factors(size))
    window = rows[..., start : start + size].unflatten(-1, (len(outer), len(inner)))
    mixed = (outer @ (window @ inner)).flatten(-2)
    return torch.cat([rows[..., :start], mixed, rows[..., start + size :]], dim=-1)


def rotate(rows: Tensor, signs: Tensor) -> Tensor:
    """An orthogonal map: mix the trailing window, flip signs, mix the leading window."""
    width = rows.shape[-1]
    leading, trailing = hadamard_windows(width)
    return _mix(_mix(rows, width - trailing, trailing) * signs, 0, leading)


def unrotate(rows: Tensor, signs: Tensor) -> Tensor:
    width = rows.shape[-1]
    leading, trailing = hadamard_windows(width)
    return _mix(_mix(rows, 0, leading) * signs, width - trailing, trailing)


class Transform(NamedTuple):
    """`row = mean + gain * unrotate(coded, signs)`, with three float32 vectors of the row's width.

    The rotation makes every row look Gaussian, so that one scale serves it. The gain undoes a
    scaling of the columns, which moves error away from those that a head's inputs magnify.
    """

    mean: Tensor
    gain: Tensor
    signs: Tensor

    def lean(self) -> "Transform":
        """The nearest that a lean table stores: a bfloat16 gain's lowest bit holds the sign."""
        bits = (self.gain.float().contiguous().view(torch.int32) + (1 << 16)) & -(1 << 17)
        return self._replace(gain=bits.view(torch.float32))

    def restore(self, coded: Tensor) -> Tensor:
        """Rows from coded rows, without the mean. Linear, so it commutes with pooling."""
        return self.gain * unrotate(coded, self.signs)

    def project(self, x: Tensor) -> Tensor:
        """The transpose of `restore`: `project(x) @ coded.T == x @ restore(coded).T`."""
        return rotate(x * self.gain, self.signs)

    def code(self, rows: Tensor) -> Tensor:
        """The coded rows for which `mean + restore(coded)` is `rows`."""
        return rotate((rows - self.mean) / self.gain, self.signs)
