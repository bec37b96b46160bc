"""`embpack export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from embpack.cli.printing import note, quiet_libraries, say, say_table
from embpack.errors import InputError
from embpack.sizes import format_bytes

MOST_CALIBRATION_LINES = 64


def _stamps(output: Path) -> dict[Path, tuple[int, int]]:
    """What lies at and beside `output` under its name, to tell afterwards what was written."""
    siblings = output.parent.iterdir() if output.parent.is_dir() else ()
    named = (path for path in siblings if path.name.startswith(output.stem) and path.exists())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in named}


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _open(name: str, target: str) -> tuple[Any, Any]:
    """A quantized model and its tokenizer, or the tables of a file that holds no model."""
    from embpack.integrations.opening import TensorFile, open_model, open_named

    if isinstance(file := open_named(name), TensorFile):
        return file.tables(), None
    opened = open_model(name)
    if not opened.is_quantized:
        raise InputError(
            f"{name} has no quantized table; first run: "
            f"embpack quantize {name} --target {target} -o DIR"
        )
    return opened.model, opened.tokenizer


def export(
    model: Annotated[str, typer.Argument(metavar="DIR", help="What `embpack quantize` wrote.")],
    target: Annotated[
        str, typer.Option(metavar="NAME", help="onnx, qnn, executorch, circle, gguf or acc.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="What to write.")],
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
) -> None:
    """Write a quantized model for another runtime, with its tables still packed."""
    from itertools import islice

    from embpack import exporters
    from embpack.exporters.entry import check_request
    from embpack.exporters.files import companion_folder
    from embpack.texts import read_lines

    lines = calibration and list(islice(read_lines(calibration), MOST_CALIBRATION_LINES))
    options: dict[str, Any] = {
        "max_seq_len": max_seq_len,
        "soc": soc,
        "calibration": lines,
        "into": into,
    }
    check_request(target, output, options)
    quiet_libraries()
    thing, tokenizer = _open(model, target)
    note(f"Exporting to {target}...")
    before = _stamps(output)
    exporters.export(thing, None, output, target=target, tokenizer=tokenizer, **options)
    written = sorted(path for path, stamp in _stamps(output).items() if before.get(path) != stamp)
    say_table(["wrote", "size"], ([p, format_bytes(_size(p))] for p in written), right="size")
    if companion_folder(output) in written and tokenizer is not None:
        say(f"To measure it in its runtime: embpack eval {output}")
