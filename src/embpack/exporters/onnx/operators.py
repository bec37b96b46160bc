"""A packed table as ONNX Runtime's two block-quantized operators.

They know one scale and one whole zero point for each block, whose size is a power of two. Larger
groups repeat their scale when the file is loaded, and an offset or a half step is added after.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from embpack.exporters.composed import LoweredTable
from embpack.formats import Format
from embpack.formats.packing import from_bytes, pack_bits, unpack_scales
from embpack.tables import PackedTable

MATMUL_BLOCKS = (256, 128, 64, 32, 16)  # the sizes that MatMulNBits takes


def block_size(fmt: Format, multiplied: bool) -> int:
    if not multiplied and fmt.groups == 1:
        return max(16, 1 << (fmt.width - 1).bit_length())
    if not multiplied:
        return fmt.group_width & -fmt.group_width

    def loaded_bits(block: int) -> int:
        return -(-fmt.width // block) * (block * fmt.bits + 32)

    fitting = [size for size in MATMUL_BLOCKS if fmt.groups == 1 or fmt.group_width % size == 0]
    return min(fitting, key=loaded_bits)


def _microsoft(
    name: str, inputs: list[Tensor], shape: tuple[int, ...], **attributes: int
) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"com.microsoft::{name}",
        inputs,
        dict(attributes),
        dtype=torch.float32,
        shape=shape,
        version=1,
    )


class OnnxTable(LoweredTable):
    """Both operators read the one `codes` tensor, in the shape that `MatMulNBits` needs if used."""

    def __init__(self, table: PackedTable, *, multiplied: bool):
        super().__init__()
        fmt = self.format = table.format
        self.rows, self.multiplied = table.rows, multiplied
        self.block = block_size(fmt, multiplied)
        self.blocks = -(-fmt.width // self.block)
        codes = table.data[:, : fmt.code_bytes]
        if multiplied:
            spare = self.blocks * self.block * fmt.bits // 8 - fmt.code_bytes
            codes = pad(codes, (0, spare)).reshape(self.rows, self.blocks, -1)
        self.codes = nn.Buffer(codes.contiguous())
        self.scales = nn.Buffer(unpack_scales(table.data, fmt))
        tail = table.data[:, fmt.code_bytes + fmt.scale_bytes :]
        if fmt.grid == "offset":
            self.offsets = nn.Buffer(from_bytes(tail, fmt.scale_dtype))
        if fmt.grid == "zero_point":
            self.zero_points = nn.Buffer(self._per_block(tail).contiguous())
            self.packed_zero_points = nn.Buffer(pack_bits(self.zero_points, fmt.bits))

    def _per_block(self, per_group: Tensor) -> Tensor:
        if self.blocks == self.format.groups:
            return per_group
        repeats = -(-self.format.group_width // self.block)
        spread = per_group[:, :, None].expand(-1, -1, repeats).reshape(self.rows, -1)
        return spread if spread.shape[1] == self.blocks else spread[:, : self.blocks]

    def _zero_points(self, *, packed: bool) -> Tensor:
        """Always given, since the default differs between ONNX Runtime's CPU and CUDA kernels."""
        fmt = self.format
        if fmt.grid == "zero_point":
            return self.packed_zero_points if packed else self.zero_points[:, :, None]
        zero = 0 if fmt.grid == "offset" else 1 << (fmt.bits - 1)
        byte = sum(zero << shift for shift in range(0, 8, fmt.bits))
        shape = (-(-self.blocks * fmt.bits // 8),) if packed else (self.blocks, 1)
        return torch.full((self.rows, *shape), byte, dtype=torch.uint8)

    def _remainder(self) -> tuple[Tensor, float] | None:
        """What each group adds to its values, as a tensor `[rows, groups]` and its factor."""
        if self.format.grid == "centered":
            return self.scales, 0.5
        return (self.offsets, 1.0) if self.format.grid == "offset" else None

    def lookup(self, ids: Tensor) -> Tensor:
        fmt, count = self.format, ids.shape[0]
        scales = self._per_block(self.scales.float())
        scales = scales[:, :, None] if self.multiplied else scales
        rows = _microsoft(
            "GatherBlockQuantized",
            [self.codes, ids, scales, self._zero_points(packed=not self.multiplied)],
            (count, *self.codes.shape[1:-1], self.codes.shape[-1] * 8 // fmt.bits),
            bits=fmt.bits,
            block_size=self.block,
            gather_axis=0,
            quantize_axis=self.codes.dim() - 1,
        ).flatten(1)[:, : fmt.width]
        if (remainder := self._remainder()) is None:
            return rows
        added = remainder[0].index_select(0, ids).float() * remainder[1]
        spread = added[:, :, None].expand(-1, -1, fmt.group_width).flatten(1)
        return rows + spread[:, : fmt.width]

    def product_inputs(self) -> list[Tensor]:
        """The codes, scales and zero points of `MatMulNBits`."""
        return [self.codes, self._per_block(self.scales.float()), self._zero_points(packed=True)]

    def linear(self, x: Tensor) -> Tensor:
        fmt = self.format
        out = _microsoft(
            "MatMulNBits",
            [x, *self.product_inputs()],
            (*x.shape[:-1], self.rows),
            K=fmt.width,
            N=self.rows,
            bits=fmt.bits,
            block_size=self.block,
        )
        if (remainder := self._remainder()) is None:
            return out
        spare = fmt.groups * fmt.group_width - fmt.width
        groups = (pad(x, (0, spare)) if spare else x).unflatten(-1, (fmt.groups, fmt.group_width))
        return out + (groups.sum(-1) * remainder[1]) @ remainder[0].float().T
