"""`embpack quantize` for a file of tensors, in one process or under torchrun."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embpack.cli.printing import note, say
from embpack.errors import InputError
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.model import Report
    from embpack.quantizers import Settings
    from embpack.streaming.journal import Progress

_NAMES_SHOWN = 5
_FILE_OPTIONS = ("importance", "only", "skip", "force")


@contextmanager
def _progress_lines() -> Iterator["Progress"]:
    """For a log: a line at each tenth of a pass."""
    tenths: dict[str, int] = {}

    def show(name: str, done: int, total: int) -> None:
        if 10 * done // total > tenths.get(name, 0):
            tenths[name] = 10 * done // total
            note(f"{name.capitalize()}: {format_bytes(done)} of {format_bytes(total)}")

    yield show


@contextmanager
def _progress_bars() -> Iterator["Progress"]:
    from rich import progress
    from rich.console import Console

    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(
        *progress.Progress.get_default_columns(), *columns, console=Console(stderr=True)
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def show(name: str, done: int, total: int) -> None:
            if name not in tasks:
                tasks[name] = bars.add_task(name.capitalize(), total=total)
            bars.update(tasks[name], completed=done)

        yield show


def _say_report(report: "Report", output: Path) -> None:
    for entry in report.tables:
        say(entry)
    if left := [entry.names[0] for entry in report.skipped]:
        more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
        say(f"Not copied to the output: {', '.join(left[:_NAMES_SHOWN])}{more}")
    before, after = format_bytes(report.bytes_before), format_bytes(report.bytes_after)
    say(f"Saved: {output} ({before} -> {after})")


def quantize_file(
    source: Path, output: Path, settings: "Settings", options: dict[str, Any]
) -> None:
    """`options` are all of the command's, by name."""
    from embpack.api import streaming
    from embpack.distributed.group import launched_group

    keywords = vars(settings) | {name: options[name] for name in _FILE_OPTIONS}
    for name in options.keys() - {"model", "output", *keywords}:
        if options[name] is not None and options[name] is not False:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} needs a model, and {source} holds only tensors")
    with launched_group() as group:
        speaking = group is None or group.rank() == 0
        display = _progress_bars if sys.stderr.isatty() else _progress_lines
        with display() if speaking else nullcontext() as progress:
            report = streaming.quantize_file(
                source, output, process_group=group, progress=progress, **keywords
            )
    if speaking:
        _say_report(report, output)
