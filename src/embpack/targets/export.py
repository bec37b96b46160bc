"""`export`: refuses what it can before any work, has the target write, and checks the result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from embpack import progress, storage
from embpack.errors import InputError, InputTypeError, PathTakenError, option
from embpack.formats.packed import check_count
from embpack.formats.targets import Contents
from embpack.integrations.transformers.structure import outermost_models
from embpack.kernels import use_activations
from embpack.nn.swap import packed_tables
from embpack.sizes import in_words
from embpack.sources.credits import CARD_FILE, credits_of, licence_files
from embpack.sources.folders import own_processor_files
from embpack.sources.opening import float_files, origin_of
from embpack.tables import Table
from embpack.targets.base import ExportJob, Target, require_supported
from embpack.targets.card import write_card
from embpack.targets.checks import Check, enforce
from embpack.targets.files import (
    ExportRecord,
    Matrix,
    companion_folder,
    copy_beside,
    files_beside,
    holds_saved_model,
    staged,
    write_companion,
    written_files,
)
from embpack.targets.gguf import sizing
from embpack.targets.registry import exporter_of, exporters, targets_taking
from embpack.targets.tokenization import check_saved_tokenizer
from embpack.tasks import pipeline_tags, task_of
from embpack.tasks.base import Task
from embpack.tasks.examples import BareTables
from embpack.tasks.interface import Interface
from embpack.tasks.tracing import Named, float32_copy, float32_inputs, make_traceable, untraced_copy
from embpack.texts import FilePath
from embpack.torch_internals import uncompiled

MAX_SEQ_LEN = 2**20

Exportable = nn.Module | Table | Mapping[str, Table]


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: Path
    target: str
    task: str | None  # the hub's name for its output
    card: Path
    files: dict[Path, int]  # all that was written, with its bytes
    size: int  # of the weights and graphs to ship, which is what a size bounds
    checks: list[Check]
    notes: list[str]  # what the host must know of this interface
    loading_lines: list[str]
    evaluable: bool  # whether `embpack eval` runs it with nothing more


def check_options(target: str, options: Mapping[str, Any]) -> None:
    """Refuse what is wrong whatever the model is."""
    taken = (*exporter_of(target).options, "task")
    for name, value in options.items():
        if value is not None and value is not False and name not in taken:
            takers = ", ".join(each.name for each in exporters() if name in each.options)
            raise InputError(f"{option(name)} does not apply to target {target}, only to {takers}")
    if options.get("max_seq_len") is not None:
        check_count("max_seq_len", options["max_seq_len"], 2, MAX_SEQ_LEN)
    if options.get("all_tensors") and options.get("into") is None:
        raise InputError(f"{option('all_tensors', True)} needs {option('into')}, the file to copy")
    if (task := options.get("task")) not in (None, *pipeline_tags()):
        raise InputError(f"task must be one of {', '.join(pipeline_tags())}, got {task!r}")


def export_destination(
    target: str, path: FilePath, force: bool, inputs: Iterable[FilePath | None]
) -> storage.Destination:
    """Ask for it before the long work. The target says whether it is a file or a folder."""
    exporter, path = exporter_of(target), Path(path)
    to = storage.Destination(path, force, tuple(inputs))
    if not exporter.writes_folder(path):
        if path.suffix.lower() != (suffix := exporter.suffix):  # `eval` goes by the suffix
            raise InputError(f"target {target} writes a {suffix} file, such as {path.stem}{suffix}")
        to.check_file(files_beside(path))
        return to
    if holds_saved_model(path):
        raise PathTakenError(
            f"{path} holds a saved model, whose fit an export would replace; give another folder"
        )
    if path.is_file():
        example = f", or a file such as {path.stem}{exporter.suffix}" * bool(exporter.suffix)
        raise PathTakenError(f"{path} is a file; target {target} writes a folder{example}")
    to.check_folder()
    return to


def planned_job(
    model: nn.Module,
    target: Target,
    *,
    task: str | None = None,
    folder: bool = False,
    tokenizer: Any = None,
    **options: Any,
) -> ExportJob:
    """For a model without example inputs, which is not copied. Raises if the target refuses it."""
    model = uncompiled(model)
    job = ExportJob(model=model, packed=model, folder=folder, tokenizer=tokenizer, **options)
    subject = task_of(model, tokenizer)
    try:
        interface = subject.interface_for(task, folder=folder)
        if not issubclass(interface, target.carries):  # a file's default leaves images out
            interface = subject.interface_for(task, folder=False)
    except InputError:
        if task is None and job.into is not None:  # that file says what it computes
            return job
        raise
    if job.into is None and not issubclass(interface, target.carries):
        raise InputError(_not_carried(model, target, interface))
    job = replace(job, interface_class=interface, tokenizer=subject.export_tokenizer)
    if refusal := target.interface_refusal(job) or target.refusal(job):
        raise InputError(refusal)
    return job


def _not_carried(model: nn.Module, target: Target, interface: type[Interface]) -> str:
    if not target.carries:
        return (
            f"target {target.name} is for recommenders, and needs example inputs: "
            f'embpack.export(model, example_inputs, path, target="{target.name}")'
        )
    takers = (each.name for each in exporters() if issubclass(interface, each.carries))
    others = " or ".join(option("target", taker) for taker in takers)
    what = f"{type(model).__name__} ({interface.tag})"
    return f"target {target.name} cannot carry {what}; use {others}"


def refusal_of(
    model: nn.Module,
    target: str,
    *,
    task: str | None = None,
    folder: bool = False,
    tokenizer: Any = None,
    check: bool = False,
    into: Path | None = None,
) -> str | None:
    """Why the target cannot carry this model without example inputs; None if it can.

    The model may still be float, since the formats of its tables are not looked at.
    """
    exporter = exporter_of(target)
    folder = folder or not exporter.suffix
    try:
        planned_job(
            model, exporter, task=task, folder=folder, tokenizer=tokenizer, check=check, into=into
        )
    except InputError as error:
        return str(error)
    return None


def targets_for(model: nn.Module, tokenizer: Any = None) -> list[str]:
    """The targets that take a quantized model as it is: its tables' formats, and its task."""
    formats = [table.format for table in packed_tables(model).values()]
    takers = targets_taking(formats) if formats else []
    task = task_of(uncompiled(model), tokenizer)
    if type(task) is Task or task.model is not task.core:  # it comes with example inputs
        return takers
    return [
        target.name
        for target in exporters()
        if target.name in takers
        and target.suits(task.model)
        and any(
            refusal_of(model, target.name, folder=folder, tokenizer=task.tokenizer) is None
            for folder in {False, target.folder}
        )
    ]


