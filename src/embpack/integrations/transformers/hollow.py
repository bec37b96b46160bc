"""A copy of a transformers model that has its code and its shapes, and none of its weights.

Each Linear multiplies by a random matrix of low rank, so a few tokens pass through billions of
weights in a moment. The copy is the same for a float model and for its quantized form.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from embpack.integrations.transformers.internals import with_cpu_attention
from embpack.nn import PackedWeight, QuantizedModule, module_kind
from embpack.nn.activations import ActivationQuantizer
from embpack.nn.base import BUFFER
from embpack.nn.conversion import is_transposed_linear
from embpack.torch_internals import own_buffers, own_children, own_parameters

EXPERTS = "experts"  # the name of the module that holds a mixture's routed experts
_RANK = 4
_MOST_DENSE = 1 << 18  # values; a larger parameter is a view that repeats a few
_CHUNK = 4  # Mamba 2 pads a text to whole chunks, which at their real size take gigabytes


class LowRank:
    """The matrix `left @ right`, with as much of a table's interface as `PackedWeight` needs."""

    dtype, device, data = torch.float32, torch.device("cpu"), torch.empty(0, device="cpu")

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right
        self.rows, self.width = len(left), right.shape[1]
        self.is_read = False

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        self.is_read = True
        return functional.linear(functional.linear(x, self.right), self.left, bias)

    def dequantize(self) -> Tensor:
        self.is_read = True
        return self.left @ self.right

    def to(self, *_: Any) -> "LowRank":
        return self


class _Experts(nn.Module):
    """Stands for all routed experts: a few tokens would reach only some of the real ones."""

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        given = (each.float().square().mean() for each in (*routing, *named.values()))
        return hidden_states.tanh() / (1 + sum(given))


def float_class(module: nn.Module) -> Any:
    return next(each for each in type(module).__mro__ if not issubclass(each, QuantizedModule))


def parameter_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Of its own parameters, as they are in float."""
    shapes = {name: each.shape for name, each in module.named_parameters(recurse=False)}
    return shapes | ({"weight": module.weight.shape} if isinstance(module, QuantizedModule) else {})


def _parameter(shape: torch.Size) -> nn.Parameter:
    """Positive, and of so few bits that adding 1 and scaling by powers of two round nothing."""
    values = torch.randint(16, 32, (sum(shape) + 1,)).float() / 32
    values = (values / math.prod(shape[1:])).as_strided(shape, [1] * len(shape))
    return nn.Parameter(values if shape.numel() > _MOST_DENSE else values.contiguous())


def _buffer(own: Tensor) -> Tensor:
    dtype = torch.float32 if own.is_floating_point() else own.dtype
    if own.is_meta:
        return torch.full(own.shape, own.is_floating_point(), dtype=dtype)
    return own.detach().to("cpu", dtype, copy=True)


def hollow(model: nn.Module) -> nn.Module:
    """In float32, on the CPU and in eval mode, with no hooks and no activation quantizers."""

    @cache
    def factors(rows: int, width: int) -> tuple[Tensor, Tensor]:
        right = torch.randn(_RANK, width, dtype=torch.float32) / math.sqrt(_RANK * width)
        return torch.randn(rows, _RANK, dtype=torch.float32), right

    @cache  # a module that is shared stays so
    def copied(module: nn.Module) -> nn.Module:
        new = _with_settings_of(module)
        own_parameters(new).update(dict.fromkeys(own_parameters(module)))  # a bias may be None
        for name, shape in (shapes := parameter_shapes(module)).items():
            own_parameters(new)[name] = _parameter(shape)
        for name, buffer in own_buffers(module).items():
            if not (name == BUFFER and isinstance(module, QuantizedModule)):
                own_buffers(new)[name] = None if buffer is None else _buffer(buffer)
        for name, child in own_children(module).items():
            if child is None or isinstance(child, ActivationQuantizer):
                own_children(new)[name] = None
            else:
                own_children(new)[name] = _Experts() if name == EXPERTS else copied(child)
        if module_kind(module) == "linear":
            transposed = is_transposed_linear(module)
            matrix: Any = LowRank(*factors(*shapes["weight"][:: -1 if transposed else 1]))
            vars(new)["weight"] = PackedWeight(matrix, transposed)  # which hides the Parameter
        return new

    return copied(model).eval()


def _with_settings_of(module: nn.Module) -> nn.Module:
    """A module of its float class with its plain attributes, and nothing else."""
    new = object.__new__(float_class(module))
    nn.Module.__init__(new)
    state = nn.Module.__getstate__(module)
    state.pop("forward", None)
    if "config" in state:
        state["config"] = with_cpu_attention(state["config"])
    if isinstance(state.get("chunk_size"), int):
        state["chunk_size"] = _CHUNK
    vars(new).update(state | vars(new))
    return new
