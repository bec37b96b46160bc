"""Quantizers that look at each group alone: min/max, and a search for a better range."""

from torch import Tensor

from embpack.formats import Format
from embpack.kernels import cpu
from embpack.quantizers.survey import row_chunks


def encode_rows(
    weight: Tensor, fmt: Format, *, search: bool = True, signed_scales: bool = True
) -> Tensor:
    """The packed bytes of finite rows, on the CPU. Each row's bytes depend on that row alone."""
    data = cpu.empty_bytes(len(weight), fmt.row_bytes)
    for start, rows in row_chunks(weight):
        out = data[start : start + len(rows)]
        cpu.encode(rows, fmt, out, search=search, signed_scales=signed_scales)
    return data
