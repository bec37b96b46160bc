"""Moves a fold's scales into a model, and finds them again in a converted one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from embpack.model.balance import choose_scales
from embpack.model.structure import Fold
from embpack.model.weights import WeightFit
from embpack.nn import QuantizedModule, float_matrix, module_kind


class Folding:
    """The folds of one model, and the scales chosen for them so far."""

    def __init__(self, folds: list[Fold], weights: Sequence[WeightFit]) -> None:
        self._weights = {module: weight for weight in weights for module in weight.modules}
        self._folds = {module: fold for fold in folds for module in fold.consumers}
        # The fit may hold the model in float32, but these are the types that will be saved.
        self._types: dict[Fold, Any] = {fold: fold.producer.weight.dtype for fold in folds}
        self._scales: dict[Fold, Tensor] = {}

    def balance(self, weight: WeightFit, moment: Tensor) -> None:
        """Choose the scales on a weight's input, if it has a fold that has none yet."""
        fold = self._folds.get(weight.modules[0])
        if fold is None or fold in self._scales or not self._can_take(fold):
            return
        consumers: list[Any] = [self._weights[module] for module in fold.consumers]
        matrices = [(consumer.matrix, consumer.format) for consumer in consumers]
        scales = choose_scales(fold, matrices, moment, weight.input_grid())
        if module_kind(fold.producer) is None:
            scales = _exactly_foldable(scales, fold.producer.weight, self._types[fold])
        else:
            self._weights[fold.producer].divide_rows(scales)
        for consumer in consumers:
            consumer.column_scales = fold.for_columns(scales)
        self._scales[fold] = scales

    @torch.no_grad()
    def apply(self, twins: Mapping[nn.Module, nn.Module] | None = None) -> None:
        """Divide the producers' float parameters. A Linear's table is divided already.

        The Parameters are replaced, since a float copy of the model may share their memory.
        With `twins`, the modules of such a copy are changed instead.
        """
        for fold, scales in self._scales.items():
            producer = fold.producer if twins is None else twins[fold.producer]
            for name, old in list(producer.named_parameters(recurse=False)):
                new = (old / scales.to(old.device)).to(old.dtype)
                setattr(producer, name, nn.Parameter(new, old.requires_grad))

    def _can_take(self, fold: Fold) -> bool:
        consumers = [self._own_packed(module) for module in fold.consumers]
        if not all(weight and weight.awaits_turn for weight in consumers):
            return False
        if module_kind(fold.producer) is None:
            return True
        producer = self._own_packed(fold.producer)
        return producer is not None and producer.takes_row_scales

    def _own_packed(self, module: nn.Module) -> WeightFit | None:
        weight = self._weights.get(module)
        return weight if weight and len(weight.modules) == 1 and weight.format else None


def _exactly_foldable(scales: Tensor, gain: Any, dtype: torch.dtype) -> Tensor:
    """Nearby scales, by which a 16-bit norm weight divides with no rounding."""
    gain = gain.detach().to(scales.device)
    exact = gain.float() / (gain / scales).to(dtype)
    return exact.where(exact.isfinite() & (exact > 0), scales)


def folded_scales(
    folds: list[Fold], reference_folds: list[Fold]
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """By module of a converted model: what its input, and its output, was divided by.

    A norm's scales are the ratio of its two weights; a Linear's are a least-squares fit of its
    rows to the reference's, whose error lies far below that of the codes.
    """
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    for ours, theirs in zip(folds, reference_folds, strict=False):
        if not all(isinstance(module, QuantizedModule) for module in ours.consumers):
            continue
        producer: Any = ours.producer
        if module_kind(producer) is None:
            original: Any = theirs.producer.weight
            scales = (original.detach().float() / producer.weight.detach()).nan_to_num(1, 1, 1)
        elif isinstance(producer, QuantizedModule):
            rows = float_matrix(theirs.producer) * inputs.get(producer, torch.ones(()))
            fit = rows.square().sum(1) / (rows * producer.table.dequantize(torch.float32)).sum(1)
            scales = outputs[producer] = fit.nan_to_num(1, 1, 1)
        else:
            continue
        inputs |= dict.fromkeys(ours.consumers, ours.for_columns(scales))
    return inputs, outputs
