"""The table whose rows all have one format, and its exchange with PyTorch's fused rows."""

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import Format, dtype_name
from embpack.formats.packing import Parts, pack_rows, unpack_rows
from embpack.formats.targets import FUSED_RULES
from embpack.tables.base import Table, require_tensor

FUSED_SCALE_DTYPES = {bits: rule.scale_dtypes[0] for rule in FUSED_RULES for bits in rule.bits}


class PackedTable(Table):
    """`data` is uint8 `[rows, format.row_bytes]`: each row's codes, then its scales and offsets."""

    format: Format

    @classmethod
    def from_parts(
        cls, parts: Parts, format: Format, *, dtype: torch.dtype = torch.float32
    ) -> "PackedTable":
        return cls(pack_rows(parts, format), format, dtype=dtype)

    def parts(self) -> Parts:
        """The codes, one a byte, with the scales and the stored offsets or zero points."""
        return unpack_rows(self.data, self.format)

    def to_fused(self) -> Tensor:
        """The bytes that PyTorch's rowwise operators read. They are this table's own, no copy."""
        fmt = self.format
        if any(rule.allows(fmt) for rule in FUSED_RULES):
            return self.data
        bits = fmt.bits if fmt.bits in FUSED_SCALE_DTYPES else 4
        if fmt.width * bits % 8:
            raise InputError(
                f"PyTorch's fused rows need codes that fill whole bytes, and width {fmt.width} at "
                f"{bits} bits does not: pad the width to a multiple of {8 // bits}, or use bits=8"
            )
        raise InputError(
            f"PyTorch's fused rows cannot hold {fmt}: quantize with bits={bits}, "
            f'group_size="row", grid="offset", scale_dtype={FUSED_SCALE_DTYPES[bits]}'
        )


def from_fused(rows: Tensor, *, bits: int) -> PackedTable:
    """Wrap the result of PyTorch's `embedding_bag_{byte,4bit,2bit}_prepack`, with no copy."""
    require_tensor("rows", rows)
    if bits not in tuple(FUSED_SCALE_DTYPES):
        raise InputError(f"PyTorch's fused rows have 8, 4 or 2 bits, got bits={bits!r}")
    scale_dtype = FUSED_SCALE_DTYPES[bits]
    tail = 2 * scale_dtype.itemsize
    if rows.dtype != torch.uint8 or rows.dim() != 2 or rows.shape[1] <= tail:
        raise InputError(
            f"fused {bits}-bit rows are 2-D uint8, with more than {tail} bytes a row; "
            f"got {dtype_name(rows.dtype)} {list(rows.shape)}"
        )
    width = (rows.shape[1] - tail) * 8 // bits
    fmt = Format(bits=bits, group_size="row", grid="offset", scale_dtype=scale_dtype, width=width)
    return PackedTable(rows, fmt)
