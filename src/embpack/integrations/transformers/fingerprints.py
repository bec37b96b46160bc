"""Tells whether a float model is the one that was quantized, which its name alone cannot."""

import zlib
from typing import Any

import torch
from torch import nn

from embpack.formats import dtype_name

ATTRIBUTE = "source_fingerprint"
_ALIASES = "fingerprint_aliases"
_TYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}
_CHUNK = 1 << 22


def _checksum(model: Any, scope: str, dtype: torch.dtype) -> str:
    """Of its weights, as a model that was loaded in `dtype` has them."""
    checksum, part = 0, getattr(model, "base_model", model) if scope == "base" else model
    for name, weight in part.named_parameters():
        if "pooler" not in name:  # which is random where the source has none
            for chunk in weight.detach().flatten().split(_CHUNK):
                checksum = zlib.crc32(chunk.to("cpu", dtype).view(torch.uint8).numpy(), checksum)
    return f"{scope}:{dtype_name(dtype)}:{checksum:08x}"


def fingerprint_of(model: Any) -> str | None:
    """None if it has no source, or has weights that cannot be read."""
    weights = list(model.parameters())
    are_plain = all(type(w) is nn.Parameter and not w.is_meta for w in weights)
    types = [dtype for dtype in _TYPES.values() if any(w.dtype == dtype for w in weights)]
    if not (getattr(model, "name_or_path", None) and are_plain and types):
        return None
    scope = "base" if getattr(model, "base_model", model) is model else "whole"  # with its head
    own = _checksum(model, scope, types[0])
    return getattr(model, _ALIASES, {}).get(own, own)


def inherit_fingerprint(trimmed: Any, fingerprint: str | None) -> None:
    """A trimmed model stands for the whole one, until its weights change."""
    setattr(trimmed, _ALIASES, {fingerprint_of(trimmed): fingerprint})


def record_fingerprint(model: Any) -> None:
    if not hasattr(model, ATTRIBUTE) and (fingerprint := fingerprint_of(model)):
        setattr(model, ATTRIBUTE, fingerprint)


def has_fingerprint(model: Any, fingerprint: str) -> bool:
    """`model` must be in float32, or in the type that it is stored in."""
    scope, _, rest = fingerprint.partition(":")
    dtype = _TYPES.get(rest.partition(":")[0])
    return dtype is not None and _checksum(model, scope, dtype) == fingerprint
