"""Between a packed row's bytes and its codes, scales and offsets."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.formats.codebooks import CodedVectors, from_vectors, picked, to_vectors
from embpack.formats.packed import BLOCK, LEVELS, VECTOR, Format


class Parts(NamedTuple):
    """Unpacked rows. The last three exist only on the grids that store them."""

    codes: Tensor  # uint8 [rows, width]
    scales: Tensor  # [rows, groups or nested blocks], in the format's scale type
    offsets: Tensor | None = None  # as the scales
    zero_points: Tensor | None = None  # uint8 [rows, groups]
    multipliers: Tensor | None = None  # uint8 [rows, groups]: the scales', then the offsets'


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


def _pack_codes(codes: Tensor, fmt: Format) -> Tensor:
    """A codebook's are the low bytes of its indices, then their other bits, then the signs."""
    if fmt.codebook is None:
        return pack_bits(codes, fmt.bits)
    (indices, signs), high_bits = to_vectors(codes, fmt), fmt.codebook.index_bits - 8
    high = [pack_bits(indices >> 8, high_bits)] if high_bits else []
    return torch.cat([(indices & 255).to(torch.uint8), *high, pack_bits(signs, fmt.sign_bits)], 1)


def _unpack_codes(data: Tensor, fmt: Format) -> Tensor:
    if fmt.codebook is None:
        return unpack_bits(data, fmt.bits, fmt.width)
    count, high_bits = fmt.width // fmt.codebook.columns, fmt.codebook.index_bits - 8
    low, high, signs = data.tensor_split([count, count + count * high_bits // 8], dim=1)
    indices = low.int() | unpack_bits(high, high_bits, count).int() << 8 if high_bits else low.int()
    signs = unpack_bits(signs, fmt.sign_bits, fmt.width // VECTOR)
    return from_vectors(CodedVectors(indices, signs), fmt)


def pack_rows(parts: Parts, fmt: Format) -> Tensor:
    pieces = [_pack_codes(parts.codes, fmt), as_bytes(parts.scales.to(fmt.scale_dtype))]
    if parts.offsets is not None:
        pieces.append(as_bytes(parts.offsets.to(fmt.scale_dtype)))
    if parts.zero_points is not None:
        pieces.append(parts.zero_points.to(torch.uint8))
    if parts.multipliers is not None:
        pieces.append(pack_bits(parts.multipliers, fmt.multiplier_bits))
    data = torch.cat(pieces, dim=1)
    fmt.rows_of(data)
    return data


def unpack_scales(data: Tensor, fmt: Format) -> Tensor:
    return from_bytes(data[:, fmt.code_bytes : fmt.code_bytes + fmt.scale_bytes], fmt.scale_dtype)


def _with_packed_codes(data: Tensor, fmt: Format) -> Parts:
    tail, offsets = data[:, fmt.code_bytes + fmt.scale_bytes :], None
    if fmt.has_offsets:
        offsets = from_bytes(tail[:, : fmt.scale_bytes], fmt.scale_dtype)
        tail = tail[:, fmt.scale_bytes :]
    bits = fmt.multiplier_bits
    return Parts(
        data[:, : fmt.code_bytes],
        unpack_scales(data, fmt),
        offsets,
        tail.clone() if fmt.grid == "zero_point" else None,
        unpack_bits(tail, bits, fmt.groups * (1 + fmt.has_offsets)) if bits else None,
    )


def unpack_rows(data: Tensor, fmt: Format) -> Parts:
    parts = _with_packed_codes(data, fmt)
    return parts._replace(codes=_unpack_codes(parts.codes, fmt))


def _unnested(parts: Parts, fmt: Format) -> Parts:
    """With each group's own scale and offset, which float32 holds exactly."""
    if parts.multipliers is None:
        return parts
    factors = (parts.multipliers.float() - fmt.multiplier_zero).split(fmt.groups, dim=1)
    scales, *offsets = (
        shared.float().repeat_interleave(BLOCK // fmt.group_width, dim=1) * own
        for shared, own in zip((parts.scales, parts.offsets), factors, strict=False)
        if shared is not None
    )
    return Parts(parts.codes, scales, *offsets)


def widen(data: Tensor, fmt: Format) -> tuple[Tensor, Format]:
    """Rows on one of llama.cpp's grids as the same values on an even grid, in more bytes."""
    codes, scales, offsets, *_ = _unnested(_with_packed_codes(data, fmt), fmt)
    if fmt.is_nonlinear:  # the levels are 8-bit codes, and one byte picks two of them
        levels = (torch.tensor(LEVELS, device=data.device) + 128).to(torch.uint8)
        codes = picked(torch.cartesian_prod(levels, levels).flip(1), codes)
    elif fmt.levels:  # a codebook's are whole quarters
        levels = (4 * torch.tensor(fmt.levels, device=data.device) + 128).to(torch.uint8)
        codes, scales = picked(levels[:, None], _unpack_codes(codes, fmt)), scales / 4
    wide = replace(
        fmt,
        bits=8 if fmt.levels else fmt.bits,
        grid="offset" if fmt.has_offsets else "symmetric",
        scale_dtype=scales.dtype,
    )
    floats = [as_bytes(each) for each in (scales, offsets) if each is not None]
    return torch.cat([codes, *floats], dim=1), wide


def per_column(per_group: Tensor, fmt: Format) -> Tensor:
    """Spread `[rows, groups]` over `[rows, width]`, as float32."""
    return per_group.float().repeat_interleave(fmt.group_width, dim=1)[:, : fmt.width]


def decode(parts: Parts, fmt: Format) -> Tensor:
    """The float32 values that the parts stand for. This defines every grid."""
    parts = _unnested(parts, fmt)
    levels = parts.codes
    if fmt.levels:
        levels = torch.tensor(fmt.levels, device=levels.device)[levels.int()]
    zero = (
        fmt.implied_zero_point if parts.zero_points is None else per_column(parts.zero_points, fmt)
    )
    values = (levels.float() - zero) * per_column(parts.scales, fmt)
    return values if parts.offsets is None else values + per_column(parts.offsets, fmt)
