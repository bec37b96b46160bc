"""Runs a program, and measures what it and its children take."""

import resource
import subprocess
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil


class Usage(NamedTuple):
    cpu_minutes: float
    minutes: float
    memory: int  # the peak, beside mapped files

    def __str__(self) -> str:
        times = f"{self.cpu_minutes:.1f} CPU-minutes, {self.minutes:.1f} minutes"
        return f"{times}, {self.memory / 1e9:.2f} GB beside mapped files"


def _children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def run(*command: object, **options: Any) -> Usage:
    """Memory is read ten times a second. On Linux, a process's `shared` bytes are mapped files."""
    started, before, peak = time.perf_counter(), _children_seconds(), 0
    process = psutil.Popen(list(map(str, command)), **options)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            each = (p.memory_info() for p in (process, *process.children(recursive=True)))
            peak = max(peak, sum(memory.rss - memory.shared for memory in each))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage((_children_seconds() - before) / 60, (time.perf_counter() - started) / 60, peak)
