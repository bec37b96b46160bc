"""`ship`: from a float model to the file that is shipped, checked and measured."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from embpack import targets
from embpack.api.delivery import Delivery
from embpack.api.job import Job, Order
from embpack.api.models import make_request
from embpack.api.shipped import Sizes
from embpack.errors import InputError, InputTypeError, option, prefixed
from embpack.evaluation.flow import Baseline
from embpack.evaluation.methods.retrieval import read_collection
from embpack.evaluation.report import report_destination, write_report
from embpack.evaluation.run import Options
from embpack.nn.swap import packed_tables
from embpack.pipeline.report import model_bytes
from embpack.pipeline.request import Goal, Request
from embpack.pipeline.work import open_work
from embpack.progress import Lines, listening, note
from embpack.sizes import Size
from embpack.sources.folders import save_folder
from embpack.sources.opening import (
    Export,
    StoredModel,
    open_model,
    open_named,
    open_tokenizer,
    source_of,
)
from embpack.sources.tensors import read_counts
from embpack.storage import Destination
from embpack.tasks import task_of
from embpack.tasks.base import no_tokenizer
from embpack.tasks.media import is_media
from embpack.tasks.running import twin
from embpack.texts import FilePath, check_text
from embpack.trimming.flow import Trimmed, Wanted, trim


class _Default(str):
    """Tells a default from the same word given."""


_AUTO = _Default("auto")
_SIZE = "{size}"


def ship(
    model: FilePath | nn.Module,
    path: FilePath | None,
    *,
    target: str | None = None,
    size: str | int | Sequence[str | int] | None = _AUTO,
    save: FilePath | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    min_overlap: float | None = None,
    text: FilePath | None = None,
    queries: FilePath | None = None,
    trim_text: FilePath | Sequence[FilePath] = (),
    trim_scripts: str | Sequence[str] = (),
    trim_keep: int | None = None,
    tokenizer: Any = None,
    params: FilePath | None = None,
    revision: str | None = None,
    task: str | None = None,
    portable: bool = False,
    max_seq_len: int | None = None,
    into: FilePath | None = None,
    check: bool = True,
    report: FilePath | None = None,
    work: FilePath | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Any:
    """Quantize a model, write it for its runtime, run it there, and measure what that cost.

    Whatever can be refused without the long work is refused first. A result that misses a limit,
    or with no limit is ruined, raises GoalMissedError. The fit is kept whenever an export fails.
    After any stop, the same call goes on from the last finished weight.

    Args:
        model: A hub name, a folder, a llama2.c checkpoint, or a float model, which stays float.
        path: What to write. Without a target, it is a folder for PyTorch. None writes only `save`.
        target: The runtime. A path that ends in .gguf, .onnx, .pte or .circle implies it.
        size: As for `quantize_model`. Unless one is given, a recipe keeps its own widths, and
            `bits` is every matrix's. For PyTorch, None quantizes the tables alone. Several sizes
            share one measurement, and each takes the place of "{size}" in the paths.
        save: Also save the quantized PyTorch model in this folder.
        max_kl, min_cosine, min_overlap: The quality to keep. It chooses the size, unless that is
            given. The overlap is the share of a search's top 10 that stays, and needs `text`.
        text, queries: Files to measure an encoder on: what it searches, and what for, one a line.
        trim_text, trim_scripts, trim_keep: Trim the vocabulary first, as `trim` does.
        tokenizer: A tokenizer, or its hub name, folder or file. By default, the model's own.
        params: The params.json of a Meta-style checkpoint.
        revision: The branch, tag or commit of a model on the hub.
        task, portable, max_seq_len, check: As for `export`.
        into: For "gguf": the float model's file, from llama.cpp's converter. The result is a copy
            with every matrix fitted, for a family that is not written whole.
        report: Also write an HTML page of the figures here.
        work: The folder for finished steps. By default it is in the user's cache, and a model
            that is given loaded keeps nothing there, since its code may change.
        dry_run: Only plan, and write nothing.
        force: Replace what is in the way. No input is ever replaced.
        progress: Called now and then with a line about the work in hand.
        settings: Those of `quantize_model`, such as fast, recipe, calibration or device.

    Returns:
        A `Shipped`; for a list of sizes, a dict of them that prints as a comparison; or a `DryRun`.
    """
    called = dict(locals())
    called |= called.pop("settings")
    export_path, folder = (None if each is None else Path(each) for each in (path, save))
    target = target or targets.implied_by(export_path or "")
    if export_path is not None and target is None:
        if folder is not None:
            raise InputError(f"{export_path} needs {option('target')}, the runtime to write for")
        export_path, folder = None, export_path
    if export_path is None and folder is None:
        raise InputError(f"give a path to write, or {option('save')}")
    into = None if into is None else Path(into)
    options = {"task": task, "portable": portable, "max_seq_len": max_seq_len, "into": into}
    for name, value in options.items():
        if value is not None and value is not False and export_path is None:
            raise InputError(f"{option(name)} is for an export")
    options["all_tensors"] = into is not None
    if not check and export_path is None:
        raise InputError(f"{option('check', False)} is for an export")
    if isinstance(counts := settings.get("importance"), str | PathLike):
        settings["importance"] = read_counts(Path(counts))
    has_recipe, is_unsized = settings.get("recipe") is not None, size is None or size is _AUTO
    if is_unsized and (has_recipe or export_path):  # an export's layers must not stay float
        size = None if has_recipe else "auto"
    limits = {"max_kl": max_kl, "min_cosine": min_cosine, "min_overlap": min_overlap}
    goal = Goal(**limits) if set(limits.values()) != {None} else None
    _check_collection(searched := Options(text=text, queries=queries), goal)
    is_list, requests = isinstance(size, list | tuple), {}
    for each in cast(Any, size) if is_list else [size]:
        given = settings | {"target": target, "size": each}
        request = make_request(
            given, to_ship=True, portable=portable, same_bits=is_unsized, into=into
        )
        requests[str(each)] = replace(request, goal=goal) if request.leaves_size_open else request
    _check_sizes(size if is_list else [size], export_path, folder)
    with prefixed("trim_"):
        is_trimmed = trim_text or trim_scripts or trim_keep is not None
        wanted = (
            Wanted.of(text=trim_text, scripts=trim_scripts, keep=trim_keep) if is_trimmed else None
        )

    if wanted and into:
        raise InputError(f"{option('into')} keeps that file's vocabulary, which cannot be trimmed")

    source = _source(model, tokenizer, params, revision)
    named: tuple[Any, ...] = (tokenizer, params, into, counts, request.calibration, text, queries)
    named += wanted.text if wanted else ()
    inputs = (source.name, *(name for name in named if isinstance(name, str | PathLike)))
    if isinstance(data := request.calibration, str | PathLike) and not is_media(data):
        check_text(data)
    if export_path is not None:
        targets.check_options(str(target), options)
    steps = open_work(work, lasting=not isinstance(model, nn.Module))
    own = steps.own_outputs(source.name, revision, requests, wanted, goal, options)
    orders = []
    for label, request in requests.items():
        exported, saved = (p and Path(str(p).replace(_SIZE, label)) for p in (export_path, folder))
        _check_places(exported, saved, steps.folder)
        saving = delivery = None
        if saved is not None:
            saving = Destination(saved, force or saved in own, inputs)
            saving.check_folder()
        if exported is not None:
            to = targets.export_destination(str(target), exported, force or exported in own, inputs)
            chosen = label if is_list else None if called["size"] is _AUTO else called["size"]
            command = targets.command_of("ship", called | {"path": exported, "size": chosen})
            delivery = Delivery(to, str(target), options, check, command)
        orders.append(Order(label, request, goal, saving, delivery))
    page = None if report is None else report_destination(report, force, inputs)

    with listening(progress and Lines(progress)), ExitStack() as stack:
        note(f"Loading {(title := source.name or type(model).__name__)}")
        reference = Baseline(twin(source.model), wanted is not None, searched)
        if reference.is_trimmed:  # it goes on reading with the whole vocabulary
            vars(reference.model)["tokenizer"] = source.tokenizer
        orders, trimmed = _load(source, orders, wanted)
        job = Job(source, reference, orders, steps, stack)
        if dry_run:
            return job.dry_run()
        results = job.run(own, trimmed)
        if page is not None and results:
            _write_page(page, title, results, reference.model, compares=is_list)
        if job.misses:
            for line in repr(results).splitlines():
                note(line)
            raise job.misses[0]
    return results if is_list else results[orders[0].label]


def _check_collection(given: Options, goal: Goal | None) -> None:
    for path in filter(None, (given.text, given.queries)):
        if Path(path).is_fifo():
            raise InputError(f"{path} is a pipe, and is to be read more than once: give a file")
    if read_collection(given) is None and goal and goal.min_overlap:
        raise InputError(f"{option('min_overlap')} needs texts to search: {option('text', 'FILE')}")


def _check_sizes(sizes: Any, *paths: Path | None) -> None:
    if not sizes or len(set(map(str, sizes))) < len(sizes):
        raise InputError(f"{option('size')} must name one size or more, and each once")
    for path in filter(None, paths if len(sizes) > 1 else ()):
        if _SIZE not in str(path):
            example = path.with_stem(f"{path.stem}-{_SIZE}")
            raise InputError(f"several sizes each need a path of their own, such as {example}")


def _check_places(exported: Path | None, saved: Path | None, work: Path) -> None:
    if exported and saved and saved.resolve().is_relative_to(exported.resolve()):
        raise InputError(f"the saved model and the export each need a place, but share {exported}")
    for path in filter(None, (exported, saved)):
        if work.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"the work folder {work} lies in {path}: give another {option('work')}"
            )


def _write_page(
    page: Destination, title: str, results: Sizes, reference: Any, *, compares: bool
) -> None:
    if compares:
        write_report(page, title, {}, model=None, reference=None, compared=results.compared())
    else:
        (only,) = results.values()
        write_report(
            *(page, title, only.quality),
            model=only.model,
            reference=reference,
            tokenizer=only.tokenizer,
            search=only.search,
            exported=only.exported,
        )
    note(f"Wrote {page}")


def trim_and_save(
    name: str, output: Path, wanted: Wanted, *, tokenizer: Any, force: bool
) -> Trimmed:
    """The job of `embpack trim`."""
    source = open_model(name, tokenizer=tokenizer)
    to = Destination(output, force, (source.name, tokenizer, *wanted.text))
    to.check_folder()
    source.refuse_other_method()
    note(f"Loading {source.name}")
    trimmed = trim(source.model, source.tokenizer, **vars(wanted))
    note(f"Saving to {output}")
    save_folder(trimmed.model, to)
    return trimmed


def _source(
    model: Any, tokenizer: Any, params: FilePath | None, revision: str | None
) -> StoredModel:
    """Nothing is loaded yet. A model that is given is not changed: its twin is."""
    is_named = isinstance(tokenizer, str | PathLike)
    if isinstance(model, nn.Module):
        if params is not None:
            raise InputError(f"{option('params')} is for a .pt or .pth checkpoint")
        if revision is not None:
            raise InputError(f"{option('revision')} is for a model's name on the hub")
        source = StoredModel(name=source_of(model) or "")
        tokenizer = open_tokenizer(tokenizer) if is_named else tokenizer
        source.model, source.tokenizer = twin(model).eval(), task_of(model, tokenizer).tokenizer
        return source
    if not isinstance(model, str | PathLike):
        raise InputTypeError(f"can ship a name, a folder or a model, not {type(model).__name__}")
    own = tokenizer if is_named else None
    opened = open_named(model, tokenizer=own, params=params, revision=revision)
    if isinstance(opened, Export):
        raise InputError(f"{model} is {opened.description}: start from its float model")
    if not isinstance(opened, StoredModel):
        raise InputError(f"{model} holds only tensors: quantize it as a file, then export that")
    opened.refuse_other_method()
    if tokenizer is not None and not is_named:
        opened.tokenizer = tokenizer
    return opened


def _load(
    source: StoredModel, orders: list[Order], wanted: Wanted | None
) -> tuple[list[Order], Trimmed | None]:
    """Loads the model and trims it. The requests follow."""
    if packed_tables(source.model):
        origin = f", {source.source}" if source.source else ""
        name = source.name or "this model"
        raise InputError(f"{name} is already quantized: start from its float model{origin}")
    if wanted is None:
        return orders, None
    if source.tokenizer is None:
        raise no_tokenizer()
    whole_bytes = model_bytes(source.model)
    with prefixed("trim_"):
        trimmed = trim(source.model, source.tokenizer, **vars(wanted))
    source.model, source.tokenizer = trimmed

    def followed(request: Request) -> Request:
        if request.size and request.size.percent is not None:  # of the checkpoint, before trimming
            request = replace(request, size=Size(request.size.in_bytes(0, whole_bytes)))
        if isinstance(counts := request.importance, Tensor) and len(counts) == trimmed.old_rows:
            request = replace(request, importance=counts[list(trimmed.old_ids)])
        return request

    return [order._replace(request=followed(order.request)) for order in orders], trimmed
