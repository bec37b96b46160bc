"""The CUDA backend. What its programs do not cover goes to the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embpack.kernels import arguments, reference
from embpack.kernels.triton.launch import DeviceTable

# Beyond this, decoding chunks of rows for the device's own matrix product is the better way.
FEW_TOKENS = 8


def lookup(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    width = arguments.check_lookup(data, spec, ids, row_map, dtype)
    table = DeviceTable(data, spec)
    if not table.supported or ids.numel() == 0:
        return reference.lookup(data, spec, ids, row_map, dtype)
    with torch.cuda.device_of(data):
        rows = table.lookup(ids.contiguous().view(-1), row_map)
    return rows.to(dtype).view(*ids.shape, width)


def bag(
    data: Tensor,
    spec: str,
    ids: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    padding_idx: int,
    include_last_offset: bool,
    row_map: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    call = data, spec, ids, offsets, mode, weights, padding_idx, include_last_offset, row_map, dtype
    bags, _ = arguments.check_bag(*call)
    table = DeviceTable(data, spec)
    if not table.supported or mode == "max" or bags == 0:
        return reference.bag(*call, read=lookup)
    bounds = reference.bag_bounds(offsets, len(ids), include_last_offset)
    with torch.cuda.device_of(data):
        return table.pool(ids, bounds, mode, weights, padding_idx, row_map).to(dtype)


def many_bags(
    datas: Sequence[Tensor],
    specs: Sequence[str],
    modes: Sequence[str],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    batch, _ = arguments.check_many_bags(datas, specs, modes, ids, offsets, weights, dtype)
    tables = [DeviceTable(data, spec) for data, spec in zip(datas, specs, strict=True)]
    if "max" in modes or batch == 0 or not all(table.supported for table in tables):
        return reference.many_bags(datas, specs, modes, ids, offsets, weights, dtype, pool=bag)
    bounds = reference.bag_bounds(offsets, len(ids), True).unfold(0, batch + 1, batch)
    with torch.cuda.device_of(ids):
        pooled = [
            table.pool(ids, own, mode, weights if mode == "sum" else None, -1, None)
            for table, own, mode in zip(tables, bounds, modes, strict=True)
        ]
    return torch.cat(pooled, dim=1).to(dtype)


def linear(data: Tensor, spec: str, x: Tensor, bias: Tensor | None) -> Tensor:
    rows = arguments.check_linear(data, spec, x, bias)
    table = DeviceTable(data, spec)
    if not table.supported or not 0 < x.numel() <= FEW_TOKENS * table.width:
        return reference.linear(data, spec, x, bias, lookup)
    with torch.cuda.device_of(data):
        out = table.multiply(x.contiguous().view(-1, table.width))
    return (out if bias is None else out.add_(bias)).to(x.dtype).view(*x.shape[:-1], rows)
