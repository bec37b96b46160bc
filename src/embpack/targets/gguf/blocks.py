"""ggml's types: those that a size chooses among, and a table's bytes in their blocks."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.codebooks import to_vectors
from embpack.formats.packed import BLOCK, GGML_TYPES
from embpack.formats.packing import as_bytes, pack_bits
from embpack.formats.targets import Candidate, Rule, TargetFormats
from embpack.tables import PackedTable, Table
from embpack.targets.base import require_supported


def _input_block(fmt: Format) -> int:
    """llama.cpp rounds the input to Q8_K for a K type, and to Q8_0 or Q8_1 for the others."""
    return BLOCK if fmt.multiplier_bits else 32


FORMATS = TargetFormats(
    name="gguf",
    summary="4, 5 or 8 bits in whole groups of 32, or 2 to 6 bits on a nested or codebook grid "
    "where the width divides by 256, with float16 scales",
    rules=tuple(
        Rule(
            bits=(bits,),
            grids=(grid,),
            scale_dtypes=(torch.float16,),
            per_row=False,
            group_sizes=(size,),
        )
        for bits, size, grid in GGML_TYPES
    ),
    candidates=(
        Candidate(4, 32, "nonlinear"),  # IQ4_NL
        Candidate(5, 32),  # Q5_0
        Candidate(5, 32, "offset"),  # Q5_1
        Candidate(8, 32),  # Q8_0
        Candidate(2, 32, "codebook_even"),  # IQ2_XXS
        Candidate(2, 16, "codebook_even"),  # IQ2_XS
        Candidate(2, 16, "codebook"),  # IQ2_S
        Candidate(2, 16, "nested_offset"),  # Q2_K
        Candidate(3, 32, "codebook_even"),  # IQ3_XXS
        Candidate(3, 32, "codebook"),  # IQ3_S
        Candidate(3, 16, "nested"),  # Q3_K
        Candidate(4, 32, "nested_nonlinear"),  # IQ4_XS
        Candidate(4, 32, "nested_offset"),  # Q4_K
        Candidate(5, 32, "nested_offset"),  # Q5_K
        Candidate(6, 16, "nested"),  # Q6_K
    ),
    input_block=_input_block,
    usual_bits=5.35,
    packs_positions=True,
    stacks_experts=True,
)

_CHUNK_VALUES = 1 << 22


class Encoded(NamedTuple):
    data: Tensor  # uint8, with each row's bytes in the last dimension
    type: str  # a name in gguf.GGMLQuantizationType


def _woven(values: Tensor, bits: int, stride: int, shift: int = 0) -> Tensor:
    """`bits` of each value from `shift` up. Values that share a byte are `stride` apart."""
    fields = (values >> shift & (1 << bits) - 1).unflatten(1, (-1, 8 // bits, stride))
    return pack_bits(fields.transpose(2, 3).flatten(1), bits)


def _scales_and_offsets(multipliers: Tensor) -> Tensor:
    """Q4_K's and Q5_K's: four pairs whole, whose spare bits hold the tops of the other four."""
    whole, cut = (half.flatten(1) for half in multipliers.unflatten(1, (2, 2, 4)).unbind(2))
    return torch.cat([whole | cut >> 4 << 6, _woven(cut, 4, 4)], dim=1)


# The fields of each type's struct in ggml, from a block's codes, scale, offset and multipliers.
_FIELDS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], list[Tensor]]] = {
    "Q4_0": lambda q, d, o, m: [d, _woven(q, 4, 16)],
    "Q5_0": lambda q, d, o, m: [d, _woven(q, 1, 1, 4), _woven(q, 4, 16)],
    "Q8_0": lambda q, d, o, m: [d, q - 128],
    "Q4_1": lambda q, d, o, m: [d, o, _woven(q, 4, 16)],
    "Q5_1": lambda q, d, o, m: [d, o, _woven(q, 1, 1, 4), _woven(q, 4, 16)],
    "IQ4_NL": lambda q, d, o, m: [d, _woven(q, 4, 16)],
    "IQ4_XS": lambda q, d, o, m: [d, _woven(m, 2, 1, 4), _woven(m, 4, 1), _woven(q, 4, 16)],
    "Q2_K": lambda q, d, o, m: [_woven(m, 4, 16), _woven(q, 2, 32), d, o],
    "Q3_K": lambda q, d, o, m: [
        _woven(q, 1, 32, 2),
        _woven(q, 2, 32),
        _woven(m, 4, 8),
        _woven(m, 2, 4, 4),
        d,
    ],
    "Q4_K": lambda q, d, o, m: [d, o, _scales_and_offsets(m), _woven(q, 4, 32)],
    "Q5_K": lambda q, d, o, m: [
        d,
        o,
        _scales_and_offsets(m),
        _woven(q, 1, 32, 4),
        _woven(q, 4, 32),
    ],
    "Q6_K": lambda q, d, o, m: [_woven(q, 4, 64), _woven(q, 2, 32, 4), m - 128, d],
}


def _signs_and_scale(signs: Tensor, multipliers: Tensor) -> Tensor:
    """`[blocks, 8, 4]`: for each 32 columns, a word of 28 sign bits and then the multiplier."""
    words = pack_bits(signs.view(len(signs), 8, -1), 7)
    words[..., -1] |= multipliers << 4
    return words


def _iq2_xs(low: Tensor, high: Tensor, signs: Tensor, m: Tensor) -> list[Tensor]:
    return [torch.stack([low, high | signs << 1], dim=2), pack_bits(m, 4)]


# A codebook type's fields after the scale, from a block's indices in two parts, signs and
# multipliers.
_CODEBOOK_FIELDS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], list[Tensor]]] = {
    "IQ2_XXS": lambda lo, hi, s, m: [torch.cat([lo.view(-1, 8, 4), _signs_and_scale(s, m)], 2)],
    "IQ2_XS": _iq2_xs,
    "IQ2_S": lambda lo, hi, s, m: [lo, s, pack_bits(hi, 2), pack_bits(m, 4)],
    "IQ3_XXS": lambda lo, hi, s, m: [lo, _signs_and_scale(s, m)],
    "IQ3_S": lambda lo, hi, s, m: [lo, pack_bits(hi, 1), s, pack_bits(m, 4)],
}


def _encode_vectors(table: PackedTable, kind: str) -> Tensor:
    codes, scales, *_, multipliers = table.parts()
    indices, signs = to_vectors(codes, table.format)
    parts = indices & 255, indices >> 8, signs, cast(Tensor, multipliers)
    by_block = (part.to(torch.uint8).reshape(scales.numel(), -1) for part in parts)
    fields = [as_bytes(scales).view(-1, 2), *_CODEBOOK_FIELDS[kind](*by_block)]
    return torch.cat([field.flatten(1) for field in fields], dim=1).view(table.rows, -1)


def _encode_rows(table: PackedTable, kind: str) -> Tensor:
    fmt, (codes, scales, offsets, _, multipliers) = table.format, table.parts()
    offsets = scales if offsets is None else offsets
    if multipliers is None:
        multipliers = codes
    else:
        offsets = -offsets  # the K-quants subtract theirs
        by_block = multipliers.view(table.rows, -1, fmt.width // BLOCK, BLOCK // fmt.group_width)
        multipliers = by_block.transpose(1, 2)
    parts = codes, as_bytes(scales), as_bytes(offsets), multipliers
    fields = _FIELDS[kind](*(part.reshape(scales.numel(), -1) for part in parts))
    return torch.cat(fields, dim=1).view(table.rows, -1)


def type_of(name: str, table: Table) -> str:
    """Raises InputError if ggml has none for it."""
    require_supported(name, table, FORMATS)
    return GGML_TYPES[cast(PackedTable, table).format.layout].name


def encode_table(name: str, table: Table) -> Encoded:
    """The same number of bytes, in ggml's order."""
    kind, fmt = type_of(name, table), cast(PackedTable, table).format
    chunks = table.data.split(_CHUNK_VALUES // fmt.width)
    encode = _encode_vectors if fmt.codebook else _encode_rows
    return Encoded(torch.cat([encode(PackedTable(c, fmt), kind) for c in chunks]), kind)
