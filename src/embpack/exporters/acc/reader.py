"""Loads an acc graph and runs it. Nothing that the file names is imported or compiled."""

import json
from collections.abc import Container
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from embpack.errors import InputError, InputTypeError
from embpack.exporters.acc import schema
from embpack.storage import settle
from embpack.tables import from_fused
from embpack.torch_internals import tree_leaves, tree_map_only


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass(frozen=True)
class _Call:
    name: str
    target: str
    args: list[Any]
    kwargs: dict[str, Any]


def _argument(value: Any, defined: Container[str]) -> Any:
    if isinstance(value, list):
        return [_argument(item, defined) for item in value]
    if isinstance(value, dict):
        if value["name"] not in defined:
            raise InputError(f"node {value['name']!r} is used before it is defined")
        return _Reference(value["name"])
    return schema.LITERALS.get(value, value) if isinstance(value, str) else value


class AccGraph:
    """Call it with the model's inputs. It returns a tensor, or a tuple of several."""

    def __init__(self, nodes: list[dict[str, Any]], weights: dict[str, Tensor]) -> None:
        self.inputs: list[str] = []
        self._constants: dict[str, Tensor] = {}
        self._steps: list[_Call] = []
        *body, last = nodes
        defined: set[str] = set()
        for node in body:
            self._add(node, weights, defined)
            defined.add(node["name"])
        if last["op_code"] != "output":
            raise InputError("the last node is not the output")
        self._output = _argument(last["args"][0], defined)

    def _add(self, node: dict[str, Any], weights: dict[str, Tensor], defined: set[str]) -> None:
        name, kind, target = node["name"], node["op_code"], node["target"]
        if kind == "placeholder":
            self.inputs.append(name)
        elif kind == "get_attr":
            self._constants[name] = weights[target]
        elif kind != "call_function" or target not in schema.TARGETS:
            raise InputError(f"{kind!r} of {target!r} is not among the operators of an acc graph")
        elif target in schema.BAG_TARGETS.values() and node["args"]:
            raise InputError(f"{target} takes keywords only")
        else:
            kwargs = {key: _argument(value, defined) for key, value in node["kwargs"].items()}
            self._steps.append(_Call(name, target, _argument(node["args"], defined), kwargs))

    @torch.no_grad()
    def __call__(self, *inputs: Any) -> Any:
        flat = tree_leaves(inputs)
        if len(flat) != len(self.inputs):
            raise InputTypeError(f"the graph takes the inputs {self.inputs}, got {len(flat)}")
        values = self._constants | dict(zip(self.inputs, flat, strict=True))

        def resolve(arguments: Any) -> Any:
            return tree_map_only(_Reference, lambda reference: values[reference.name], arguments)

        for step in self._steps:
            values[step.name] = schema.TARGETS[step.target](
                *resolve(step.args), **resolve(step.kwargs)
            )
        output = resolve(self._output)
        return tuple(output) if isinstance(output, list) else output


def _checked(name: str, tensor: Tensor, descriptor: dict[str, Any]) -> Tensor:
    fused = {dtype: bits for bits, dtype in schema.FUSED_DTYPES.items()}.get(descriptor["dtype"])
    if fused:
        from_fused(tensor, bits=fused)  # checks the type and the room for a scale and an offset
    found = schema.describe(tensor, descriptor["dtype"] if fused else None)
    if any(found[key] != descriptor[key] for key in ("dtype", "shape")):
        raise InputError(
            f"{name!r} is {tensor.dtype} {found['shape']} in {schema.WEIGHTS_FILE}, but the graph "
            f"says {descriptor['dtype']!r} {descriptor['shape']!r}"
        )
    return tensor


def _read_weights(file: Path, descriptors: dict[str, Any]) -> dict[str, Tensor]:
    with safe_open(file, "pt") as stored:
        version = int((stored.metadata() or {}).get(schema.VERSION_KEY, schema.VERSION))
        if version > schema.VERSION:
            raise InputError(f"it has version {version}, which needs a newer embpack")
        return {k: _checked(k, stored.get_tensor(k), v) for k, v in descriptors.items()}


def load(path: str | PathLike[str]) -> AccGraph:
    """Open the folder that `export(..., target="acc")` wrote, as a function of its inputs."""
    folder = Path(path)
    settle(folder)
    text = (folder / schema.GRAPH_FILE).read_bytes()
    try:
        graph = json.loads(text)
        return AccGraph(
            graph["nodes"], _read_weights(folder / schema.WEIGHTS_FILE, graph["weights"])
        )
    except (ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the acc graph in {folder}: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"the acc graph in {folder} is malformed: {error!r}") from None
