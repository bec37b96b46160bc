"""Writes an export whole or not at all, with the folder that lets `embpack eval` run it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from embpack.errors import InputError, MissingFileError, NotAFileError, NotAFolderError

VERSION = 1
_MANIFEST = "export.json"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What an exported language model or encoder is. It lies beside its tokenizer and config."""

    target: str
    kind: str
    source: str | None = None  # the float model that it was made from
    details: dict[str, Any] = field(default_factory=dict)  # what the target's `write` returned


def companion_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.embpack")


def write_companion(path: Path, manifest: Manifest, *savables: Any) -> None:
    folder = companion_folder(path)
    folder.mkdir()
    (folder / _MANIFEST).write_text(json.dumps({"version": VERSION, **asdict(manifest)}, indent=1))
    for savable in savables:
        if savable is not None:
            savable.save_pretrained(folder)


def read_manifest(path: Path) -> Manifest:
    """The manifest of the exported file at `path`."""
    file = companion_folder(path) / _MANIFEST
    if not path.is_file():
        raise MissingFileError(f"no such file: {path}")
    if not file.is_file():
        raise MissingFileError(
            f"{file} is missing: `embpack export` writes that folder beside a language model or "
            "an encoder, and it must move with the file"
        )
    try:
        fields = {**json.loads(file.read_bytes())}
        if (version := fields.pop("version")) > VERSION:
            raise InputError(f"it has version {version}, which needs a newer embpack")
        return Manifest(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


@contextmanager
def staged(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Gives a stand-in for `path`. What is written beside it moves into place only on success."""
    if path.is_dir() and not folder:
        raise NotAFileError(f"{path} is a folder; give the name of the file to write")
    if path.is_file() and folder:
        raise NotAFolderError(f"{path} is a file; this target writes a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".embpack-") as scratch:
        draft = Path(scratch) / path.name
        yield draft
        if path.is_dir():  # whatever else the user keeps there stays
            for written in draft.iterdir():
                written.replace(path / written.name)
            return
        if (companion_folder(path) / _MANIFEST).is_file():
            shutil.rmtree(companion_folder(path))
        # The file itself goes last, so that it never appears without what it refers to.
        for written in sorted(Path(scratch).iterdir(), key=lambda entry: entry == draft):
            written.replace(path.with_name(written.name))
