"""`embpack quantize`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embpack.cli.eval import GATE_MISSED
from embpack.cli.export import say_export
from embpack.cli.figures import say_results
from embpack.cli.printing import complain, note, quiet_libraries, say
from embpack.cli.quantize_file import quantize_file
from embpack.cli.trim import KEEP_HELP, SCRIPTS_HELP, TEXT_HELP
from embpack.errors import InputError, flags_beginning, option
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.api.workflow import Job, Outcome

_SIZING_OPTIONS = ("size", "ptq", "bits", "group_size", "grid", "budget", "tiers")
_EXPORT_OPTIONS = ("task", "portable", "max_seq_len")


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def _group_size(text: str | None) -> Any:
    if text is None or text == "row":
        return text
    if not text.isdecimal():
        raise InputError(f'--group-size is a number of columns or "row", got {text!r}')
    return int(text)


def _tiers(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    widths = text.replace(",", " ").split()
    if not all(width.isdecimal() for width in widths):
        raise InputError(f"--tiers is a list of bit widths such as 2,4,8, got {text!r}")
    return tuple(map(int, widths))


def _say_summary(job: "Job", outcome: "Outcome") -> None:
    from embpack import kernels
    from embpack.exporters import targets_for

    if outcome.trimmed is not None:
        say(f"\n{outcome.trimmed}")
        say("The figures below are against the trimmed float model; eval adds trimming's own cost.")
    say(f"\n{outcome.report}")
    if job.output is not None:
        size = sum(file.stat().st_size for file in job.output.rglob("*.safetensors"))
        say(f"Saved: {job.output} ({format_bytes(size)} of weights)")
    if job.shipment is None:
        targets = ", ".join(targets_for(outcome.kind.model, outcome.kind.tokenizer))
        say(f"Kernels: {kernels.instruction_set()}")
        say(f"Export targets: {targets or 'none in this format; --target NAME picks one'}")
    if outcome.search is not None:
        say(outcome.search)


def quantize(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub name, a folder or a llama2.c checkpoint. A .safetensors file, a .npy file "
            "or a torch.distributed.checkpoint folder is streamed.",
        ),
    ],
    output: Annotated[
        Path | None, _option("DIR", "Where to save the result, for PyTorch.", "--output", "-o")
    ] = None,
    export: Annotated[
        Path | None,
        _option("PATH", "Write the result for --target's runtime. By default, with --size auto."),
    ] = None,
    size: Annotated[
        str | None,
        _option("76MB|4.5bpw|auto", "Quantize every matrix, to fit this size.", "--size"),
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="With --size: a rougher result, in seconds.")
    ] = False,
    device: Annotated[
        str | None, _option("cpu|cuda", "Where to run the model for calibration and the fit.")
    ] = None,
    budget: Annotated[
        float | None,
        _option("BITS", "Adaptive: the most bits a weight, 1.25 to 8.5. The default is 4.25."),
    ] = None,
    tiers: Annotated[
        str | None, _option("LIST", "Adaptive: the bit widths to use, such as 2,4,8.")
    ] = None,
    codes: Annotated[
        str | None,
        _option("even|trellis", "Adaptive: trellis has less error, and runs only in embpack."),
    ] = None,
    max_kl: Annotated[
        float | None, _option("NATS", "Find about the smallest budget with at most this KL.")
    ] = None,
    min_cosine: Annotated[
        float | None, _option("COSINE", "The same for an encoder, on --calibration's lines.")
    ] = None,
    bits: Annotated[int | None, _option("N", "Packed: 2 to 6, or 8 bits for every row.")] = None,
    group_size: Annotated[
        str | None, _option("N|row", "Packed: how many columns share a scale.")
    ] = None,
    grid: Annotated[
        str | None, _option("NAME", "Packed: symmetric, offset, zero_point or centered.")
    ] = None,
    method: Annotated[
        str | None, _option("NAME", "Packed: minmax, search, or calibrated (a head's default).")
    ] = None,
    scale_dtype: Annotated[str | None, _option("TYPE", "float16, bfloat16 or float32.")] = None,
    ptq: Annotated[
        str | None,
        _option("RECIPE", "Quantize every Linear too: 16a4w, 16a8w, 8a8w, 8da4w, w4 or w8."),
    ] = None,
    target: Annotated[
        str | None,
        _option(
            "NAME",
            "Keep to the formats of onnx, qnn, executorch, circle, gguf, mlx, acc or fbgemm.",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        _option("PATH", "UTF-8 text, sounds or images to calibrate on, beside own samples."),
    ] = None,
    importance: Annotated[
        Path | None, _option("FILE", "Adaptive: each row's access count, as .npy or .safetensors.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Store nothing for rows whose count is 0.")
    ] = False,
    only: Annotated[
        list[str] | None, _option("GLOB", "Quantize these modules and no others. Repeatable.")
    ] = None,
    skip: Annotated[list[str] | None, _option("GLOB", "Leave these modules. Repeatable.")] = None,
    trim_text: Annotated[list[Path] | None, _option("FILE", f"Trim first: {TEXT_HELP}")] = None,
    trim_scripts: Annotated[list[str] | None, _option("LIST", SCRIPTS_HELP)] = None,
    trim_keep: Annotated[int | None, _option("N", KEEP_HELP)] = None,
    tokenizer: Annotated[
        str | None, _option("NAME", "A hub name, folder or file, if MODEL has no tokenizer.")
    ] = None,
    params: Annotated[
        Path | None, _option("FILE", "The params.json of a Meta-style checkpoint.")
    ] = None,
    report: Annotated[
        Path | None, _option("FILE.html", "Also write a self-contained page of the figures.")
    ] = None,
    seed: Annotated[int, _option("N", "The same seed gives the same tables.")] = 0,
    task: Annotated[
        str | None, _option("NAME", "With --export: the output, if not that of the model's head.")
    ] = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="With --export, for onnx: only standard operators.")
    ] = False,
    max_seq_len: Annotated[
        int | None, _option("N", "With --export: the most tokens, for qnn, executorch and circle.")
    ] = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="With --export: do not run the result.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the model in DIR, or in the export's folder.")
    ] = False,
) -> None:
    """Quantize a model or its tables, save or export it, and show what that cost in quality."""
    if output is None and export is None:
        raise InputError("give --output DIR (-o) to save the result, or --export PATH to ship it")
    for name in (*_EXPORT_OPTIONS, "no_check"):
        if export is None and context.params[name]:
            raise InputError(f"{option(name)} is for --export")

    from embpack.integrations.opening import Export, StoredModel, open_named
    from embpack.model.request import SETTINGS, Request
    from embpack.ptq.specs import get_recipe
    from embpack.streaming.sources import read_counts
    from embpack.trimming.flow import Wanted

    flags = {name: value for name, value in context.params.items() if name in SETTINGS}
    has_goal = max_kl is not None or min_cosine is not None
    if export is not None and target is None:
        raise InputError("--export needs --target, the runtime to write for")
    # An export is of the whole model, unless the user has said how much to quantize.
    is_sized = has_goal or any(context.params[name] is not None for name in _SIZING_OPTIONS)
    request = Request.of(
        **flags | {"group_size": _group_size(group_size), "tiers": _tiers(tiers)},
        recipe=None if ptq is None else get_recipe(ptq),
        size=size if is_sized or export is None else "auto",
        fast=fast,
        device=device,
        calibration=calibration,
        only=only,
        skip=skip,
        in_float32=True,
        portable=portable,
    )
    if prune:
        request.settings.check_importance(given=importance is not None)
    trimming = None
    if trim_text or trim_scripts or trim_keep is not None:
        with flags_beginning("trim-"):
            trimming = Wanted.of(text=trim_text or (), scripts=trim_scripts or (), keep=trim_keep)
    opened = open_named(model, tokenizer=tokenizer, params=params)
    if isinstance(opened, Export):
        raise InputError(f"{model} is {opened.description}: start from its float model")
    if not isinstance(opened, StoredModel):
        if trimming is not None:
            raise InputError(f"{model} has no tokenizer to trim: only a model does")
        if output is None or export is not None:
            raise InputError(f"{model} holds only tensors: quantize it with -o, then export that")
        quantize_file(opened.path, output, request.settings, context.params)
        return

    from embpack.api.shipping import Shipment
    from embpack.api.workflow import Job
    from embpack.sizing import Goal

    if importance is not None:
        request = replace(request, importance=read_counts(importance))
    goal = Goal(max_kl=max_kl, min_cosine=min_cosine) if has_goal else None
    job = Job(
        source=opened, output=output, request=request, goal=goal, trimming=trimming, force=force
    )
    if export is not None:
        options = {name: context.params[name] for name in _EXPORT_OPTIONS}
        shipment = Shipment(
            path=export, target=str(target), check=not no_check, force=force, options=options
        )
        job = replace(job, shipment=shipment)
    _quantize_model(job, report)


def _quantize_model(job: "Job", page: Path | None) -> None:
    from embpack.api import workflow
    from embpack.evaluation.report import check_report_path, write_report
    from embpack.sizing import GoalMissedError

    quiet_libraries()
    if page is not None:
        check_report_path(page)
    try:
        outcome = workflow.run_job(job)
    except GoalMissedError as error:
        complain(f"{error}; nothing was saved")
        raise typer.Exit(GATE_MISSED) from None
    _say_summary(job, outcome)
    shipped = job.shipment and job.shipment.ship(outcome.kind, outcome.reference)
    in_runtime = shipped.results if shipped else {}
    results = in_runtime or workflow.measure(outcome)
    if shipped and results:
        where = "the export, in its runtime," if in_runtime else "the quantized model, in PyTorch,"
        say(f"\nMeasured: {where} beside the float model")
    say_results(results)
    if shipped:
        say()
        say_export(shipped.exported)
    if page is not None:
        write_report(
            page,
            job.source.name,
            results,
            model=outcome.kind.model,
            reference=outcome.reference,
            tokenizer=outcome.kind.tokenizer,
            search=outcome.search,
        )
        note(f"Wrote {page}")
