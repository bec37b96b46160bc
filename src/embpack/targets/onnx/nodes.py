"""Adds nodes and stored tensors to an ONNX graph, and saves it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embpack.extras import require

UINT8, INT8, INT32, FLOAT = 2, 3, 6, 1  # ONNX's numbers for these types

# A protobuf message holds under 2 GiB; the rest of that is left for the graph.
MOST_INLINE_BYTES = 2**31 - 2**26


class Nodes:
    """An equal node or tensor is added once. Call `finish` after the last."""

    def __init__(self, graph: Any):
        self.ir, self.graph = require("onnx_ir", "onnx"), graph
        self._added: dict[Hashable, Any] = {}

    def stored(self, name: str, values: Any) -> Any:
        """The initializer of this name. `values` is a tensor of PyTorch, NumPy or onnx_ir."""
        if name not in self.graph.initializers:
            if isinstance(values, Tensor):
                values = values.contiguous()
            tensor = self.ir.tensor(values, name=name)
            self.graph.register_initializer(self.ir.val(name, const_value=tensor))
        return self.graph.initializers[name]

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, float | int | list):
            return value
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.stored(f"is_{value}".replace(" ", ""), array)

    def outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> Any:
        """A node's outputs. An input may be a float, an int or a list of ints."""
        operands = tuple(map(self._operand, inputs))
        key = operator, operands, repr(attributes)
        if key not in self._added:
            domain, _, name = operator.rpartition("::")
            if domain:
                self.graph.opset_imports[domain] = 1
            node = self.ir.node(name, operands, attributes, domain=domain, num_outputs=count)
            for index, value in enumerate(node.outputs):
                value.name = f"t{len(self.graph)}_{len(self._added)}_{index}"
            self.graph.append(node)
            self._added[key] = node.outputs
        return self._added[key]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        return self.outputs(1, operator, *inputs, **attributes)[0]

    def floats(self, value: Any) -> Any:
        return self("Cast", value, to=FLOAT)

    def resized(self, value: Any, width: int, new_width: int) -> Any:
        """With its last axis cut, or filled up with zeros."""
        if width == new_width:
            return value
        if new_width < width:
            return self("Slice", value, [0], [new_width], [-1])
        return self("Pad", value, [0, new_width - width], None, [-1])

    def replace(self, old: Any, new: Any) -> None:
        """`new` takes the place of the value `old`, as an output of the graph too."""
        if old.is_graph_output():
            new = self("Identity", new)
        self.ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        if new.is_graph_output():
            name, old.name = old.name, f"{old.name}_replaced"
            new.name, new.type, new.shape = name, old.type, old.shape


def finish(model: Any) -> None:
    """Put the nodes in order, number them, and drop what nothing reads."""
    passes = require("onnx_ir.passes.common", "onnx")
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.NameFixPass()(model)
    for index, node in enumerate(model.graph):
        node.name = str(index)  # PyTorch's say no more than the operator, in a fifth of the graph


def store_halves(nodes: Nodes) -> None:
    """Store in 16 bits each float matrix that they hold exactly. Loading widens it again."""
    for name, value in list(nodes.graph.initializers.items()):
        if value.const_value.dtype != FLOAT or len(value.const_value.shape) < 2:
            continue
        wide = torch.tensor(value.const_value.numpy())
        for dtype in (torch.float16, torch.bfloat16):
            if wide.numel() > 256 and torch.equal(wide.to(dtype).float(), wide):
                nodes.replace(value, nodes.floats(nodes.stored(f"{name}.half", wide.to(dtype))))
                break


def save_model(model: Any, path: Path, *, data_suffix: str = ".data") -> None:
    """Save an `onnx_ir.Model`. Tensors that one file cannot hold go to `<path><data_suffix>`."""
    stored = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    external = path.name + data_suffix if stored > MOST_INLINE_BYTES else None
    model.producer_name = "embpack"
    require("onnx_ir", "onnx").save(model, path, format="protobuf", external_data=external)
