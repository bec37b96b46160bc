"""Opens whatever the command line calls MODEL: a hub name, a folder or a checkpoint file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from embpack.errors import InputError, MissingFileError
from embpack.integrations import llama2c
from embpack.integrations.sentence_transformers import (
    holds_sentence_transformer,
    load_sentence_transformer,
)
from embpack.integrations.transformers import hub
from embpack.integrations.transformers.structure import ModelKind, model_kind, outermost_models
from embpack.nn.swap import packed_tables
from embpack.texts import FilePath

__all__ = ["OpenedModel", "model_kind", "open_model", "open_source", "open_tokenizer", "source_of"]


@dataclass(frozen=True, kw_only=True)
class OpenedModel:
    model: Any  # a transformers or sentence-transformers model, in eval mode
    tokenizer: Any  # None if it has none
    kind: ModelKind
    source: str | None  # the float model that a packed one was made from; else its own name
    packed: bool


def _origin(model: Any) -> Any:
    configs = (
        getattr(inner.config, "quantization_config", None) for inner in outermost_models(model)
    )
    return next((config for config in configs if hasattr(config, "source")), None)


def source_of(model: Any) -> str | None:
    """The name of the float model that this one is, or was made from."""
    if (origin := _origin(model)) is not None:
        return origin.source
    return next((inner.name_or_path or None for inner in outermost_models(model)), None)


def load_model(name: FilePath, *, dtype: torch.dtype | None = None) -> Any:
    """A folder's or a hub name's model, in the class that saved it."""
    name = os.fspath(name)
    load = load_sentence_transformer if holds_sentence_transformer(name) else hub.load_model
    return load(name, dtype)


def _open_checkpoint(path: str, params: FilePath | None, dtype: torch.dtype | None) -> Any:
    model = llama2c.load_checkpoint(path, params=params)
    model.name_or_path = str(Path(path).resolve())
    model.checkpoint_params = None if params is None else str(Path(params).resolve())
    return model if dtype is None else model.to(dtype)


def open_tokenizer(name: FilePath) -> Any:
    if Path(name).is_file() or Path(name).suffix in (".bin", ".model"):
        return llama2c.load_tokenizer(name)
    if (tokenizer := hub.load_tokenizer(os.fspath(name))) is None:
        raise MissingFileError(f"{name} has no tokenizer")
    return tokenizer


def open_model(
    name: FilePath,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: FilePath | None = None,
    params: FilePath | None = None,
) -> OpenedModel:
    """A float or quantized model with its tokenizer, in the type it is stored in or in `dtype`.

    `tokenizer` names another one. `params` is the params.json of a Meta-style checkpoint.
    """
    name = os.fspath(name)
    is_checkpoint = llama2c.is_checkpoint(name)
    if params is not None and not is_checkpoint:
        raise InputError(f"--params is for a .pt or .pth checkpoint, and {name} is not one")
    model = (
        _open_checkpoint(name, params, dtype) if is_checkpoint else load_model(name, dtype=dtype)
    )
    if tokenizer is not None:
        opened = open_tokenizer(tokenizer)
    elif is_checkpoint:
        opened = None
    else:
        opened = getattr(model, "tokenizer", None) or hub.load_tokenizer(name)
    packed = bool(packed_tables(model))
    source = source_of(model) if packed else name
    return OpenedModel(
        model=model, tokenizer=opened, kind=model_kind(model), source=source, packed=packed
    )


def open_source(opened: OpenedModel, *, dtype: torch.dtype | None = None) -> Any:
    """The float model that a packed one was made from."""
    if opened.source is None:
        raise InputError("this model does not record the float model that it was made from")
    if llama2c.is_checkpoint(opened.source):
        params = getattr(_origin(opened.model), "source_params", None)
        return _open_checkpoint(opened.source, params, dtype)
    return load_model(opened.source, dtype=dtype)
