"""The kernels as the rest of embpack calls them, and the `torch.ops.embpack` operators.

A plain eager call goes straight to its backend, since the dispatcher costs more than a small
lookup. Under a compiler, a tracer or autograd it is an operator: one graph node, with a shape
function and a gradient. `spec` is the table's `format.spec`, packed or adaptive.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embpack.formats import format_from_spec
from embpack.kernels import arguments, reference, search
from embpack.kernels.backends import backend_for, multiply
from embpack.torch_internals import autocasts, dispatch_modes, is_transformed, jit_trace

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _unobserved(data: Tensor, operand: Tensor) -> bool:
    """Whether this is a plain eager call, which no compiler, tracer or mode intercepts."""
    return not (
        torch.compiler.is_compiling()
        or type(operand) is not Tensor
        or data.is_meta
        or torch.overrides.has_torch_function((data, operand))
        or dispatch_modes()
        or jit_trace()
        or is_transformed()
    )


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def needs_operator(x: Tensor) -> bool:
    """Whether a function of `x` must go through the dispatcher, to be traced or differentiated."""
    return _needs_grad(x) or not _unobserved(x, x)


def lookup(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    run = backend_for(data).lookup if _unobserved(data, ids) else _lookup_op
    return run(data, spec, ids, row_map, dtype)


def bag(
    data: Tensor,
    spec: str,
    ids: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    padding_idx: int,
    include_last_offset: bool,
    row_map: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    direct = _unobserved(data, ids) and not _needs_grad(weights)
    run = backend_for(data).bag if direct else _bag_op
    return run(
        data, spec, ids, offsets, mode, weights, padding_idx, include_last_offset, row_map, dtype
    )


def many_bags(
    datas: Sequence[Tensor],
    specs: Sequence[str],
    modes: Sequence[str],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Pool one feature for each table, side by side, into `[batch, sum of widths]`.

    Bag `b` of feature `f` is `ids[offsets[f * batch + b] : offsets[f * batch + b + 1]]`. A table
    may serve several features. `weights` scale the ids of the features whose mode is "sum".
    """
    if datas and _unobserved(datas[0], ids) and not _needs_grad(weights):
        return backend_for(ids).many_bags(datas, specs, modes, ids, offsets, weights, dtype)
    return _many_bags_op(
        list(datas), " ".join(specs), " ".join(modes), ids, offsets, weights, dtype
    )


def _as_autocast(x: Tensor) -> Tensor:
    """`x` in the type that autocast gives to a float layer's input, and so to its result."""
    if not isinstance(x, Tensor) or x.dtype not in _AUTOCAST_DTYPES:
        return x
    device = x.device.type
    enabled = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if enabled else x


def linear(data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = "") -> Tensor:
    """`role` is "head" or "layer" inside a language model, which may round `x` to 8 bits."""
    trains = (
        torch.is_grad_enabled() and isinstance(x, Tensor) and (_needs_grad(x) or _needs_grad(bias))
    )
    if not trains and _unobserved(data, x) and not autocasts():
        return multiply(data, spec, x, bias, role)
    if not role or trains or torch.compiler.is_exporting():
        return _linear_op(data, spec, _as_autocast(x), bias)
    return _linear_op(data, spec, _as_autocast(x), bias, role)


def topk(
    data: Tensor,
    spec: str,
    x: Tensor,
    k: int,
    metric: str,
    allowed: Tensor | None,
    interleave: bool = False,
) -> tuple[Tensor, Tensor]:
    run = search.topk if _unobserved(data, x) else _topk_op
    return run(data, spec, x.detach(), k, metric, allowed, interleave)


