"""Reads a safetensors file's header, maps its tensors, and writes such a file."""

import json
import mmap
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from embpack.errors import InputError, MissingFileError
from embpack.storage.atomic import staged_file
from embpack.texts import FilePath

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool,
}  # fmt: skip

# Without it, Linux refuses a private mapping of a file larger than its memory.
_MAP_NORESERVE = 0x4000


@dataclass(frozen=True)
class Entry:
    """One tensor. `start` and `stop` count bytes from the beginning of the file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, str]
    entries: dict[str, Entry]


def read_header(path: FilePath) -> Header:
    """The header, once safetensors has checked it against the file's length."""
    path = Path(path)
    if not path.exists():
        raise MissingFileError(f"no such file: {path}")
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    with path.open("rb") as file:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is truncated, damaged or not safetensors: {error}") from None
        length = int.from_bytes(file.read(8), "little")
        fields = json.loads(file.read(length))
    metadata = fields.pop("__metadata__", None) or {}
    entries = {}
    for name, field in fields.items():
        if field["dtype"] not in DTYPES:
            raise InputError(f"{path}: tensor {name!r} has the unsupported type {field['dtype']}")
        start, stop = (8 + length + offset for offset in field["data_offsets"])
        entries[name] = Entry(DTYPES[field["dtype"]], tuple(field["shape"]), start, stop)
    return Header(path, metadata, entries)


def _map_privately(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def map_tensors(source: FilePath | Header) -> dict[str, Tensor]:
    """A file's tensors, served from its pages. Writing to one never reaches the file."""
    header = source if isinstance(source, Header) else read_header(source)
    pages = _map_privately(header.path)
    tensors = {}
    for name, entry in header.entries.items():
        count = (entry.stop - entry.start) // entry.dtype.itemsize
        tensors[name] = (
            torch.frombuffer(pages, dtype=entry.dtype, count=count, offset=entry.start)
            if count
            else torch.empty(0, dtype=entry.dtype, device="cpu")
        ).view(entry.shape)
    return tensors


@contextmanager
def reporting_write_errors(path: FilePath) -> Iterator[None]:
    """safetensors has an exception of its own for a full disk."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from None


def write_tensors(path: FilePath, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device, so it has no values to save")
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        tensor = tensor.detach().contiguous()
        # safetensors refuses tensors that overlap.
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with reporting_write_errors(path), staged_file(path) as staged:
        save_file(separate, staged, metadata)
