"""`embpack export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embpack.cli.printing import note, quiet_libraries, say, say_table
from embpack.errors import InputError
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.targets import Exported

MOST_CALIBRATION_LINES = 64


def say_export(exported: "Exported") -> None:
    """What was written, what its check found, and how it is loaded."""
    path, files = exported.path, dict[Path, int]()
    for file, size in exported.files.items():  # a companion folder is one row
        row = file.parent if file.parent.name == f"{path.name}.embpack" else file
        files[row] = files.get(row, 0) + size
    say_table(["wrote", "size"], ([p, format_bytes(n)] for p, n in files.items()), right="size")
    shipped = format_bytes(exported.size) + f", for {exported.task}" * bool(exported.task)
    if path.is_dir():
        shipped += f", beside {format_bytes(sum(files.values()) - exported.size)} of other files"
    say(f"To ship: {shipped}")
    say(f"Its card: {exported.card}")
    for line in exported.notes:
        say(line)
    for check in exported.checks:
        label = {"passed": "Checked", "warned": "Warning"}.get(check.status, "Not checked")
        say(f"{label}: {check}")
    say("To load it:")
    for line in exported.loading_lines:
        say(f"  {line}")
    if exported.evaluable:
        say(f"To measure it in its runtime: embpack eval {path}")


def _open(name: str, target: str) -> tuple[Any, Any]:
    """A quantized model and its tokenizer, or the tables of a file that holds no model."""
    from embpack.sources.opening import TensorFile, open_model, open_named

    if isinstance(file := open_named(name), TensorFile):
        return file.tables(), None
    opened = open_model(name)
    opened.refuse_other_method()
    if not opened.is_quantized:
        raise InputError(
            f"{name} has no quantized table; first run: "
            f"embpack quantize {name} --target {target} -o DIR"
        )
    return opened.model, opened.tokenizer


def export(
    model: Annotated[str, typer.Argument(metavar="DIR", help="What `embpack quantize` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="What to write.")],
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="gguf, onnx, mlx, executorch, qnn, circle or acc. By default, what PATH implies.",
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The output to export, such as feature-extraction or fill-mask. "
            "By default, that of the model's head.",
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Run the result in its runtime, beside the packed model.")
    ] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a file, or write into a folder that is in use.")
    ] = False,
    portable: Annotated[
        bool, typer.Option("--portable", help="For onnx: use only standard operators.")
    ] = False,
    max_seq_len: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens, for qnn, executorch and circle."),
    ] = None,
    soc: Annotated[
        str | None, typer.Option(metavar="CHIP", help="For qnn: SM8650 (the default) or SM8750.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=f"For qnn: texts, one a line; the first {MOST_CALIBRATION_LINES} set the ranges.",
        ),
    ] = None,
    into: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For gguf: replace only the table, in a copy of FILE."),
    ] = None,
    all_tensors: Annotated[
        bool,
        typer.Option("--all-tensors", help="With --into: replace every tensor that was fitted."),
    ] = False,
) -> None:
    """Write a quantized model for another runtime, with its tables still packed."""
    from itertools import islice

    from embpack import targets
    from embpack.texts import read_lines

    lines = calibration and list(islice(read_lines(calibration), MOST_CALIBRATION_LINES))
    options: dict[str, Any] = {
        "max_seq_len": max_seq_len,
        "soc": soc,
        "calibration": lines,
        "into": into,
        "all_tensors": all_tensors,
        "portable": portable,
        "task": task,
    }
    if (target := target or targets.implied_by(output)) is None:
        raise InputError(f"{output} needs --target, the runtime to write for")
    targets.check_options(target, options)
    named = {"model": model, "path": output, "target": target, "calibration": calibration}
    command = targets.command_of("export", options | named | {"check": check})
    inputs = model, into, calibration
    targets.export_destination(target, output, force, inputs)
    quiet_libraries()
    thing, tokenizer = _open(model, target)
    note(f"Exporting to {target}...")
    options |= {"tokenizer": tokenizer, "check": check, "force": force, "inputs": inputs}
    options["command"] = command
    say_export(targets.run_export(thing, None, output, target=target, **options))
