"""Replaces a file or a folder so that a crash or a full disk leaves the old one whole."""

import ctypes
import errno
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from embpack.errors import AccessError, NotAFileError, NotAFolderError, PathTakenError
from embpack.texts import FilePath

_LINUX = sys.platform == "linux"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_output(path: FilePath, *, force: bool) -> None:
    """Refuse, before any work is done, a path that is taken or that cannot be written."""
    path = Path(path)
    if not force and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise PathTakenError(f"{path} already exists; pass --force to replace it")
    folder = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not folder.is_dir() and folder != path:
        raise NotAFolderError(f"cannot write {path}: {folder} is a file")
    if not os.access(folder if folder.is_dir() else folder.parent, os.W_OK):
        raise AccessError(f"cannot write {path}: permission denied")


@contextmanager
def _scratch(folder: Path, name: str) -> Iterator[Path]:
    scratch = folder / f".{name[:100]}.partial-{secrets.token_hex(4)}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    """Everything but real folders, relative to `folder`."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder) for path in found)


def _settle(scratch: Path) -> None:
    """Get the new files onto the disk, readable as the umask says: safetensors makes them 600."""
    mode = scratch.stat().st_mode & 0o666
    for name in _files(scratch):
        (scratch / name).chmod((scratch / name).stat().st_mode | mode)
        with (scratch / name).open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def staged_file(path: FilePath) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block succeeds.

    The old file is replaced and never rewritten, so a process that has it mapped is not disturbed.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise NotAFileError(f"{path} is a folder, and a file is to be written")
    check_output(path, force=True)
    with _scratch(target.parent, target.name) as scratch:
        yield scratch / target.name
        _settle(scratch)
        (scratch / target.name).replace(target)


@contextmanager
def staged_folder(
    path: FilePath, *, force: bool = True, stale: Collection[str] = ()
) -> Iterator[Path]:
    """An empty folder to fill, whose files appear in `path` together if the block succeeds.

    What `path` already holds is kept, except for files of the same names and those in `stale`.
    """
    target = Path(path).resolve()
    if target.is_file():
        raise NotAFolderError(f"{path} is a file, and a folder is to be written")
    check_output(path, force=force)
    movable = not target.exists() or _can_be_renamed(target)
    with _scratch(target.parent if movable else target, target.name) as scratch:
        yield scratch
        _settle(scratch)
        if not target.exists():
            scratch.rename(target)
            return
        written = _files(scratch)
        names = {*written, *map(Path, stale)}
        replaced = {name for name in _files(target) if name in names}
        if replaced and movable:
            _carry_over(target, scratch, replaced)
            _exchange(scratch, target)
        else:
            _move_files(scratch, target, written, replaced)


def _can_be_renamed(folder: Path) -> bool:
    in_use = os.path.ismount(folder) or Path.cwd().is_relative_to(folder)
    return not in_use and os.access(folder.parent, os.W_OK)


def _carry_over(old: Path, new: Path, dropped: set[Path]) -> None:
    def link(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:  # a file system without hard links
            shutil.copy2(source, destination)

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).relative_to(old) in dropped]

    shutil.copytree(old, new, symlinks=True, ignore=ignored, copy_function=link, dirs_exist_ok=True)


def _exchange(new: Path, target: Path) -> None:
    """Swap two folders: in one step where the system can, or else by way of a third name."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if _LINUX else None
    if rename is not None:
        if not rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
            return
        code = ctypes.get_errno()
        if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise OSError(code, os.strerror(code), str(target))
    aside = target.rename(target.with_name(f"{target.name}.old-{secrets.token_hex(4)}"))
    try:
        new.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    aside.rename(new)


def _move_files(scratch: Path, target: Path, written: list[Path], replaced: set[Path]) -> None:
    """Every byte is on the disk by now, and only renames remain."""
    for name in written:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(target / name)
    for name in replaced.difference(written):
        (target / name).unlink()
