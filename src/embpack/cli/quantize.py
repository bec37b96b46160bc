"""`embpack quantize`."""

import shlex
import warnings
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from embpack.cli.commands import KEEP_HELP, SCRIPTS_HELP, TEXT_HELP
from embpack.cli.export import say_export
from embpack.cli.printing import note, quiet_libraries, say, say_results
from embpack.errors import InputError, option, some_of
from embpack.progress import Listener, listening
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.api.shipped import Shipped

_NAMES_SHOWN = 5
# The help's sections, by the option that opens each.
_SECTIONS = {
    "export": "Usual options",
    "max_kl": "Quality",
    "ptq": "What to quantize",
    "task": "The export",
    "budget": "Table formats",
    "tokenizer": "Other options",
}


class QuantizeCommand(TyperCommand):
    """Its help has a section for each group of options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        title, rows = "Arguments", []
        for parameter in self.get_params(ctx):
            title = _SECTIONS.get(str(parameter.name), title)
            rows.append((title, parameter.get_help_record(ctx)))
        for title, section in groupby(rows, lambda row: row[0]):
            with formatter.section(title):
                formatter.write_dl([record for _, record in section if record])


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
    export: Annotated[
        Path | None,
        _option("PATH", "Write the whole model for a runtime. .gguf, .onnx and .pte imply which."),
    ] = None,
    size: Annotated[
        list[str] | None,
        _option(
            "SIZE",
            "Quantize every matrix, to fit: 76MB, 50% of the checkpoint, 4.5bpw, Q4_K_M or auto. "
            "Repeat it to compare several, with {size} in the path.",
            "--size",
        ),
    ] = None,
    target: Annotated[
        str | None,
        _option(
            "NAME",
            "The runtime: gguf, onnx, mlx, executorch, qnn, circle, acc or fbgemm.",
        ),
    ] = None,
    output: Annotated[
        Path | None, _option("DIR", "Save the result for PyTorch.", "--output", "-o")
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="A rougher result, in a small part of the time.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, and its time, memory and disk.")
    ] = False,
    max_kl: Annotated[
        float | None, _option("NATS", "The most KL to allow. Without a size, it chooses one.")
    ] = None,
    min_cosine: Annotated[
        float | None, _option("COSINE", "The same for an encoder, on --calibration's lines.")
    ] = None,
    min_overlap: Annotated[
        float | None, _option("SHARE", "Or the share of a search's top 10 to keep, in --text.")
    ] = None,
    text: Annotated[
        Path | None, _option("FILE", "Measure an encoder on these texts, one a line.")
    ] = None,
    queries: Annotated[
        Path | None, _option("FILE", "What to search them for. By default, some of them.")
    ] = None,
    calibration: Annotated[
        Path | None,
        _option("PATH", "UTF-8 text, sounds or images to calibrate on, beside own samples."),
    ] = None,
    report: Annotated[
        Path | None, _option("FILE.html", "Also write a self-contained page of the figures.")
    ] = None,
    ptq: Annotated[
        str | None,
        _option("RECIPE", "Quantize every Linear too: 16a4w, 16a8w, 8a8w, 8da4w, w4 or w8."),
    ] = None,
    only: Annotated[
        list[str] | None, _option("GLOB", "Quantize these modules and no others. Repeatable.")
    ] = None,
    skip: Annotated[list[str] | None, _option("GLOB", "Leave these modules. Repeatable.")] = None,
    trim_text: Annotated[list[Path] | None, _option("FILE", f"Trim first: {TEXT_HELP}")] = None,
    trim_scripts: Annotated[list[str] | None, _option("LIST", SCRIPTS_HELP)] = None,
    trim_keep: Annotated[int | None, _option("N", KEEP_HELP)] = None,
    task: Annotated[
        str | None, _option("NAME", "The output, if not that of the model's head.")
    ] = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="For onnx: only standard operators.")
    ] = False,
    max_seq_len: Annotated[
        int | None, _option("N", "The most tokens, for qnn, executorch and circle.")
    ] = None,
    into: Annotated[
        Path | None,
        _option("FLOAT.gguf", "For a family that is not written whole: the converter's file."),
    ] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Do not run the result.")] = False,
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
    importance: Annotated[
        Path | None, _option("FILE", "Adaptive: each row's access count, as .npy or .safetensors.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Store nothing for rows whose count is 0.")
    ] = False,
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
    tokenizer: Annotated[
        str | None, _option("NAME", "A hub name, folder or file, if MODEL has no tokenizer.")
    ] = None,
    params: Annotated[
        Path | None, _option("FILE", "The params.json of a Meta-style checkpoint.")
    ] = None,
    revision: Annotated[
        str | None, _option("NAME", "The branch, tag or commit of a model on the hub.")
    ] = None,
    device: Annotated[
        str | None, _option("auto|cpu|cuda|mps", "Where to calibrate and fit. By default, cpu.")
    ] = None,
    work: Annotated[
        Path | None, _option("DIR", "Keep finished steps here, and not in your cache folder.")
    ] = None,
    seed: Annotated[int, _option("N", "The same seed gives the same tables.")] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Replace what is in the way, but never an input.")
    ] = False,
) -> None:
    """Make the best model that fits a size, write it for a runtime, and show what that cost.

    \b
    For llama.cpp, in 92 MB:
      embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 92MB --export smol.gguf
    For ONNX Runtime and browsers, at a default size:
      embpack quantize sentence-transformers/all-MiniLM-L6-v2 --target onnx --export web
    For PyTorch, in 30% of the checkpoint's bytes:
      embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 30% -o smol
    """
    if output is None and export is None:
        raise InputError("give --output DIR (-o) to save the result, or --export PATH to ship it")
    from embpack import targets
    from embpack.api.ship import ship
    from embpack.sources.opening import TensorFile, open_named

    given: dict[str, Any] = dict(context.params)
    given |= {"group_size": _group_size(group_size), "tiers": _tiers(tiers)}
    given["size"] = size[0] if size and len(size) == 1 else size or None
    del given["model"], given["output"], given["export"]
    if output is not None and export is None and targets.implied_by(output):
        output, export = None, output
    if isinstance(opened := open_named(model, tokenizer=tokenizer, params=params), TensorFile):
        if output is None or export is not None:
            raise InputError(f"{model} holds only tensors: quantize it with -o, then export that")
        return _quantize_file(opened.path, output, given)
    if export is not None and target is None and not targets.implied_by(export):
        raise InputError(f"--export {export} needs --target, the runtime to write for")
    given["recipe"], given["check"] = given.pop("ptq"), not given.pop("no_check")
    quiet_libraries()
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: note(message)
        shipped = ship(model, export, save=output, **given)
    if dry_run:
        return say(shipped)
    if isinstance(shipped, dict):
        for label, each in shipped.items():
            say(f"\n--size {label}")
            _say_summary(each)
        return say(f"\nSide by side, with a bar for each one's loss:\n{shipped}")
    _say_summary(shipped)
    if not size and ptq is None and export is None:
        flags = [
            "--size",
            "auto",
            *(["--target", target] if target else []),
            "-o",
            f"{output}-whole",
        ]
        say("\nOnly the tables were quantized. For the whole model:")
        say(f"  {shlex.join(['embpack', 'quantize', model, *flags])}")


def _say_summary(shipped: "Shipped") -> None:
    from embpack import kernels, targets

    if shipped.trimmed is not None:
        say(f"\n{shipped.trimmed}")
    say(f"\n{shipped.report}")
    if shipped.saved is not None:
        size = sum(file.stat().st_size for file in shipped.saved.rglob("*.safetensors"))
        say(f"Saved: {shipped.saved} ({format_bytes(size)} of weights)")
    if shipped.exported is None:
        takers = ", ".join(targets.targets_for(shipped.model, shipped.tokenizer))
        say(f"Kernels: {kernels.instruction_set()}")
        say(f"Export targets: {takers or 'none in this format; --target NAME picks one'}")
    if shipped.search is not None:
        say(shipped.search)
    if shipped.exported and shipped.quality:
        export, model = "the export, in its runtime,", "the quantized model, in PyTorch,"
        say(f"\nMeasured: {export if shipped.in_runtime else model} beside the float model")
    say_results(shipped.quality)
    if shipped.exported:
        say()
        say_export(shipped.exported)


def _quantize_file(source: Path, output: Path, given: dict[str, Any]) -> None:
    """For a file of tensors, in one process or under torchrun."""
    from embpack.api.tables import quantize_file
    from embpack.distributed.group import launched_group
    from embpack.pipeline.request import SETTINGS

    given = {k: v for k, v in given.items() if v not in (None, (), []) and v is not False}
    for name in given.keys() - {*SETTINGS, "importance", "only", "skip", "force"}:
        raise InputError(f"{option(name)} needs a model, and {source} holds only tensors")
    with launched_group() as group:
        speaking = group is None or group.rank() == 0
        with listening(None if speaking else Listener()):
            report = quantize_file(source, output, process_group=group, **given)
    if speaking:
        for entry in report.tables:
            say(entry)
        if left := [entry.names[0] for entry in report.skipped]:
            say(f"Not copied to the output: {some_of(left, _NAMES_SHOWN)}")
        before, after = format_bytes(report.bytes_before), format_bytes(report.bytes_after)
        say(f"Saved: {output} ({before} -> {after})")