@torch.library.custom_op("embpack::lookup", mutates_args=())
def _lookup_op(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return backend_for(data).lookup(data, spec, ids, row_map, dtype)


@_lookup_op.register_fake
def _lookup_shape(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    width = arguments.check_lookup(data, spec, ids, row_map, dtype)
    return data.new_empty((*ids.shape, width), dtype=dtype)


@torch.library.custom_op("embpack::bag", mutates_args=())
def _bag_op(
    data: Tensor,
    spec: str,
    ids: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    padding_idx: int,
    include_last_offset: bool,
    row_map: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The ids are 1-D, and a `padding_idx` of -1 means none."""
    return backend_for(data).bag(
        data, spec, ids, offsets, mode, weights, padding_idx, include_last_offset, row_map, dtype
    )


@_bag_op.register_fake
def _bag_shape(data: Tensor, *args: Any) -> Tensor:
    return data.new_empty(arguments.check_bag(data, *args), dtype=args[-1])


def _bag_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, ctx.spec, ids, offsets, _, weights, ctx.padding_idx, _, row_map, _ = inputs
    ctx.save_for_backward(data, ids, offsets, weights, row_map)


def _bag_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the per-sample weights have one: the table is frozen."""
    data, ids, offsets, weights, row_map = ctx.saved_tensors
    positions = torch.arange(ids.shape[0], device=ids.device)
    owners = torch.bucketize(positions, offsets.contiguous(), right=True) - 1
    products = (_lookup_op(data, ctx.spec, ids, row_map, grad.dtype) * grad[owners]).sum(1)
    weight_grad = products.masked_fill(ids == ctx.padding_idx, 0).to(weights.dtype)
    return None, None, None, None, None, weight_grad, None, None, None, None


_bag_op.register_autograd(_bag_gradient, setup_context=_bag_context)


@torch.library.custom_op("embpack::many_bags", mutates_args=())
def _many_bags_op(
    datas: list[Tensor],
    specs: str,
    modes: str,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`specs` and `modes` hold one word a feature, since a schema takes no list of strings."""
    return backend_for(ids).many_bags(
        datas, specs.split(), modes.split(), ids, offsets, weights, dtype
    )


@_many_bags_op.register_fake
def _many_bags_shape(datas: list[Tensor], specs: str, modes: str, *args: Any) -> Tensor:
    shape = arguments.check_many_bags(datas, specs.split(), modes.split(), *args)
    arguments.check_tables(datas, specs.split())
    return datas[0].new_empty(shape, dtype=args[-1])


@torch.library.custom_op("embpack::linear", mutates_args=())
def _linear_op(data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = "") -> Tensor:
    return multiply(data, spec, x, bias, role)


@_linear_op.register_fake
def _linear_shape(
    data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = ""
) -> Tensor:
    return x.new_empty((*x.shape[:-1], arguments.check_linear(data, spec, x, bias)))


@torch.library.custom_op("embpack::routed_linear", mutates_args=())
def routed_linear(datas: list[Tensor], specs: str, x: Tensor, chosen: Tensor, role: str) -> Tensor:
    """Row `i` of `x` times table `chosen[i]`, as a mixture's experts do. It has no gradient."""
    out, words = _routed_shape(datas, specs, x, chosen, role).zero_(), specs.split()
    for index in chosen.unique().tolist():
        if 0 <= index < len(datas):  # transformers marks another rank's experts with one too many
            rows = (chosen == index).nonzero()[:, 0]
            out[rows] = multiply(datas[index], words[index], x[rows], None, role)
    return out


@routed_linear.register_fake
def _routed_shape(datas: list[Tensor], specs: str, x: Tensor, chosen: Tensor, role: str) -> Tensor:
    return _linear_shape(datas[0], specs.partition(" ")[0], x, None)


@torch.library.custom_op("embpack::linear_backward", mutates_args=())
def _linear_backward_op(data: Tensor, spec: str, grad: Tensor) -> Tensor:
    return reference.linear_backward(data, spec, grad, backend_for(data).lookup)


@_linear_backward_op.register_fake
def _linear_backward_shape(data: Tensor, spec: str, grad: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], format_from_spec(spec).width))


@torch.library.custom_op("embpack::topk", mutates_args=())
def _topk_op(
    data: Tensor,
    spec: str,
    x: Tensor,
    k: int,
    metric: str,
    allowed: Tensor | None,
    interleave: bool = False,
) -> tuple[Tensor, Tensor]:
    return search.topk(data, spec, x, k, metric, allowed, interleave)


@_topk_op.register_fake
def _topk_shape(
    data: Tensor, spec: str, x: Tensor, k: int, metric: str, allowed: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    arguments.check_topk(data, spec, x, k, metric, allowed)
    shape = *x.shape[:-1], k
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


def _table_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.spec = inputs[1]
    ctx.save_for_backward(inputs[0])


def _linear_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (data,) = ctx.saved_tensors
    x_grad = _linear_backward_op(data, ctx.spec, grad) if ctx.needs_input_grad[2] else None
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return None, None, x_grad, bias_grad, None


def _linear_backward_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, _linear_op(ctx.saved_tensors[0], ctx.spec, grad, None)


_linear_op.register_autograd(_linear_gradient, setup_context=_table_context)
_linear_backward_op.register_autograd(_linear_backward_gradient, setup_context=_table_context)
