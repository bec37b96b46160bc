"""The list of targets. To add one, write its file or folder and list it here.

Importing a target imports neither its runtime nor transformers, so the list is cheap.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from embpack.errors import InputError
from embpack.formats import AnyFormat
from embpack.sources.opening import EXPORT_RECORD
from embpack.targets.acc import Acc
from embpack.targets.base import Runnable, Target
from embpack.targets.circle import Circle
from embpack.targets.executorch import ExecuTorch
from embpack.targets.fbgemm import Fbgemm
from embpack.targets.files import companion_folder, read_record
from embpack.targets.gguf import Gguf
from embpack.targets.mlx import Mlx
from embpack.targets.onnx import Onnx
from embpack.targets.qnn import Qnn
from embpack.texts import FilePath

# A file's suffix implies the first target that has it.
TARGETS: tuple[Target, ...] = (
    Onnx(),
    Qnn(),
    ExecuTorch(),
    Circle(),
    Gguf(),
    Mlx(),
    Acc(),
    Fbgemm(),
)


def exporters() -> list[Target]:
    """The targets that write a file or a folder."""
    return [target for target in TARGETS if target.suffix or target.folder]


def _named(name: object, among: Sequence[Target]) -> Target:
    for target in among:
        if target.name == name:
            return target
    raise InputError(f"target must be one of {', '.join(t.name for t in among)}, got {name!r}")


def exporter_of(name: str) -> Target:
    return _named(name, exporters())


def formats_of(name: Any) -> Any:
    """A target's `TargetFormats`, or None for None."""
    return None if name is None else _named(name, TARGETS).formats


def targets_taking(formats: Collection[AnyFormat]) -> list[str]:
    return [target.name for target in TARGETS if all(map(target.formats.takes, formats))]


def implied_by(path: FilePath) -> str | None:
    """The target that a file's suffix stands for."""
    suffix = Path(path).suffix.lower()
    return next((target.name for target in TARGETS if suffix and target.suffix == suffix), None)


def target_of(path: Path) -> Target:
    """The one that wrote an export."""
    has_record = (companion_folder(path) / EXPORT_RECORD).is_file()
    return exporter_of(read_record(path).target if has_record else str(implied_by(path)))


def open_exported(path: Path, tokenizer: Any = None) -> Runnable:
    """For `embpack eval`. `tokenizer` is for an export that has none that transformers reads."""
    return target_of(path).load(path, tokenizer)
