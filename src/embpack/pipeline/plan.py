"""`plan`: each weight's candidate formats. Whatever would fail later is refused here."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from embpack.errors import InputError, naming, option
from embpack.formats.targets import Candidate, Role
from embpack.pipeline import weights
from embpack.pipeline.budget import Budget, make_budget
from embpack.pipeline.overrides import Changes, as_settings, merged
from embpack.pipeline.recipes import FLOAT, WEIGHT, Recipe, Spec
from embpack.pipeline.report import SkippedEntry, model_bytes
from embpack.pipeline.request import Counts, RecipeContext, Request
from embpack.pipeline.selection import Selection
from embpack.pipeline.weights import PlannedWeight, SharedWeight
from embpack.quantizers import Settings
from embpack.quantizers.adaptive import transform_for
from embpack.quantizers.allocation import allocate_tiers
from embpack.quantizers.hessian import checked_importance
from embpack.quantizers.observers import OBSERVERS, Observer
from embpack.quantizers.settings import DEFAULT_BUDGET, METHODS, MOST_BUDGET
from embpack.quantizers.survey import check_matrix, survey
from embpack.quantizers.trellis import adaptive_format
from embpack.sources.folders import check_savable
from embpack.tasks.base import Task

# For a size with a group size or a grid, and no target.
_OWN_CANDIDATES = tuple(Candidate(bits, 32) for bits in (2, 3, 4, 5, 6, 8))
_NOT_ADAPTIVE: Changes = {"budget": None, "tiers": None, "codes": "even"}
_OF_TABLES: Changes = {"bits": None, "budget": None, "prune": False}  # as a size's layers have them
_CAUSES_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is to be quantized, and into what it may turn.

    Attributes:
        activations: By the name of each module that a recipe serves: how those are rounded.
        scaled: The weights whose columns may take activation-aware scales.
        norm_offsets: By name, what a norm that may take those adds to its weight, if anything.
        may_widen: The modules whose input the recipe rounds by token, unless that ruins it.
        budget: With a size, the bytes that there are to share.
    """

    request: Request
    weights: tuple[PlannedWeight, ...]
    skipped: tuple[SkippedEntry, ...]
    activations: Mapping[str, Mapping[str, Spec]]
    scaled: frozenset[str]
    norm_offsets: Mapping[str, float]
    may_widen: frozenset[str]
    budget: Budget | None
    float_bytes: Mapping[str, int]  # of each weight, as it is stored
    model_bytes: int

    @property
    def needs_fisher(self) -> bool:
        """Whether a size leaves any choice of format or of codes."""
        chooses = (
            w.candidates or w.wants_inputs or w.settings.wants_adaptive for w in self.weights
        )
        return self.budget is not None and any(chooses)

    def at_bits(self, bits: float) -> "Plan":
        """The same plan for so many bits a weight: in each table, or with a size in them all."""
        if (budget := self.budget) is not None:
            spent = int(bits * sum(weight.shape.numel() for weight in self.weights) / 8)
            if bits >= MOST_BUDGET:  # the widest formats, whatever their scales add
                spent = sum(max(each.sizes) for each in budget.choices.values())
            return replace(self, budget=replace(budget, limit=budget.rest + spent))
        tables = (replace(w, settings=replace(w.settings, budget=bits)) for w in self.weights)
        return replace(self, weights=tuple(tables))


