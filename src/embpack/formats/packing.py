"""Between a packed row's bytes and its codes, scales and offsets."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.formats.packed import Format


class Parts(NamedTuple):
    """Rows taken apart. `offsets` and `zero_points` exist only on the grids of those names."""

    codes: Tensor  # uint8 [rows, width]
    scales: Tensor  # [rows, groups], in the format's scale type
    offsets: Tensor | None = None  # as the scales
    zero_points: Tensor | None = None  # uint8 [rows, groups]


def as_bytes(values: Tensor) -> Tensor:
    """The bytes of `[..., n]` values, as uint8 `[..., n * itemsize]`."""
    flat = values.new_empty(values.numel()).copy_(values.reshape(-1)).view(torch.uint8)
    return flat.view(*values.shape[:-1], values.shape[-1] * values.itemsize)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_bytes`. It copies, since stored bytes are not aligned."""
    flat = data.new_empty(data.numel()).copy_(data.reshape(-1)).view(dtype)
    return flat.view(*data.shape[:-1], data.shape[-1] // dtype.itemsize)


def _regroup(fields: Tensor, bits: int, new_bits: int, count: int) -> Tensor:
    """Cut a stream of `bits`-wide fields, lowest first, into `count` of `new_bits` each."""
    word_bits = math.lcm(bits, new_bits)
    word_type = torch.uint8 if word_bits <= 8 else torch.int64
    per_word = word_bits // bits
    words = pad(fields, (0, -fields.shape[-1] % per_word)).to(word_type)
    word = words[..., 0::per_word]
    for index in range(1, per_word):
        word = word | (words[..., index::per_word] << (index * bits))
    cuts = [(word >> shift) & ((1 << new_bits) - 1) for shift in range(0, word_bits, new_bits)]
    return torch.stack(cuts, dim=-1).flatten(-2)[..., :count].to(torch.uint8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack the last dimension, lowest bits first. Spare bits of the last byte are zero."""
    return _regroup(codes, bits, 8, (codes.shape[-1] * bits + 7) // 8)


def unpack_bits(data: Tensor, bits: int, width: int) -> Tensor:
    return _regroup(data, 8, bits, width)


def pack_rows(parts: Parts, fmt: Format) -> Tensor:
    pieces = [pack_bits(parts.codes, fmt.bits), as_bytes(parts.scales.to(fmt.scale_dtype))]
    if parts.offsets is not None:
        pieces.append(as_bytes(parts.offsets.to(fmt.scale_dtype)))
    if parts.zero_points is not None:
        pieces.append(parts.zero_points.to(torch.uint8))
    data = torch.cat(pieces, dim=1)
    fmt.rows_of(data)
    return data


def unpack_scales(data: Tensor, fmt: Format) -> Tensor:
    return from_bytes(data[:, fmt.code_bytes : fmt.code_bytes + fmt.scale_bytes], fmt.scale_dtype)


def unpack_rows(data: Tensor, fmt: Format) -> Parts:
    tail = data[:, fmt.code_bytes + fmt.scale_bytes :]
    return Parts(
        unpack_bits(data[:, : fmt.code_bytes], fmt.bits, fmt.width),
        unpack_scales(data, fmt),
        from_bytes(tail, fmt.scale_dtype) if fmt.grid == "offset" else None,
        tail.clone() if fmt.grid == "zero_point" else None,
    )


def per_column(per_group: Tensor, fmt: Format) -> Tensor:
    """Spread `[rows, groups]` over `[rows, width]`, as float32."""
    return per_group.float().repeat_interleave(fmt.group_width, dim=1)[:, : fmt.width]


def decode(parts: Parts, fmt: Format) -> Tensor:
    """The float32 values that the parts stand for. This defines every grid."""
    zero = (
        fmt.implied_zero_point if parts.zero_points is None else per_column(parts.zero_points, fmt)
    )
    values = (parts.codes.float() - zero) * per_column(parts.scales, fmt)
    return values if parts.offsets is None else values + per_column(parts.offsets, fmt)
