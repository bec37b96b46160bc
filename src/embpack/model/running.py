"""Runs a user's model for our own ends, and leaves it as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from embpack.torch_internals import has_native_bfloat16


class _Float32Products(TorchFunctionMode):
    """Most CPUs multiply 16-bit matrices many times slower than they convert them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = func in (nn.functional.linear, torch.addmm) and not kwargs
        if is_product and all(type(arg) in (Tensor, nn.Parameter, type(None)) for arg in args):
            return func(*(arg if arg is None else arg.float() for arg in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _multiplies_slowly(model: nn.Module) -> bool:
    native = has_native_bfloat16()
    slow = (torch.float16,) if native else (torch.float16, torch.bfloat16)
    return any(weight.is_cpu and weight.dtype in slow for weight in model.parameters())


@contextmanager
def unfused() -> Iterator[None]:
    """torch's fused transformer layers would not call their Linears."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _state(module: nn.Module) -> dict[str, Any]:
    """Its mode, and what a forward may cache on it, as Qwen2.5-VL does its `rope_deltas`."""
    values = chain(vars(module).items(), module.named_buffers(recurse=False))
    cached = {k: v for k, v in values if isinstance(v, Tensor) or type(v) in (int, type(None))}
    return cached | {"training": module.training}


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. The model's state and the random state come back after."""
    states = {module: _state(module) for module in model.modules()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]), unfused(), ExitStack() as stack:
        if _multiplies_slowly(model):
            stack.enter_context(_Float32Products())
        try:
            model.eval()
            yield
        finally:
            for module, state in states.items():
                for name, value in state.items():
                    if getattr(module, name, value) is not value:
                        setattr(module, name, value)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """The model's 16-bit tensors hold float32 values inside the block."""
    tensors = chain(model.parameters(), model.buffers())
    stored = [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
    try:
        for tensor, data in stored:
            tensor.data = data.float()
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data
