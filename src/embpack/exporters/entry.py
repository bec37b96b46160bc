"""`export`: hands a request to its target, and checks the result before it takes its place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from embpack import progress
from embpack.errors import InputError, InputTypeError, option
from embpack.exporters.bare import BareTables
from embpack.exporters.capture import float32_copy, float32_inputs
from embpack.exporters.card import write_card
from embpack.exporters.checks import Check, enforce, same_ids, warn_of
from embpack.exporters.files import (
    ExportRecord,
    companion_folder,
    copy_beside,
    staged,
    write_companion,
    written_files,
)
from embpack.exporters.graphs import interface_of
from embpack.exporters.job import ExportJob
from embpack.exporters.refusal import require_supported
from embpack.exporters.registry import EXPORTERS, implementation_of
from embpack.exporters.request import check_destination, check_options, planned_job
from embpack.exporters.tasks import CAPTIONS, TOWERS, TRANSCRIPTION, notes_on
from embpack.exporters.wrappers import ByKeyword, without_cache
from embpack.integrations.folders import own_processor_files
from embpack.integrations.kinds import kind_of
from embpack.integrations.opening import origin_of
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.integrations.transformers.structure import outermost_models
from embpack.kernels import use_activations
from embpack.model.budget.size import in_words
from embpack.model.pipeline import size_of
from embpack.nn.swap import packed_tables
from embpack.tables import Table
from embpack.torch_internals import uncompiled

Exportable = nn.Module | Table | Mapping[str, Table]
_MODEL_SUFFIXES = (".onnx", ".onnx_data", ".data", ".pte", ".circle", ".gguf", ".safetensors")


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: Path
    task: str | None
    files: dict[Path, int]  # all that was written, with its bytes
    size: int  # of what is shipped, which a file's companion folder is not
    checks: list[Check]
    notes: list[str]  # what the host must know of this interface
    loading_lines: list[str]
    evaluable: bool  # whether `embpack eval` runs it


def _module_job(model: nn.Module, inputs: Any, names: list[str] | None = None) -> ExportJob:
    packed, traced = float32_copy(model), float32_copy(model)
    without_cache(traced)
    for inner in outermost_models(packed):
        inner.config.use_cache = False
    if isinstance(inputs, Mapping):
        names, inputs = list(inputs), list(inputs.values())
        packed, traced = ByKeyword(packed, names).eval(), ByKeyword(traced, names).eval()
    inputs = float32_inputs(inputs)
    return ExportJob(model=traced, packed=packed, kind="module", inputs=inputs, input_names=names)


def _job(model: Any, inputs: Any, target: str, **options: Any) -> ExportJob:
    if not isinstance(model, nn.Module | Table | Mapping):
        raise InputTypeError(f"can export a model or tables, not {type(model).__name__}")
    if isinstance(model, nn.Module) and inputs is None:
        job = planned_job(model, target, **options)
        if EXPORTERS[target].evaluated:  # tracing a whole model takes a while, so refuse before it
            for names, table in packed_tables(job.model).items():
                require_supported(names[0], table, target)
        packed = float32_copy(job.model)
        return replace(job, packed=packed, model=float32_copy(packed))
    if options["task"] is not None:
        raise InputError(f"{option('task')} is for a model that is exported without example inputs")
    if options["folder"] and EXPORTERS[target].folder_tasks:
        suffix = EXPORTERS[target].suffix
        remedy = f"; give a path that ends in {suffix}" if suffix else ""
        raise InputError(
            f"a folder of target {target} holds a whole model, exported without example "
            f"inputs{remedy}"
        )
    if isinstance(model, nn.Module):
        return replace(_module_job(uncompiled(model), inputs), **options)
    bare = BareTables(model, bags=target == "acc")
    job = _module_job(bare, bare.example() if inputs is None else inputs, bare.input_names())
    return replace(job, **options)


def _check_tokenizer(job: ExportJob, folder: Path) -> list[Check]:
    if job.tokenizer is None or (written := load_tokenizer(str(folder))) is None:
        return []
    return [same_ids("tokenizer", job.tokenizer, lambda t: written(t, verbose=False)["input_ids"])]


def _check_size(model: Exportable, target: str, files: Mapping[Path, int]) -> list[Check]:
    """A size was planned on an estimate of the graph, which options such as a length can pass."""
    size = size_of(model) if isinstance(model, nn.Module) else None
    if size is None or size.target != target:
        return []
    used = sum(nbytes for file, nbytes in files.items() if file.suffix in _MODEL_SUFFIXES)
    finding = f"{used:,} bytes, of at most {size.limit:,}"
    if used <= size.limit:
        return [Check("size", finding)]
    smaller = option("size", in_words(max(2 * size.limit - used, 0), up=False))
    return [Check("size", finding, "failed", f"its graph is larger than planned: try {smaller}")]


def run_export(
    model: Exportable,
    example_inputs: Any,
    path: str | PathLike[str],
    *,
    target: str = "onnx",
    tokenizer: Any = None,
    task: str | None = None,
    check: bool = True,
    force: bool = False,
    measure: Callable[[Path], Mapping[str, str]] | None = None,
    **options: Any,
) -> Exported:
    """`export`, with all that is known of the result.

    `measure` is given the checked export before it takes its place. Its figures go into the card.
    """
    check_options(target, options | {"task": task})
    path, exporter, implementation = Path(path), EXPORTERS[target], implementation_of(target)
    inner = outermost_models(model) if isinstance(model, nn.Module) else []
    origin = origin_of(model) if isinstance(model, nn.Module) else None
    source = origin.name if origin else None
    check_destination(target, path, force=force, models=[source, *(m.name_or_path for m in inner)])
    if options.get("into") is not None:
        options["into"] = Path(options["into"])
    folder = exporter.writes_folder(path)
    job = _job(
        model, example_inputs, target, task=task, folder=folder, tokenizer=tokenizer, **options
    )
    is_described = job.kind != "module" and (folder or exporter.evaluated)
    checks: list[Check] = []
    with (
        kind_of(job.packed, job.tokenizer).undisturbed(),
        use_activations(16),  # a language model's default of 8 bits is the CPU kernels' own
        staged(path.absolute(), folder=folder, listed=is_described) as draft,
    ):
        details = implementation.write(job, draft) or {}
        needs = [f"It needs {details['needs']}."] if "needs" in details else []
        if is_described:
            manifest = ExportRecord(
                target=target,
                kind=job.kind,
                task=job.task,
                source=source,
                origin=asdict(origin) if origin else None,
                details=interface_of(job).record() | details,
            )
            write_companion(draft, manifest, None if folder else job.tokenizer)
            if not folder and job.task in (TRANSCRIPTION, TOWERS, CAPTIONS):
                copy_beside(draft, own_processor_files(job.packed))
        if check:
            progress.note("Checking the export...")
            checks = _check_tokenizer(job, companion_folder(draft)) if is_described else []
            checks = implementation.check(job, draft, details) + checks
            if job.into is None:
                checks += _check_size(model, target, written_files(draft, path))
            enforce(checks)
        figures = measure(draft) if measure else {}
        if folder and is_described:
            write_card(
                draft,
                target=target,
                task=job.task,
                source=source,
                figures=figures,
                checks=checks,
                needs=needs,
                loading_lines=implementation.loading_lines(job, Path(path.absolute().name)),
            )
        files = written_files(draft, path)
    aside = None if folder else companion_folder(path)
    shipped = [file for file in files if aside not in file.parents]
    return Exported(
        path=path,
        task=job.task,
        files=files,
        size=sum(files[file] for file in shipped if not (exporter.compiled and file == path)),
        checks=checks,
        notes=needs + notes_on(job),
        loading_lines=implementation.loading_lines(job, path),
        evaluable=is_described and exporter.evaluated and job.tokenizer is not None,
    )


def export(
    model: nn.Module | Table | Mapping[str, Table],
    example_inputs: Any,
    path: str | PathLike[str],
    *,
    target: str = "onnx",
    tokenizer: Any = None,
    task: str | None = None,
    check: bool = True,
    force: bool = False,
    dynamic_shapes: Any = None,
    max_seq_len: int | None = None,
    soc: str | None = None,
    calibration: Iterable[Any] | None = None,
    portable: bool = False,
    into: str | PathLike[str] | None = None,
    all_tensors: bool = False,
) -> Path:
    """Write a quantized model for another runtime, with its tables still packed.

    A table that the target does not take is refused, with the settings that would work. The model
    is left as it is, and a failed export leaves no file.

    Args:
        model: A module; or a table or a dict of tables, each of which becomes a lookup.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords for `model`. With None,
            a transformers or sentence-transformers model gets its task's standard interface.
        path: A file with the target's suffix, or a folder where the target writes one.
        target: A key of `embpack.exporters.EXPORTERS`, such as "onnx", "executorch" or "gguf".
        tokenizer: Saved beside the file, so that `embpack eval` can run it. By default, that
            of the folder or hub model that `model` was loaded from.
        task: The hub's name for the output to export. By default, that of the model's head.
        check: Run the result in its runtime, and raise CheckFailedError if it computes something
            else than `model`. Rounding beyond the target's usual gives a warning.
        force: Write into a folder that is not empty.
        dynamic_shapes: As for `torch.export`. By default every size that can vary does.
        max_seq_len: The most tokens, for targets whose memory is planned ahead.
        soc: The Qualcomm chip, "SM8650" (the default) or "SM8750".
        calibration: For "qnn": texts, token ids or tuples of inputs that set activation ranges.
        portable: For "onnx": use only standard operators.
        into: For "gguf": a file to copy with only its table replaced.
        all_tensors: With `into`: replace every tensor that was fitted.
    """
    exported = run_export(
        model,
        example_inputs,
        path,
        target=target,
        tokenizer=tokenizer,
        task=task,
        check=check,
        force=force,
        dynamic_shapes=dynamic_shapes,
        max_seq_len=max_seq_len,
        soc=soc,
        calibration=calibration,
        portable=portable,
        into=into,
        all_tensors=all_tensors,
    )
    for line in (*exported.notes, *exported.checks):
        progress.note(str(line))
    warn_of(exported.checks)
    return exported.path
