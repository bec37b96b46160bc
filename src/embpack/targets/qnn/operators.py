"""Turns a calibrated graph into a QDQ graph, with a rule for each operator that the HTP takes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from embpack.errors import InputError, option
from embpack.targets.lowering import LINEAR, LOOKUP, PER_CHANNEL, PER_TOKEN, STATIC, GraphTable
from embpack.targets.qnn import tables
from embpack.targets.qnn.builder import MOST_CODE, Builder, Coded, Grid
from embpack.targets.qnn.ranges import HEADROOM, RangeTracer, overflows, sound_row
from embpack.tasks.examples import tensors_of

aten = torch.ops.aten
# Takes the translation, the node, and then the node's own arguments.
Translator = Callable[..., Any]
RULES: dict[Any, Translator] = {}

_UNIT = Grid(2.0**-16, 0)  # the HTP fixes the grid of a softmax, a sigmoid and a tanh
_SIGNED_UNIT = Grid(2.0**-15, 2**15)


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


class Translation:
    def __init__(self, tracer: RangeTracer, found: dict[Node, GraphTable]):
        self.builder, self.tracer, self.tables = Builder(), tracer, found
        self._fixed = tracer.fixed_values()
        self._values: dict[Node | None, Any] = {}

    def run(self, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
        """The `onnx_ir.Model`."""
        b, tracer = self.builder, self.tracer
        for node, name in zip(tracer.inputs, input_names, strict=True):
            given = b.add_input(name, node.meta["val"])
            is_float = node.meta["val"].is_floating_point()
            self._values[node] = (
                b.quantize(given, self.grid(node)) if is_float else b.to_int32(given)
            )
        *nodes, output = tracer.graph.nodes
        for node in nodes:
            if node in tracer.live and node.op == "call_function":
                self._values[node] = RULES[node.target](self, node, *node.args, **node.kwargs)
        for node, name in zip(output.args[0], output_names, strict=True):
            b.add_output(name, self.value(node), shape_of(node))
        return b.model()

    def in_pytorch(self, inputs: list[Tensor], *, rounded: bool) -> list[Tensor]:
        """After `run`: the traced graph's outputs, each tensor `rounded` to its grid or not."""
        values = self._values if rounded else {}

        class OnGrids(Interpreter):
            def run_node(self, n: Node) -> Any:
                value, coded = super().run_node(n), values.get(n)
                return coded.grid.rounded(value) if isinstance(coded, Coded) else value

        return tensors_of(OnGrids(self.tracer.module).run(*inputs, enable_io_processing=False))

    def stored(self, node: Node) -> Tensor:
        if node not in self._fixed or node in self.tracer.positional:
            raise InputError(f"the qnn target needs {node.name} to be a constant")
        return self._fixed[node]

    def value(self, source: Any, *, broadcast_in: Node | None = None) -> Any:
        """The graph's tensor for an argument. Within `broadcast_in`, repeats may be left out."""
        b = self.builder
        if source in self._values:
            return self._values[source]
        if not isinstance(source, Node):
            return b.constant(torch.tensor([source]))
        if source not in self.tracer.positional:
            return b.constant(torch.atleast_1d(torch.as_tensor(self._fixed[source])))
        table, position = self._fixed[source], self._values[self.tracer.position]
        row = b.move("Gather", b.constant(table.reshape(len(table), -1)), position)
        value = b.reshape(row, table.shape[1:] or (1,))
        covered = broadcast_in is not None and any(
            other in self.tracer.live and shape_of(other) == shape_of(broadcast_in)
            for other in broadcast_in.all_input_nodes
        )
        if covered or table.shape[1:] == shape_of(source):
            return value
        return b.move("Expand", value, b.ints(shape_of(source)))

    def grid(self, node: Node) -> Grid:
        """The recipe's grid where it has one for this tensor, and else a calibrated one."""
        users = list(node.users)
        if users and all(user.target is STATIC for user in users):
            grids = {Grid(*user.args[1:3]) for user in users}  # type: ignore[arg-type]
            if len(grids) == 1:
                return grids.pop()
        if node.op == "placeholder" and [user.target for user in users] == [aten.cat.default]:
            return self.grid(users[0])  # so that a cache is not rounded twice on each step
        least, most = self.tracer.ranges[node]
        return Grid.covering(least * HEADROOM, most * HEADROOM)

    def with_bias(self, node: Node, compute: Callable[[Grid], Coded], bias: Node | None) -> Coded:
        """`node`, as the result of `compute` on a grid with room for the bias, plus the bias."""
        grid = self.grid(node)
        if bias is None:
            return compute(grid)
        (least, most), added = grid.ends, self.stored(bias)
        before = compute(Grid.covering(least - float(added.max()), most - float(added.min())))
        return self.builder.compute("Add", grid, before, self.builder.constant(added))


