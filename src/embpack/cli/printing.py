"""What the commands print with. Results go to standard output, all else to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object) -> str:
    """Text from a user, a file or a model, with whatever a terminal would obey spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(
        plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
    )


def note(text: object) -> None:
    """A line of progress, or a warning."""
    say(text, error=True)


def complain(message: str) -> None:
    note(f"embpack: {' '.join(message.split())}")


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: str = "") -> None:
    """Aligned columns, never cut or wrapped. `right` names those to align right, split by "|"."""
    lines = [[plain(cell).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if name in right.split("|") else str.ljust for name in header]
    for line in lines:
        cells = (pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        say("  ".join(cells).rstrip())


def quiet_libraries() -> None:
    """Keep transformers' progress bars out of a command's output, except a download's."""
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()
