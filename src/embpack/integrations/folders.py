"""Saves a transformers or sentence-transformers model as a folder, atomically."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from embpack.errors import InputError
from embpack.integrations.sentence_transformers import (
    check_reloadable,
    is_sentence_transformer,
    save_sentence_transformer,
)
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn.swap import packed_tables
from embpack.storage import FORMAT_VERSION, MODEL_FILE, staged_folder
from embpack.storage.alignment import tidy_file
from embpack.storage.header import reporting_write_errors
from embpack.storage.modules import INDEX_FILE
from embpack.texts import FilePath

# Lists what embpack wrote, so that a later save replaces those files and no others.
LISTING = "embpack.json"
# Files of an earlier model or tokenizer that would be read together with the new one's.
_MODEL_FILES = (MODEL_FILE, INDEX_FILE, "generation_config.json", "modules.json")
_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def _listed_files(folder: Path) -> list[str]:
    try:
        return list(map(str, json.loads((folder / LISTING).read_bytes())["files"]))
    except (OSError, ValueError, KeyError, TypeError):  # without a list, nothing is ours
        return []


def _stale_files(folder: Path, *, new_tokenizer: bool) -> list[str]:
    names = _listed_files(folder)
    if (folder / "config.json").exists():
        names += [*_MODEL_FILES, *(file.name for file in folder.glob("model-*-of-*.safetensors"))]
        names += _TOKENIZER_FILES if new_tokenizer else ()
    return names


def _has_users_tokenizer(folder: Path) -> bool:
    name = "tokenizer_config.json"
    return (folder / name).exists() and name not in _listed_files(folder)


def own_tokenizer(model: Any) -> Any:
    """The tokenizer of the folder or hub model that this one was loaded from, if there is one."""
    with suppress(FileNotFoundError):
        if model.name_or_path and not Path(model.name_or_path).is_file():
            return load_tokenizer(model.name_or_path)
    return None


def check_savable(model: Any, tables: Collection[nn.Module]) -> None:
    """Raise unless a folder can hold the model with these of its modules quantized."""
    if is_sentence_transformer(model):
        check_reloadable(model, tables)
    for inner in outermost_models(model):
        method = getattr(getattr(inner, "hf_quantizer", None), "quantization_config", None)
        if method is not None and method.quant_method != "embpack" and tables:
            raise InputError(
                f"this model is also quantized with {method.quant_method}, and a folder records "
                "one method: save it without tables, and call quantize_model after loading it"
            )
        if getattr(inner, "_hf_peft_config_loaded", False):
            raise InputError("this model has an adapter: save that with save_pretrained")


def save_folder(model: Any, path: FilePath, *, tokenizer: Any = None) -> None:
    """Replace the model in `path`, and keep whatever else the folder holds."""
    check_savable(model, [model.get_submodule(names[0]) for names in packed_tables(model)])
    is_pipeline = is_sentence_transformer(model)  # it saves its own tokenizer
    if tokenizer is None and not is_pipeline and not _has_users_tokenizer(Path(path)):
        tokenizer = own_tokenizer(model)
    stale = _stale_files(Path(path), new_tokenizer=is_pipeline or tokenizer is not None)
    with reporting_write_errors(path), staged_folder(path, stale=stale) as folder:
        if is_pipeline:
            save_sentence_transformer(model, folder)
        else:
            model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        for file in sorted(folder.rglob("*.safetensors")):
            tidy_file(file)
        files = [
            file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
        ]
        listing = {"version": FORMAT_VERSION, "files": sorted(files)}
        (folder / LISTING).write_text(json.dumps(listing, indent=2) + "\n")
