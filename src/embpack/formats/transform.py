"""The map between an adaptive table's coded rows and the rows that they stand for."""

import math
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Transform:
    """`row = mean + gain * unrotate(coded, signs) + (coded @ probes.T) @ directions`.

    The rotation makes every row look Gaussian, so that one scale serves it. The gain and the
    low-rank term restore columns and directions that were shrunk or stretched before coding.
    """

    mean: Tensor  # float32 [width], as are gain and signs
    gain: Tensor
    signs: Tensor
    probes: Tensor  # float32 [rank, width], as are the directions
    directions: Tensor

    @classmethod
    def from_vectors(cls, vectors: Tensor) -> "Transform":
        rank = (len(vectors) - 3) // 2
        return cls(vectors[0], vectors[1], vectors[2], vectors[3 : 3 + rank], vectors[3 + rank :])

    @property
    def rank(self) -> int:
        return len(self.probes)

    def vectors(self) -> Tensor:
        """Every field, stacked in the stored order."""
        return torch.vstack([self.mean, self.gain, self.signs, self.probes, self.directions])

    def restore(self, coded: Tensor) -> Tensor:
        """Rows from coded rows, without the mean. Linear, so it commutes with pooling."""
        return self.gain * unrotate(coded, self.signs) + coded @ self.probes.T @ self.directions

    def project(self, x: Tensor) -> Tensor:
        """The transpose of `restore`: `project(x) @ coded.T == x @ restore(coded).T`."""
        return rotate(x * self.gain, self.signs) + x @ self.directions.T @ self.probes

    def code(self, rows: Tensor) -> Tensor:
        """The coded rows for which `mean + restore(coded)` is `rows`."""
        coded = rotate((rows - self.mean) / self.gain, self.signs)
        # The Woodbury identity inverts the low-rank term with a rank-by-rank solve.
        directions = rotate(self.directions / self.gain, self.signs)
        core = torch.eye(self.rank, device=rows.device) + directions @ self.probes.T
        return coded - coded @ self.probes.T @ torch.linalg.solve(core, directions)
