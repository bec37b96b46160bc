"""Writes an export whole or not at all, with its record and what else goes beside it."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from embpack import storage
from embpack.errors import InputError, MissingFileError
from embpack.integrations.transformers.provenance import concealed, is_concealed, revealed
from embpack.sources.credits import CARD_FILE, LICENCE_FILES
from embpack.sources.hub import companion_files
from embpack.sources.opening import EXPORT_RECORD
from embpack.storage.paths import LISTING
from embpack.tasks import recorded_interface
from embpack.tasks.causal import Generation
from embpack.tasks.interface import Interface
from embpack.texts import FilePath

VERSION = 2
MODELFILE = "Modelfile"
_OWN_FILES = (EXPORT_RECORD, CARD_FILE, MODELFILE, *LICENCE_FILES)


class Matrix(NamedTuple):
    """One of an export's, for `embpack inspect`."""

    names: list[str]
    rows: int
    width: int
    nbytes: int
    description: str


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """What an export is, as its export.json says."""

    target: str
    task: str | None = None  # its interface's pipeline tag
    origin: dict[str, Any] | None = None  # the float model that it was made from
    details: dict[str, Any] = field(default_factory=dict)  # of its interface and of its target
    credits: dict[str, Any] = field(default_factory=dict)  # its source's `Credits`
    command: str | None = None  # that made it
    size: int = 0  # of the weights and graphs to ship
    matrices: list[Matrix] = field(default_factory=list)  # those that are quantized

    @property
    def interface(self) -> type[Interface]:
        return recorded_interface(self.task, self.details)

    @property
    def is_module(self) -> bool:
        return self.task is None

    @property
    def is_causal(self) -> bool:
        return not self.is_module and issubclass(self.interface, Generation)


def companion_folder(path: Path) -> Path:
    """Where the record, the card and the tokenizer of an export are. A folder holds its own."""
    return path if path.is_dir() else path.with_name(f"{path.name}.embpack")


def holds_saved_model(path: Path) -> bool:
    return (path / LISTING).is_file() and not (path / EXPORT_RECORD).is_file()


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _with_paths(record: ExportRecord, change: Callable[[str | None], str | None]) -> ExportRecord:
    if not (origin := record.origin):
        return record
    paths = {key: change(origin.get(key)) for key in ("name", "params")}
    return replace(record, origin=origin | paths)


def write_companion(path: Path, record: ExportRecord, tokenizer: Any = None) -> None:
    folder = companion_folder(path)
    folder.mkdir(exist_ok=True)
    write_json(
        folder / EXPORT_RECORD, {"version": VERSION, **asdict(_with_paths(record, concealed))}
    )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def copy_beside(path: Path, files: Mapping[str, Path]) -> None:
    """Add to the companion folder those of these files that it lacks."""
    for name, file in files.items():
        if not (place := companion_folder(path) / name).exists():
            place.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, place)


def read_record(path: Path) -> ExportRecord:
    storage.settle(path)
    file = companion_folder(path) / EXPORT_RECORD
    if not path.exists():
        raise MissingFileError(f"no such file: {path}")
    if not file.is_file():
        raise MissingFileError(
            f"{file} is missing: `embpack export` writes that folder, and it must move with the "
            "file"
        )
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["version"]) > VERSION:
            raise InputError(f"it has version {version}, which needs a newer embpack")
        known = {each.name for each in fields(ExportRecord)} & stored.keys()
        record = _with_paths(ExportRecord(**{name: stored[name] for name in known}), revealed)
        record = replace(record, matrices=[Matrix(*each) for each in record.matrices])
        is_elsewhere = record.origin and is_concealed(record.origin["name"])
        return replace(record, origin=None) if is_elsewhere else record
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _old_companion(path: Path) -> Iterator[str]:
    folder = companion_folder(path)
    if (folder / EXPORT_RECORD).is_file():
        for name in (*_OWN_FILES, *companion_files(folder)):
            yield f"{folder.name}/{name}"


def files_beside(path: Path) -> list[Path]:
    """Those that an export to this file is likely to replace."""
    folder = companion_folder(path)
    names = (*_OWN_FILES, *companion_files(folder))
    return [path.with_name(f"{path.name}.data"), *(folder / name for name in names)]


def staged(path: FilePath, *, folder: bool = False) -> AbstractContextManager[Path]:
    """Gives a draft path. It and what is written beside it move into place only on success.

    A folder's draft exists, and is empty. The last export's files are removed.
    """
    if folder:
        return storage.staged_folder(path)
    return storage.staged_file(path, stale=_old_companion(Path(path)), follow_link=False)


def written_files(draft: Path, path: Path) -> dict[Path, int]:
    """The bytes of each file at or beside the draft, by the place that it will have."""
    old, new = (draft, path) if draft.is_dir() else (draft.parent, path.parent)
    files = sorted(file for file in old.rglob("*") if file.is_file())
    return {new / file.relative_to(old): file.stat().st_size for file in files}
