"""Writes an export whole or not at all, with its record, its tokenizer and its model card."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from embpack import storage
from embpack.errors import InputError, MissingFileError
from embpack.integrations.transformers.provenance import concealed, is_concealed, revealed
from embpack.sources.hub import companion_files, public_name
from embpack.sources.opening import EXPORT_RECORD
from embpack.storage.paths import LISTING
from embpack.targets.checks import Check
from embpack.tasks import recorded_interface
from embpack.tasks.causal import Generation
from embpack.tasks.interface import Interface
from embpack.texts import FilePath

VERSION = 2


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """What an export is. One with a standard interface keeps this beside its tokenizer."""

    target: str
    task: str | None = None  # its interface's pipeline tag
    origin: dict[str, Any] | None = None  # the float model that it was made from
    details: dict[str, Any] = field(default_factory=dict)  # of its interface and of its target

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
    """Where the record and the tokenizer of an export are. A folder holds its own."""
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
            f"{file} is missing: `embpack export` writes that folder beside a language model or "
            "an encoder, and it must move with the file"
        )
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["version"]) > VERSION:
            raise InputError(f"it has version {version}, which needs a newer embpack")
        record = ExportRecord(**{each.name: stored[each.name] for each in fields(ExportRecord)})
        record = _with_paths(record, revealed)
        is_elsewhere = record.origin and is_concealed(record.origin["name"])
        return replace(record, origin=None) if is_elsewhere else record
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _old_companion(path: Path) -> Iterator[str]:
    folder = companion_folder(path)
    if (folder / EXPORT_RECORD).is_file():
        for name in (EXPORT_RECORD, *companion_files(folder)):
            yield f"{folder.name}/{name}"


def files_beside(path: Path) -> list[Path]:
    """Those that an export to this file is likely to replace."""
    folder = companion_folder(path)
    names = (EXPORT_RECORD, *companion_files(folder))
    return [path.with_name(f"{path.name}.data"), *(folder / name for name in names)]


def staged(
    path: FilePath, *, folder: bool = False, listed: bool = False
) -> AbstractContextManager[Path]:
    """Gives a draft path. It and what is written beside it move into place only on success.

    A folder's draft exists, and is empty. If `listed`, the last export's files are removed.
    """
    if folder:
        return storage.staged_folder(path, listing=LISTING if listed else None)
    return storage.staged_file(path, stale=_old_companion(Path(path)), follow_link=False)


def written_files(draft: Path, path: Path) -> dict[Path, int]:
    """The bytes of each file at or beside the draft, by the place that it will have."""
    old, new = (draft, path) if draft.is_dir() else (draft.parent, path.parent)
    files = sorted(file for file in old.rglob("*") if file.is_file())
    return {new / file.relative_to(old): file.stat().st_size for file in files}


def write_card(
    folder: Path,
    record: ExportRecord,
    *,
    figures: Mapping[str, str],
    checks: Sequence[Check],
    needs: Sequence[str],
    loading_lines: Sequence[str],
) -> None:
    """The short model card of an exported folder."""
    source = public_name(record.origin["name"] if record.origin else None)
    lines = ["---", f"pipeline_tag: {record.task}", f"tags: [embpack, {record.target}]"]
    lines += [f"base_model: {source}", "base_model_relation: quantized"] if source else []
    lines += ["---", "", f"# {source or 'A model'}, quantized with embpack", ""]
    lines += [" ".join(["It runs without embpack.", *needs]), "", "```", *loading_lines, "```"]
    lines += ["", "## Measured", "", *(f"- {label}: {text}" for label, text in figures.items())]
    lines += [f"- {check}" for check in checks] or ["- The export was not checked."]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
