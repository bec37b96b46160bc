"""Which runner opens which exported file."""

from pathlib import Path
from pkgutil import resolve_name

from embpack.errors import MissingFileError
from embpack.evaluation.runners.protocols import Subject

# Suffix -> "module:function". The function takes the file's Path and returns a Subject.
FILE_RUNNERS: dict[str, str] = {
    ".onnx": "embpack.evaluation.runners.onnx:open_onnx",
    ".pte": "embpack.evaluation.runners.executorch:open_program",
}


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in FILE_RUNNERS and not path.is_dir()


def open_exported(path: Path) -> Subject:
    if not path.exists():
        raise MissingFileError(f"no such file: {path}")
    return resolve_name(FILE_RUNNERS[path.suffix.lower()])(path)
