"""The kernels as the rest of embpack calls them.

A plain eager call goes straight to its backend, since the dispatcher costs more than a small
lookup. Whenever something may be watching (a compiler, a tracer, autograd), it is an operator.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from embpack.kernels import ops, search
from embpack.kernels.backends import backend_for, multiply
from embpack.torch_internals import autocasts, dispatch_modes, is_transformed, jit_trace

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _unobserved(data: Tensor, operand: Tensor) -> bool:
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
    run = backend_for(data).lookup if _unobserved(data, ids) else ops.lookup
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
    run = backend_for(data).bag if direct else ops.bag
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
    return ops.many_bags(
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
        return ops.linear(data, spec, _as_autocast(x), bias)
    return ops.linear(data, spec, _as_autocast(x), bias, role)


def topk(
    data: Tensor, spec: str, x: Tensor, k: int, metric: str, allowed: Tensor | None
) -> tuple[Tensor, Tensor]:
    run = search.topk if _unobserved(data, x) else ops.topk
    return run(data, spec, x.detach(), k, metric, allowed)
