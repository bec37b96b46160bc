"""Calibrates the range of each tensor in a graph, and narrows those that a few tokens widen."""

import math
from array import array
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from embpack.errors import InputError
from embpack.targets.lowering import LINEAR, STATIC

# Room for values that calibration did not see. It costs half a bit of 16.
HEADROOM = 1.4
# Attention masks hide a score by adding about float32's lowest value.
MASKED_BELOW = -1e30
# How far under the lowest real score a hidden one is put instead: e**-20 rounds to nothing.
MASK_GAP = 20.0

aten = torch.ops.aten
_ADD, _MUL = aten.add.Tensor, aten.mul.Tensor
_NORMS = (aten.rms_norm.default, aten.layer_norm.default)

_ROOM = 2  # a giant token stays this much larger, as room for tokens that calibration missed
_GIANT = 8  # a token with so many times the usual peak counts as a giant
_FULL = 0.98  # a value this near to its grid's end may have been clipped
_LEAST_MEAN_SQUARE = 1e-2  # after shrinking, so that a norm's epsilon still counts for nothing


class RangeTracer(Interpreter):
    """Call it with flat inputs, as often as there are samples; it returns the flat outputs.

    A node is *live* if it depends on an input other than `position`. The others are constants,
    or have one value for each position.
    """

    def __init__(self, module: GraphModule, position: Node | None, positions: int):
        super().__init__(module)
        self.extra_traceback = False
        self.position, self.positions = position, positions
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.live = {node for node in self.inputs if node is not position}
        self.positional = {position} if position else set()
        for node in module.graph.nodes:
            if not self.live.isdisjoint(node.all_input_nodes):
                self.live.add(node)
            elif not self.positional.isdisjoint(node.all_input_nodes):
                self.positional.add(node)
        self.ranges: dict[Node, tuple[float, float]] = {}
        self.history: dict[Node, array[float]] = {}  # the least and the most of each call in turn
        self.masked: set[Node] = set()

    @torch.no_grad()
    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n in self.live and isinstance(value, Tensor) and value.is_floating_point():
            self._observe(n, value)
        return value

    def _observe(self, node: Node, value: Tensor) -> None:
        least, most = map(float, value.aminmax())
        if least < MASKED_BELOW:
            self.masked.add(node)
            least = float(value.masked_fill(value < MASKED_BELOW, most).min()) - MASK_GAP
        if not math.isfinite(most - least):
            raise InputError(f"calibration gave NaN or infinity in {node.name}")
        self.history.setdefault(node, array("f")).extend((least, most))
        seen = self.ranges.get(node, (0.0, 0.0))
        self.ranges[node] = min(seen[0], least), max(seen[1], most)

    @torch.no_grad()
    def fixed_values(self) -> dict[Node, Any]:
        """What live nodes read from the others. A positional one gains a leading dimension."""
        fixed = [node for node in self.graph.nodes if node not in self.live and node.op != "output"]
        read = [n for n in fixed if any(u in self.live or u.op == "output" for u in n.users)]
        columns: dict[Node, list[Tensor]] = {node: [] for node in read if node in self.positional}
        self.env = {}
        for position in range(self.positions if columns else 1):
            for node in fixed:
                if node == self.position:
                    self.env[node] = torch.tensor([position])
                elif position == 0 or node in self.positional:
                    self.env[node] = self.run_node(node)
            for node, values in columns.items():
                values.append(_without_repeats(self.env[node]))
        stacked = {node: torch.stack(values) for node, values in columns.items()}
        return {node: self._unmasked(stacked.get(node, self.env[node])) for node in read}

    def _unmasked(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and self.masked):
            return value
        span = max(self.ranges[node][1] - self.ranges[node][0] for node in self.masked)
        return value.masked_fill(value < MASKED_BELOW, -span)


def _without_repeats(value: Tensor) -> Tensor:
    """Undo `expand`, whose copies need not be stored."""
    return value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]


def _row_factors(value: float) -> Tensor:
    return torch.tensor([[1.0], [value]])


def overflows(rows: Tensor, limit: float, earlier: Tensor | None) -> Tensor:
    """Whether the first of two rows passes `limit`, here or `earlier`."""
    found = rows[..., :1, :].abs().amax(-1, keepdim=True) > limit
    return found if earlier is None else found | earlier


def sound_row(rows: Tensor, overflowed: Tensor) -> Tensor:
    return torch.where(overflowed, rows[..., 1:, :], rows[..., :1, :])


