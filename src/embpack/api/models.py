"""`quantize_model`, `prepare`, and the way back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from embpack import targets
from embpack.errors import InputTypeError
from embpack.evaluation.flow import Baseline
from embpack.evaluation.judge import InRuntime, judge_for
from embpack.formats import Codes, Grid, GroupSize
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.integrations.transformers.structure import has_adapter, stop_rescaling
from embpack.nn import module_kind
from embpack.nn.swap import packed_tables, unpack_tables
from embpack.pipeline.needs import needs_of, refuse_if_short
from embpack.pipeline.overrides import Matcher
from embpack.pipeline.plan import Plan, plan
from embpack.pipeline.quantize import Quantized, quantize, widen
from embpack.pipeline.recipes import WEIGHT, Recipe, get_recipe
from embpack.pipeline.report import Report
from embpack.pipeline.request import (
    DEFAULT_FIT_TOKENS,
    SETTINGS,
    Globs,
    Importance,
    Overrides,
    RecipeContext,
    Request,
    as_globs,
)
from embpack.pipeline.search import Judge
from embpack.pipeline.work import Work, open_work
from embpack.progress import Lines, listening
from embpack.ptq.session import Session, refuse_if_begun
from embpack.ptq.wrappers import defaults_of
from embpack.quantizers.settings import Method, Settings
from embpack.sizes import Size
from embpack.tasks import task_of
from embpack.tasks.base import Task
from embpack.tasks.running import types_kept_on_error
from embpack.texts import FilePath

M = TypeVar("M", bound=nn.Module)

_OF_THE_MODEL = (
    *("size", "fast", "device", "recipe", "importance", "calibration"),
    *("overrides", "only", "skip", "fit_tokens"),
)


def make_request(keywords: Mapping[str, Any], **internal: Any) -> Request:
    """From `quantize_model`'s keywords, where None is the default. Names become values."""
    for key in keywords.keys() - {*SETTINGS, *_OF_THE_MODEL}:
        raise InputTypeError(f"there is no setting {key!r}")
    given = {key: value for key, value in keywords.items() if value is not None}
    settings = _with_formats({key: given.pop(key) for key in SETTINGS if key in given})
    if isinstance(overrides := given.get("overrides"), Mapping):
        given["overrides"] = {glob: _with_formats(each) for glob, each in overrides.items()}
    if "recipe" in given:
        xnnpack, npu = map(targets.formats_of, ("executorch", "qnn"))
        given["recipe"] = get_recipe(given["recipe"])
        given["recipe_context"] = RecipeContext(defaults_of=defaults_of, xnnpack=xnnpack, npu=npu)
    even_codes = settings.get("codes") == "even"
    return Request(settings=Settings(**settings), even_codes=even_codes, **given, **internal)


def _with_formats(settings: Any) -> Any:
    """The pipeline knows a target by its formats. An override may have settings in `weight`."""
    if not isinstance(settings, Mapping):
        return settings
    return {
        key: targets.formats_of(value) if key == "target" else _with_formats(value)
        for key, value in settings.items()
    }


def sized(task: Task, request: Request) -> Request:
    """With what its size needs to know of the model and the export."""
    if request.size is None:
        return request
    model, tokenizer, into = task.model, task.tokenizer, request.into
    if mix := request.size.mix:
        nbytes = targets.mix_bytes(model, mix, tokenizer=tokenizer, into=into)
        request = replace(request, size=Size(nbytes))
    if (target := request.settings.target) is None:
        return request
    if contents := targets.contents(model, target.name, tokenizer=tokenizer, into=into):
        return replace(request, export_overhead=contents.overhead, contents=contents)
    overhead = targets.overhead(model, target.name, tokenizer=tokenizer)
    return replace(request, export_overhead=overhead)


@contextmanager
def _ready(task: Task, request: Request) -> Iterator[Request]:
    """The model with its fused experts apart, and the request with what depends on that."""
    if request.recipe is not None:
        refuse_if_begun(task.model)
    stop_rescaling(task.model)
    reads_ids = getattr(task.core, "main_input_name", None) == "input_ids"
    request = replace(request, takes_ids=reads_ids or is_sentence_transformer(task.core))
    with (
        task.taken_apart(whole=request.is_whole),
        types_kept_on_error(task.model) if request.widens else nullcontext(),
    ):
        yield sized(task, request)


@contextmanager
def planning(
    task: Task,
    request: Request,
    baseline: Baseline | None = None,
    in_runtime: InRuntime | None = None,
) -> Iterator[tuple[Plan, Judge | None]]:
    """Inside the block, the model is ready for `run_pipeline`."""
    with _ready(task, request) as ready:
        with task.undisturbed():
            judge = None
            if ready.goal is not None and baseline is not None:
                ready, judge = judge_for(task, ready, ready.goal, baseline, in_runtime)
            planned = plan(task, ready)
        yield planned, judge


def run_pipeline(task: Task, planned: Plan, judge: Judge | None, work: Work) -> Quantized:
    with task.undisturbed():
        return quantize(task, planned, work, judge)


