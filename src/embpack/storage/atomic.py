"""Writes a file, or several that belong together, so that no failure costs the old ones.

New files are made in a hidden work folder beside their places, which one writer uses at a time.
Only a `Destination` with force replaces anything.
"""

import errno
import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from embpack.errors import AccessError, Error, InputError, NotAFolderError, PathTakenError
from embpack.storage.paths import LISTING, WORK, Destination, listed_files, nearest_existing
from embpack.storage.switching import JOURNAL, Switch, is_inside, sync
from embpack.texts import FilePath

_LISTING_VERSION = 1
# A full disk, as the system, Rust's libraries and numpy word it.
_NO_ROOM = re.compile(r"No space left|[Qq]uota exceeded|\d+ requested and \d+ written")


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def locked(lock: Path, *, wait: bool = True) -> Iterator[None]:
    """Keeps out other threads and processes. The system drops the lock of one that is killed.

    The lock's folder is made if need be, and removed again if nothing came into it.
    """
    made = [folder for folder in lock.parents if not folder.exists()]
    try:
        while True:
            lock.parent.mkdir(parents=True, exist_ok=True)
            with lock.open("ab") as file, FileLock(lock, timeout=-1 if wait else 0):
                if _still_names(lock, file.fileno()):  # else its last holder removed it meanwhile
                    try:
                        yield
                    finally:
                        with suppress(OSError):
                            lock.unlink()
                    return
    except Timeout:
        raise PathTakenError(f"another process is writing {lock.with_suffix('')}") from None
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextmanager
def reporting_write_errors(path: FilePath) -> Iterator[None]:
    """Each library has its own exception for a full disk, and some do not give the cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        folder = nearest_existing(Path(path))
        if _NO_ROOM.search(str(error)) or not shutil.disk_usage(folder).free:
            message = "the disk is full (No space left on device)"
            raise OSError(errno.ENOSPC, message, os.fspath(path)) from error
        is_nameless = isinstance(error, OSError) and error.errno and not error.filename
        if is_nameless or isinstance(error, SafetensorError):
            raise OSError(f"could not write {path}: {error}") from None
        raise


def _work_folder(path: Path, *, is_folder: bool) -> Path:
    if is_folder:
        return path.resolve() / WORK
    return path.parent.resolve() / f".{os.fsdecode(os.fsencode(path.name)[:200])}{WORK}"


def _lock_of(work: Path) -> Path:
    return work.with_name(f"{work.name}.lock")


def _recover(work: Path) -> None:
    """With the lock held, whatever is in the work folder is a killed writer's."""
    if (work / JOURNAL).exists():
        try:
            Switch.resume(work).complete()
        except InputError as error:
            raise InputError(
                f"a save into {work.parent} was interrupted, and cannot be completed: {error}. "
                f"Take what you need from {work}, and delete that folder"
            ) from None
    if work.exists():
        shutil.rmtree(work)


def settle(path: FilePath) -> None:
    """Call it before reading a folder or an exported file: it completes an interrupted save.

    It writes nothing unless there is one, and waits for a save that is moving its files just now.
    """
    work = _work_folder(Path(path), is_folder=Path(path).is_dir())
    if os.path.exists(work / JOURNAL):  # noqa: PTH110 (Path's raises for another user's folder)
        try:
            with locked(_lock_of(work)):
                _recover(work)
        except OSError as error:
            raise AccessError(
                f"a save of {path} was interrupted, and cannot be completed here ({error}): "
                "load it once where it can be written, or load a copy with its hidden files"
            ) from None


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _commit(to: Destination, work: Path, stale: Iterable[str], last: str | None) -> None:
    folder, new = work.parent, work / "new"
    written = _files(new)
    for name in written:  # safetensors makes its files 600, whatever the umask
        (new / name).chmod((new / name).stat().st_mode | new.stat().st_mode & 0o666)
        sync(new / name)
    # numpy drops the error of its last, buffered write. On a full disk, this one fails too.
    (work / "room").write_bytes(b"\1")
    leaving = (Path(name).as_posix() for name in stale if is_inside(folder, name))
    names = {*written, *(name for name in leaving if (folder / name).is_file())}
    switch = Switch.plan(work, sorted(names, key=lambda name: (name == last, name)))
    to.check(folder / name for name in switch.marks)
    filecmp.clear_cache()
    changed = [
        name
        for name, (before, after) in switch.marks.items()
        if before != after or not filecmp.cmp(folder / name, new / name, shallow=False)
    ]
    if len(changed) > 1 or not all(n in written and (folder / n).parent.is_dir() for n in changed):
        switch.run()
        return
    for name in sorted(written, key=changed.__contains__):  # one file changes: its rename is atomic
        (new / name).replace(folder / name)
    sync(folder)


@contextmanager
def sole_writer(to: Destination, *, is_folder: bool = False) -> Iterator[Path]:
    """Holds the lock of a place that may be written, and gives its work folder."""
    to.check(())  # the lock is a file too
    work = _work_folder(to.path, is_folder=is_folder)
    with reporting_write_errors(to), locked(_lock_of(work)):
        _recover(work)
        to.check([to.path / name for name in listed_files(to.path)] if is_folder else [to.path])
        yield work


@contextmanager
def _staged(to: Destination, stale: Iterable[str], *, is_folder: bool) -> Iterator[Path]:
    path = to.path
    with sole_writer(to, is_folder=is_folder) as work:
        try:
            with reporting_write_errors(path):  # while the disk is still as full
                (work / "new").mkdir(parents=True)
                yield work / "new" if is_folder else work / "new" / path.name
                _commit(to, work, stale, None if is_folder else path.name)
        finally:
            if not (work / JOURNAL).exists():
                shutil.rmtree(work, ignore_errors=True)


def staged_file(
    path: FilePath, *, stale: Iterable[str] = (), follow_link: bool = True
) -> AbstractContextManager[Path]:
    """A path to write to, which becomes `path` if the block succeeds.

    Files that are written beside it come along, and the files `stale` beside `path` go. The old
    file is replaced and never rewritten, so a process that has it mapped is not disturbed.
    """
    to = Destination.of(path)
    to = to.at(to.path.resolve() if follow_link else to.path.absolute())
    to.check_file()
    return _staged(to, stale, is_folder=False)


@contextmanager
def staged_folder(
    path: FilePath, *, stale: Iterable[str] = (), listing: str | None = LISTING
) -> Iterator[Path]:
    """An empty folder to fill, whose files appear in `path` together if the block succeeds.

    Nothing in `path` is touched but files of the same names, those that the last save recorded in
    the file `listing`, and those in `stale`, which is read when the block ends.
    """
    target, leaving = Path(path).resolve(), list[str]()
    if target.exists() and not target.is_dir():
        raise NotAFolderError(f"{path} is a file, and a folder is to be written")
    with _staged(Destination.of(path).at(target), leaving, is_folder=True) as draft:
        yield draft
        leaving += stale
        if listing is not None:
            leaving += listed_files(target, listing)
            fields = {"version": _LISTING_VERSION, "files": _files(draft)}
            (draft / listing).write_text(json.dumps(fields, indent=2) + "\n")