def _sizing_job(
    model: nn.Module, target: Target, tokenizer: Any, into: Path | None = None
) -> ExportJob:
    model = uncompiled(model)
    try:
        job = planned_job(model, target, folder=not target.suffix, tokenizer=tokenizer)
    except InputError:  # it may come with example inputs
        job = ExportJob(model=model, packed=model, tokenizer=tokenizer)
    return replace(job, into=into)


def overhead(model: nn.Module, target: str, *, tokenizer: Any = None) -> int | None:
    """At most how many bytes of the export will not be weights. None if there is no export."""
    if target not in (each.name for each in exporters()):
        return None
    return (exporter := exporter_of(target)).overhead(_sizing_job(model, exporter, tokenizer))


def contents(
    model: nn.Module, target: str, *, tokenizer: Any = None, into: Path | None = None
) -> Contents | None:
    """What the export will hold of a float model, if there is one and the target says."""
    if target not in (each.name for each in exporters()):
        return None
    return (exporter := exporter_of(target)).contents(_sizing_job(model, exporter, tokenizer, into))


def mix_bytes(
    model: nn.Module, mix: str, *, tokenizer: Any = None, into: Path | None = None
) -> int:
    """Of the file that llama-quantize would make of this model."""
    return sizing.mix_bytes(_sizing_job(model, exporter_of("gguf"), tokenizer, into), mix)


def _module_job(model: nn.Module, inputs: Any, names: list[str] | None = None) -> ExportJob:
    packed, traced = float32_copy(model), float32_copy(model)
    make_traceable(traced, use_cache=False)
    for inner in outermost_models(packed):
        inner.config.use_cache = False
    if isinstance(inputs, Mapping):
        names, inputs = list(inputs), list(inputs.values())
        packed, traced = Named(packed, names).eval(), Named(traced, names).eval()
    return ExportJob(model=traced, packed=packed, inputs=float32_inputs(inputs), input_names=names)


def _refuse_unused(target: Target, is_standard: bool, inputs: Any, options: dict[str, Any]) -> None:
    """Some options are for a model's standard interface, and some for example inputs."""
    if inputs is not None and not target.takes_examples:
        raise InputError(f"target {target.name} traces nothing: pass None for the example inputs")
    given = {name for name, value in options.items() if value is not None}
    if is_standard and "dynamic_shapes" in given:
        raise InputError(f"{option('dynamic_shapes')} goes with example inputs")
    bounds_inputs = target.bounds_examples and "dynamic_shapes" not in given
    for name in () if is_standard else ["tokenizer"] + ["max_seq_len"] * (not bounds_inputs):
        if name in given:
            raise InputError(f"{option(name)} is for a model that is exported without examples")


def _job(model: Any, inputs: Any, target: Target, task: str | None, **options: Any) -> ExportJob:
    if not isinstance(model, nn.Module | Table | Mapping):
        raise InputTypeError(f"can export a model or tables, not {type(model).__name__}")
    _refuse_unused(target, isinstance(model, nn.Module) and inputs is None, inputs, options)
    if not target.takes_examples:
        model = model if isinstance(model, nn.Module) else BareTables(model, bags=False)
        if options.get("into") is None and not outermost_models(model):
            into = option("into", f"EXISTING{target.suffix}")
            raise InputError(
                f"a table alone is not a model that {target.runtime} runs; give {into}"
            )
    if isinstance(model, nn.Module) and (inputs is None or not target.takes_examples):
        job = planned_job(model, target, task=task, **options)
        if target.recorded:  # converting a whole model takes a while, so refuse before it
            for names, table in packed_tables(job.model).items():
                require_supported(names[0], table, target.formats)
        copy = float32_copy if target.takes_examples else untraced_copy
        return replace(job, packed=(packed := copy(job.model)), model=copy(packed))
    if task is not None:
        raise InputError(f"{option('task')} is for a model that is exported without example inputs")
    if options["folder"] and target.carries:
        remedy = f"; give a path that ends in {target.suffix}" if target.suffix else ""
        raise InputError(
            f"a folder of target {target.name} holds a whole model, exported without example "
            f"inputs{remedy}"
        )
    if isinstance(model, nn.Module):
        return replace(_module_job(uncompiled(model), inputs), **options)
    bare = BareTables(model, bags=target.pools_tables)
    job = _module_job(bare, bare.example() if inputs is None else inputs, bare.input_names())
    return replace(job, **options)


