"""Moves a fold's scales into a model, and finds them again in a converted one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from embpack.model.structure import Fold, structure_of
from embpack.nn import QuantizedModule, float_matrix, module_kind
from embpack.ptq.balance import choose_scales
from embpack.ptq.wrappers import Wrapper


class Folder:
    """The folds of one prepared model, and the scales chosen for them so far."""

    def __init__(self, folds: list[Fold], wrappers: Mapping[nn.Module, Wrapper]) -> None:
        self._wrappers = dict(wrappers)
        self._folds = {module: fold for fold in folds for module in fold.consumers}
        self._scales: dict[Fold, Tensor] = {}

    def balance(self, module: nn.Module, moment: Tensor) -> None:
        """Choose the scales on `module`'s input, if it has a fold that has none yet."""
        fold = self._folds.get(module)
        if fold is None or fold in self._scales or not self._can_take(fold):
            return
        observers = [self._weight(consumer) for consumer in fold.consumers]
        weights = [(observer.matrix, observer.format) for observer in observers]
        activation = self._wrappers[module].activations.get("act_in")
        scales = choose_scales(fold, weights, moment, activation)
        if module_kind(fold.producer) is None:
            scales = _exactly_foldable(scales, fold.producer.weight)
        else:
            self._weight(fold.producer).divide_rows(scales)
        for observer in observers:
            observer.column_scales = fold.for_columns(scales)
        self._scales[fold] = scales

    @torch.no_grad()
    def apply(self) -> None:
        """Divide the producers' float parameters. A Linear's table is divided already.

        The Parameters are replaced, since a float copy of the model may share their memory.
        """
        for fold, scales in self._scales.items():
            for name, old in list(fold.producer.named_parameters(recurse=False)):
                new = (old / scales.to(old.device)).to(old.dtype)
                setattr(fold.producer, name, nn.Parameter(new, old.requires_grad))

    def _weight(self, module: nn.Module) -> Any:
        return self._wrappers[module].weight if module in self._wrappers else None

    def _can_take(self, fold: Fold) -> bool:
        consumers = [self._weight(module) for module in fold.consumers]
        if not all(_is_own_packed(w) and w.wants_inputs and not w.is_fitted for w in consumers):
            return False
        if module_kind(fold.producer) is None:
            return True
        producer = self._weight(fold.producer)
        return _is_own_packed(producer) and producer.spec.granularity != "tensor"


def _is_own_packed(weight: Any) -> bool:
    return weight is not None and len(weight.modules) == 1 and weight.format is not None


def _exactly_foldable(scales: Tensor, gain: Any) -> Tensor:
    """Nearby scales, by which a 16-bit norm weight divides with no rounding."""
    gain = gain.detach()
    exact = gain.float() / (gain / scales).to(gain.dtype)
    return exact.where(exact.isfinite() & (exact > 0), scales)


def folded_scales(
    model: nn.Module, reference: nn.Module
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """By module of a converted model: what its input, and its output, was divided by.

    A norm's scales are the ratio of its two weights; a Linear's are a least-squares fit of its
    rows to the reference's, whose error lies far below that of the codes.
    """
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    for ours, theirs in zip(structure_of(model).folds, structure_of(reference).folds, strict=False):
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
