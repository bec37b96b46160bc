"""Packed tables in ExecuTorch: lookups on its embedding operators, and products on XNNPACK."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.nn.functional import linear

from embpack.exporters.executorch import OPERATORS, check_embedding_call
from embpack.formats import AdaptiveFormat, AnyFormat, Format
from embpack.formats.packing import pack_bits
from embpack.formats.targets import Candidate, Role, Rule, TargetFormats
from embpack.nn import QuantizedLinear
from embpack.nn.activations import quantize_per_token
from embpack.tables import PackedTable
from embpack.targets.lowering import (
    LINEAR,
    PER_TOKEN,
    GraphTable,
    LoweredTable,
    as_affine,
    find_tables,
    inline_quantizers,
    lower,
)

XNNPACK_BLOCK = 32
# Values decoded at a time, so that the float table never exists.
DECODED_VALUES = 1 << 21

_XNNPACK_ROUNDING = (-128, 127, False)  # its activations' lowest and highest code; not symmetric


def _file_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    """XNNPACK keeps its own copy of a tied table, and scales and zero points may be float32."""
    copies = 1 + (role == "tied")
    if isinstance(fmt, AdaptiveFormat):
        return (fmt.nbytes + 12 * rows + 10 * fmt.width) * copies
    widened = 4 * rows if fmt.groups == 1 or fmt.grid != "symmetric" else 0
    return (fmt.bytes_for(rows) + widened * fmt.groups) * copies


FORMATS = TargetFormats(
    name="executorch",
    summary="2, 4 or 8 bits, per row or in groups that divide the width; "
    "or adaptive tiers 2, 4 and 8",
    rules=(Rule(bits=(2, 4, 8), group_sizes=range(1, 2**24)),),
    tiers=(2, 4, 8),
    signed_scales=False,
    # XNNPACK multiplies 4 bits in groups of a multiple of 32, and 8 bits per row.
    candidates=(
        Candidate(4, 32),
        # A tied table's bytes count twice, so a size would choose these, at a great loss.
        *(Candidate(4, n, roles=("lookup", "head", "layer")) for n in (64, 128, "row")),
        Candidate(8, "row"),
    ),
    adaptive_roles=("lookup",),
    table_bytes=_file_bytes,
)


def signed_codes(codes: Tensor, bits: int) -> Tensor:
    """Codes as int8, counted from the middle of their range."""
    return (codes - (1 << (bits - 1))).view(torch.int8)  # uint8 wraps into two's complement


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Signed bytes at 8 bits; the first code in the high nibble at 4, in the low bits at 2."""
    if bits == 4:
        return codes[:, 0::2] << 4 | codes[:, 1::2]
    return signed_codes(codes, 8) if bits == 8 else pack_bits(codes, 2)


class Embedding(nn.Module):
    """Looks rows up as float32."""

    weight: Tensor
    scales: Tensor
    zero_points: Tensor | None
    one_zero: Tensor

    def __init__(self, table: PackedTable) -> None:
        super().__init__()
        self.bits = table.format.bits
        self.middle = 1 << (self.bits - 1)
        if table.format.grid == "symmetric":
            parts = table.parts()
            codes, scales, zero_points = parts.codes, parts.scales, None
        else:  # the kernels want zero points, and so scales, in the output's type
            codes, scales, zero_points = as_affine(table)
            zero_points = (zero_points - self.middle).squeeze(1)
        self.register_buffer("weight", pack_codes(codes, self.bits))
        self.register_buffer("scales", scales.squeeze(1))
        self.register_buffer("zero_points", zero_points)
        self.register_buffer("one_zero", torch.zeros(1, dtype=torch.long))

    def forward(self, ids: Tensor) -> Tensor:
        table, ids = (self.weight, self.scales, self.zero_points), ids.long()
        check_embedding_call(*table, ids, bits=self.bits, dtype=torch.float32)
        # The kernels read past the table or abort on an id out of range. `index_select` fails the
        # call instead, and is given an index other than 0 for just those ids.
        ids = ids + self.one_zero.index_select(0, ids - ids.clamp(0, len(self.weight) - 1))
        # Without `.dtype`, the kernel reads the scales as if they had the output's type.
        operator = getattr(torch.ops.quantized_decomposed, OPERATORS[self.bits]).dtype
        return operator(*table, -self.middle, self.middle - 1, ids, dtype=torch.float32)


def suits_xnnpack(fmt: Format) -> bool:
    return fmt.groups == 1 or (fmt.bits <= 4 and fmt.group_width % XNNPACK_BLOCK == 0)


def _round_per_token(x: Tensor) -> Tensor:
    """The pattern that XNNPACK fuses into the next Linear as its dynamic 8-bit input."""
    ops = torch.ops.quantized_decomposed
    scale, zero_point = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    grid = (scale, zero_point, -128, 127, torch.int8)
    return ops.dequantize_per_token(ops.quantize_per_token(x, *grid), *grid, torch.float32)


def split_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """A step for each token, and `[whole, rest]` with `x == step * (whole + rest)`.

    Each token's whole numbers span exactly 255, so 8-bit rounding leaves them as they are. Only
    the rest, which is under one step, is rounded: together they hold about 16 bits.
    """
    low = x.amin(-1, keepdim=True).clamp(max=0)
    span = x.amax(-1, keepdim=True).clamp(min=0) - low
    step = (span / 255).clamp(min=torch.finfo(torch.float32).tiny)
    whole = ((x - low) / step).round() + (low / step).round()
    return step, torch.stack([whole, x / step - whole])


