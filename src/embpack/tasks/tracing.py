"""A graph to export, and the one `torch.export` capture that every target starts from."""

import copy
import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from embpack.errors import refusing
from embpack.integrations.transformers.internals import (
    fix_deberta_sizes,
    scale_rotary_without_state,
)
from embpack.integrations.transformers.structure import is_transformers_model
from embpack.tasks.recurrent import use_linear_attention
from embpack.tasks.running import is_widened, widened_as_it_runs
from embpack.torch_internals import sizes_kept_free, tree_leaves, tree_map

# The name of each free size of a tensor; None for a fixed one, as are all after the last.
Axes = tuple[str | None, ...]
TOKEN_AXES: Axes = ("batch", "tokens")
BATCH_AXES: Axes = ("batch",)
PAST, PRESENT = "past_key_values", "present"  # how the names of keys and values begin
STATES = ("conv", "recurrent", "ssm")  # the other tensors of a cache are `past_conv.N` and so on
_CACHE_NAMES = {PAST: PRESENT} | {f"past_{state}": f"present_{state}" for state in STATES}


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A module of plain tensors. The names are those of its flattened inputs and outputs."""

    name: str = "model"
    module: nn.Module
    inputs: tuple[Any, ...]
    input_names: list[str] | None = None
    output_names: list[str] | None = None
    axes: Mapping[str, Axes] = field(default_factory=dict)
    most: Mapping[str, int] | None = None  # the bound on each free size, by its name
    given_shapes: Any = None  # `dynamic_shapes` for a graph that has no `axes`

    @property
    def shapes(self) -> Any:
        """`dynamic_shapes` for `torch.export`."""
        if not self.axes:
            return self.given_shapes
        shapes, most = ShapesCollection(), self.most
        for name, tensor in self.feeds().items():
            shapes[tensor] = {
                axis: Dim.DYNAMIC(max=None if most is None else most[size])
                for axis, size in enumerate(self.axes[name])
                if size
            }
        return shapes

    def feeds(self) -> dict[str, Tensor]:
        """The example inputs."""
        leaves = tree_leaves(self.inputs)
        return dict(zip(self.input_names or map(str, range(len(leaves))), leaves, strict=True))

    def with_feeds(self, feeds: Mapping[str, Tensor]) -> Self:
        values = (feeds[name] for name in self.feeds())
        return replace(self, inputs=tree_map(lambda _: next(values), self.inputs))

    def fixing(self, **sizes: int) -> Self:
        """The same graph, in which the sizes of these names are no longer free."""
        feeds = self.feeds()
        for name, tensor in feeds.items():
            for axis, size in enumerate(self.axes[name]):
                if size in sizes:
                    kept = torch.arange(sizes[size]) % tensor.shape[axis]
                    feeds[name] = feeds[name].index_select(axis, kept)
        axes = {k: tuple(None if s in sizes else s for s in v) for k, v in self.axes.items()}
        return replace(self.with_feeds(feeds), axes=axes)

    @property
    def cache_shapes(self) -> dict[str, tuple[int, ...]]:
        return cache_shapes({name: x.shape for name, x in self.feeds().items()})

    def run(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In PyTorch."""
        inputs = self.with_feeds(with_cache(feeds, self.cache_shapes)).inputs
        outputs = tree_leaves(self.module(*inputs))
        return dict(zip(self.output_names or map(str, range(len(outputs))), outputs, strict=True))


