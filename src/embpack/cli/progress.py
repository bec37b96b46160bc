"""Shows long work: a bar with the time left on a terminal, and a few plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embpack.cli.printing import note, plain
from embpack.progress import Lines, Listener, listening

_OF_UNKNOWN_LENGTH = ""
_SECONDS_BETWEEN_LINES = 30


class _Bars(Listener):
    """One bar at a time, which goes when its task is done."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._task: str | None = None

    def note(self, line: str) -> None:
        if self._task == _OF_UNKNOWN_LENGTH:
            self.stop()
        note(line)

    def status(self, line: str) -> None:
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


def _started_bar(task: str) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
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
    bars = _Bars()
    try:
        with listening(bars if sys.stderr.isatty() else Lines(note, pause=_SECONDS_BETWEEN_LINES)):
            yield
    finally:
        bars.stop()
