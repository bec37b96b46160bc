"""Copies of a model that share its weights, so that a comparison needs no second set."""

import copy
from collections.abc import Hashable
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def twin(model: M) -> M:
    """The same modules again over the same memory. Quantizing one leaves the other in float."""
    return Caster(None).copy(model)


class Caster:
    """Gives models in one type without changing them. Weights that they share are cast once."""

    def __init__(self, dtype: torch.dtype | None):
        self._dtype = dtype
        # Each source is kept with its cast, so that no other tensor can take its address.
        self._casts: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def ready(self, model: M) -> M:
        """The model in eval mode and in the type: itself if it is so already, else a twin."""
        if self._needs_cast(model):
            return self.copy(model).to(self._dtype).eval()
        return self.copy(model).eval() if any(m.training for m in model.modules()) else model

    def copy(self, model: M) -> M:
        memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
        for parameter in model.parameters():
            memo[id(parameter)] = nn.Parameter(self._cast(parameter), requires_grad=False)
        for module in model.modules():  # a large tokenizer takes seconds to copy
            for name in ("tokenizer", "processor"):
                if name in vars(module):
                    memo[id(vars(module)[name])] = vars(module)[name]
        return copy.deepcopy(model, memo)

    def _needs_cast(self, model: nn.Module) -> bool:
        types = {p.dtype for p in model.parameters() if p.is_floating_point()}
        return self._dtype is not None and types != {self._dtype}

    def _cast(self, weight: Tensor) -> Tensor:
        if self._dtype is None or not weight.is_floating_point():
            return weight.detach()
        key = (weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride())
        if key not in self._casts:
            self._casts[key] = (weight, weight.detach().to(self._dtype))
        return self._casts[key][1]