def named_graph(
    name: str,
    module: nn.Module,
    inputs: Mapping[str, tuple[Tensor, Axes]],
    outputs: Mapping[str, Axes],
) -> Graph:
    """For a module that takes each input as one positional argument."""
    return Graph(
        name=name,
        module=module.eval(),
        inputs=tuple(tensor.clone() for tensor, _ in inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        axes={**{key: axes for key, (_, axes) in inputs.items()}, **outputs},
    )


class Named(nn.Module):
    """Calls `function(model, **inputs)`, or the model, with its arguments under `names`."""

    def __init__(
        self, model: nn.Module, names: Iterable[str], function: Callable[..., Any] = operator.call
    ) -> None:
        super().__init__()
        self.model, self.names, self.function = model, list(names), function

    def forward(self, *values: Any) -> Any:
        return self.function(self.model, **dict(zip(self.names, values, strict=True)))


def cache_shapes(shapes: Mapping[str, Sequence[Any]]) -> dict[str, tuple[int, ...]]:
    """From the shapes of a graph's inputs: the fixed sizes of each tensor of its cache."""
    return {
        name: (shape[1], shape[3]) if name.startswith(PAST) else tuple(shape[1:])
        for name, shape in shapes.items()
        if name.partition(".")[0] in _CACHE_NAMES
    }


def with_cache(
    feeds: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Tensor]:
    """`feeds`, and for each part of the cache that they lack, no keys or a state of zeros."""
    batch, filled = len(next(iter(feeds.values()))), dict(feeds)
    for name in shapes.keys() - feeds.keys():
        first, *others = shapes[name]
        filled[name] = torch.zeros(batch, first, *([0] if name.startswith(PAST) else []), *others)
    return filled


def present_name(past: str) -> str:
    kind, _, place = past.partition(".")
    return f"{_CACHE_NAMES[kind]}.{place}"


def as_past(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The cache that a graph gave, as the feeds of its next step."""
    return {
        name.replace(present, past): x
        for name, x in outputs.items()
        for past, present in _CACHE_NAMES.items()
        if name.startswith(f"{present}.")
    }


def make_traceable(model: nn.Module, *, use_cache: bool = True) -> None:
    """Fused attention picks its masks, and experts their tokens, by looking at values.

    Without `use_cache`, the transformers models inside `model` also return only tensors.
    """
    module: Any
    for module in filter(is_transformers_model, model.modules()):
        module.set_attn_implementation("eager")
        module.set_experts_implementation("batched_mm")
        if not use_cache:
            module.config.use_cache = False
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            scale_rotary_without_state(module)
        elif hasattr(module, "disentangled_att_bias") and hasattr(module, "in_proj"):
            fix_deberta_sizes(module)
    if use_cache:
        use_linear_attention(model)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides warnings, whether raised or logged. Errors still show."""
    previous = logging.root.manager.disable
    logging.disable(max(previous, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _as_float32(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float32 if value.is_floating_point() else value.dtype)


def float32_inputs(inputs: Any) -> tuple[Any, ...]:
    """Example inputs as a tuple on the CPU, with float32 for every floating-point type."""
    return tree_map(_as_float32, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))


def float32_copy(model: nn.Module) -> nn.Module:
    """New modules on the CPU, in float32 and eval mode. Tensors that are so already are shared."""
    memo: dict[int, Any] = {id(buffer): _as_float32(buffer) for buffer in model.buffers()}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(_as_float32(parameter), requires_grad=False)
    return copy.deepcopy(model, memo).float().eval()


def untraced_copy(model: nn.Module) -> nn.Module:
    """As `float32_copy`, for a model that is only read and run, and so may keep narrow matrices."""
    return float32_copy(model) if is_widened(model) else widened_as_it_runs(model).cpu()


def every_dim_dynamic(inputs: tuple[Any, ...], *, most: int | None = None) -> Any:
    """`dynamic_shapes` that free each size that the model itself does not fix, up to `most`."""
    shapes = ShapesCollection()
    for value in tree_leaves(inputs):
        if isinstance(value, Tensor):
            shapes[value] = [Dim.AUTO(max=most and max(most, size)) for size in value.shape]
    return shapes


def _is_fixed(size: Any, example: int) -> bool:
    """Where a branch needs a size of 1, PyTorch keeps the symbol and bounds it by 2."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports sympy

    return statically_known_true(size <= 2 if example == 1 else size == example)


def _still_free(module: GraphModule, inputs: tuple[Any, ...], shapes: Any) -> Any:
    """A size that the first capture fixed stays fixed: the branch that fixed it is gone now."""
    kept = ShapesCollection()
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, tree_leaves(inputs), strict=True):
        if isinstance(value, Tensor) and (dims := shapes[value]):
            sizes = getattr(node.meta.get("val"), "shape", ())
            fixed = {axis for axis, size in enumerate(sizes) if _is_fixed(size, value.shape[axis])}
            pairs = dims.items() if isinstance(dims, dict) else enumerate(dims)
            kept[value] = {axis: dim for axis, dim in pairs if axis not in fixed}
    return kept


def capture(
    module: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any = None
) -> ExportedProgram:
    """Trace `module`. Each use of a table is one `torch.ops.embpack` node."""
    if isinstance(module, GraphModule) and isinstance(dynamic_shapes, ShapesCollection):
        dynamic_shapes = _still_free(module, inputs, dynamic_shapes)
    refusal = refusing("torch.export cannot trace the model", RuntimeError)
    with torch.no_grad(), sizes_kept_free(), refusal:
        return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, strict=False)


def graph_module(program: ExportedProgram) -> GraphModule:
    """`program` as a module that may be edited, and then run or captured again."""
    return program.module(check_guards=False)
