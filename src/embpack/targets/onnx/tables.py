"""A packed table in an ONNX graph: its blocks, and each way to look it up or multiply by it.

A lookup takes int64 `[n]` to float32 `[n, width]`, and a product `[..., width]` to `[..., rows]`.
ONNX Runtime's block operators know one scale and one whole zero point for each block, whose size is
a power of two. A larger group repeats its scale, and an offset or a half step is added after.
"""

import hashlib
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.formats import AdaptiveFormat, AnyFormat, Format
from embpack.formats.packing import from_bytes, pack_bits, unpack_bits, unpack_scales
from embpack.formats.targets import Candidate, Role, Rule, TargetFormats
from embpack.tables import PackedTable
from embpack.targets.onnx.nodes import INT8, INT32, UINT8, Nodes

MATMUL_BLOCKS = (256, 128, 64, 32, 16)  # the sizes that MatMulNBits takes

INT8_ACTIVATIONS = 4  # MatMulNBits's accuracy level: each block of its input is rounded to 8 bits
_LEAST_PEAK = 1e-20  # a token may be all zeros
BLOCK_RULE = Rule(bits=(2, 4, 8), group_sizes=range(16, 2**24, 16), ragged=True, whole_bytes=False)


def _file_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    """An adaptive table's row has an int32 place, and an integer product's a float32 step."""
    if isinstance(fmt, AdaptiveFormat):
        return fmt.nbytes + 4 * rows + 10 * fmt.width  # its transform is widened to float32
    return fmt.bytes_for(rows) + 4 * rows * (fmt.groups == 1)


FORMATS = TargetFormats(
    name="onnx",
    summary="2, 4 or 8 bits, per row or in groups of a multiple of 16; "
    "or adaptive tiers 2, 4 and 8",
    rules=(BLOCK_RULE,),
    tiers=(2, 4, 8),
    candidates=(*(Candidate(4, n) for n in (32, 64, 128)), Candidate(8, "row"), Candidate(8, 32)),
    adaptive_roles=("lookup",),
    encoder_candidate=Candidate(8, "row"),
    table_bytes=_file_bytes,
    input_block=attrgetter("group_width"),
)


