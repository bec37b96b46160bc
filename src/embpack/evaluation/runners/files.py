"""What is evaluated, and which runner opens which exported file."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from embpack.errors import InputError
from embpack.model.runners import InfillRunner, LogitsRunner, Runner

# Suffix -> "module:function". The function takes the file's Path and returns a Subject.
FILE_RUNNERS: dict[str, str] = {
    ".onnx": "embpack.evaluation.runners.onnx:open_onnx",
    ".pte": "embpack.evaluation.runners.executorch:open_program",
}


@dataclass(frozen=True)
class Subject:
    """A runner, with what its folder or file says about it."""

    runner: Runner
    tokenizer: Any = None  # a transformers tokenizer
    source: str | None = None  # the hub name or folder of the float model that it was made from
    stored: Any = None  # the StoredModel, for a folder or a hub name
    kind: Any = None  # for a PyTorch model

    @property
    def compared_by(self) -> tuple[str, ...]:
        if self.kind is not None:
            return self.kind.compared_by
        gives_logits = isinstance(self.runner, LogitsRunner | InfillRunner)
        return ("sqnr", "prompt") if gives_logits else ("similarity",)


def open_exported(path: Path) -> Subject:
    if path.suffix.lower() not in FILE_RUNNERS:
        raise InputError(f"cannot run {path}: embpack evaluates {' and '.join(FILE_RUNNERS)} files")
    return resolve_name(FILE_RUNNERS[path.suffix.lower()])(path)
