"""Progress of long work: the work reports it here, and the caller's listener shows it."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_LINES_A_TASK, _LINES_A_JOB = 4, 10
_LEAST_KNOWN, _LEAST_SECONDS = 0.02, 5  # before which the time left would be a wild guess


class Listener:
    """Shows nothing. A subclass overrides what it shows."""

    def note(self, line: str) -> None:
        """A step has begun, or there is something that the user should know."""

    def advance(self, task: str, done: int, total: int) -> None:
        """So many of a task's steps are done."""

    def status(self, line: str) -> None:
        """Where work of unknown length stands. The next such line outdates it."""

    def overall(self, task: str, share: float, seconds_left: float | None) -> None:
        """Where a job of several tasks stands. Inside one, this comes in place of `advance`."""


class Lines(Listener):
    """Shows progress as a few lines, for a log."""

    def __init__(self, write: Callable[[str], None], *, pause: float = 0) -> None:
        self._write = write
        self._pause = pause  # the least seconds between two lines of status
        self._last_status = time.monotonic()
        self._shown: dict[str, int] = {}

    def note(self, line: str) -> None:
        self._write(line)

    def status(self, line: str) -> None:
        if time.monotonic() >= self._last_status + self._pause:
            self._last_status = time.monotonic()
            self._write(line)

    def advance(self, task: str, done: int, total: int) -> None:
        step = _LINES_A_TASK * done // total
        if step != self._shown.get(task):
            self._shown[task] = step
            self._write(f"{task}: {100 * step // _LINES_A_TASK}%")

    def overall(self, task: str, share: float, seconds_left: float | None) -> None:
        step = int(_LINES_A_JOB * share)
        if self._shown.get(task) != step:
            self._shown[task] = step
            self._write(f"{task}: {share:.0%} of the job{time_left(seconds_left)}")


def in_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return f"{max(round(seconds), 1)} s"
    return f"{minutes} min" if minutes < 120 else f"{seconds / 3600:.1f} h"


def time_left(seconds: float | None) -> str:
    return "" if seconds is None else f", about {in_time(seconds)} left"


class _Job(Listener):
    """Turns its tasks' progress into that of the whole. What is skipped leaves the total."""

    def __init__(self, listener: Listener, tasks: Sequence[tuple[str, float]]) -> None:
        self._listener, self._coming = listener, list(tasks)
        self._done, self._share, self._start = 0.0, 0.0, time.monotonic()

    def note(self, line: str) -> None:
        self._listener.note(line)

    def status(self, line: str) -> None:
        self._listener.status(line)

    def skip(self, task: str, share: float) -> None:
        if self._reach(task):
            self._share = share
        if not self._done:  # the time spent on catching up says nothing of the pace
            self._start = time.monotonic()

    def advance(self, task: str, done: int, total: int) -> None:
        if not self._reach(task):
            return
        work, share = self._coming[0][1], max(done / total, self._share)
        self._done, self._share = self._done + work * (share - self._share), share
        left, spent = sum(w for _, w in self._coming) - work * share, time.monotonic() - self._start
        whole = self._done / (self._done + left or 1)
        is_known = _LEAST_KNOWN < whole < 1 and spent > _LEAST_SECONDS
        self._listener.overall(task, whole, spent * left / self._done if is_known else None)

    def _reach(self, task: str) -> bool:
        names = [name for name, _ in self._coming]
        if task in names[1:] and names[0] != task:
            self._coming, self._share = self._coming[names.index(task) :], 0.0
        return task in names


class Counts(Listener):
    """Passes only `advance` on, to a callback."""

    def __init__(self, count: Callable[[str, int, int], None]) -> None:
        self._count = count

    def advance(self, task: str, done: int, total: int) -> None:
        self._count(task, done, total)


_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the block's progress to `listener`. With None, it goes where it went before."""
    token = _LISTENER.set(listener or _LISTENER.get())
    try:
        yield
    finally:
        _LISTENER.reset(token)


def job(tasks: Sequence[tuple[str, float]]) -> AbstractContextManager[None]:
    """Inside the block, these tasks follow each other, each with so much work, in any one unit."""
    return listening((listener := _LISTENER.get()) and _Job(listener, tasks))


def skip(task: str, done: int, total: int) -> None:
    """So many of a task's steps were done before now, perhaps by an earlier run."""
    if isinstance(listener := _LISTENER.get(), _Job):
        listener.skip(task, done / total)


def note(line: str) -> None:
    if listener := _LISTENER.get():
        listener.note(line)


def status(message: str) -> None:
    if listener := _LISTENER.get():
        listener.status(message)


def advance(task: str, done: int, total: int) -> None:
    if listener := _LISTENER.get():
        listener.advance(task, done, total)


def track(task: str, steps: Collection[T]) -> Iterator[T]:
    """Yield each step, and count it as done when the next is asked for."""
    for done, step in enumerate(steps, start=1):
        yield step
        advance(task, done, len(steps))
