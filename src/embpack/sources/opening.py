"""Turns what a user names into an object, for every verb and command. Weights load on first use."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from embpack import storage
from embpack.errors import InputError, MissingFileError, option
from embpack.integrations import llama2c
from embpack.integrations.sentence_transformers import owners_of_tables
from embpack.integrations.transformers.provenance import has_fingerprint
from embpack.nn.swap import packed_tables
from embpack.sources import hub
from embpack.sources.published import (
    as_published,
    hold_to_published,
    load_tokenizer,
)
from embpack.sources.tensors import is_source
from embpack.storage.header import TORCH_ARCHIVE, describe_file
from embpack.texts import FilePath

EXPORT_RECORD = "export.json"  # in an exported folder, or in the one beside an exported file
# Files for other runtimes, so that a verb which needs a model can say what it got instead.
EXPORT_SUFFIXES = (".onnx", ".pte", ".gguf", ".circle")


@dataclass(frozen=True)
class _File:
    path: Path

    def tables(self) -> Any:
        """Those that `save` or `quantize_file` wrote there."""
        if is_source(self.path) and (self.path.is_dir() or describe_file(self.path)):
            kind = describe_file(self.path) or "a distributed checkpoint"
            raise InputError(f"{self.path} is {kind}, with no quantized table: quantize it first")
        return storage.load_tables(self.path)


class Export(_File):
    """A file or a folder for another runtime."""

    @property
    def description(self) -> str:
        return describe_file(self.path) or "an export"


class TensorFile(_File):
    """Tables, float matrices or a module's state, with no model's code to go with them."""


@dataclass(kw_only=True)
class StoredModel:
    """A float or quantized model in a folder, on the hub or in a llama2.c checkpoint."""

    name: str
    dtype: torch.dtype | None = None  # None keeps the stored one
    tokenizer_name: FilePath | None = None  # of another tokenizer than its own
    params: FilePath | None = None  # a Meta-style checkpoint's params.json
    revision: str | None = None

    @cached_property
    def model(self) -> Any:
        """In eval mode, and in the class that saved it."""
        if not llama2c.is_checkpoint(self.name):
            hub.fetch_settings(self.name, self.revision)
            has_modules = hub.find_file(self.name, "modules.json", revision=self.revision)
            load = hub.load_sentence_model if has_modules else hub.load_model
            hold_to_published(model := load(self.name, self.dtype, revision=self.revision))
            return model
        model = llama2c.load_checkpoint(self.name, params=self.params)
        model.name_or_path = str(Path(self.name).resolve())
        model.checkpoint_params = self.params and str(Path(self.params).resolve())
        return model if self.dtype is None else model.to(self.dtype)

    @cached_property
    def tokenizer(self) -> Any:
        """None if it has none."""
        if self.tokenizer_name is not None:
            return open_tokenizer(self.tokenizer_name)
        if llama2c.is_checkpoint(self.name):
            return None
        carried = getattr(self.model, "tokenizer", None)
        return carried or load_tokenizer(self.name, revision=self.revision)

    @property
    def is_quantized(self) -> bool:
        return bool(packed_tables(self.model))

    @property
    def source(self) -> str | None:
        """The name of the float model that it is, or was made from."""
        return source_of(self.model) if self.is_quantized else self.name

    def refuse_other_method(self) -> None:
        """Before the model is loaded, for which that method's package would be asked for."""
        if not llama2c.is_checkpoint(self.name):
            method = hub.quantization_method(self.name, self.revision)
            if method in (None, "embpack", hub.DECODED_METHOD):
                return
            raise InputError(
                f"This model is already quantized: start from its float one ({self.name} was "
                f"quantized with {method})"
            )

    def outline(self) -> Any:
        """The model, but with no weights where they would have to be downloaded."""
        is_remote = not Path(self.name).exists() and not llama2c.is_checkpoint(self.name)
        return (hub.float_skeleton(self.name) if is_remote else None) or self.model


class OtherWeightsError(InputError):
    """The model under a source's name is not the one that was quantized."""


