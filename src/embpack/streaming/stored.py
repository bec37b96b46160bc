"""A tensor that stays in its files, and is read a range of rows at a time."""

import mmap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from embpack.errors import InputError

_CHUNK_VALUES = 1 << 20  # small enough that a chunk and its copies stay in the cache


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A rectangle of a matrix, and where its values lie."""

    path: Path
    start: int  # the byte at which its first value lies
    rows: range
    columns: range
    strides: tuple[int, int]  # in values

    def extent(self, rows: int) -> int:
        """How many values lie from the first to the last of so many rows."""
        return (rows - 1) * self.strides[0] + (len(self.columns) - 1) * self.strides[1] + 1

    def view(self, rows: range, dtype: torch.dtype) -> Tensor:
        """Maps these rows alone, so that their pages leave the process with the result."""
        start = self.start + (rows.start - self.rows.start) * self.strides[0] * dtype.itemsize
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + self.extent(len(rows)) * dtype.itemsize
        with self.path.open("rb") as file:
            window = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - lead)
        with warnings.catch_warnings(action="ignore"):  # about writing, which nothing here does
            raw = torch.frombuffer(window, dtype=torch.uint8, offset=lead)
        values = (raw.clone() if start % dtype.itemsize else raw).view(dtype)
        return values.as_strided((len(rows), len(self.columns)), self.strides)


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """A matrix, or a vector taken as one column. A sharded checkpoint gives it many patches."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    patches: tuple[Patch, ...]

    def __post_init__(self) -> None:
        for patch in self.patches:
            end = patch.start + patch.extent(len(patch.rows)) * self.dtype.itemsize
            if end > (size := patch.path.stat().st_size):
                raise InputError(
                    f"{patch.path} is truncated: it has {size:,} bytes, and a tensor of shape "
                    f"{list(self.shape)} ends at byte {end:,}"
                )

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) == 2 else 1

    def read(self, rows: range) -> Tensor:
        """`[len(rows), width]`, in the stored type. The result may be a read-only mapping."""
        pieces = [
            (patch, shared)
            for patch in self.patches
            if (shared := range(max(rows.start, patch.rows.start), min(rows.stop, patch.rows.stop)))
        ]
        if len(pieces) == 1:
            return pieces[0][0].view(rows, self.dtype)
        out = torch.empty(len(rows), self.width, dtype=self.dtype)
        for patch, shared in pieces:
            target = out[shared.start - rows.start : shared.stop - rows.start]
            target[:, patch.columns.start : patch.columns.stop] = patch.view(shared, self.dtype)
        return out

    def chunks(self, rows: range) -> Iterator[range]:
        """Cuts `rows` into pieces that are small enough to work on."""
        return cut(rows, max(1, _CHUNK_VALUES // self.width))


def cut(rows: range, step: int) -> Iterator[range]:
    return (rows[start : start + step] for start in range(0, len(rows), step))


def in_one_piece(
    path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype, *, by_column: bool = False
) -> StoredTensor:
    rows, width = shape[0], shape[1] if len(shape) == 2 else 1
    strides = (1, rows) if by_column else (width, 1)
    patch = Patch(path=path, start=start, rows=range(rows), columns=range(width), strides=strides)
    return StoredTensor(shape=shape, dtype=dtype, patches=(patch,))