def require_translatable(tracer: RangeTracer) -> None:
    """Raise ValueError for the first node with no QDQ form, before any time goes on calibration."""
    remedy = f"quantize with {option('recipe', '16a4w')} or {option('recipe', '16a8w')}"
    for node in tracer.graph.nodes:
        if node not in tracer.live or node.op != "call_function":
            continue
        if node.target in (aten.linear.default, aten.addmm.default):
            weight = next((n.target for n in node.all_input_nodes if n.op == "get_attr"), node)
            name = str(weight).removeprefix("inner.model.")
            if any(other.target is STATIC for other in tracer.graph.nodes):
                remedy = "the recipe's report says why it was skipped"
            raise InputError(f"qnn needs integer weights, and {name} is float: {remedy}")
        narrow = node.target is STATIC and node.args[3:] != (0, MOST_CODE)
        if narrow or node.target in (PER_CHANNEL, PER_TOKEN):
            raise InputError(f"qnn needs static 16-bit activations, one scale a tensor: {remedy}")
        scaled = "alpha" in node.kwargs
        mapped = node.target is LOOKUP and node.args[3] is not None
        if node.target not in RULES or scaled or mapped:
            raise InputError(
                f"the qnn target has no form for {node.target}, as node {node.name} uses it; "
                f"{option('target', 'onnx')} may take this model"
            )


def rule(*targets: Any) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register


@rule(aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim)
@rule(aten.squeeze.default, aten.flatten.using_ints, aten.unflatten.int)
def _reshape(t: Translation, node: Node, x: Node, *_: Any) -> Any:
    return t.builder.reshape(t.value(x), shape_of(node))


@rule(aten.expand.default)
def _expand(t: Translation, node: Node, x: Node, *_: Any) -> Any:
    return t.builder.move("Expand", t.value(x), t.builder.ints(shape_of(node)))


@rule(aten.permute.default)
def _permute(t: Translation, node: Node, x: Node, order: list[int]) -> Any:
    return t.builder.move("Transpose", t.value(x), perm=[dim % len(order) for dim in order])


@rule(aten.transpose.int)
def _transpose(t: Translation, node: Node, x: Node, first: int, second: int) -> Any:
    order = list(range(len(shape_of(x))))
    order[first], order[second] = order[second], order[first]
    return _permute(t, node, x, order)


@rule(aten.slice.Tensor)
def _slice(
    t: Translation,
    node: Node,
    x: Node,
    dim: int = 0,
    start: Any = 0,
    end: Any = None,
    step: int = 1,
) -> Any:
    if shape_of(node) == shape_of(x):
        return t.value(x)
    return t.builder.slice(t.value(x), dim, *slice(start, end, step).indices(shape_of(x)[dim]))


@rule(aten.select.int)
def _select(t: Translation, node: Node, x: Node, dim: int, index: int) -> Any:
    start = index % shape_of(x)[dim]
    return t.builder.reshape(t.builder.slice(t.value(x), dim, start, start + 1), shape_of(node))