@dataclass(frozen=True)
class Origin:
    """The float model that a quantized one, or an export, was made from."""

    name: str
    params: str | None = None
    revision: str | None = None
    fingerprint: str | None = None  # files of format version 1 have none

    def open(self, dtype: torch.dtype | None) -> Any:
        stored = StoredModel(
            name=self.name, dtype=dtype, params=self.params, revision=self.revision
        )
        exact = stored if dtype in (None, torch.float32) else replace(stored, dtype=torch.float32)
        if exact.is_quantized:
            raise OtherWeightsError(f"it was made from {self.name}, which is quantized by now")
        if not self.is_of(exact.model):
            raise OtherWeightsError(
                f"it was loaded from {self.name}, but had other weights when it was quantized, "
                "as after training or merging an adapter"
            )
        return stored.model

    def is_of(self, model: Any) -> bool:
        inner = owners_of_tables(model)[:1]
        return not self.fingerprint or any(has_fingerprint(m, self.fingerprint) for m in inner)


Opened = StoredModel | TensorFile | Export


def open_named(
    name: FilePath,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: FilePath | None = None,
    params: FilePath | None = None,
    revision: str | None = None,
) -> Opened:
    """What a hub name, a folder or a file is. The keywords are for a model."""
    path, name = Path(name), os.fspath(name)
    if revision is not None and path.exists():
        raise InputError(f"{option('revision')} is for a model on the hub, and {name} is local")
    if path.is_dir():
        storage.settle(path)
        if (path / EXPORT_RECORD).is_file():
            return Export(path)
        is_model = any((path / file).exists() for file in ("config.json", "modules.json"))
        for file in () if is_model else (storage.TABLES_FILE, storage.MODEL_FILE):
            if (path / file).exists():
                return TensorFile(path / file)
    if is_source(path):
        return TensorFile(path)
    if path.suffix.lower() in EXPORT_SUFFIXES and not path.is_dir():
        if not path.exists():
            raise MissingFileError(f"no such file: {path}")
        return Export(path)
    if not llama2c.is_checkpoint(name) or describe_file(path) not in (None, TORCH_ARCHIVE):
        if path.is_file():
            return TensorFile(path)  # whoever reads it says what it is instead
        if params is not None:
            raise InputError(
                f"{option('params')} is for a .pt or .pth checkpoint, and {name} is not one"
            )
    return StoredModel(
        name=name, dtype=dtype, tokenizer_name=tokenizer, params=params, revision=revision
    )


def open_model(name: FilePath, **options: Any) -> StoredModel:
    """As `open_named`, where only a model will do."""
    opened = open_named(name, **options)
    if not isinstance(opened, StoredModel):
        kind = opened.description if isinstance(opened, Export) else describe_file(opened.path)
        held = "is a file, or holds only tensors" if kind is None else f"is {kind}"
        raise InputError(f"{name} {held}; a model is a folder with a config.json, or a hub name")
    return opened


def open_tokenizer(name: FilePath) -> Any:
    if Path(name).suffix.lower() == ".json":
        return as_published(hub.load_tokenizer_file(Path(name)))
    if Path(name).is_file() or Path(name).suffix in (".bin", ".model"):
        return llama2c.load_tokenizer(name)
    if (tokenizer := load_tokenizer(os.fspath(name))) is None:
        raise MissingFileError(f"{name} has no tokenizer")
    return tokenizer


def origin_of(model: Any) -> Origin | None:
    """The float model that this one is, or was made from."""
    for inner in owners_of_tables(model)[:1]:
        record: Any = getattr(getattr(inner, "config", inner), "quantization_config", None)
        if hasattr(record, "source"):
            details = (f"source_{each}" for each in ("params", "revision", "fingerprint"))
            return record.source and Origin(
                record.source, *(getattr(record, d, None) for d in details)
            )
        if name := getattr(inner, "name_or_path", None):
            return Origin(name)
    return None


def float_files(model: Any) -> tuple[str | None, ...]:
    """Where the float model lies, which no result may replace."""
    origin = origin_of(model) if isinstance(model, torch.nn.Module) else None
    return (origin.name, origin.params) if origin else ()


def source_of(model: Any) -> str | None:
    return origin.name if (origin := origin_of(model)) else None
