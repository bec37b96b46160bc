"""`export`: a quantized model becomes a file for another runtime."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from embpack import progress, targets
from embpack.pipeline.report import attached_report
from embpack.tables import Table
from embpack.targets.checks import warn_of


def export_with_record(model: Any, example: Any, path: Any, **options: Any) -> targets.Exported:
    """`export`, with all that is known of the result. A size for this target must hold."""
    report = attached_report(model) if isinstance(model, nn.Module) else None
    size = report.size if report else None
    limit = size.limit if size and size.target == options["target"] else None
    return targets.run_export(model, example, path, size_limit=limit, **options)


def export(
    model: nn.Module | Table | Mapping[str, Table],
    example_inputs: Any,
    path: str | PathLike[str],
    *,
    target: str | None = None,
    tokenizer: Any = None,
    task: str | None = None,
    check: bool = True,
    force: bool = False,
    dynamic_shapes: Any = None,
    max_seq_len: int | None = None,
    soc: str | None = None,
    calibration: Iterable[Any] | None = None,
    portable: bool = False,
    into: str | PathLike[str] | None = None,
    all_tensors: bool = False,
) -> Path:
    """Write a quantized model for another runtime, with its tables still packed.

    A table that the target does not take is refused, with the settings that would work. The model
    is left as it is, and a failed export leaves no file.

    Args:
        model: A module; or a table or a dict of tables, each of which becomes a lookup.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords for `model`. With None,
            a transformers or sentence-transformers model gets its task's standard interface.
        path: A file with the target's suffix, or a folder where the target writes one.
        target: Such as "onnx", "executorch" or "gguf". By default, the one that the path's suffix
            implies, or else "onnx".
        tokenizer: Saved beside the file, so that `embpack eval` can run it. By default, that
            of the folder or hub model that `model` was loaded from.
        task: The hub's name for the output to export. By default, that of the model's head.
        check: Run the result in its runtime, and raise CheckFailedError if it computes something
            else than `model`. Rounding beyond the target's usual gives a warning.
        force: Replace a file, or write into a folder that is not empty. No input is ever replaced.
        dynamic_shapes: As for `torch.export`. By default every size that can vary does.
        max_seq_len: The most tokens, for targets whose memory is planned ahead.
        soc: The Qualcomm chip, "SM8650" (the default) or "SM8750".
        calibration: For "qnn": texts, token ids or tuples of inputs that set activation ranges.
        portable: For "onnx": use only standard operators.
        into: For "gguf": a file to copy with only its table replaced.
        all_tensors: With `into`: replace every tensor that was fitted.
    """
    options = dict(locals())
    options["command"] = targets.command_of("export", options)
    del options["model"], options["example_inputs"], options["path"]
    options["target"] = target or targets.implied_by(path) or "onnx"
    exported = export_with_record(model, example_inputs, path, **options)
    for line in (*exported.notes, *exported.checks):
        progress.note(str(line))
    warn_of(exported.checks)
    return exported.path
