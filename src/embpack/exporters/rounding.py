"""Activation quantizers as plain arithmetic, for targets that have no operator for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from embpack.ptq.activations import grid_for


def _static(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    return (((x / scale).round() + zero_point).clamp(low, high) - zero_point) * scale


def _per_channel(
    x: Tensor, scales: Sequence[float], zero_points: Sequence[int], low: int, high: int
) -> Tensor:
    return _static(x, torch.tensor(scales), torch.tensor(zero_points).float(), low, high)


def _per_token(x: Tensor, low: int, high: int, symmetric: bool) -> Tensor:
    least, most = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    return _static(x, *grid_for(least, most, low, high, symmetric), low, high)


PER_TOKEN = torch.ops.embpack.quantize_per_token.default
_ARITHMETIC = {
    torch.ops.embpack.quantize_static.default: _static,
    torch.ops.embpack.quantize_per_channel.default: _per_channel,
    PER_TOKEN: _per_token,
}


def spell_out_rounding(module: GraphModule) -> None:
    """Replace every activation quantizer of `module`, in place. Capture it again."""
    for node in module.graph.nodes:
        node.target = _ARITHMETIC.get(node.target, node.target)
    module.recompile()
