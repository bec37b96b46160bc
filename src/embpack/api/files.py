"""`save` and `load`: each kind of thing goes to the layer that stores it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from embpack import storage
from embpack.errors import InputError, InputTypeError, MissingFileError
from embpack.integrations.adopting import adopt_tables
from embpack.integrations.folders import save_folder
from embpack.integrations.opening import load_model
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.integrations.transformers.structure import is_transformers_model
from embpack.tables import Table
from embpack.texts import FilePath


def save(
    thing: Table | Mapping[str, Table] | nn.Module, path: FilePath, *, tokenizer: Any = None
) -> None:
    """Write a table, a dict of tables or a model. What was at `path` stays whole until it is done.

    A transformers or sentence-transformers model becomes a folder that those libraries load after
    `import embpack`. Anything else becomes one safetensors file.

    Args:
        tokenizer: Saved along with a transformers model. By default, the tokenizer of the folder
            or hub model that it was loaded from, unless you have put another one in `path`.
    """
    thing = getattr(thing, "_orig_mod", thing)  # torch.compile's wrapper
    if is_transformers_model(thing) or is_sentence_transformer(thing):
        save_folder(thing, path, tokenizer=tokenizer)
    elif tokenizer is not None:
        raise InputError("a tokenizer is saved only along with a transformers model")
    elif isinstance(thing, nn.Module):
        storage.save_module(path, thing)
    elif isinstance(thing, Table | Mapping):
        storage.save_tables(path, thing)
    else:
        raise InputTypeError(
            f"can save a table, a dict of tables or a model, not {type(thing).__name__}"
        )


def load(path: FilePath, *, into: nn.Module | None = None) -> Any:
    """What `save` wrote. Tables are checked, then served from the file's pages without a copy.

    Args:
        path: A file or a folder.
        into: For a plain `nn.Module`, whose code no file holds: the module as its constructor
            builds it, on the meta device if you like. It is filled and returned.
    """
    path = Path(path)
    if not path.exists():
        raise MissingFileError(f"no such file or folder: {path}")
    if into is not None:
        if not isinstance(into, nn.Module):
            raise InputTypeError(f"into must be an nn.Module, got {type(into).__name__}")
        storage.load_module(path, into)
        adopt_tables(into)
        return into
    if path.is_file():
        return storage.load_tables(path)
    if any((path / name).exists() for name in ("config.json", "modules.json")):
        return load_model(path)
    for name in (storage.TABLES_FILE, storage.MODEL_FILE):
        if (path / name).exists():
            return storage.load_tables(path / name)
    raise MissingFileError(f"{path} holds neither a model's config.json nor {storage.TABLES_FILE}")
