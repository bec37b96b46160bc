"""`quantize_model`, and its way back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from embpack.errors import InputTypeError
from embpack.formats import Codes, Grid, GroupSize
from embpack.integrations.kinds import kind_of
from embpack.integrations.transformers.structure import has_adapter
from embpack.model import Kind, Quantization, Report, Request
from embpack.model.budget.planning import SizePlanner
from embpack.model.budget.spending import Budget
from embpack.model.overrides import WEIGHT, Matcher
from embpack.model.planning import Planner
from embpack.model.request import DEFAULT_FIT_TOKENS, Globs, Importance, Overrides, as_globs
from embpack.nn import module_kind
from embpack.nn.swap import packed_tables, unpack_tables
from embpack.progress import Lines, listening
from embpack.ptq.session import Session
from embpack.ptq.specs import Recipe, get_recipe
from embpack.quantizers.settings import Method

M = TypeVar("M", bound=nn.Module)


def plan_quantization(kind: Kind, request: Request) -> Quantization:
    """Refuses what it can without running the model, and changes nothing in it."""
    quantization: Quantization
    if request.recipe is not None:
        quantization = Session(kind, request)
    else:
        planner = Planner if request.size is None else SizePlanner
        quantization = Quantization(kind, request, planner(kind, request).plan())
    if request.size is not None:
        overhead = _export_overhead(kind, request.settings.target)
        quantization.budget = Budget(kind, request, quantization.plan, overhead)
    return quantization


def _export_overhead(kind: Kind, target: str | None) -> int | None:
    """The bytes of the target's file that are not weights; None if it has no file of its own."""
    if target is None or target == "fbgemm":
        return None
    from embpack.exporters import overhead  # it brings transformers, which a recommender may spare

    return overhead(kind.model, target, tokenizer=kind.tokenizer)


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
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Quantize a model's tables in place, with the Linear layers tied to them.

    In a transformers model these are the input and output embeddings; in any other module, every
    Embedding and EmbeddingBag of 4,096 weights or more. If anything fails, nothing has changed.

    The settings are those of `quantize`. By default a bag gets 4 bits with a scale and an offset a
    row, and any other table a budget of 4.25 bits a weight.

    Args:
        size: Quantize every matrix, as well as fits in so many bytes ("76MB"), bits a weight
            ("4.5bpw") or "auto". It bounds the saved weights, or with `target` the exported file.
        fast: With a size: a rougher result, from few samples and with no fitting to them.
        device: Where the model runs for calibration and the fit, such as "cuda". It ends where
            it began. If it does not fit there, its layers go there one at a time.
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
        fit_tokens: With a recipe, how many calibration tokens the Linears are fitted on.
        tokenizer: For calibration. By default, the one that came with the model.
        progress: Called now and then with a line about the work in hand.

    Returns:
        A report of each table's size before and after, and of what was skipped and why.
    """
    keywords = dict(locals())
    for name in ("model", "tokenizer", "progress"):
        del keywords[name]
    request = Request.of(**keywords | {"recipe": None if recipe is None else get_recipe(recipe)})
    kind = kind_of(model, tokenizer)
    with listening(progress and Lines(progress)), kind.taken_apart(request):
        return plan_quantization(kind, request).run()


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
    kind_of(model).adopt_tables()
    return model
