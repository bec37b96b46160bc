"""The `torch.ops.embpack` operators: one graph node each, with shape functions and gradients.

`spec` is the table's `format.spec`, so the same operators serve packed and adaptive tables.
"""

from typing import Any

import torch
from torch import Tensor

from embpack.formats import format_from_spec
from embpack.kernels import arguments, reference, search
from embpack.kernels.backends import backend_for, multiply


@torch.library.custom_op("embpack::lookup", mutates_args=())
def lookup(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return backend_for(data).lookup(data, spec, ids, row_map, dtype)


@lookup.register_fake
def _lookup_shape(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    width = arguments.check_lookup(data, spec, ids, row_map, dtype)
    return data.new_empty((*ids.shape, width), dtype=dtype)


@torch.library.custom_op("embpack::bag", mutates_args=())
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
    """The ids are 1-D, and a `padding_idx` of -1 means none."""
    return backend_for(data).bag(
        data, spec, ids, offsets, mode, weights, padding_idx, include_last_offset, row_map, dtype
    )


@bag.register_fake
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
    products = (lookup(data, ctx.spec, ids, row_map, grad.dtype) * grad[owners]).sum(1)
    weight_grad = products.masked_fill(ids == ctx.padding_idx, 0).to(weights.dtype)
    return None, None, None, None, None, weight_grad, None, None, None, None


bag.register_autograd(_bag_gradient, setup_context=_bag_context)


@torch.library.custom_op("embpack::many_bags", mutates_args=())
def many_bags(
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


@many_bags.register_fake
def _many_bags_shape(datas: list[Tensor], specs: str, modes: str, *args: Any) -> Tensor:
    shape = arguments.check_many_bags(datas, specs.split(), modes.split(), *args)
    arguments.check_tables(datas, specs.split())
    return datas[0].new_empty(shape, dtype=args[-1])


@torch.library.custom_op("embpack::linear", mutates_args=())
def linear(data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = "") -> Tensor:
    return multiply(data, spec, x, bias, role)


@linear.register_fake
def _linear_shape(
    data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = ""
) -> Tensor:
    return x.new_empty((*x.shape[:-1], arguments.check_linear(data, spec, x, bias)))


@torch.library.custom_op("embpack::linear_backward", mutates_args=())
def linear_backward(data: Tensor, spec: str, grad: Tensor) -> Tensor:
    return reference.linear_backward(data, spec, grad, backend_for(data).lookup)


@linear_backward.register_fake
def _linear_backward_shape(data: Tensor, spec: str, grad: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], format_from_spec(spec).width))


@torch.library.custom_op("embpack::topk", mutates_args=())
def topk(
    data: Tensor, spec: str, x: Tensor, k: int, metric: str, allowed: Tensor | None
) -> tuple[Tensor, Tensor]:
    return search.topk(data, spec, x, k, metric, allowed)


@topk.register_fake
def _topk_shape(data: Tensor, spec: str, x: Tensor, k: int, *args: Any) -> tuple[Tensor, Tensor]:
    arguments.check_topk(data, spec, x, k, *args)
    shape = *x.shape[:-1], k
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


def _table_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.spec = inputs[1]
    ctx.save_for_backward(inputs[0])


def _linear_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (data,) = ctx.saved_tensors
    x_grad = linear_backward(data, ctx.spec, grad) if ctx.needs_input_grad[2] else None
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return None, None, x_grad, bias_grad, None


def _linear_backward_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, linear(ctx.saved_tensors[0], ctx.spec, grad, None)


linear.register_autograd(_linear_gradient, setup_context=_table_context)
linear_backward.register_autograd(_linear_backward_gradient, setup_context=_table_context)
