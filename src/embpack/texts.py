"""Reads users' text files: UTF-8, with or without a byte-order mark, with any line endings."""

import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from embpack.errors import InputError, MissingFileError

FilePath = str | PathLike[str]

PIECE = 1 << 16  # the most characters read at once, so that one endless line cannot fill memory
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that the decoder had to escape


def numbered_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Each line's number and text, its "\\n" included. A very long line comes in pieces."""
    if not Path(path).exists():
        raise MissingFileError(f"no such file: {path}")
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder; a text file is needed")
    number, blank = 1, True
    with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(PIECE):
            if _NOT_TEXT.search(line):
                raise InputError(
                    f"{path}, line {number}: not UTF-8 text. The file is binary, or in another "
                    "encoding such as UTF-16 or Windows-1252: save it as UTF-8"
                )
            blank = blank and line.isspace()
            yield number, line
            number += line.endswith("\n")
    if blank:
        raise InputError(f"{path} is empty: it holds no text")


def check_text(path: FilePath) -> None:
    """Refuse a missing, empty or binary file from its first lines, before slow work starts."""
    if not Path(path).is_fifo():  # a pipe can be read only once
        next(read_chunks(path))


def read_lines(path: FilePath) -> Iterator[str]:
    """The lines that are not blank, without the white space around them: one text a line."""
    return (line.strip() for _, line in numbered_lines(path) if not line.isspace())


def read_chunks(path: FilePath, *, size: int = PIECE) -> Iterator[str]:
    """The file as running text, less its blank lines, in whole lines of about `size` characters."""
    lines: list[str] = []
    length = 0
    for _, line in numbered_lines(path):
        if line.isspace():
            continue
        is_last = not line.endswith("\n") and len(line) < PIECE
        lines.append(line + "\n" if is_last else line)
        length += len(lines[-1])
        if length >= size:
            yield "".join(lines)
            lines, length = [], 0
    if lines:
        yield "".join(lines)
