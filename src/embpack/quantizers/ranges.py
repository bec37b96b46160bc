"""Quantizers that look at each group alone: min/max, and a search for a better range."""

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.packing import Parts, pack_rows, per_column
from embpack.quantizers.survey import row_chunks


def encode_rows(
    weight: Tensor, fmt: Format, *, search: bool = True, signed_scales: bool = True
) -> Tensor:
    """The packed bytes of finite rows, on the CPU. Each row's bytes depend on that row alone."""
    out = []
    for _, rows in row_chunks(weight):
        pad = fmt.groups * fmt.group_width - fmt.width
        g = torch.cat([rows, rows[:, -1:].expand(-1, pad)], 1).view(len(rows), fmt.groups, -1)
        low, high, offsets, zeros = g.amin(2), g.amax(2), None, None
        if fmt.grid == "offset":
            scales, offsets = (high - low) / fmt.max_code, low.to(fmt.scale_dtype)
        elif fmt.grid == "zero_point":
            scales = (high.clamp(min=0) - low.clamp(max=0)) / fmt.max_code
            zeros = (-low.clamp(max=0) / scales).nan_to_num().round()
        elif fmt.grid == "symmetric" and signed_scales:
            scales = torch.where(high > -low, high, low) / -fmt.implied_zero_point
        else:
            scales = torch.maximum(high, -low) / (fmt.max_code / 2)
        scales = scales.to(fmt.scale_dtype)
        shifted = rows if offsets is None else rows - per_column(offsets, fmt)
        zero = fmt.implied_zero_point if zeros is None else per_column(zeros, fmt)
        codes = ((shifted / per_column(scales, fmt)).nan_to_num() + zero).round()
        codes = codes.clamp(0, fmt.max_code).to(torch.uint8)
        out.append(pack_rows(Parts(codes, scales, offsets, zeros), fmt))
    return torch.cat(out)
