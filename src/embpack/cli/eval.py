"""`embpack eval`."""

import sys
from contextlib import redirect_stdout
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from embpack.cli.printing import note, quiet_libraries, say, say_json, say_results
from embpack.errors import InputError

GATE_MISSED = 1
_LISTS = ("--methods", "--tasks")


class EvalCommand(TyperCommand):
    """Lets a list follow its flag, as in `--methods prompt sqnr`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for p in self.params if not getattr(p, "is_flag", True) for name in p.opts}
        listed: dict[int, str] = {}  # each further value's place, and its flag
        flag, is_value, has_model = "", False, False
        for place, argument in enumerate(args):
            if is_value:
                is_value = False
            elif argument.startswith("-"):
                flag, is_value = argument.partition("=")[0], argument in valued
            elif flag in _LISTS:
                listed[place] = flag
            else:
                has_model = True
        if listed and not has_model:
            listed.popitem()  # `--methods sqnr MODEL`
        spread = [f"{listed[i]}={word}" if i in listed else word for i, word in enumerate(args)]
        return super().parse_args(ctx, spread)


def _option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def evaluate(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, a hub name or an exported file.")
    ],
    methods: Annotated[
        list[str] | None,
        _option(
            "Any of prompt, sqnr, perplexity, tasks, similarity, retrieval, answers, media, "
            "images, layers, vocabulary, or an installed one. By default those for MODEL's kind "
            "and the flags.",
            "NAME...",
        ),
    ] = None,
    reference: Annotated[
        str | None, _option("The float model. By default, what MODEL was made from.", "MODEL")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("A hub name, folder or file, if MODEL has no tokenizer.", "NAME")
    ] = None,
    prompt: Annotated[
        str | None, _option("For prompt and sqnr. By default, built-in text.", "TEXT")
    ] = None,
    chat_template: Annotated[bool, _option("Put the prompt in the chat template.")] = True,
    temperature: Annotated[float, _option("For prompt; 0 is greedy.")] = 0.0,
    seed: Annotated[int, _option("For sampling.")] = 0,
    max_new_tokens: Annotated[int, _option("For prompt.")] = 48,
    text: Annotated[
        Path | None, _option("UTF-8 text for perplexity; else a text a line.", "FILE")
    ] = None,
    max_tokens: Annotated[int | None, _option("Score only so many tokens of --text.")] = None,
    pairs: Annotated[Path | None, _option("CSV or TSV: two texts and a score.", "FILE")] = None,
    queries: Annotated[
        Path | None, _option("For retrieval: what to search --text for, one a line.", "FILE")
    ] = None,
    top_k: Annotated[int | None, _option("For retrieval. By default, 10.", "K")] = None,
    media: Annotated[
        Path | None, _option("A sound or an image, or a folder of them.", "PATH")
    ] = None,
    tasks: Annotated[list[str] | None, _option("lm-eval's tasks.", "NAME...")] = None,
    limit: Annotated[
        int | None, _option("Only so many documents of each task, or pairs or texts.")
    ] = None,
    num_fewshot: Annotated[int | None, _option("Examples before each task's question.")] = None,
    include_path: Annotated[Path | None, _option("Your own task files.", "FOLDER")] = None,
    option: Annotated[
        list[str] | None, _option("For your own method; may be repeated.", "KEY=VALUE")
    ] = None,
    model_mode: Annotated[
        str, _option("Prefill in blocks, or one token a step in a fixed cache.", "hybrid|kv")
    ] = "hybrid",
    max_seq_len: Annotated[
        int | None, _option("The KV cache's size. By default the model's, or 512 in kv mode.")
    ] = None,
    dtype: Annotated[str, _option("For both models.", "float32|bfloat16|float16")] = "float32",
    min_sqnr: Annotated[float | None, _option("Gate on logit SQNR.", "DB")] = None,
    max_kl: Annotated[float | None, _option("Gate on KL.", "NATS")] = None,
    min_cosine: Annotated[float | None, _option("Gate on the mean cosine.", "COSINE")] = None,
    min_overlap: Annotated[
        float | None, _option("Gate on the share of the top k that stays.", "SHARE")
    ] = None,
    max_ppl_increase: Annotated[
        float | None,
        typer.Option(
            help="Gate on the rise in perplexity: 2 means 2%.",
            metavar="PERCENT",
            parser=lambda value: float(value.removesuffix("%")),
        ),
    ] = None,
    report: Annotated[Path | None, _option("Write a self-contained page.", "FILE.html")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the page.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Measure what quantization cost. The status is 1 if a gate is missed, 2 for a wrong call."""
    from embpack.evaluation import Gates
    from embpack.evaluation.flow import run_methods
    from embpack.evaluation.report import report_destination
    from embpack.evaluation.run import Options

    given: dict[str, Any] = dict(context.params)
    given |= {"tasks": _names(tasks), "extra": dict(map(_split, option or []))}
    options = Options(**{field.name: given[field.name] for field in fields(Options)})
    gates = Gates(**{field.name: given[field.name] for field in fields(Gates)})
    names = None if methods is None else _names(methods)
    inputs = model, reference, tokenizer, text, pairs, queries, media
    page = report and report_destination(report, force, inputs)
    quiet_libraries()
    with redirect_stdout(sys.stderr):  # libraries and users' methods may print
        done = run_methods(model, reference, names, options, tokenizer=tokenizer, gates=gates)
    verdicts = gates.judge(done.results)
    say(done.against, error=as_json)
    (say_json if as_json else say_results)(done.results)
    for verdict in verdicts:
        note(verdict)
    if page is not None:
        _write_report(page, model, reference, done, verdicts)
    if not all(verdict.passed for verdict in verdicts):
        raise typer.Exit(GATE_MISSED)


def _write_report(
    path: PathLike[str], model: str, reference: str | None, done: Any, verdicts: Any
) -> None:
    from embpack.evaluation.report import write_report
    from embpack.evaluation.subjects import open_as_stored, open_origin

    # The runners hold float32 copies, whose sizes are not those of the files.
    original = None if reference is None else open_as_stored(reference)
    if reference is None and done.reference is not None:
        original = open_origin(done.model, None)
    write_report(
        path,
        model,
        done.results,
        model=open_as_stored(model),
        reference=original,
        tokenizer=done.model.tokenizer,
        verdicts=verdicts,
        against=done.against,
    )
    note(f"Wrote {path}")


def _names(values: list[str] | None) -> list[str]:
    return [name for value in values or [] for name in value.split(",") if name]


def _split(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"--option takes KEY=VALUE, got {text!r}")
    return key, value
