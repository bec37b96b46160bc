"""`embpack quantize` for a file of tensors, in one process or under torchrun."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from embpack.cli.printing import say
from embpack.errors import InputError, option, some_of
from embpack.progress import Listener, listening
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.model import Report
    from embpack.quantizers import Settings

_NAMES_SHOWN = 5
_FILE_OPTIONS = ("importance", "only", "skip", "force")


def _say_report(report: "Report", output: Path) -> None:
    for entry in report.tables:
        say(entry)
    if left := [entry.names[0] for entry in report.skipped]:
        say(f"Not copied to the output: {some_of(left, _NAMES_SHOWN)}")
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
        if options[name] not in (None, ()) and options[name] is not False:
            raise InputError(f"{option(name)} needs a model, and {source} holds only tensors")
    with launched_group() as group:
        speaking = group is None or group.rank() == 0
        with listening(None if speaking else Listener()):
            report = streaming.quantize_file(source, output, process_group=group, **keywords)
    if speaking:
        _say_report(report, output)
