"""Finds the layers that bear one 8-bit scale for their whole input.

A few huge activations, which some layers of most large encoders get, leave the rest no steps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from embpack.exporters.graphs import Graph
from embpack.nn import QuantizedLinear

LEAST_DB = 20.0  # of a token's output, over the noise that the rounding adds to it


def _rounding_db(layer: Any, x: Tensor, output: Tensor) -> float:
    step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255
    noise = linear((x / step).round() * step - x, layer.weight)
    return float(-10 * (noise.square().sum(-1) / output.square().sum(-1)).mean().log10())


@torch.no_grad()
def tables_without_outliers(graph: Graph, feeds: dict[str, Tensor]) -> set[int]:
    """Their addresses, judged on one run of `graph`."""
    bears: dict[int, bool] = {}

    def judge(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        address = layer.table.data.data_ptr()
        bears[address] = (
            bears.get(address, True) and _rounding_db(layer, inputs[0], output) >= LEAST_DB
        )

    layers = (module for module in graph.module.modules() if isinstance(module, QuantizedLinear))
    hooks = [layer.register_forward_hook(judge) for layer in layers]
    try:
        graph.run(feeds)
    finally:
        for hook in hooks:
            hook.remove()
    return {address for address, is_fine in bears.items() if is_fine}
