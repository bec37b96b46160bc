"""The rule for every path that is written: nothing is replaced without force, and no input ever."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from os.path import lexists
from pathlib import Path
from typing import Self

from embpack.errors import AccessError, NotAFileError, NotAFolderError, PathTakenError, option
from embpack.texts import FilePath

LISTING = "embpack.json"
WORK = ".embpack-save"
# What a model in a folder consists of: its weights, settings, tokenizer, card and modules.
_MODEL_FILES = (
    "model*.safetensors*", "tables.safetensors", "pytorch_model*.bin", "*config*.json",
    "modules.json", "tokenizer.*", "*_tokens*.json", "*.model", "vocab.*", "merges.txt",
    "chat_template.*", "README.md", "[0-9]_*/*.json", "[0-9]_*/*.safetensors",
)  # fmt: skip


def listed_files(folder: Path, listing: str = LISTING) -> list[str]:
    """What the last `staged_folder` wrote there. Without a list, nothing is ours."""
    try:
        return list(map(str, json.loads((folder / listing).read_bytes())["files"]))
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _model_files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (file for pattern in _MODEL_FILES for file in path.glob(pattern))
        yield from (path / name for name in listed_files(path))
    else:
        yield path


@dataclass(frozen=True)
class Destination:
    """A path to write, and what may happen to the files there. Any writer takes it for a path.

    Writers call `check` under their lock, just before their files take their places. A verb calls
    `check_file` or `check_folder` before its long work.

    Attributes:
        inputs: The files and model folders that the verb reads. Hub names and None are passed over.
    """

    path: Path
    force: bool = False
    inputs: tuple[FilePath | None, ...] = ()

    @classmethod
    def of(cls, path: FilePath) -> Self:
        """A plain path may replace nothing."""
        return path if isinstance(path, cls) else cls(Path(path))

    def at(self, path: Path) -> Self:
        return replace(self, path=path)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def check(self, replaced: Iterable[Path]) -> None:
        """Raise unless the path can be written, and these files may be replaced or removed."""
        taken = [file for file in replaced if lexists(file)]
        named = (Path(name) for name in self.inputs if name)
        read = [file for path in named for file in _model_files(path) if file.exists()]
        for file in filter(Path.exists, taken):
            if any(map(file.samefile, read)):
                raise PathTakenError(f"{file} is an input, which would be lost: write elsewhere")
        if taken and not self.force:
            name = self.path if lexists(self.path) else taken[0]
            raise PathTakenError(
                f"{name} already exists; pass {option('force', True)} to replace it"
            )
        folder = self.path if self.path.is_dir() else nearest_existing(self.path.absolute().parent)
        if not folder.is_dir():
            raise NotAFolderError(f"cannot write {self}: {folder} is a file")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise AccessError(f"cannot write {self}: permission denied")

    def check_file(self, beside: Iterable[Path] = ()) -> None:
        if self.path.exists() and not self.path.is_file():
            kind = "a folder" if self.path.is_dir() else "a device or a pipe"
            raise NotAFileError(f"{self} is {kind}; give the name of the file to write")
        self.check([self.path, *beside])

    def check_folder(self) -> None:
        """Which files will be written is not known yet, so one that is not empty needs force."""
        if self.path.exists() and not self.path.is_dir():
            raise NotAFolderError(f"{self} is a file, and a folder is to be written")
        self.check(_model_files(self.path) if self.path.is_dir() else ())
        held = (entry for entry in self.path.glob("*") if not entry.name.startswith(WORK))
        replace(self, inputs=()).check(held)


def nearest_existing(path: Path) -> Path:
    """The path itself, or the closest of its parents that exists."""
    return next(filter(Path.exists, (path, *path.absolute().parents)))
