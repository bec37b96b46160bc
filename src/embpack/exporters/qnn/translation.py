"""Turns an observed graph into a QDQ graph, node by node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from embpack.errors import InputError
from embpack.exporters.activations import PER_CHANNEL, PER_TOKEN, STATIC
from embpack.exporters.graph import LINEAR, LOOKUP, GraphTable
from embpack.exporters.qnn import tables
from embpack.exporters.qnn.builder import MOST_CODE, Builder, Coded, Grid
from embpack.exporters.qnn.observing import Observer
from embpack.exporters.qnn.operators import RULES, aten, rule, shape_of

# Room for values that calibration did not see. It costs half a bit of 16.
HEADROOM = 1.4
_RECIPES = "quantize with --ptq 16a4w or --ptq 16a8w (in Python: embpack.prepare, then convert)"


def require_translatable(observer: Observer) -> None:
    """Raise ValueError for the first node with no QDQ form, before any time goes on calibration."""
    for node in observer.graph.nodes:
        if node not in observer.live or node.op != "call_function":
            continue
        if node.target in (aten.linear.default, aten.addmm.default):
            weight = next((n.target for n in node.all_input_nodes if n.op == "get_attr"), node)
            name = str(weight).removeprefix("inner.model.")
            raise InputError(f"qnn needs integer weights, and {name} is float: {_RECIPES}")
        narrow = node.target is STATIC and node.args[3:] != (0, MOST_CODE)
        if narrow or node.target in (PER_CHANNEL, PER_TOKEN):
            raise InputError(f"qnn needs static 16-bit activations, one scale a tensor: {_RECIPES}")
        scaled = "alpha" in node.kwargs
        mapped = node.target is LOOKUP and node.args[3] is not None
        if node.target not in RULES or scaled or mapped:
            raise InputError(
                f"the qnn target has no form for {node.target}, as node {node.name} uses it; "
                "--target onnx may take this model"
            )


class Translation:
    def __init__(self, observer: Observer, found: dict[Node, GraphTable]):
        self.builder, self.observer, self.tables = Builder(), observer, found
        self._fixed = observer.fixed_values()
        self._values: dict[Node | None, Any] = {}

    def run(self, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
        """The `onnx_ir.Model`."""
        b, observer = self.builder, self.observer
        for node, name in zip(observer.inputs, input_names, strict=True):
            given = b.add_input(name, node.meta["val"])
            is_float = node.meta["val"].is_floating_point()
            self._values[node] = (
                b.quantize(given, self.grid(node)) if is_float else b.to_int32(given)
            )
        *nodes, output = observer.graph.nodes
        for node in nodes:
            if node in observer.live and node.op == "call_function":
                self._values[node] = RULES[node.target](self, node, *node.args, **node.kwargs)
        for node, name in zip(output.args[0], output_names, strict=True):
            b.add_output(name, self.value(node), shape_of(node))
        return b.model()

    def stored(self, node: Node) -> Tensor:
        if node not in self._fixed or node in self.observer.positional:
            raise InputError(f"the qnn target needs {node.name} to be a constant")
        return self._fixed[node]

    def value(self, source: Any, *, broadcast_in: Node | None = None) -> Any:
        """The graph's tensor for an argument. Within `broadcast_in`, repeats may be left out."""
        b = self.builder
        if source in self._values:
            return self._values[source]
        if not isinstance(source, Node):
            return b.constant(torch.tensor([source]))
        if source not in self.observer.positional:
            return b.constant(torch.atleast_1d(torch.as_tensor(self._fixed[source])))
        table, position = self._fixed[source], self._values[self.observer.position]
        row = b.move("Gather", b.constant(table.reshape(len(table), -1)), position)
        value = b.reshape(row, table.shape[1:] or (1,))
        covered = broadcast_in is not None and any(
            other in self.observer.live and shape_of(other) == shape_of(broadcast_in)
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
        least, most = self.observer.ranges[node]
        return Grid.covering(least * HEADROOM, most * HEADROOM)

    def with_bias(self, node: Node, compute: Callable[[Grid], Coded], bias: Node | None) -> Coded:
        """`node`, as the result of `compute` on a grid with room for the bias, plus the bias."""
        grid = self.grid(node)
        if bias is None:
            return compute(grid)
        (least, most), added = grid.ends, self.stored(bias)
        before = compute(Grid.covering(least - float(added.max()), most - float(added.min())))
        return self.builder.compute("Add", grid, before, self.builder.constant(added))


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