class XnnpackLinear(nn.Module):
    """XNNPACK multiplies by symmetric 4 or 8-bit weights; other grids add a term for each group.

    With `rounds_input`, the model itself wants 8-bit activations, so one product serves.
    """

    codes: Tensor
    scales: Tensor
    no_zero_points: Tensor
    offsets: Tensor | None

    def __init__(self, table: PackedTable, *, rounds_input: bool) -> None:
        super().__init__()
        self.rounds_input = rounds_input
        fmt = self.format = table.format
        codes, scales, zero_points = as_affine(table)
        offsets = ((1 << (fmt.bits - 1)) - zero_points) * scales
        self.register_buffer("codes", signed_codes(codes, fmt.bits))
        self.register_buffer("scales", scales.squeeze(1))
        self.register_buffer("no_zero_points", torch.zeros_like(self.scales, dtype=torch.int8))
        self.register_buffer("offsets", offsets if offsets.any() else None)

    def _weight(self) -> Tensor:
        ops, fmt = torch.ops.quantized_decomposed, self.format
        table = (self.codes, self.scales, self.no_zero_points)
        grid = (-128, 127, torch.int8) if fmt.bits == 8 else (-8, 7, torch.int8)
        if fmt.groups == 1:
            return ops.dequantize_per_channel(*table, 0, *grid)
        return ops.dequantize_per_channel_group(*table, *grid, fmt.group_width, torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        if self.rounds_input:
            out = linear(_round_per_token(x), self._weight())
        else:
            step, parts = split_activations(x)
            products = linear(_round_per_token(parts), self._weight())
            out = (products[0] + products[1]) * step
        if self.offsets is None:
            return out
        return out + linear(x.unflatten(-1, (self.format.groups, -1)).sum(-1), self.offsets)


def _xnnpack_product(layer: QuantizedLinear, table: PackedTable, input: Tensor) -> Tensor:
    """What `XnnpackLinear` comes to in the runtime, which holds a group's scale in bfloat16."""
    fmt, (step, parts) = table.format, split_activations(input)
    x = step * (parts[0] + quantize_per_token(parts[1], *_XNNPACK_ROUNDING))
    output = QuantizedLinear.forward(layer, x)
    if fmt.groups == 1:
        return output
    errors = []
    for data in table.data.split(max(1, DECODED_VALUES // fmt.width)):
        codes, scales, _ = as_affine(PackedTable(data, fmt))
        lost = (scales.bfloat16() - scales).repeat_interleave(fmt.group_width, dim=1)
        errors.append(linear(x, signed_codes(codes, fmt.bits) * lost))
    return output + torch.cat(errors, dim=-1)


def imitate_xnnpack(model: nn.Module) -> None:
    """Make the Linears that XNNPACK will run compute what it does."""
    for layer in (module for module in model.modules() if isinstance(module, QuantizedLinear)):
        if isinstance(table := layer.table, PackedTable) and suits_xnnpack(table.format):
            layer.forward = partial(_xnnpack_product, layer, table)  # type: ignore[method-assign]


class DecodingLinear(nn.Module):
    """Slow, but takes any format, and reads the lookup's own copy of the table."""

    def __init__(self, embedding: Embedding, table: PackedTable) -> None:
        super().__init__()
        self.embedding = embedding
        self.rows, self.step = table.rows, max(1, DECODED_VALUES // table.width)

    def forward(self, x: Tensor) -> Tensor:
        starts = range(0, self.rows, self.step)
        chunks = (torch.arange(start, min(start + self.step, self.rows)) for start in starts)
        return torch.cat([linear(x, self.embedding(ids)) for ids in chunks], dim=-1)


class _ExecuTorchTable(LoweredTable):
    """Holds only the copies that the graph reads: one for lookups, and XNNPACK's for products."""

    def __init__(self, table: PackedTable, found: GraphTable, *, rounds_input: bool) -> None:
        super().__init__()
        delegated = suits_xnnpack(table.format)
        if found.looked_up or not delegated:
            self.embedding = Embedding(table)
        if found.multiplied:
            self.product = (
                XnnpackLinear(table, rounds_input=rounds_input)
                if delegated
                else DecodingLinear(self.embedding, table)
            )

    def lookup(self, ids: Tensor) -> Tensor:
        return self.embedding(ids)

    def linear(self, x: Tensor) -> Tensor:
        return self.product(x)


def _rounds_as_xnnpack(node: Node) -> bool:
    return node.target is PER_TOKEN and node.args[1:] == _XNNPACK_ROUNDING


def _hand_rounding_to_xnnpack(found: GraphTable) -> bool:
    """If every product's input is rounded as XNNPACK rounds, remove those nodes and say so."""
    if not (isinstance(found.table, PackedTable) and suits_xnnpack(found.table.format)):
        return False
    products = [node for node in found.nodes if node.target is LINEAR]
    roundings: list[Node] = [node.args[2] for node in products]  # type: ignore[misc]
    if not all(map(_rounds_as_xnnpack, roundings)):
        return False
    for product, rounding in zip(products, roundings, strict=True):
        product.update_arg(2, rounding.args[0])
        if not rounding.users:
            rounding.graph.erase_node(rounding)
    return True


def lower_tables(module: GraphModule) -> GraphModule:
    """Replace every embpack node of `module`, in place. Capture it again."""
    tables = dict.fromkeys(find_tables(module, FORMATS).values())
    fused = {found.nodes[0] for found in tables if _hand_rounding_to_xnnpack(found)}
    inline_quantizers(module)
    return lower(
        module,
        FORMATS,
        lambda table, found: _ExecuTorchTable(table, found, rounds_input=found.nodes[0] in fused),
    )
