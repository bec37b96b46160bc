"""A transformers cache that starts from a graph's inputs, and writes to none of them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

__all__ = ["Cache", "CrossLayer", "GraphCache", "GrowingLayer"]


class GrowingLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor):
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def get_seq_length(self) -> int:
        return self.keys.shape[-2]


class CrossLayer(GrowingLayer):
    """Keeps the first `total` keys and values."""

    def __init__(self, keys: Tensor, values: Tensor, total: int):
        super().__init__(keys, values)
        self.kept = torch.arange(total)  # a tracer would fix a slice's length

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (
            x.index_select(2, self.kept) for x in super().update(*args, **kwargs)
        )
        return self.keys, self.values


class GraphCache(Cache):
    """`past` is by layer and part: "keys", "values", "conv" or "recurrent".

    With no keys in it, attention keeps its own, and gets the new ones as they are.
    """

    def __init__(self, past: Mapping[tuple[int, str], Tensor], layer: Callable[..., Any]):
        self._held = dict(past)
        pairs = {i: (x, past[i, "values"]) for (i, part), x in past.items() if part == "keys"}
        # Any layer may be asked how many tokens came before, so one without keys borrows some.
        count = max(index for index, _ in past) + 1 if pairs else 0
        super().__init__(layers=[layer(*pairs.get(i, pairs[min(pairs)])) for i in range(count)])
        self.attending = [self.layers[index] for index in pairs]

    def present(self) -> list[Tensor]:
        """In the order of `past`."""
        return [
            getattr(self.layers[index], part) if part in ("keys", "values") else x
            for (index, part), x in self._held.items()
        ]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys, values, *args, **kwargs) if self.layers else (keys, values)

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # or a single token's convolution would shift its state in place

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._held[layer_idx, "conv"]

    def update_conv_state(self, new: Tensor, layer_idx: int, *_: Any, **__: Any) -> Tensor:
        joined = torch.cat([old := self._held[layer_idx, "conv"], new], dim=-1)
        self._held[layer_idx, "conv"] = joined[..., -old.shape[-1] :]
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._held[layer_idx, "recurrent"]

    def update_recurrent_state(self, new: Tensor, layer_idx: int, *_: Any, **__: Any) -> Tensor:
        self._held[layer_idx, "recurrent"] = new
        return new

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0