def _check_size(limit: int, used: int) -> Check:
    """A size was planned on an estimate of the graph, which options such as a length can pass."""
    finding = f"{used:,} bytes, of at most {limit:,}"
    if used <= limit:
        return Check("size", finding)
    smaller = option("size", in_words(max(2 * limit - used, 0), up=False))
    return Check("size", finding, "failed", f"its graph is larger than planned: try {smaller}")


def _write(
    target: Target, job: ExportJob, draft: Path, path: Path, model: nn.Module, command: str | None
) -> ExportRecord:
    """The export, and all that goes with it but the card. `model` is the user's own."""
    interface, details, origin = job.interface, target.write(job, draft), origin_of(model)
    is_evaluable, files = target.recorded and not job.is_module, written_files(draft, path)
    record = ExportRecord(
        target=target.name,
        task=interface.tag,
        origin=asdict(origin) if origin else None,
        details=(interface.record() if is_evaluable else {}) | details,
        credits={key: value for key, value in asdict(credits_of(model)).items() if value},
        command=command,
        size=sum(nbytes for file, nbytes in files.items() if target.holds_model(file, path)),
        matrices=[
            Matrix(list(names), table.rows, table.width, table.nbytes, str(table.format))
            for names, table in packed_tables(model).items()
        ],
    )
    if is_evaluable:
        write_companion(draft, record, None if job.folder else job.tokenizer)
        copy_beside(draft, own_processor_files(job.packed) if interface.reads_media else {})
    else:  # its details are for the check alone
        write_companion(draft, replace(record, details={}))
    copy_beside(draft, licence_files(model))
    return record


def run_export(
    model: Exportable,
    example_inputs: Any,
    path: FilePath,
    *,
    target: str,
    tokenizer: Any = None,
    task: str | None = None,
    check: bool = True,
    force: bool = False,
    inputs: Iterable[FilePath | None] = (),
    size_limit: int | None = None,
    command: str | None = None,
    measure: Callable[[Path], Mapping[str, str]] | None = None,
    **options: Any,
) -> Exported:
    """`export`, with all that is known of the result.

    `measure` is given the checked export before it takes its place. Its figures go into the card,
    as does `command`. `inputs` are the files that the caller has read, beside the model's own.
    """
    check_options(target, options | {"task": task})
    path, exporter = Path(path), exporter_of(target)
    inner = outermost_models(model) if isinstance(model, nn.Module) else []
    read = (*inputs, *float_files(model), *(each.name_or_path for each in inner))
    to = export_destination(target, path, force, (*read, options.get("into")))
    if options.get("into") is not None:
        options["into"] = Path(options["into"])
    folder, options["check"] = exporter.writes_folder(path), check
    job = _job(model, example_inputs, exporter, task, folder=folder, tokenizer=tokenizer, **options)
    is_recorded = exporter.recorded and not job.is_module
    checks: list[Check] = []
    with (
        job.interface.task.undisturbed(),
        use_activations("exact"),  # a language model's default of 8 bits is the CPU kernels' own
        staged(to, folder=folder) as draft,
    ):
        own = uncompiled(model) if isinstance(model, nn.Module) else job.packed
        record = _write(exporter, job, draft, path, own, command)
        needs = [f"It needs {record.details['needs']}."] if "needs" in record.details else []
        notes = needs + ([] if folder or job.into else job.interface.notes())
        notes += exporter.write_beside(job, draft)
        if check:
            progress.note("Checking the export...")
            checks = exporter.check(job, draft, record)
            checks += (
                check_saved_tokenizer(job.tokenizer, companion_folder(draft)) if is_recorded else []
            )
            if (job.into is None or job.all_tensors) and size_limit is not None:
                checks.append(_check_size(size_limit, record.size))
            enforce(checks)
        write_card(
            companion_folder(draft),
            record,
            figures=measure(draft) if measure else {},
            checks=checks,
            notes=notes,
            loading_lines=exporter.loading_lines(job, Path(path.absolute().name)),
        )
        files = written_files(draft, path)
    return Exported(
        path=path,
        target=target,
        task=record.task,
        card=companion_folder(path) / CARD_FILE,
        files=files,
        size=record.size,
        checks=checks,
        notes=notes,
        loading_lines=exporter.loading_lines(job, path),
        evaluable=is_recorded and job.tokenizer is not None,
    )
