"""The errors that mean bad input. Each is also the built-in error that a caller would expect."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


class Error(Exception):
    """embpack refused what it was given. Any other exception from it is a fault of its own."""


class InputError(Error, ValueError):
    """A value, a setting or a file's contents."""


class InputTypeError(Error, TypeError):
    """An argument of the wrong type, or a call that its object does not allow."""


class OutOfRangeError(Error, IndexError):
    """An id that the table does not have."""


class MissingFileError(Error, FileNotFoundError):
    """A file, a folder or a hub model."""


class PathTakenError(Error, FileExistsError):
    """An output that would replace something."""


class NotAFileError(Error, IsADirectoryError):
    """A folder where a file is needed."""


class NotAFolderError(Error, NotADirectoryError):
    """A file where a folder is needed."""


class AccessError(Error, PermissionError):
    """A path that may not be written."""


class HubError(Error, ConnectionError):
    """The hub did not give a file, and did not say that there is none."""


class CheckFailedError(Error, ValueError):
    """An export does not compute what the packed model does."""


class GoalMissedError(InputError):
    """A result misses a limit on quality, or is ruined."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


_AS_FLAGS = ContextVar("as_flags", default=False)
_PREFIX = ContextVar("prefix", default="")
_FLAG_NAMES = {"recipe": "ptq"}


@contextmanager
def speaking_in_flags() -> Iterator[None]:
    """For the command line: inside the block, `option` names flags."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def speaks_in_flags() -> bool:
    return _AS_FLAGS.get()


@contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """For a verb that takes another's settings, as `ship` takes `keep` as `trim_keep`."""
    token = _PREFIX.set(prefix)
    try:
        yield
    finally:
        _PREFIX.reset(token)


def option(keyword: str, value: object = None) -> str:
    """A setting as the caller would write it: `target="onnx"` in Python, or `--target onnx`."""
    keyword = _PREFIX.get() + keyword
    if not _AS_FLAGS.get():
        shown = json.dumps(value) if isinstance(value, str | list) else value
        return f"{keyword}={'' if value is None else shown}"
    flag = _FLAG_NAMES.get(keyword, keyword).replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {' '.join(value) if isinstance(value, list) else value}"


def options(**settings: object) -> str:
    """Several settings, ready to be pasted into the call or the command."""
    return (" " if _AS_FLAGS.get() else ", ").join(option(*pair) for pair in settings.items())


def first_line(error: BaseException) -> str:
    """Of a library's error message, which may run to a page."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Sequence[str], most: int) -> str:
    """As "a, b and 3 more"."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


@contextmanager
def refusing(what: str, *others: type[Exception]) -> Iterator[None]:
    """Turns a library's exception about the user's input into ours, prefixed by `what`.

    That is any ValueError, TypeError or IndexError, which keeps its type, and any of `others`.
    """
    complaints: tuple[type[Exception], ...] = (ValueError, TypeError, IndexError, *others)
    try:
        yield
    except Error:
        raise
    except complaints as error:
        kinds = {TypeError: InputTypeError, IndexError: OutOfRangeError}
        ours = next((kinds[kind] for kind in kinds if isinstance(error, kind)), InputError)
        raise ours(f"{what}: {first_line(error)}") from error


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Prefix an input error inside the block with what it is about."""
    try:
        yield
    except (InputError, InputTypeError) as error:
        error.args = (f"{subject}: {error}",)
        raise