class GiantTokens:
    """Gives a token that dwarfs the others a scale of its own, and keeps the function.

    In many language models the first token, and now and then a later one, is hundreds of times
    larger from some layer on (an attention sink). One 16-bit grid for all would leave an ordinary
    token a few steps. But a norm ignores its input's scale, and sums, products and Linears without
    a bias pass a scale on. So on the way to a norm, a *carrier* node holds two rows: its value, and
    its value over a factor. The norm reads the second once the first has overflowed its grid.
    """

    def __init__(self, tracer: RangeTracer) -> None:
        self._tracer, self._graph = tracer, tracer.graph
        self._factors: dict[Node, float] = {}  # of the nodes that hold two rows
        self._limits: dict[Node, float] = {}  # of those whose first row a giant overflows
        self._carriers = self._find_carriers()
        sums = (self._peaks(node) for node in self._carriers if node.target is _ADD)
        huge = (peaks > _GIANT * peaks.median() for peaks in sums)
        self._giants = reduce(torch.logical_or, huge, torch.tensor(False))  # for each call

    def shrink(self) -> None:
        for node in self._carriers if self._giants.any() else ():
            operands = self._operands(node)
            if node.target is STATIC:
                if operands[0] in self._factors:  # the recipe's grid was for the whole value
                    node.replace_all_uses_with(operands[0])
                    self._graph.erase_node(node)
                continue
            factor = self._best_factor(node, operands)
            if node.target is _ADD:
                wanted = dict.fromkeys(operands, factor)
            else:
                wanted = {operands[0]: factor / math.prod(map(self._factor, operands[1:]))}
            for operand, each in wanted.items():
                if each != self._factor(operand):
                    node.replace_input_with(operand, self._rescaled(operand, each, before=node))
            if not self._factors.keys().isdisjoint(node.all_input_nodes):
                self._hold(node, node, factor)
        self._choose_rows()

    def _factor(self, node: Node) -> float:
        return self._factors.get(node, 1.0)

    def _ends(self, node: Node) -> Tensor:
        """The least and the most in each call."""
        return torch.frombuffer(self._tracer.history[node], dtype=torch.float32).view(-1, 2)

    def _peaks(self, node: Node) -> Tensor:
        return self._ends(node).abs().amax(1)

    def _operands(self, node: Node) -> list[Node]:
        """Those whose scales the node passes on. Empty if it is of another sort."""
        live = [each for each in node.all_input_nodes if each in self._tracer.history]
        if node.target is STATIC or (node.target is LINEAR and node.args[3] is None):
            return live
        is_plain = node.target in (_ADD, _MUL) and node not in self._tracer.masked
        return live if is_plain and len(live) == 2 else []

    def _find_carriers(self) -> list[Node]:
        """In order, the nodes from which every path leads through such nodes to a norm."""
        found: dict[Node, None] = {}
        for node in reversed(self._graph.nodes):
            is_one_row = self._operands(node) and node.meta["val"].shape[-2:-1] == (1,)
            if is_one_row and all(
                user in found or (user.target in _NORMS and user.args[0] is node)
                for user in node.users
            ):
                found[node] = None
        return list(reversed(found))

    def _best_factor(self, node: Node, operands: list[Node]) -> float:
        """A power of two, so that multiplying by it rounds nothing."""
        # A sum that cancels the large values must still hold them in its operands.
        sources = [node, *operands] if node.target is _ADD else [node]
        largest = max(float(self._peaks(x)[self._giants].max()) for x in sources)
        wanted = largest / _ROOM / (float(self._peaks(node)[~self._giants].max()) or 1)
        if node.target is not _ADD:
            wanted = max(wanted, math.prod(map(self._factor, operands)))
        if any(user.target in _NORMS for user in node.users):
            least_peak = math.sqrt(_LEAST_MEAN_SQUARE * node.meta["val"].shape[-1])
            wanted = min(wanted, float(self._peaks(node)[self._giants].median()) / least_peak)
        return 2.0 ** math.floor(math.log2(max(1, wanted)))

    def _rescaled(self, x: Node, factor: float, *, before: Node) -> Node:
        with self._graph.inserting_before(before):
            ratio = self._graph.call_function(_row_factors, (self._factor(x) / factor,))
            node = self._graph.call_function(_MUL, (x, ratio))
        node.meta["val"] = x.meta["val"]
        self._tracer.live.add(node)
        self._hold(node, x, factor)
        return node

    def _hold(self, node: Node, source: Node, factor: float) -> None:
        """`node` holds the values of `source`, and below them the same over `factor`."""
        each, (*leading, _, width) = self._ends(source), node.meta["val"].shape
        ends = torch.cat([each[self._giants] / factor, each[~self._giants], torch.zeros(1, 2)])
        self._tracer.ranges[node] = float(ends.min()), float(ends.max())
        self._factors[node], node.meta["val"] = factor, torch.empty(*leading, 2, width)
        if each.min() < ends.min() * HEADROOM or each.max() > ends.max() * HEADROOM:
            peak = float(ends.abs().max())
            self._tracer.ranges[node] = -peak, peak
            self._limits[node] = peak * HEADROOM * _FULL

    def _choose_rows(self) -> None:
        """Watch each grid that a giant would overflow, and hand each norm the row that is right."""
        overflowed = None
        for node in [node for node in self._graph.nodes if node in self._factors]:
            with self._graph.inserting_before(node.next):
                if node in self._limits or overflowed is None:
                    limit = self._limits.get(node, max(map(abs, self._tracer.ranges[node])))
                    overflowed = self._graph.call_function(overflows, (node, limit, overflowed))
                    self._tracer.live.add(overflowed)
                for norm in [user for user in node.users if user.target in _NORMS]:
                    norm.update_arg(0, self._graph.call_function(sound_row, (node, overflowed)))
                    self._tracer.live.add(norm.all_input_nodes[0])
