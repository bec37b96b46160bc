"""Runs a user's model for our own ends, and leaves it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from embpack.model.placing import BorrowedProducts, multiplies_slowly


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
        if multiplies_slowly(model):
            stack.enter_context(BorrowedProducts())
        try:
            model.eval()
            yield
        finally:
            for module, state in states.items():
                for name, value in state.items():
                    if getattr(module, name, value) is not value:
                        setattr(module, name, value)
