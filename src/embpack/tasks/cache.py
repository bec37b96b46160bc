"""A language model's cache as a graph's tensors, under the names that the ONNX loaders know.

A layer has keys and values, which grow. Or it has a state of fixed size, which starts as zeros:
the last inputs of a convolution, and the matrices of a recurrence.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.tasks.recurrent import recurrence_of
from embpack.tasks.tracing import BATCH_AXES, PAST, Axes, present_name

PAST_AXES: Axes = ("batch", None, "past_tokens")
PRESENT_AXES: Axes = ("batch", None, "all_tokens")

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
RECURRENT_LAYERS = {"linear_attention", "hybrid", "hybrid_sliding"}
STATE_LAYERS = {"conv", *RECURRENT_LAYERS}


def layer_types(model: Any) -> list[str]:
    """As transformers' cache sees them."""
    from transformers.cache_utils import get_layer_types_and_kwargs

    return list(get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))[0])


def has_state(model: Any) -> bool:
    """Whether it remembers more than keys and values, as far as its config tells."""
    return not STATE_LAYERS.isdisjoint(layer_types(model))


def _unknown_state(model: Any) -> str:
    return (
        f"{type(model).__name__} keeps a state that embpack has no graph for; "
        "export it from Python with example inputs"
    )


def state_refusal(model: Any) -> str | None:
    """Why a language model has no graph with a cache."""
    from transformers import DynamicCache

    known = _ATTENTION_LAYERS | (STATE_LAYERS if recurrence_of(model) else {"conv"})
    layers = DynamicCache(config=model.config).layers
    is_known = (
        set(layer_types(model)) <= known
        and all(getattr(layer, "number_of_states", 1) == 1 for layer in layers)
        and "cache" in inspect.signature(model.forward).parameters
    )
    return None if is_known else _unknown_state(model)


def empty_cache(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """Zeros, for a traceable model. Keys and values are `[batch, heads, length, head width]`."""
    from transformers import DynamicCache

    cache, recurrent = DynamicCache(config=model.config), recurrence_of(model)
    with torch.no_grad():
        model(input_ids=torch.zeros(1, 1, dtype=torch.long), cache=cache, use_cache=True)
    past = {}
    for index, layer in enumerate(cache.layers):
        for part in ("key", "value"):
            if (x := getattr(layer, f"{part}s", None)) is not None:
                past[f"{PAST}.{index}.{part}"] = torch.zeros(batch, x.shape[1], length, x.shape[3])
        for kind, states in (("conv", "conv_states"), (recurrent, "recurrent_states")):
            if (x := getattr(layer, states, {}).get(0)) is not None:
                past[f"past_{kind}.{index}"] = torch.zeros(batch, *x.shape[1:])
    if not past:
        raise InputError(_unknown_state(model))
    return past


def cache_axes(names: Iterable[str]) -> tuple[dict[str, Axes], dict[str, Axes]]:
    """Of the cache that goes in, and of the one that comes out."""
    past = {name: PAST_AXES if name.startswith(PAST) else BATCH_AXES for name in names}
    grown = {PAST_AXES: PRESENT_AXES}
    return past, {present_name(name): grown.get(axes, axes) for name, axes in past.items()}


def cache_over(past: Mapping[str, Tensor], layer: Callable[..., Any] | None = None) -> Any:
    """A transformers cache that starts from these tensors. `layer` takes keys and values."""
    from embpack.integrations.transformers.caches import GraphCache, GrowingLayer

    return GraphCache({_slot(name): x for name, x in past.items()}, layer or GrowingLayer)


def _slot(name: str) -> tuple[int, str]:
    kind, index, *part = name.split(".")
    return int(index), f"{part[0]}s" if part else "conv" if kind == "past_conv" else "recurrent"