def block_size(fmt: Format, multiplied: bool) -> int:
    if not multiplied and fmt.groups == 1:
        return max(16, 1 << (fmt.width - 1).bit_length())
    if not multiplied:
        return fmt.group_width & -fmt.group_width

    def loaded_bits(block: int) -> int:
        return -(-fmt.width // block) * (block * fmt.bits + 32)

    fitting = [size for size in MATMUL_BLOCKS if fmt.groups == 1 or fmt.group_width % size == 0]
    return min(fitting, key=loaded_bits)


class Blocks:
    """If `multiplied`, the codes have the shape that `MatMulNBits` needs. Lookups share them."""

    def __init__(self, table: PackedTable, *, multiplied: bool):
        fmt = self.format = table.format
        self.table, self.rows, self.multiplied = table, table.rows, multiplied
        self.block = block_size(fmt, multiplied)
        self.blocks = -(-fmt.width // self.block)
        self.row_bytes = self.blocks * self.block * fmt.bits // 8 if multiplied else fmt.code_bytes
        self.scales = unpack_scales(table.data, fmt)
        self._tail = table.data[:, fmt.code_bytes + fmt.scale_bytes :]

    @cached_property
    def codes(self) -> Tensor:
        codes = self.table.data[:, : self.format.code_bytes]
        codes = pad(codes, (0, self.row_bytes - self.format.code_bytes)).contiguous()
        return codes.reshape(self.rows, self.blocks, -1) if self.multiplied else codes

    @cached_property
    def offsets(self) -> Tensor:
        return from_bytes(self._tail, self.format.scale_dtype)

    @property
    def group_of_each_block(self) -> Tensor:
        return torch.arange(self.blocks) // -(-self.format.group_width // self.block)

    @cached_property
    def zero_points(self) -> Tensor:
        """uint8 `[rows, groups]`."""
        if self.format.grid == "zero_point":
            return self._tail
        zero = 0 if self.format.grid == "offset" else 1 << (self.format.bits - 1)
        return torch.tensor(zero, dtype=torch.uint8).expand_as(self.scales)

    @property
    def remainder(self) -> tuple[str, float] | None:
        """What each group adds beyond its whole zero point: an attribute's name, and a factor."""
        return {"centered": ("scales", 0.5), "offset": ("offsets", 1.0)}.get(self.format.grid)

    def product_inputs(self) -> list[Tensor]:
        """The codes, scales and zero points of `MatMulNBits`."""
        groups = self.group_of_each_block
        zero_points = pack_bits(self.zero_points[:, groups], self.format.bits)
        return [self.codes, self.scales.float()[:, groups], zero_points]


class StoredBlocks(Blocks):
    """The same as values of a graph. What follows from the stored tensors is made on loading."""

    def __init__(self, nodes: Nodes, name: str, table: PackedTable, *, multiplied: bool):
        super().__init__(table, multiplied=multiplied)
        self.nodes, self.name = nodes, name

    def stored(self, part: str, values: Any = None) -> Any:
        """The initializer for the attribute `part`, or for `values`."""
        values = getattr(self, part) if values is None else values
        return self.nodes.stored(f"{self.name}.{part}", values)

    def block_scales(self) -> Any:
        """float32 `[rows, blocks]`."""
        scales = self.nodes.floats(self.stored("scales"))
        if self.blocks == self.format.groups:
            return scales
        return self.nodes("Gather", scales, self.stored("group_of_each_block"), axis=1)

    def block_zero_points(self, *shape: int) -> Any:
        """Packed like the codes, as `[rows, *shape]`."""
        fmt = self.format
        if fmt.grid == "zero_point":
            packed = pack_bits(self.zero_points[:, self.group_of_each_block], fmt.bits)
            return self.stored(f"zero_points_{len(shape)}d", packed.reshape(self.rows, *shape))
        byte = pack_bits(self.zero_points[0, :1].repeat(8 // fmt.bits), fmt.bits)
        return self.nodes("Expand", self.stored("zero_point", byte), [self.rows, *shape])


def _rows(table: StoredBlocks, stored: Any, ids: Any) -> Any:
    return stored if ids is None else table.nodes("Gather", stored, ids)


def _of_groups(table: StoredBlocks, stored: Any, ids: Any) -> Any:
    """float32 `[n, groups, 1]`."""
    if stored.dtype.is_floating_point():  # widened on loading, since WebGPU may have no float16
        return table.nodes("Unsqueeze", _rows(table, table.nodes.floats(stored), ids), [2])
    return table.nodes("Unsqueeze", table.nodes.floats(_rows(table, stored, ids)), [2])


def _in_groups(table: StoredBlocks, values: Any, width: int) -> Any:
    op, fmt = table.nodes, table.format
    if width != fmt.groups * fmt.group_width:
        values = op.resized(op("Reshape", values, [-1, width]), width, fmt.groups * fmt.group_width)
    return op("Reshape", values, [-1, fmt.groups, fmt.group_width])


def _as_rows(table: StoredBlocks, groups: Any) -> Any:
    op, fmt = table.nodes, table.format
    padded = fmt.groups * fmt.group_width
    return op.resized(op("Reshape", groups, [-1, padded]), padded, fmt.width)


def standard_lookup(table: StoredBlocks, ids: Any) -> Any:
    """Gathers the rows' bytes, and each byte gathers its values. With None, decodes every row."""
    op, fmt = table.nodes, table.format
    packed, zero = _rows(table, table.stored("codes"), ids), fmt.implied_zero_point
    if fmt.bits == 8:
        steps = op("Sub", op.floats(packed), zero)
    else:
        codes = unpack_bits(torch.arange(256).byte()[:, None], fmt.bits, 8 // fmt.bits)
        values = op.stored(f"byte_values_{fmt.bits}_{zero}", codes - zero)
        steps = op("Gather", values, op("Cast", packed, to=INT32))
    groups = _in_groups(table, steps, table.row_bytes * 8 // fmt.bits)
    if fmt.grid == "zero_point":
        groups = op("Sub", groups, _of_groups(table, table.stored("zero_points"), ids))
    groups = op("Mul", groups, _of_groups(table, table.stored("scales"), ids))
    if fmt.grid == "offset":
        groups = op("Add", groups, _of_groups(table, table.stored("offsets"), ids))
    return _as_rows(table, groups)


def runtime_lookup(table: StoredBlocks, ids: Any) -> Any:
    """ONNX Runtime's own operator. Its default zero point differs between the CPU and CUDA."""
    op, fmt = table.nodes, table.format
    if not table.multiplied:
        grids = table.block_scales(), table.block_zero_points(-(-table.blocks * fmt.bits // 8))
    elif fmt.grid == "zero_point":
        # In three dimensions, releases 1.23 to 1.26 misread zero points that differ, and go on.
        return standard_lookup(table, ids)
    else:
        grids = op("Unsqueeze", table.block_scales(), [2]), table.block_zero_points(table.blocks, 1)
    values = op(
        "com.microsoft::GatherBlockQuantized",
        table.stored("codes"),
        ids,
        *grids,
        bits=fmt.bits,
        block_size=table.block,
        gather_axis=0,
        quantize_axis=table.codes.dim() - 1,
    )
    groups = _in_groups(table, values, table.row_bytes * 8 // fmt.bits)
    if table.remainder:
        part, factor = table.remainder
        groups = op("Add", groups, op("Mul", _of_groups(table, table.stored(part), ids), factor))
    return _as_rows(table, groups)


def _with_remainder(table: StoredBlocks, x: Any, product: Any) -> Any:
    op, fmt = table.nodes, table.format
    if table.remainder is None:
        return product
    (part, factor), leading = table.remainder, op("Shape", x, end=-1)
    shape = op("Concat", leading, [fmt.groups, fmt.group_width], axis=0)
    groups = op("Reshape", op.resized(x, fmt.width, fmt.groups * fmt.group_width), shape)
    sums = op("Mul", op("ReduceSum", groups, [-1], keepdims=0), factor)
    return op("Add", product, op("MatMul", sums, op("Transpose", op.floats(table.stored(part)))))


def block_product(table: StoredBlocks, x: Any, *, accuracy_level: int = 0) -> Any:
    """ONNX Runtime's own operator, whose zero point is the middle code unless it is given."""
    fmt, inputs = table.format, [x, table.stored("codes"), table.block_scales()]
    if fmt.grid in ("zero_point", "offset"):
        inputs.append(table.block_zero_points(-(-table.blocks * fmt.bits // 8)))
    product = table.nodes(
        "com.microsoft::MatMulNBits",
        *inputs,
        K=fmt.width,
        N=table.rows,
        bits=fmt.bits,
        block_size=table.block,
        accuracy_level=accuracy_level,
    )
    return _with_remainder(table, x, product)


def standard_product(table: StoredBlocks, x: Any) -> Any:
    """`DequantizeLinear` and `MatMul`. ONNX Runtime keeps the codes, and may fuse the two."""
    op, fmt = table.nodes, table.format
    bits, is_signed = max(fmt.bits, 4), fmt.grid in ("symmetric", "centered")

    def columns(part: str, codes: Tensor) -> Any:
        dtype = op.ir.DataType[f"{'' if is_signed else 'U'}INT{bits}"]
        if bits == 8:
            return table.stored(part, codes.T.contiguous().numpy().view(dtype.numpy()))
        packed = pack_bits(codes.T.flatten() & 15, 4).numpy()
        return table.stored(part, op.ir.PackedTensor(packed, dtype, shape=codes.T.shape))

    codes = unpack_bits(table.codes.flatten(1), fmt.bits, fmt.width)
    inputs = [
        columns("columns", codes - table.zero_points[:, :1] if is_signed else codes),
        op("Transpose", table.block_scales()),
    ]
    if fmt.grid == "zero_point":
        inputs.append(columns("column_zeros", table.zero_points[:, table.group_of_each_block]))
    weight = op("DequantizeLinear", *inputs, axis=0, block_size=table.block)
    return _with_remainder(table, x, op("MatMul", x, weight))


def integer_steps(weight: Tensor) -> Tensor:
    """For each row, the finest int8 step with which no CPU overflows.

    x86 without VNNI adds each two neighbouring products in 16 bits, and saturates. With
    activations of up to 255, two neighbouring weights must sum to 128 at most.
    """
    pairs = pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    peaks = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1))
    return (peaks / 127).clamp(min=torch.finfo(torch.float32).tiny)


def smoothing_factors(op: Nodes, smoothing: Tensor) -> Any:
    """Named by their values, so that layers with one input round it once."""
    digest = hashlib.blake2s(smoothing.numpy().tobytes(), digest_size=8).hexdigest()
    return op.floats(op.stored(f"smoothing_{digest}", smoothing))


def _integer_weights(table: StoredBlocks, smoothing: Tensor | None) -> tuple[Any, Any]:
    """int8 `[width, rows]`, and each row's step.

    A table of fewer bits stays so in the file, and is widened once, when that is loaded.
    """
    op, weight = table.nodes, table.table.dequantize().float()
    weight = weight if smoothing is None else weight / smoothing
    steps = integer_steps(weight)
    stored_steps = table.stored("steps", steps)
    if table.format.bits == 8:
        integers = (weight / steps[:, None]).round().to(torch.int8)
        return table.stored("integers", integers.T), stored_steps
    decoded = standard_lookup(table, None)
    if smoothing is not None:
        decoded = op("Div", decoded, smoothing_factors(op, smoothing))
    scaled = op("Div", decoded, op("Unsqueeze", stored_steps, [1]))
    return op("Transpose", op("Cast", op("Round", scaled), to=INT8)), stored_steps


def integer_product(table: StoredBlocks, x: Any, *, smoothing: Tensor | None = None) -> Any:
    """int8 weights times uint8 activations: the fastest product on CPUs and in browsers.

    Each token is divided by its own peak, so no result depends on the rest of the batch, as it
    would with `DynamicQuantizeLinear`. `x` is already multiplied by `smoothing`.

    On a CPU, ONNX Runtime fuses the two `DequantizeLinear` and the `MatMul` into its integer
    product. WebGPU has none, and runs them as they are. It has no `QuantizeLinear` either.
    """
    op, (weights, steps) = table.nodes, _integer_weights(table, smoothing)
    lowest, highest = op("ReduceMin", x, [-1]), op("ReduceMax", x, [-1])  # quicker than `Abs`
    peaks = op("Max", highest, op("Neg", lowest), _LEAST_PEAK)
    scaled = op("Mul", x, op("Div", 127.0, peaks))
    codes = op("Cast", op("Add", scaled, 128.5), to=UINT8)  # which rounds down
    middle = op.stored("middle_code", np.array(128, np.uint8))
    rounded = op("DequantizeLinear", codes, 1 / 127, middle)
    product = op("MatMul", rounded, op("DequantizeLinear", weights, steps, axis=1))
    return op("Mul", product, peaks)


def in_two_parts(table: StoredBlocks, x: Any, block: int, product: Callable[[Any], Any]) -> Any:
    """For a product that rounds its input to 8 bits, which are too few around a huge channel.

    It is given the input rounded by `block`, and the rest. That holds about 16 bits there.
    A float product would decode an 8-bit table on every call, and a portable graph has none.
    """
    op, width = table.nodes, table.format.width
    padded = width + -width % block
    wide = op.resized(x, width, padded)
    blocks = op("Reshape", wide, [-1, block])
    steps = op("Div", op("Max", op("ReduceMax", op("Abs", blocks), [-1]), _LEAST_PEAK), 127.0)
    codes = op("Floor", op("Add", op("Div", blocks, steps), 0.5))  # WebGPU has no `Round`
    rounded = op("Mul", codes, steps)
    whole = op.resized(op("Reshape", rounded, op("Shape", wide), allowzero=1), padded, width)
    parts = (op("Unsqueeze", part, [0]) for part in (whole, op("Sub", x, whole)))
    return op("ReduceSum", product(op("Concat", *parts, axis=0)), [0], keepdims=0)
