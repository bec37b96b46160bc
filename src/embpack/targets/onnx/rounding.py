"""ONNX Runtime's fast products round their input to 8 bits: what spares each layer the worst of
that, and the same arithmetic in PyTorch."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from embpack.nn import QuantizedLinear, QuantizedModule
from embpack.quantizers.observers import needs_wide_input, round_blocks
from embpack.tables import PackedTable, Table
from embpack.targets.base import ExportJob
from embpack.targets.onnx.tables import Blocks, block_size, integer_steps
from embpack.tasks.encoder import TextEncoding
from embpack.tasks.interface import TRIAL_TOKENS

_JUDGED_ROWS = 1024
_WEBGPU_BLOCK = 128  # the input columns that share a scale in its `MatMulNBits`


@dataclass(frozen=True)
class Rounding:
    """How one table's product takes its input."""

    is_integer: bool = False  # by `integer_product`, with a scale for each token
    is_wide: bool = False  # in two parts, which hold about 16 bits
    smoothing: Tensor | None = None  # float16 factors for the input, which the weights undo

    def block(self, table: Table) -> int:
        """How many columns share a scale."""
        if self.is_integer or not isinstance(table, PackedTable):
            return table.width
        return block_size(table.format, multiplied=True)

    def wide_block(self, table: Table) -> int:
        """The same for the first of two parts, which no device should round more coarsely."""
        return max(self.block(table), _WEBGPU_BLOCK)


def rounds_inputs(job: ExportJob) -> bool:
    """The runtime also fuses a portable graph's products into its fast ones."""
    return job.folder or job.portable


def _smoothing(x: Tensor) -> Tensor:
    """Moves half of each outlier channel's size into the weights, as SmoothQuant does."""
    peaks = x.abs().amax(0)
    return (peaks / peaks.median()).nan_to_num(1).clamp(1, 2**16).rsqrt().half()


def _rounding(table: Table, x: Tensor, *, is_integer: bool, follows_norm: bool) -> Rounding:
    x, weight = x.reshape(-1, table.width), table.lookup(_some_rows(table)).float()
    smoothing = None
    # Only a norm's outliers keep to the same channels, so that a few texts find them.
    if is_integer and follows_norm and isinstance(table, PackedTable):
        smoothing = _smoothing(x)
        x, weight = x * smoothing, weight / smoothing
    is_wide = needs_wide_input(x, weight, Rounding(is_integer).block(table))
    return Rounding(is_integer, is_wide, smoothing)


def _some_rows(table: Table) -> Tensor:
    return torch.arange(0, table.rows, -(-table.rows // _JUDGED_ROWS))


def _integer_layers(job: ExportJob) -> set[QuantizedModule]:
    """An encoder's, in a folder. A tied head shares the lookup's blocks instead."""
    if not (job.folder and isinstance(job.interface, TextEncoding)):
        return set()
    modules = [module for module in job.packed.modules() if isinstance(module, QuantizedModule)]
    looked_up = {address(m.table) for m in modules if not isinstance(m, QuantizedLinear)}
    return {module for module in modules if address(module.table) not in looked_up}


def address(table: Table) -> int:
    """Copies of a model, and its traced graphs, share their tables' bytes."""
    return table.data.data_ptr()


@torch.no_grad()
def choose_roundings(job: ExportJob) -> dict[int, Rounding]:
    """By each table's address, from the first input that it meets in the export's own trials."""
    found: dict[int, Rounding] = {}
    if not rounds_inputs(job):
        return found
    integer, last_norm = _integer_layers(job), [None]

    def see(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if "Norm" in type(module).__name__:
            last_norm[0] = output
        elif isinstance(module, QuantizedLinear) and address(module.table) not in found:
            (x,) = *args, *kwargs.values()
            facts = {"is_integer": module in integer, "follows_norm": x is last_norm[0]}
            if x.numel():
                found[address(module.table)] = _rounding(module.table, x, **facts)

    # If the model refuses a trial's inputs, the check says so.
    with ExitStack() as hooks, suppress(Exception):
        for module in job.packed.modules():
            hooks.enter_context(module.register_forward_hook(see, with_kwargs=True))
        if job.is_module:
            job.packed(*job.inputs)
        else:
            for trial in job.interface.trials(TRIAL_TOKENS):
                trial.expected(job.packed)
    return {address(layer.table): Rounding(is_integer=True) for layer in integer} | found


def _product(layer: Any, rounding: Rounding, input: Tensor) -> Tensor:
    table, smoothing = layer.table, 1 if rounding.smoothing is None else rounding.smoothing
    x = input * smoothing
    parts = [x]
    if rounding.is_wide:
        parts = [whole := round_blocks(x, rounding.wide_block(table)), x - whole]
    rounded = torch.stack([round_blocks(part, rounding.block(table)) for part in parts]).sum(0)
    if rounding.is_integer:
        weight = table.dequantize().float() / smoothing
        steps = integer_steps(weight)[:, None]
        return linear(rounded, (weight / steps).round() * steps, layer.bias)
    output = QuantizedLinear.forward(layer, rounded)
    if not isinstance(table, PackedTable):
        return output
    blocks, fmt = Blocks(table, multiplied=True), table.format
    if blocks.remainder is None:
        return output
    part, factor = blocks.remainder  # which is multiplied by the exact input
    errors = pad(x - rounded, (0, -fmt.width % fmt.group_width)).unflatten(-1, (fmt.groups, -1))
    return output + linear(errors.sum(-1) * factor, getattr(blocks, part).float())


def imitate(model: nn.Module, roundings: dict[int, Rounding]) -> None:
    """Make the model's Linears compute what their operators in the graph do."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear) and address(layer.table) in roundings:
            layer.forward = partial(_product, layer, roundings[address(layer.table)])  # type: ignore[method-assign]
