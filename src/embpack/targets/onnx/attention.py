"""A language model whose attention is ONNX Runtime's `GroupQueryAttention`.

That operator appends to the cache itself, in place where the loader gives it room. It is handed
the model's own mask, so padding and windows of any kind stay right.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from embpack.integrations.transformers.caches import GrowingLayer
from embpack.integrations.transformers.internals import attending_with, takes_other_attention
from embpack.tasks.cache import cache_over
from embpack.tasks.causal import GrowingCacheLM, cached_call
from embpack.tasks.tracing import Graph

_HEAD_WIDTH_STEP = 8
# What an attention function may be told, besides its scale, that changes no result.
# The operator takes a `softcap` too, but ignores it on WebGPU.
_HARMLESS = ("position_ids", "cache_position", "sliding_window", "use_cache", "is_causal")


class _UnfusableError(Exception):
    pass


class _Layer(GrowingLayer):
    """Holds the past, and passes the new keys and values on without it."""

    def __init__(self, keys: Tensor, values: Tensor, seen: int):
        super().__init__(keys, values)
        self.seen = seen
        self.new: tuple[Tensor, Tensor] | None = None
        self.is_done = False

    def get_seq_length(self) -> int:
        return self.seen  # a cache that is filled in place is longer than that

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = keys, values
        return self.new


class _Attention:
    """transformers' attention function, for one call of the model."""

    def __init__(self, layers: list[_Layer], mask: Tensor):
        self.layers = layers
        batch, total = mask.shape
        self.lasts = torch.full((batch,), total - 1, dtype=torch.int32)
        self.total = torch.scalar_tensor(total, dtype=torch.int32)

    def _layer_of(self, keys: Tensor, values: Tensor) -> _Layer:
        for layer in self.layers:
            if layer.new and layer.new[0] is keys and layer.new[1] is values and not layer.is_done:
                return layer
        raise _UnfusableError

    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        layer, (batch, heads, tokens, width) = self._layer_of(keys, values), queries.shape
        given = (value for name, value in others.items() if name not in _HARMLESS)
        if any(isinstance(value, Tensor) or value for value in given) or attention_mask is None:
            raise _UnfusableError
        if width % _HEAD_WIDTH_STEP or values.shape[-1] != width:
            raise _UnfusableError
        flat = [x.transpose(1, 2).reshape(batch, tokens, -1) for x in (queries, keys, values)]
        past = layer.keys, layer.values, self.lasts, self.total
        present = (batch, keys.shape[1], attention_mask.shape[-1], width)
        output, layer.keys, layer.values = torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::GroupQueryAttention",
            [*flat, *past, None, None, None, attention_mask],
            {
                "num_heads": heads,
                "kv_num_heads": keys.shape[1],
                "scale": float(scaling or width**-0.5),
            },
            dtypes=[torch.float32] * 3,
            shapes=[flat[0].shape, present, present],
            version=1,
        )
        layer.is_done = True
        return output.view(batch, tokens, heads, width), None


class _FusedLM(GrowingCacheLM):
    """Outside a trace, its attention gives zeros."""

    def call(self, past: Mapping[str, Tensor], **inputs: Tensor) -> tuple[Tensor, ...]:
        mask = inputs["attention_mask"]
        cache = cache_over(past, partial(_Layer, seen=mask.shape[1] - inputs["input_ids"].shape[1]))
        with attending_with(self.model.config, _Attention(cache.attending, mask), masked=True):
            outputs = cached_call(self.model, cache, **inputs)
        if not all(layer.is_done for layer in cache.attending):
            raise _UnfusableError
        return outputs


@torch.no_grad()
def with_fused_attention(graph: Graph, model: Any) -> Graph:
    """A language model's graph. It stays as it is where the operator would not do."""
    if not takes_other_attention(model) or model.config.get_text_config() is not model.config:
        return graph
    fused = _FusedLM(model).eval()
    try:
        fused(*graph.inputs)
    except (_UnfusableError, RuntimeError):  # the latter where layers count on the joined keys
        return graph
    return replace(graph, module=fused)
