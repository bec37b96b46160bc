"""A private folder of values that a later run may use again, and scratch files beside them."""

import ctypes
import hashlib
import math
import mmap
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from embpack.errors import AccessError
from embpack.storage.atomic import reporting_write_errors

_CHUNK_VALUES = 1 << 22
_LEAST_SPILLED, _MAPPED_BYTES, _ALIGNMENT = 1 << 16, 1 << 27, 64
_MANY_VALUES = 1 << 22


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _pieces(value: Any) -> Iterator[Any]:
    """An object with no better description has its address in its `repr`, and so is never equal."""
    yield type(value).__name__.encode()
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield from map(_bytes_of, value.detach().reshape(-1).split(_CHUNK_VALUES))
    elif isinstance(value, Path):
        for file in sorted(value.iterdir()) if value.is_dir() else [value]:
            if file.is_file():
                with file.open("rb") as stream:
                    yield hashlib.file_digest(stream, "sha256").digest()
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _pieces({each.name: getattr(value, each.name) for each in fields(value)})
    elif isinstance(value, Mapping | Set | list | tuple):
        items = value.items() if isinstance(value, Mapping) else value
        yield str(len(value)).encode()
        for item in sorted(items, key=repr) if isinstance(value, Set) else items:
            yield from _pieces(item)
    elif callable(value):  # the user's own code may have changed since another process ran it
        is_ours = getattr(value, "__module__", "").startswith("embpack.")
        yield f"{value.__qualname__ if is_ours else (os.getpid(), id(value))}\0".encode()
    else:
        yield f"{value!a}\0".encode()


def digest(*values: Any) -> str:
    """Of plain values and tensors, however nested. A `Path` stands for what it holds."""
    total = hashlib.sha256()
    for piece in _pieces(values):
        total.update(piece)
    return total.hexdigest()[:32]


class Store:
    """Values under names. One that is damaged, or was half written, reads as absent.

    Only tensors, plain values and the `records` are read back, so no code is ever loaded. Their
    tensors stay mapped from the file, and may outlive it. Another run of the same job may remove
    a file at any moment, which is no error.
    """

    def __init__(self, folder: Path, records: Sequence[Any]) -> None:
        self.folder, self._records = folder, [*records, slice, frozenset]

    def get(self, name: str) -> Any:
        """None if there is none."""
        for file in self.folder.glob(f"{name}.*.pt"):
            with suppress(FileNotFoundError):
                if file.suffixes[-2] == f".{digest(file)}":
                    return self._load(file)
        return None

    def put(self, name: str, value: Any) -> Any:
        """Returns it as `get` would, or else as it is."""
        stored, draft = None, self.folder / f"{name}.{uuid.uuid4().hex}.draft"
        with reporting_write_errors(self.folder), suppress(FileNotFoundError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self.drop(name)
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                torch.save(value, file)
            stored = self._load(draft)
            draft.replace(self.folder / f"{name}.{digest(draft)}.pt")
        return value if stored is None else stored

    def drop(self, name: str) -> None:
        for file in self.folder.glob(f"{name}.*"):
            file.unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _load(self, file: Path) -> Any:
        try:
            with torch.serialization.safe_globals(self._records), torch.inference_mode(False):
                return torch.load(file, "cpu", weights_only=True, mmap=True)
        except UnpicklingError:  # it holds some other object, such as a model's own kind of output
            return None


def private_folder(folder: Path) -> Path:
    """Made if need be, and closed to other users."""
    with reporting_write_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise AccessError(f"{folder} belongs to another user")
        folder.chmod(0o700)
    return folder


def release_freed_memory(values: int) -> None:
    """glibc keeps the holes between small, lasting objects, and fits no aligned tensor in them.

    So a model's pass would grow by about 50 MB a layer. Other C libraries have no such call.
    It takes milliseconds, so it is made only after work on many `values`.
    """
    if values >= _MANY_VALUES and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class MappedZeros:
    """As `torch.zeros`, but in files with no name, so that the system may page the tensors out."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._free = folder, torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, *shape: int, dtype: torch.dtype, device: object) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if (taken := -(-nbytes // _ALIGNMENT) * _ALIGNMENT) > len(self._free):
            with TemporaryFile(dir=self._folder) as file:  # each map holds a descriptor open
                file.write(bytes(max(taken, _MAPPED_BYTES)))  # or a full disk would be a crash
                file.flush()
                self._free = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        own, self._free = self._free[:nbytes], self._free[taken:]
        return own.view(dtype).view(shape)


class Spill:
    """Keeps copies of tensors in a file with no name, and so out of memory."""

    def __init__(self, folder: Path | None) -> None:
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        self._end = self._moved = 0

    def _count(self, nbytes: int) -> None:
        self._moved += nbytes
        if self._moved >= _MAPPED_BYTES:
            release_freed_memory(self._moved)
            self._moved = 0

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns what reads it back."""
        if tensor.nbytes < _LEAST_SPILLED:
            return tensor.detach().clone().detach
        start, shape, dtype, device = self._end, tensor.shape, tensor.dtype, tensor.device
        self._file.seek(start)
        self._end += self._file.write(_bytes_of(tensor))
        self._count(tensor.nbytes)

        def get() -> Tensor:
            self._file.seek(start)
            self._file.readinto(_bytes_of(found := torch.empty(shape, dtype=dtype, device="cpu")))
            self._count(found.nbytes)
            return found.to(device)

        return get

    def close(self) -> None:
        self._file.close()
