"""What the commands print with. Results go to standard output, all else to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_ANY_WIDTH = sys.maxsize  # a terminal wraps a long line itself, and a pipe wants it whole
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object) -> str:
    """Text from a user, a file or a model, with whatever a terminal would obey spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _printable(text: object, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return plain(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: object = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    print(_printable(text, stream), file=stream, flush=True)


def note(text: object) -> None:
    """A line of progress, or a warning."""
    say(text, error=True)


def complain(message: str) -> None:
    note(f"embpack: {' '.join(message.split())}")


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: str = "") -> None:
    """Aligned columns, never cut or wrapped. `right` names those to align right, split by "|"."""
    lines = [[str(cell).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    say_columns(lines, right=[name in right.split("|") for name in header])


def say_columns(rows: Iterable[Sequence[str]], *, right: Sequence[bool], indent: int = 0) -> None:
    """Cells may hold several lines, and characters of double width."""
    grid = Table.grid(*(Column(justify="right" if r else "left") for r in right), padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(_printable(cell, sys.stdout)) for cell in row))
    for line in Console(width=_ANY_WIDTH).render_lines(grid, pad=False):
        say((" " * indent + "".join(piece.text for piece in line)).rstrip())


def quiet_libraries() -> None:
    """Keep transformers' progress bars out of a command's output, except a download's."""
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()