def plan(task: Task, request: Request) -> Plan:
    """Reads the model, and neither runs nor changes it."""
    selection, unsavable = Selection(task, request), task.unsavable()
    chosen: dict[SharedWeight, Changes] = {}
    skipped, kept_for_behaviour = [], False
    for shared, wish in selection.wishes.items():
        reason = wish if isinstance(wish, str) else weights.obstacle(shared)
        if request.contents and request.contents.matrices.keys().isdisjoint(shared.modules):
            reason = "the export leaves it out, or has it only as floats"
        if reason is None and request.recipe is None:  # a recipe's wrappers vouch for their modules
            reason = weights.forward_obstacle(shared)
            kept_for_behaviour |= reason is not None
            reason = reason or _size_obstacle(shared, selection.is_table(shared), request)
        if reason is None and any(module in unsavable for module in shared.modules):
            reason = "its library could not load it back quantized"
        if reason is None:
            chosen[shared] = dict(cast(Changes, wish))
        else:
            skipped.append(SkippedEntry(shared.names, reason))
    for name in weights.fused_experts(task.model) if request.is_whole else ():
        skipped.append(SkippedEntry((name,), "experts that embpack cannot split into Linears"))

    counts, planned = selection.counts(list(chosen)), []
    for shared, changes in chosen.items():
        own = changes.pop("importance", None)
        with naming(shared.name):
            check_matrix(shared.weight)
            is_table = selection.is_table(shared) or not request.is_whole
            weight = _planned(shared, is_table, changes, request)
            planned.append(_checked(weight, counts.get(shared) if own is None else own, request))
    activations = _activations(task, selection, planned, request)
    if not (planned or activations):
        _refuse_no_work(task, request, skipped, kept_for_behaviour)
    _refuse_unused(request, planned)
    if request.to_ship:
        check_savable(task.model, [weight.modules[0] for weight in planned])
        for name, parameter in task.model.named_parameters():
            if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
    folds = task.structure().folds
    consumers = {module for fold in folds for module in fold.consumers}
    offsets = {fold.producer: fold.offset for fold in folds if fold.offset}

    def may_widen(name: str) -> bool:
        """Scales smooth the others, and an override is the user's own choice."""
        module, spec = task.model.get_submodule(name), activations[name].get("act_in")
        is_dynamic = spec is not None and not spec.is_static and spec.bits <= 8
        return is_dynamic and module not in consumers and not selection.asked([module], "act_in")

    return Plan(
        request=request,
        weights=tuple(planned),
        skipped=tuple(skipped),
        activations=activations,
        scaled=frozenset(weight.name for weight in planned if weight.modules[0] in consumers),
        norm_offsets={name: offsets[m] for name, m in task.model.named_modules() if m in offsets},
        may_widen=frozenset(filter(may_widen, activations)),
        budget=make_budget(task, request, planned, activations) if request.size else None,
        float_bytes={weight.name: weight.matrix.nbytes for weight in planned},
        model_bytes=model_bytes(task.model),
    )


def _role(shared: SharedWeight, is_table: bool) -> Role:
    if shared.is_looked_up:
        return "tied" if "linear" in shared.kinds else "lookup"
    return "head" if is_table else "layer"


def _size_obstacle(shared: SharedWeight, is_table: bool, request: Request) -> str | None:
    target, role, width = request.settings.target, _role(shared, is_table), shared.weight.shape[1]
    if request.size is None:
        return None
    if reason := weights.why_a_router(shared):
        return reason
    if target and not _candidates(Settings(target=target), role, width, {}, request):
        return f"target {target} has no format for a {role} of width {width}"
    return None


def _planned(
    shared: SharedWeight, is_table: bool, changes: Changes, request: Request
) -> PlannedWeight:
    """The request's width or budget is the tables'. With a size, its other settings are all's."""
    given, role, width = vars(request.settings), _role(shared, is_table), shared.weight.shape[1]
    if not is_table and request.recipe is not None:
        given = vars(Settings(target=request.settings.target, seed=request.settings.seed))
    elif not is_table:
        given = given | _OF_TABLES | ({"bits": given["bits"]} if request.same_bits else {})
    elif request.goal is not None and request.size is None:
        if (target := request.settings.target) and not target.tiers:
            whole = option("size", "auto")
            raise InputError(f"{target} has no adaptive tables to search among: give {whole}")
        given = given | {"budget": MOST_BUDGET}  # until the search tries its own
    asked, fallback, observer = merged(given, changes), None, None
    if request.recipe is not None and request.recipe_context is not None:
        settings, observer = _recipe_settings(shared, asked, request.recipe, request.recipe_context)
    elif request.size is not None:
        settings = Settings(**asked)
    else:
        settings, fallback = _table_settings(shared, Settings(**asked))
    candidates = []
    is_pinned = asked.get("bits") or asked.get("budget") or asked.get("group_size") == "tensor"
    if request.size is not None and not is_pinned:
        candidates = _candidates(settings, role, width, asked, request) or [settings]
    if only := request.contents and request.contents.narrowed.get(shared.modules[0]):
        layouts: Any = [{"bits": c.bits, "group_size": c.group_size, "grid": c.grid} for c in only]
        candidates = [replace(settings, **_NOT_ADAPTIVE | layout) for layout in layouts]
        candidates = [each for each in candidates if each.bits == asked.get("bits")] or candidates
    weight = PlannedWeight(
        name=shared.name,
        names=shared.names,
        modules=tuple(dict.fromkeys(shared.modules)),
        role=role,
        is_table=is_table,
        settings=candidates[0] if candidates else settings,
        candidates=tuple(candidates),
        fallback=fallback,
        observer=observer,
    )
    is_sequential = request.is_whole and weight.wants_inputs and not weight.is_looked_up
    return replace(weight, is_sequential=is_sequential)