@rule(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
def _split(t: Translation, node: Node, x: Node, sizes: Any, dim: int = 0) -> list[Any]:
    pieces, start = [], 0
    for piece in node.meta["val"]:
        pieces.append(t.builder.slice(t.value(x), dim, start, start + piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@rule(operator.getitem)
def _getitem(t: Translation, node: Node, pieces: Node, index: int) -> Any:
    return t.value(pieces)[index]


@rule(aten.cat.default)
def _cat(t: Translation, node: Node, pieces: list[Node], dim: int = 0) -> Coded:
    return t.builder.compute("Concat", t.grid(node), *map(t.value, pieces), axis=dim)


def _elementwise(name: str) -> Translator:
    def translate(t: Translation, node: Node, *operands: Any) -> Coded:
        values = [t.value(operand, broadcast_in=node) for operand in operands]
        return t.builder.compute(name, t.grid(node), *values)

    return translate


RULES |= {
    aten.add.Tensor: _elementwise("Add"),
    aten.sub.Tensor: _elementwise("Sub"),
    aten.mul.Tensor: _elementwise("Mul"),
    aten.div.Tensor: _elementwise("Div"),
    aten.neg.default: _elementwise("Neg"),
    aten.relu.default: _elementwise("Relu"),
}


@rule(aten.matmul.default, aten.bmm.default)
def _matmul(t: Translation, node: Node, left: Node, right: Node) -> Coded:
    """The provider cuts an unsigned right operand to 8 bits, and keeps all 16 of a signed one."""
    b, unsigned = t.builder, t.value(right)
    scale = Grid.covering(*unsigned.grid.ends, symmetric=True).scale
    signed = b.quantize(b.dequantize(unsigned), Grid(scale, 0, np.int16))
    return b.compute("MatMul", t.grid(node), t.value(left), signed)


@rule(aten.sigmoid.default)
def _sigmoid(t: Translation, node: Node, x: Node) -> Coded:
    return t.builder.compute("Sigmoid", _UNIT, t.value(x))


@rule(aten.tanh.default)
def _tanh(t: Translation, node: Node, x: Node) -> Coded:
    return t.builder.compute("Tanh", _SIGNED_UNIT, t.value(x))


@rule(aten.silu.default)
def _silu(t: Translation, node: Node, x: Node) -> Coded:
    return t.builder.compute("Mul", t.grid(node), t.value(x), _sigmoid(t, node, x))


@rule(aten.gelu.default)
def _gelu(t: Translation, node: Node, x: Node, approximate: str = "none") -> Coded:
    return t.builder.compute("Gelu", t.grid(node), t.value(x), approximate=approximate)


@rule(aten.softmax.int)
def _softmax(t: Translation, node: Node, x: Node, dim: int, dtype: Any = None) -> Coded:
    return t.builder.compute("Softmax", _UNIT, t.value(x), axis=dim)


def _reduction(name: str) -> Translator:
    def translate(
        t: Translation, node: Node, x: Node, dims: Any, keepdim: bool = False, dtype: Any = None
    ) -> Coded:
        axes = t.builder.ints(dims)
        return t.builder.compute(name, t.grid(node), t.value(x), axes, keepdims=int(keepdim))

    return translate


RULES |= {aten.sum.dim_IntList: _reduction("ReduceSum"), aten.mean.dim: _reduction("ReduceMean")}


def _gain(t: Translation, weight: Node | None, shape: list[int]) -> Coded:
    values = torch.ones(shape) if weight is None else t.stored(weight)
    return t.builder.constant(values, symmetric=True)


@rule(aten.rms_norm.default)
def _rms_norm(
    t: Translation, node: Node, x: Node, shape: Any, weight: Any = None, eps: Any = None
) -> Coded:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    inputs = t.value(x), _gain(t, weight, shape)
    grid = t.grid(node)
    return t.builder.compute("RMSNormalization", grid, *inputs, axis=-len(shape), epsilon=epsilon)


@rule(aten.layer_norm.default)
def _layer_norm(
    t: Translation,
    node: Node,
    x: Node,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Coded:
    def normalize(grid: Grid) -> Coded:
        inputs = t.value(x), _gain(t, weight, shape)
        return t.builder.compute("LayerNormalization", grid, *inputs, axis=-len(shape), epsilon=eps)

    return t.with_bias(node, normalize, bias)


@rule(overflows)
def _overflows(t: Translation, node: Node, rows: Node, limit: float, earlier: Node | None) -> Any:
    b = t.builder
    sizes = b.move("Abs", b.slice(t.value(rows), -2, 0, 1))
    peak = b.move("ReduceMax", sizes, b.ints([-1]), keepdims=1)
    bound = b.coded([round(limit / peak.grid.scale) + peak.grid.zero_point], peak.grid)
    found = b.plain("Greater", b.dequantize(peak), b.dequantize(bound))
    return found if earlier is None else b.plain("Or", found, t.value(earlier))


@rule(sound_row)
def _sound_row(t: Translation, node: Node, rows: Node, overflowed: Node) -> Coded:
    first, second = (t.builder.slice(t.value(rows), -2, row, row + 1) for row in (0, 1))
    return t.builder.compute("Where", first.grid, t.value(overflowed), second, first)


@rule(aten.embedding.default)
def _embedding(t: Translation, node: Node, weight: Node, ids: Node, *_: Any) -> Coded:
    return t.builder.move("Gather", t.value(weight), t.value(ids))


@rule(STATIC)
def _round(t: Translation, node: Node, x: Node, scale: float, zero_point: int, *_: int) -> Coded:
    value, grid = t.value(x), Grid(scale, zero_point)
    if value.grid == grid:
        return value
    return t.builder.quantize(t.builder.dequantize(value), grid)


@rule(LOOKUP)
def _lookup(t: Translation, node: Node, data: Node, spec: str, ids: Node, *_: Any) -> Coded:
    table: Any = t.tables[data].table
    return tables.lookup(t.builder, table, t.value(ids), shape_of(node), tables.value_grid(table))


@rule(LINEAR)
def _linear(t: Translation, node: Node, data: Node, spec: str, x: Node, bias: Any) -> Coded:
    table: Any = t.tables[data].table

    def product(grid: Grid) -> Coded:
        return tables.linear(t.builder, table, t.value(x), shape_of(node), grid)

    return t.with_bias(node, product, bias)
