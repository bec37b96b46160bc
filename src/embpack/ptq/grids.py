"""Plain rounding onto a grid that is already chosen: by an observer, or by an earlier fit."""

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.packing import Parts, pack_rows, per_column
from embpack.nn.activations import grid_for
from embpack.ptq.specs import Spec
from embpack.quantizers.survey import row_chunks
from embpack.tables import PackedTable


def nearest_codes(values: Tensor, parts: Parts, fmt: Format) -> Tensor:
    """The codes that come closest to `values` under the scales and offsets of `parts`."""
    if parts.offsets is not None:
        values = values - per_column(parts.offsets, fmt)
    zero_points = parts.zero_points
    zero = fmt.implied_zero_point if zero_points is None else per_column(zero_points, fmt)
    steps = (values / per_column(parts.scales, fmt)).nan_to_num(0, 0, 0)
    return (steps + zero).round().clamp(0, fmt.max_code).to(torch.uint8)


def _observed_range(weight: Tensor, spec: Spec, fmt: Format) -> tuple[Tensor, Tensor]:
    """Each group's range, as two `[rows, groups]`."""
    ranges = []
    for group in weight.split(fmt.group_width, dim=1):
        observer = spec.new_observer()
        observer.observe(group.T)
        ranges.append(torch.stack([end.expand(len(weight)) for end in observer.bounds()]))
    least, most = torch.stack(ranges, dim=2).cpu()
    return least, most


def fit_observed(weight: Tensor, spec: Spec, fmt: Format) -> PackedTable:
    """Quantize on the range that the spec's observer gives each group, or the whole tensor."""
    symmetric = fmt.grid == "symmetric"
    scales, zeros = grid_for(*_observed_range(weight, spec, fmt), 0, fmt.max_code, symmetric)
    scales, zero_points = scales.to(fmt.scale_dtype), zeros.to(torch.uint8)
    pieces = []
    for start, rows in row_chunks(weight):
        span = slice(start, start + len(rows))
        parts = Parts(rows, scales[span], None, None if symmetric else zero_points[span])
        pieces.append(pack_rows(parts._replace(codes=nearest_codes(rows, parts, fmt)), fmt))
    return PackedTable(torch.cat(pieces).to(weight.device), fmt, dtype=weight.dtype)
