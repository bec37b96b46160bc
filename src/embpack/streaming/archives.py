"""Finds the tensors of a `torch.save` file without loading any, and without running its code."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, naming
from embpack.storage.sniffing import TORCH_ARCHIVE, describe_file
from embpack.streaming.stored import Patch
from embpack.torch_internals import offset_in_archive

_LLAMA_TABLE = b"tok_embeddings.weight"
_MOST_PICKLE_BYTES = 1 << 28


def load_archive(file: Any, **options: Any) -> Any:
    """`torch.load` that runs no code. Onto the meta device it reads only descriptions."""
    try:
        return torch.load(file, weights_only=True, **options)
    except pickle.UnpicklingError:
        raise InputError(
            "it holds more than tensors and plain values, and loading it could run code: "
            "save the model's state_dict() alone"
        ) from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError("it is truncated, or not an archive that torch.save wrote") from error


def stores_every_value(tensor: Tensor) -> bool:
    """An expanded tensor claims any size from a few bytes."""
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() >= tensor.nbytes


def patch_of(outline: Tensor, path: Path, archive_start: int = 0) -> Patch:
    """Where the values of a matrix or a vector that was loaded onto the meta device lie."""
    inner: Any = offset_in_archive(outline)
    return Patch(
        path=path,
        start=archive_start + inner + outline.storage_offset() * outline.dtype.itemsize,
        rows=range(len(outline)),
        columns=range((*outline.shape, 1)[1]),
        strides=(outline.stride(0), outline.stride(-1)),
    )


def _member(path: Path, name: str) -> bytes:
    """Empty if the archive has none, or is damaged, which loading it will report."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = next(member for member in archive.namelist() if member.endswith(f"/{name}"))
            return archive.open(found).read(_MOST_PICKLE_BYTES)
    except Exception:  # each decompressor has its own
        return b""


def is_state_dict(path: Path) -> bool:
    """Whether `torch.save` wrote the file, and not for llama2.c or Meta's Llama."""
    return describe_file(path) == TORCH_ARCHIVE and _LLAMA_TABLE not in _member(path, "data.pkl")


def _tensors(content: Any) -> Iterator[tuple[str, Tensor]]:
    """Through nested dicts, with their keys joined by dots."""
    pending: list[tuple[str, Any]] = [("", content)]
    seen = set()  # a pickle may hold a dict within itself
    for name, value in pending:
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Mapping) and id(value) not in seen:
            seen.add(id(value))
            pending += [(f"{name}.{key}" if name else str(key), v) for key, v in value.items()]


def read_outlines(path: Path) -> dict[str, Tensor]:
    """The file's dense tensors, without their values. A lone tensor's name is empty."""
    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise InputError(f"{path} was compressed after torch.save wrote it: save it again")
    if _member(path, "byteorder") == b"big":
        raise InputError(f"{path} was saved on a big-endian machine: save it again on this one")
    with naming(f"cannot read {path} as a state dict"):
        content = load_archive(path, map_location="meta")
    return {
        name: tensor
        for name, tensor in _tensors(content)
        if stores_every_value(tensor) and offset_in_archive(tensor) is not None
    }