def _table_settings(shared: SharedWeight, asked: Settings) -> tuple[Settings, Settings | None]:
    """A table's settings with the defaults for its use, and its fallback."""
    packed, is_bag = replace(asked, **_NOT_ADAPTIVE), shared.kinds == {"bag"}
    if is_bag and asked.group_size is None:
        with suppress(ValueError):  # the target may have no rowwise format
            rowwise = replace(packed, group_size="row")
            rowwise.packed_format(shared.weight.shape[1])
            packed = rowwise
    if asked.budget is not None:
        return asked, None
    takes_adaptive = asked.target is None or bool(asked.target.tiers)
    if asked.wants_adaptive or (takes_adaptive and not asked.wants_packed and not is_bag):
        return replace(asked, budget=DEFAULT_BUDGET), packed
    return packed, None


def _recipe_settings(
    shared: SharedWeight, asked: Changes, recipe: Recipe, context: RecipeContext
) -> tuple[Settings, Spec | None]:
    """The settings, and the observer that sets the grid if one does.

    An override beats the recipe, which beats the wrapper. What the user asked for is kept, while
    the choices of recipe and wrapper yield to what the target takes.
    """

    def for_runtime(settings: Settings) -> Settings:
        if not recipe.for_xnnpack or settings.target not in (None, context.xnnpack):
            return settings
        dtype = settings.scale_dtype or (None if settings.wants_adaptive else torch.bfloat16)
        return replace(settings, target=context.xnnpack, scale_dtype=dtype)

    asked = {key: value for key, value in asked.items() if value is not None}
    # A tied head's defaults win, since NPUs multiply only symmetric weights.
    defaults = context.defaults_of(type(shared.modules[-1]))[WEIGHT]
    usual = as_settings(vars(recipe.weight.over(defaults)))
    ranges = Spec(observer=asked.pop("method", usual.pop("method", "calibrated")))
    ranges.require("observer", *dict.fromkeys([*METHODS, *OBSERVERS]), Observer)
    if ranges.observer in ("minmax", "search"):
        asked["method"] = ranges.observer
    if asked.keys() & {"budget", "tiers"} or asked["codes"] != "even":
        return for_runtime(Settings(**asked)), None
    wanted, errors = usual | asked, []
    for is_for_runtime, group_size, grid in product(
        (True, False),
        [wanted.get("group_size")] + ["row", 32] * ("group_size" not in asked),
        [wanted.get("grid")] + [None] * ("grid" not in asked),
    ):
        layout: Changes = {"grid": grid}
        layout["group_size"] = "row" if group_size == "tensor" else group_size
        settings = Settings(**wanted | layout)
        settings = for_runtime(settings) if is_for_runtime else settings
        try:
            settings.packed_format(shared.weight.shape[1])
        except InputError as error:
            errors.append(error)
            continue
        if group_size == "tensor" or ranges.observer not in METHODS:
            return replace(settings, method="minmax"), replace(ranges, granularity=group_size)
        return settings, None
    raise errors[0]


def _candidates(
    settings: Settings, role: Role, width: int, asked: Changes, request: Request
) -> list[Settings]:
    """What a size chooses among: one adaptive table's settings, or each packed format's."""
    target, context = settings.target, request.recipe_context
    if context is not None:
        is_adaptive, layouts = settings.wants_adaptive, (target or context.npu).candidates
    else:
        takes_adaptive = not target or asked.get("tiers") or role in target.adaptive_roles
        is_adaptive = bool(takes_adaptive and not (asked.get("group_size") or asked.get("grid")))
        layouts = target.candidates if target else _OWN_CANDIDATES
    if is_adaptive:
        is_plain = target or context or request.even_codes or settings.method == "minmax"
        codes = settings.codes if is_plain else "trellis"
        return [replace(settings, budget=DEFAULT_BUDGET, codes=codes)]
    own = {k: asked[k] for k in ("group_size", "grid", "scale_dtype") if asked.get(k) is not None}
    found = {}
    for layout in (each for each in layouts if role in each.roles):
        fields: Changes = {
            "bits": layout.bits,
            "group_size": layout.group_size,
            "grid": layout.grid,
        }
        with suppress(InputError):  # the target does not take it at this width
            candidate = replace(settings, **_NOT_ADAPTIVE | fields | own)
            found[candidate.packed_format(width)] = candidate
    return list(found.values())


