"""Where a run writes: a folder beside the output file, which holds all until it is whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from embpack import storage
from embpack.errors import InputError
from embpack.storage.atomic import locked, reporting_write_errors
from embpack.storage.switching import publish
from embpack.streaming.journal import Journal, Team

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
def workspace(file: Path, job: dict[str, Any], team: Team, *, force: bool) -> Iterator[Journal]:
    """A journal to work in. If the block succeeds, its draft becomes `file`.

    Bad input would fail again, so it ends the run; after any other failure the work is kept.
    """
    journal = Journal(file.with_name(file.name + ".partial"), team)
    draft, leading = journal.folder / DRAFT_NAME, team.rank == 0
    with reporting_write_errors(file), ExitStack() as stack:
        with team.together():
            if leading:
                storage.check_output(file, force=True)
                stack.enter_context(locked(file.with_name(f"{file.name}.lock"), wait=False))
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
                publish(draft, file)
                journal.discard()
                stack.close()
