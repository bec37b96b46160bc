"""Where a run writes: a folder beside the output file, which holds all until it is whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from embpack import storage
from embpack.errors import InputError, PathTakenError
from embpack.streaming.journal import Journal, Progress, Team

DRAFT_NAME = "tables.unfinished"
CREATE_STEP = "create"


def output_file(output: Path) -> Path:
    if output.suffix.lower() == ".safetensors" and not output.is_dir():
        return output.resolve()
    if (output / "config.json").exists():
        raise InputError(
            f"{output} holds a model, which would hide the tables: name another folder, or a "
            ".safetensors file"
        )
    return (output / storage.TABLES_FILE).resolve()


@contextmanager
def _exclusive(file: Path) -> Iterator[None]:
    """Keeps out a second run. The system drops the lock of a process that is killed."""
    made = not file.parent.exists()
    file.parent.mkdir(parents=True, exist_ok=True)
    path = file.with_name(file.name + ".lock")
    try:
        held = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise PathTakenError(f"another process is writing {file}") from None
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            if made:
                file.parent.rmdir()  # only if nothing came of the run


@contextmanager
def workspace(
    file: Path, job: dict[str, Any], team: Team, progress: Progress | None, *, force: bool
) -> Iterator[Journal]:
    """A journal to work in. If the block succeeds, its draft becomes `file`.

    Bad input would fail again, so it ends the run; after any other failure the work is kept.
    """
    journal = Journal(file.with_name(file.name + ".partial"), team, progress)
    draft, leading = journal.folder / DRAFT_NAME, team.rank == 0
    with ExitStack() as stack:
        with team.together():
            if leading:
                storage.check_output(file, force=True)
                stack.enter_context(_exclusive(file))
                if (journal.folder / CREATE_STEP).exists() and not draft.exists():
                    journal.discard()  # killed between publishing and tidying up
                storage.check_output(file, force=force)
        journal.begin(job, restart=force)
        try:
            yield journal
        except ValueError:
            if leading:
                journal.discard()
            raise
        with team.together():
            if leading:
                draft.replace(file)
                journal.discard()
                stack.close()
