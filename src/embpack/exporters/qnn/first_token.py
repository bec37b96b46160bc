"""Shrinks a text's first token wherever it dwarfs the others, and leaves the function as it is.

In many language models its activations are hundreds of times larger from some layer on. One 16-bit
grid for both would leave an ordinary token a few steps. But a norm ignores its input's scale, and
sums, products and Linears without a bias pass a scale on. So on the way to a norm, a tensor may
hold its value over a factor, which is 1 at every other position.
"""

import math
from collections import defaultdict
from functools import cache

import torch
from torch import Tensor
from torch.fx import Node

from embpack.exporters.activations import STATIC
from embpack.exporters.graph import LINEAR
from embpack.exporters.qnn.observing import RangeTracer

aten = torch.ops.aten
_ADD, _MUL = aten.add.Tensor, aten.mul.Tensor
_NORMS = (aten.rms_norm.default, aten.layer_norm.default)

_ROOM = 2  # the first token stays this much larger, as room for tokens that calibration missed
_LEAST_MEAN_SQUARE = 1e-2  # after shrinking, so that a norm's epsilon still counts for nothing


def _at_first(position: Tensor, value: float) -> Tensor:
    return torch.where(position == 0, value, 1.0)


def _peak(ends: tuple[float, float]) -> float:
    return max(-ends[0], ends[1])


class FirstToken:
    """Rewrites a calibrated graph and its ranges."""

    def __init__(self, tracer: RangeTracer) -> None:
        self._tracer, self._graph = tracer, tracer.graph
        self._factors: dict[Node, float] = defaultdict(lambda: 1.0)
        self._ratio = cache(self._new_ratio)

    def shrink(self) -> None:
        for node in self._carriers():
            operands = self._operands(node)
            if node.target is STATIC:
                if self._factors[operands[0]] != 1:  # the recipe's grid was for the whole value
                    node.replace_all_uses_with(operands[0])
                    self._graph.erase_node(node)
                continue
            factor = self._best_factor(node, operands)
            if node.target is _ADD:
                wanted = dict.fromkeys(operands, factor)
            else:
                others = math.prod(self._factors[x] for x in operands[1:])
                wanted = {operands[0]: factor / others}
            for operand, each in wanted.items():
                if each != self._factors[operand]:
                    node.replace_input_with(operand, self._rescaled(operand, each, before=node))
            self._hold(node, node, factor)

    def _operands(self, node: Node) -> list[Node]:
        """Those whose scales the node passes on. Empty if it is of another sort."""
        live = [each for each in node.all_input_nodes if each in self._tracer.later]
        if node.target is STATIC or (node.target is LINEAR and node.args[3] is None):
            return live
        is_plain = node.target in (_ADD, _MUL) and node not in self._tracer.masked
        return live if is_plain and len(live) == 2 else []

    def _carriers(self) -> list[Node]:
        """In order, the nodes from which every path leads through such nodes to a norm."""
        found: dict[Node, None] = {}
        for node in reversed(self._graph.nodes):
            if self._operands(node) and all(
                user in found or (user.target in _NORMS and user.args[0] is node)
                for user in node.users
            ):
                found[node] = None
        return list(reversed(found))

    def _best_factor(self, node: Node, operands: list[Node]) -> float:
        """A power of two, so that multiplying by it rounds nothing."""
        first, later = self._tracer.first, self._tracer.later
        # A sum that cancels the large values must still hold them in its operands.
        sources = [node, *operands] if node.target is _ADD else [node]
        excess = max(_peak(ends) for x in sources for ends in first[x]) / (_peak(later[node]) or 1)
        wanted = excess / _ROOM
        if node.target is not _ADD:
            wanted = max(wanted, math.prod(self._factors[x] for x in operands))
        least_peak = math.sqrt(_LEAST_MEAN_SQUARE * node.meta["val"].shape[-1])
        most = min(map(_peak, first[node])) / least_peak
        return 2.0 ** math.floor(math.log2(max(1, min(wanted, most))))

    def _rescaled(self, x: Node, factor: float, *, before: Node) -> Node:
        ratio = self._ratio(self._factors[x] / factor)
        with self._graph.inserting_before(before):
            node = self._graph.call_function(_MUL, (x, ratio))
        node.meta["val"] = x.meta["val"]
        self._tracer.live.add(node)
        self._hold(node, x, factor)
        return node

    def _new_ratio(self, value: float) -> Node:
        with self._graph.inserting_after(self._tracer.inputs[-1]):
            node = self._graph.call_function(_at_first, (self._tracer.position, value))
        node.meta["val"] = torch.ones(1)
        self._tracer.positional.add(node)
        return node

    def _hold(self, node: Node, source: Node, factor: float) -> None:
        """`node` holds the values of `source`, with the first token's over `factor`."""
        firsts = (end / factor for ends in self._tracer.first[source] for end in ends)
        ends = [*firsts, *self._tracer.later[source]]
        self._factors[node], self._tracer.ranges[node] = factor, (min(ends), max(ends))
