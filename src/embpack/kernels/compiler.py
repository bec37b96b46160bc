"""A backend for `torch.compile` on a CPU: two rewrites for decoding, and then Inductor.

A token's products are so small that calling them costs about as much as running them. So those that
share an input become one call, which Inductor's code makes directly, past torch's dispatcher.

A static cache is mostly empty, and transformers repeats all of it for each group of query heads.
Attention reads only the filled part instead, where it lies.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from embpack.formats import format_from_spec
from embpack.kernels import arguments, cpu
from embpack.kernels.backends import backend_for, multiply
from embpack.torch_internals import call_past_dispatcher, compile_with_inductor, writes_to

_OPS: Any = torch.ops.embpack


@torch.library.custom_op("embpack::many_linears", mutates_args=())
def _many_linears(x: Tensor, datas: list[Tensor], specs: str, role: str, unpacks: bool) -> Tensor:
    """Each table's results, flat and one after the other. `specs` has a word for each."""
    out = _results(x, datas, specs)
    _write_many_linears(x.resolve_neg().contiguous(), *datas, specs, role, unpacks, out=out)
    return out


@_many_linears.register_fake
def _results(x: Tensor, datas: list[Tensor], specs: str, *_: Any) -> Tensor:
    tables = zip(datas, specs.split(), strict=True)
    rows = sum(arguments.check_linear(*table, x, None) for table in tables)
    return x.new_empty(x.numel() // x.shape[-1] * rows)


def _write_many_linears(x: Tensor, *given: Any, out: Tensor) -> None:
    *datas, specs, role, unpacks = given
    if not (backend_for(x) is cpu and cpu.many_linears(datas, specs, x, role, unpacks, out)):
        tables = zip(datas, specs.split(), strict=True)
        torch.cat([multiply(*table, x, None, role).flatten() for table in tables], out=out)


@torch.library.custom_op("embpack::attend", mutates_args=())
def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    tensors = queries.contiguous(), keys.contiguous(), values.contiguous(), mask.contiguous()
    out = _attended(queries)
    cpu.attend(*tensors, scale, out)
    return out


@_attend.register_fake
def _attended(queries: Tensor, *_: Any) -> Tensor:
    return queries.new_empty(queries.shape)


def _example(node: Any) -> Any:
    return node.meta["example_value"]


def _is_plain(node: Node) -> bool:
    """Whether it is on the CPU, has fixed sizes and needs no gradient."""
    value = _example(node)
    return value.is_cpu and not value.requires_grad and all(type(n) is int for n in value.shape)


def _replace(graph: Graph, old: Node, new: Node) -> None:
    new.meta["example_value"] = _example(old)
    old.replace_all_uses_with(new)
    graph.erase_node(old)


def _join_linears(graph: Graph, unpack: bool) -> None:
    """A head's bias must be added before its best rows are chosen, so such a head stays."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=_OPS.linear.default):
        data, spec, x, bias, *named = node.args
        role = named[0] if named else ""
        is_late = bias is not None and role == "head"
        if _is_plain(node) and data.op == "placeholder" and not is_late:
            unpacks = unpack and getattr(format_from_spec(spec), "codes", None) == "trellis"
            alone = node if writes_to(_example(x)) else None  # `x` may change between its uses
            groups[role, unpacks, x, alone].append(node)
    for (role, unpacks, *_), nodes in groups.items():
        for start in range(0, len(nodes), cpu.MOST_PRODUCTS):
            _join(graph, nodes[start : start + cpu.MOST_PRODUCTS], role, unpacks)


def _join(graph: Graph, nodes: list[Any], role: str, unpacks: bool) -> None:
    datas, specs, (x, *_), biases = zip(*(node.args[:4] for node in nodes), strict=True)
    with graph.inserting_before(nodes[0]):
        given = x, list(datas), " ".join(specs), role, unpacks
        joined = graph.call_function(_OPS.many_linears.default, given)
    start = 0
    for node, bias in zip(nodes, biases, strict=True):
        result = _example(node)
        with graph.inserting_before(node):
            own = graph.call_method("narrow", (joined, 0, start, result.numel()))
            own = graph.call_method("view", (own, tuple(result.shape)))
            if bias is not None:
                own = graph.call_function(operator.add, (own, bias))
                own = graph.call_method("to", (own, result.dtype))
        start += result.numel()
        _replace(graph, node, own)


def _before_repeating(node: Any) -> Node:
    """`x` of `x[:, :, None].expand(...).reshape(...)`, and any other node as it is."""
    source = node
    for target in ("reshape", "expand", operator.getitem):
        if source.target != target:
            return node
        index, source = source.args[-1], source.args[0]
    whole, before, after = slice(None), _example(source).shape, _example(node).shape
    is_repeat = index == (whole, whole, None, whole, whole) and before[2:] == after[2:]
    return source if is_repeat and before[0] == after[0] else node


def _narrow_attention(graph: Graph) -> None:
    """Of one new token, under a mask that all heads share."""
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        mask, result = node.kwargs.get("attn_mask"), _example(node)
        is_usual = not (node.kwargs.get("dropout_p") or node.kwargs.get("is_causal"))
        if not (isinstance(mask, Node) and is_usual and len(node.args) == 3 and _is_plain(node)):
            continue
        queries, keys, values = node.args[0], *map(_before_repeating, node.args[1:])
        (batch, _, tokens, width), cache = result.shape, _example(keys).shape
        is_shared = _example(mask).shape[1:] == (1, tokens, cache[2]) == (1, 1, cache[2])
        is_alike = _example(values).shape == cache and len(_example(queries)) == cache[0] == batch
        is_taken = _example(mask).dtype is torch.bool and result.dtype in cpu.CORE_DTYPES
        if is_shared and is_alike and is_taken and width % cpu.HEAD_MULTIPLE == 0:
            scale = node.kwargs.get("scale")
            given = queries, keys, values, mask, width**-0.5 if scale is None else scale
            with graph.inserting_before(node):
                _replace(graph, node, graph.call_function(_OPS.attend.default, given))


@dataclass(frozen=True)
class CpuBackend:
    """transformers copies its settings for each call, and compiles again unless they are equal."""

    unpack: bool

    def rewrite(self, module: GraphModule) -> GraphModule:
        """In place, for a graph that TorchDynamo has captured."""
        _narrow_attention(module.graph)
        _join_linears(module.graph, self.unpack)
        module.recompile()
        return module

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        call_past_dispatcher(_OPS.many_linears.default, _write_many_linears)
        call_past_dispatcher(_OPS.attend.default, cpu.attend)
        # TorchDynamo's guards have checked the sizes already.
        return compile_with_inductor(self.rewrite(module), inputs, size_asserts=False)
