"""A first look at a weight: is it a finite matrix, and how large and small are its rows?"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from embpack.errors import InputError, InputTypeError
from embpack.formats import Format, dtype_name
from embpack.kernels import cpu

CHUNK_VALUES = 1 << 22
# Below this a float16 scale keeps fewer than six significant bits.
_LEAST_HALF_SCALE = 2.0**-18


@dataclass(frozen=True)
class Peaks:
    """The least and greatest of the rows' largest magnitudes. Rows of zeros do not count."""

    least: float = math.inf
    greatest: float = 0.0

    @classmethod
    def of_rows(cls, largest: Tensor, first_row: int) -> "Peaks":
        """From each row's largest magnitude. Raises ValueError for the first that is not finite."""
        least, greatest = map(float, largest.aminmax())
        if not math.isfinite(greatest):
            row = first_row + int((~largest.isfinite()).nonzero()[0])
            raise InputError(f"row {row} of the weight holds NaN or infinity")
        return cls(least or float(largest.masked_fill(largest == 0, math.inf).min()), greatest)

    def __or__(self, other: "Peaks") -> "Peaks":
        return Peaks(min(self.least, other.least), max(self.greatest, other.greatest))

    def overflow(self, fmt: Format) -> bool:
        return self.greatest > torch.finfo(fmt.scale_dtype).max / 4

    def fit(self, fmt: Format) -> bool:
        """Whether the format's scale type serves every row at full precision."""
        step = self.least / 2 ** (7 if fmt.levels else fmt.bits - 1)
        underflow = fmt.scale_dtype == torch.float16 and step < _LEAST_HALF_SCALE
        return not (underflow or self.overflow(fmt))

    def require_no_overflow(self, fmt: Format) -> None:
        if self.overflow(fmt):
            raise InputError(
                f"values as large as {self.greatest:.3g} do not fit "
                f"{dtype_name(fmt.scale_dtype)} scales; use a wider scale_dtype or scale them down"
            )


@contextmanager
def without_autocast() -> Iterator[None]:
    """A caller's autocast would make the quantizers rotate and sum in bfloat16."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def check_matrix(weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise InputTypeError(f"the weight must be a tensor, got {type(weight).__name__}")
    if not weight.is_floating_point():
        raise InputTypeError(f"the weight must be floating-point, got {dtype_name(weight.dtype)}")
    if weight.dim() != 2 or weight.numel() == 0:
        raise InputError(f"the weight must be 2-D and not empty, got shape {list(weight.shape)}")
    if weight.is_meta:
        raise InputError("the weight is on the meta device and holds no values: load it first")


def row_chunks(weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first row, and its rows as contiguous float32 on the CPU."""
    step = max(1, CHUNK_VALUES // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = weight[start : start + step].detach().to("cpu", torch.float32)
        yield start, rows.resolve_neg().contiguous()


def survey(weight: Tensor, first_row: int = 0) -> Peaks:
    """Raises ValueError naming the first row, counted from `first_row`, that is not finite."""
    peaks = Peaks()
    for start, rows in row_chunks(weight):
        peaks |= Peaks.of_rows(cpu.row_peaks(rows), first_row + start)
    return peaks
