"""`quantize_file`: tables that are larger than memory, or than one machine."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch.distributed as dist

from embpack.distributed.group import RankTeam
from embpack.errors import InputTypeError
from embpack.model.report import Report
from embpack.model.request import as_globs
from embpack.progress import Counts, listening
from embpack.quantizers.settings import Settings
from embpack.streaming import FileQuantization, stream_tables
from embpack.streaming.journal import Progress, Team
from embpack.texts import FilePath


def quantize_file(
    source: FilePath,
    output: FilePath,
    *,
    importance: FilePath | None = None,
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    force: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Report:
    """Quantize the tables in a file without loading them.

    After a kill, the same call resumes and ends with the same bytes. `embpack.load(output)` gives
    a dict of the tables, or the one table of a .npy file.

    Args:
        source: A .safetensors or .npy file, a state dict that `torch.save` wrote, or a
            `torch.distributed.checkpoint` folder.
        output: A folder, or a .safetensors file.
        importance: A file of access counts, one a row: .npy for one table, or .safetensors with
            a vector under each table's name. Needs `budget`.
        only: Globs of the tensors to quantize. By default, float matrices of 4,096 weights or more.
        skip: Globs of tensors to leave out.
        force: Replace an existing output, or an unfinished run that had other settings or inputs.
        process_group: Share the rows among these ranks. All make the same call, and see the same
            files. The group needs a CPU backend, such as gloo.
        progress: Called with a pass's name, the bytes that it has read, and those that it will.
        settings: Those of `quantize`, such as bits, budget or prune.
    """
    for key in settings.keys() - {field.name for field in fields(Settings)}:
        raise InputTypeError(f"there is no setting {key!r}")
    request = FileQuantization(
        source=Path(source),
        output=Path(output),
        settings=Settings(**settings),
        only=as_globs("only", only),
        skip=as_globs("skip", skip),
        importance=None if importance is None else Path(importance),
        force=force,
    )
    team = Team() if process_group is None else RankTeam(process_group)
    with listening(None if progress is None else Counts(progress)):
        return stream_tables(request, team)