def quantize_model(
    model: nn.Module,
    *,
    size: str | int | None = None,
    fast: bool = False,
    device: str | torch.device | None = None,
    recipe: str | Recipe | None = None,
    bits: int | None = None,
    group_size: GroupSize | None = None,
    grid: Grid | None = None,
    scale_dtype: torch.dtype | None = None,
    method: Method | None = None,
    budget: float | None = None,
    tiers: Sequence[int] | None = None,
    codes: Codes | None = None,
    importance: Importance | None = None,
    prune: bool = False,
    target: str | None = None,
    seed: int = 0,
    calibration: Any = None,
    overrides: Overrides | None = None,
    only: Globs = None,
    skip: Globs = None,
    fit_tokens: int = DEFAULT_FIT_TOKENS,
    tokenizer: Any = None,
    work: FilePath | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Quantize a model's tables in place, with the Linear layers tied to them.

    In a transformers model these are the input and output embeddings; in any other module, every
    Embedding and EmbeddingBag of 4,096 weights or more. If anything fails, nothing has changed.

    The settings are those of `quantize`. By default a bag gets 4 bits with a scale and an offset a
    row, and any other table a budget of 4.25 bits a weight.

    Args:
        size: Quantize every matrix, as well as fits in so many bytes ("76MB"), a share of the
            model's bytes ("50%"), bits a weight ("4.5bpw"), llama-quantize's file ("Q4_K_M") or
            "auto". It bounds the saved weights, or with `target` the exported file.
        fast: With a size or a recipe: a rougher result, from few samples and with no fit to them.
        device: Where the model runs for calibration and the fit: "cuda", "mps" or "auto". It
            ends where it began. If it does not fit there, its layers go there one at a time.
        codes: Of adaptive tables. The default is "even", or "trellis" with a size and no target.
        recipe: Quantize every Linear too, and the activations, as `prepare` and `convert` do.
        importance: How often each row is used: counts for the tables with that many rows, or a
            dict from a module-name glob to counts.
        calibration: Batches (a tensor, a tuple of arguments or a dict of keywords each), texts, or
            a text file's path. A language model also calibrates on its own seeded samples.
        overrides: From a module-name glob to a dict of settings, which also adds a table, or to
            None, which leaves it alone. Where several globs match, the most specific wins;
            with a recipe, their settings are merged.
        only: Globs of the modules to quantize, in place of the default choice.
        skip: Globs of modules to leave alone.
        fit_tokens: With a size or a recipe, how many calibration tokens the Linears are fitted on.
            By default a narrow model takes fewer than the most.
        tokenizer: For calibration. By default, the one that came with the model.
        work: A folder for the finished steps. The same call then goes on where it was stopped.
        progress: Called now and then with a line about the work in hand.

    Returns:
        A report of each table's size before and after, and of what was skipped and why.
    """
    keywords = dict(locals())
    for name in ("model", "tokenizer", "work", "progress"):
        del keywords[name]
    request, task = make_request(keywords), task_of(model, tokenizer)
    steps = Work() if work is None else open_work(work, lasting=True)
    with listening(progress and Lines(progress)), planning(task, request) as (planned, _):
        refuse_if_short(needs_of(task, planned, measured=False), planned, steps.folder)
        report = run_pipeline(task, planned, None, steps).report
    steps.finish()
    return report


def prepare(
    model: M,
    recipe: str | Recipe,
    *,
    overrides: Overrides | None = None,
    fit_tokens: int = DEFAULT_FIT_TOKENS,
    **settings: Any,
) -> M:
    """Wrap the model's tables and Linears, in place, and start calibrating. Returns the model.

    Args:
        recipe: "16a4w", "16a8w", "8a8w", "8da4w", "w4", "w8", or a `ptq.Recipe`.
        overrides: By glob over the names of modules or of observers ("lm_head.act_out"), a dict of
            settings, or None for float. The settings of all the globs that match are merged.
        fit_tokens: How many calibration tokens the Linears are fitted on, which bounds the fit's
            time and memory. Activation ranges see every token.
        settings: Those of `quantize_model`. The likes of bits or budget are for the token table,
            while `target` and `seed` hold for every weight. `calibration` is run at once.
    """
    task = task_of(model, settings.pop("tokenizer", None))
    settings |= {"recipe": get_recipe(recipe), "overrides": overrides, "fit_tokens": fit_tokens}
    progress = settings.pop("progress", None)
    with _ready(task, make_request(settings)) as request, listening(progress and Lines(progress)):
        widen(task, planned := plan(task, request))
        session = Session(task, planned)
        try:
            if request.calibration is not None:
                session.meter.calibrate()
        except BaseException:
            session.close()
            raise
    return model


def dequantize(model: M, *, only: Globs = None) -> M:
    """Turn a model's quantized modules back into float ones, in place. Returns the model.

    The weights are the decoded values. Tied modules share one Parameter, and no activation is
    rounded. The weights train, unless the model has an adapter.

    Args:
        only: Globs of the modules to turn back, with those tied to them. The others stay packed.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(
            f"dequantize takes a model, got {type(model).__name__}; a table has .dequantize()"
        )
    tables = packed_tables(model)
    if only is not None:
        matcher = Matcher(model, lambda module: [WEIGHT] if module_kind(module) else [], id)
        chosen = {module for glob in as_globs("only", only) for module in matcher.modules(glob)}
        tables = {n: t for n, t in tables.items() if chosen & set(map(model.get_submodule, n))}
    unpack_tables(model, tables, trainable=not has_adapter(model))
    task_of(model).adopt_tables()
    return model
