"""sentence-transformers models. Their transformer saves and loads itself as any other does."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embpack.extras import require
from embpack.integrations.transformers.hub import find_file
from embpack.integrations.transformers.structure import outermost_models

_CLASSES = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")


def is_sentence_transformer(model: object) -> bool:
    package = sys.modules.get("sentence_transformers")
    return isinstance(model, tuple(getattr(package, n) for n in _CLASSES if hasattr(package, n)))


def holds_sentence_transformer(name: str) -> bool:
    return find_file(name, "modules.json") is not None


def load_sentence_transformer(name: str, dtype: torch.dtype | None = None) -> Any:
    package = require("sentence_transformers", "sentence-transformers")
    settings = find_file(name, "config_sentence_transformers.json")
    saved = json.loads(settings.read_bytes()).get("model_type") if settings else None
    model_class = getattr(package, saved if saved in _CLASSES else _CLASSES[0])
    model = model_class(name, device="cpu", trust_remote_code=False).eval()
    return model if dtype is None else model.to(dtype)


def check_reloadable(model: Any, tables: Collection[nn.Module]) -> None:
    inside = {module for inner in outermost_models(model) for module in inner.modules()}
    for name, module in model.named_modules():
        if module in tables and module not in inside:
            raise ValueError(f"sentence-transformers could not load {name} back as a table")


def save_sentence_transformer(model: Any, folder: Path) -> None:
    # A card is written by running the model, and the source's own card describes the float one.
    model.save(str(folder), create_model_card=False)
