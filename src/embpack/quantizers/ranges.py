"""Quantizers that look at each group alone: min/max, and a search for a better range."""

from torch import Tensor

from embpack.formats import GRIDS, Format
from embpack.kernels import cpu
from embpack.quantizers.feedback import encode_alone
from embpack.quantizers.settings import Settings
from embpack.quantizers.survey import Peaks, row_chunks


def _encode(weight: Tensor, fmt: Format, search: bool, signed: bool) -> tuple[Tensor, Peaks]:
    data, peaks = cpu.empty_bytes(len(weight), fmt.row_bytes), Peaks()
    for start, rows in row_chunks(weight):
        out = data[start : start + len(rows)]
        if fmt.grid in GRIDS:
            largest = cpu.encode(rows, fmt, out, search=search, signed_scales=signed)
            peaks |= Peaks.of_rows(largest, start)
        else:
            peaks |= Peaks.of_rows(cpu.row_peaks(rows), start)
            encode_alone(rows, fmt, out, search=search)
    return data, peaks


def encode_rows(
    weight: Tensor, fmt: Format, *, search: bool = True, signed_scales: bool = True
) -> Tensor:
    """The packed bytes of rows, on the CPU. Each row's bytes depend on that row alone."""
    return _encode(weight, fmt, search, signed_scales)[0]


def fit_ranges(weight: Tensor, settings: Settings) -> tuple[Tensor, Format]:
    """The bytes and their format, in one pass unless the usual scale type proves too narrow."""
    options = settings.method != "minmax", settings.signed_scales
    usual = settings.packed_format(weight.shape[1])
    data, peaks = _encode(weight, usual, *options)
    fmt = settings.packed_format(weight.shape[1], peaks)
    return data if fmt == usual else _encode(weight, fmt, *options)[0], fmt
