"""What is evaluated, and which runner opens which exported file."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from embpack.errors import InputError
from embpack.integrations.opening import Origin
from embpack.model.runners import AnswerRunner, InfillRunner, LogitsRunner, Runner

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
    origin: Origin | None = None  # all that is recorded of that model
    why_no_reference: str = "this model does not say what it was made from"
    kind: Any = None  # for a PyTorch model

    @property
    def compared_by(self) -> tuple[str, ...]:
        if self.kind is not None:
            return self.kind.compared_by
        if isinstance(self.runner, AnswerRunner):
            return ("answers",)
        gives_logits = isinstance(self.runner, LogitsRunner | InfillRunner)
        return ("sqnr", "prompt") if gives_logits else ("similarity",)


def open_exported(path: Path) -> Subject:
    if path.suffix.lower() not in FILE_RUNNERS:
        raise InputError(f"cannot run {path}: embpack evaluates {' and '.join(FILE_RUNNERS)} files")
    return resolve_name(FILE_RUNNERS[path.suffix.lower()])(path)
