"""Prints results to standard output, and notes and progress to standard error."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from embpack.progress import Lines, Listener, listening, time_left

_ANY_WIDTH = sys.maxsize  # a terminal wraps a long line itself, and a pipe wants it whole
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_OF_UNKNOWN_LENGTH = ""  # stands for the task while the bar shows a status line
_WHOLE_JOB = "*"  # and while it shows a job of several tasks
_SECONDS_BETWEEN_LINES = 30


def plain(text: object) -> str:
    """Text from a user, a file or a model, with terminal control characters escaped."""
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


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):  # a tensor or an array, from a user's method
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_json(value: object) -> None:
    say(json.dumps(_strict(value), indent=2, allow_nan=False, default=str))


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


def say_results(results: Mapping[str, dict[str, Any]]) -> None:
    from embpack.evaluation.run import describe

    for method, figures in results.items():
        say(f"\n{method}")
        say_columns(describe(method, figures), right=[False, False], indent=2)


class _Bars(Listener):
    """One bar at a time, which goes when its task is done."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._task: str | None = None

    def note(self, line: str) -> None:
        if self._task == _OF_UNKNOWN_LENGTH:
            self.stop()
        note(line)

    def overall(self, task: str, share: float, seconds_left: float | None) -> None:
        if self._task != _WHOLE_JOB:
            self.stop()
            self._task, self._bar = _WHOLE_JOB, _started_bar(task, with_time=False)
        shown = {"description": plain(task) + time_left(seconds_left), "total": 1}
        self._bar.update(self._bar.task_ids[0], completed=share, **shown)
        if share >= 1:
            self.stop()

    def status(self, line: str) -> None:
        if self._task == _WHOLE_JOB:
            return
        if self._task != _OF_UNKNOWN_LENGTH:
            self.stop()
            self._task, self._bar = _OF_UNKNOWN_LENGTH, _started_bar(plain(line))
        self._bar.update(self._bar.task_ids[0], description=plain(line))

    def advance(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.stop()
            self._task, self._bar = task, _started_bar(plain(task))
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done >= total:
            self.stop()

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._task = self._bar = None


def _started_bar(task: str, *, with_time: bool = True) -> Any:
    from rich import progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *[progress.TimeRemainingColumn()] * with_time,
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=300,
    )
    bar.add_task(task, total=None)
    bar.start()
    return bar


@contextmanager
def showing_progress() -> Iterator[None]:
    """A bar with the time left on a terminal, and a few plain lines in a log."""
    bars = _Bars()
    try:
        with listening(bars if sys.stderr.isatty() else Lines(note, pause=_SECONDS_BETWEEN_LINES)):
            yield
    finally:
        bars.stop()
