"""Round to nearest (RTN): each weight takes the closest level of its group's grid.

    code = clamp(round((w - offset) / scale), 0, 2**bits - 1)

This is the affine scheme of Jacob et al., 2018. The grid covers the group's minimum and maximum,
or is the result of the clipping search. It needs no calibration.
"""

import torch
from torch import Tensor

from embpack.formats import GRIDS, Format
from embpack.formats.packing import Parts, pack_rows, per_column
from embpack.kernels import cpu
from embpack.quantizers.grids import GridSearch, by_group
from embpack.quantizers.settings import Settings
from embpack.quantizers.survey import CHUNK_VALUES, Peaks, row_chunks


def _encode_ggml(rows: Tensor, fmt: Format, out: Tensor, *, search: bool) -> None:
    """For llama.cpp's grids, which the native encoder does not have."""
    grids = GridSearch(fmt, rows.device, search=search)
    step = max(1, CHUNK_VALUES // 16 // fmt.width)  # the candidates then stay in cache
    for chunk, data in zip(rows.split(step), out.split(step), strict=True):
        nesting = grids.nesting(chunk)
        best = grids.round(by_group(chunk, fmt), nesting, slice(None))
        codes, *grid = (each.unflatten(0, (fmt.groups, -1)) for each in best[:3])
        data.copy_(pack_rows(nesting.parts(codes.transpose(0, 1).flatten(1), *grid), fmt))


def _encode(weight: Tensor, fmt: Format, search: bool, signed: bool) -> tuple[Tensor, Peaks]:
    data, peaks = cpu.empty_bytes(len(weight), fmt.row_bytes), Peaks()
    for start, rows in row_chunks(weight):
        out = data[start : start + len(rows)]
        if fmt.grid in GRIDS:
            largest = cpu.encode(rows, fmt, out, search=search, signed_scales=signed)
            peaks |= Peaks.of_rows(largest, start)
        else:
            peaks |= Peaks.of_rows(cpu.row_peaks(rows), start)
            _encode_ggml(rows, fmt, out, search=search)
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


def nearest_codes(values: Tensor, parts: Parts, fmt: Format) -> Tensor:
    """The codes that come closest to `values` under the scales and offsets of `parts`."""
    if parts.offsets is not None:
        values = values - per_column(parts.offsets, fmt)
    zero_points = parts.zero_points
    zero = fmt.implied_zero_point if zero_points is None else per_column(zero_points, fmt)
    steps = (values / per_column(parts.scales, fmt)).nan_to_num(0, 0, 0)
    return (steps + zero).round().clamp(0, fmt.max_code).to(torch.uint8)