def _checked(weight: PlannedWeight, counts: Counts | None, request: Request) -> PlannedWeight:
    settings, (rows, width) = weight.settings, weight.shape
    peaks = survey(weight.matrix)  # before calibration, which a NaN would derail
    if not settings.wants_adaptive:
        settings.packed_format(width, peaks)
    elif weight.fallback is None and not (settings.prune or weight.candidates):
        _check_budget(weight.matrix, settings)
    # A recipe may prune an adaptive table by calibration.
    if counts is not None or not (request.recipe and settings.wants_adaptive):
        settings.check_importance(given=counts is not None)
    return (
        weight if counts is None else replace(weight, importance=checked_importance(counts, rows))
    )


def _check_budget(weight: Tensor, settings: Settings) -> None:
    """Raise BudgetError if even the narrowest tier is too large. Rows of zeros cost nothing."""
    rows = len(weight)
    stored = int(torch.linalg.vector_norm(weight, math.inf, dim=1).count_nonzero())
    demands, counts = torch.tensor([0.0, 1.0]), torch.tensor([rows - stored, stored])
    transform = transform_for(weight, settings.seed)
    like = adaptive_format(transform, settings.scale_dtype or torch.float16, settings.codes)
    allocate_tiers(demands, counts, like, settings)


def _activations(
    task: Task, selection: Selection, planned: Sequence[PlannedWeight], request: Request
) -> dict[str, dict[str, Spec]]:
    """In the model's order. A module whose weight alone is quantized has an empty entry."""
    if request.recipe_context is None:
        return {}
    served = {m for s in selection.found if s not in selection.left_out for m in s.modules}
    quantized, found = {module for weight in planned for module in weight.modules}, {}
    for name, module in task.model.named_modules():
        if module not in served:
            continue
        specs, defaults = {}, request.recipe_context.defaults_of(type(module))
        for place in (place for place in defaults if place != WEIGHT):
            with naming(f"{name}.{place}"):
                asked = Spec(**selection.asked([module], place))
                spec = asked.over(getattr(request.recipe, place)).over(defaults[place])
                if spec.dtype != FLOAT:
                    spec.require("granularity", "tensor", "channel", "token")
                    spec.require("observer", *OBSERVERS, Observer)
                    specs[place] = spec
        if specs or module in quantized:
            found[name] = specs
    return found


def _refuse_unused(request: Request, planned: Sequence[PlannedWeight]) -> None:
    """Settings for the tables, where none is quantized."""
    unused = ["importance"] if request.importance is not None else []
    if not planned or any(weight.importance is not None for weight in planned):
        unused = []
    if request.is_whole and not any(weight.is_table for weight in planned):
        given, usual = vars(request.settings), vars(Settings())
        of_all = ("target", "seed") if request.recipe else given.keys() - _OF_TABLES
        unused += [name for name in given if name not in of_all and given[name] != usual[name]]
    for name in unused:
        raise InputError(
            f"{option(name)} is for a table, and none that it reaches is quantized: "
            "in Python, overrides= sets a layer's format"
        )


def _refuse_no_work(
    task: Task, request: Request, skipped: Sequence[SkippedEntry], kept_for_behaviour: bool
) -> None:
    causes = "; ".join(map(str, skipped[:_CAUSES_SHOWN])) + "; ..." * (len(skipped) > _CAUSES_SHOWN)
    name = type(task.model).__name__
    if request.recipe is not None:
        raise InputError(f"nothing is left to quantize ({causes})")
    if request.size is not None:
        cause = causes or "it has no nn.Linear, nn.Embedding or nn.EmbeddingBag"
        raise InputError(f"found no matrix to quantize in {name}: {cause}")
    if not kept_for_behaviour:
        cause = causes or "it has no nn.Embedding or nn.EmbeddingBag"
        raise InputError(f"found no table to quantize in {name}: {cause}")
    if request.to_ship:  # otherwise the report says why its tables stay float
        raise InputError(f"no table can be quantized: {causes}")
