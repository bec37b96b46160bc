"""Decides which weights to quantize and how, and refuses what would fail later."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor, nn

from embpack.errors import InputError, naming
from embpack.formats.targets import get_target
from embpack.model import finding
from embpack.model.finding import SharedWeight
from embpack.model.kind import Kind
from embpack.model.overrides import (
    FLOAT,
    WEIGHT,
    Changes,
    Matcher,
    by_module_name,
    merged,
    most_specific_last,
)
from embpack.model.report import SkippedEntry, model_bytes
from embpack.model.request import Counts, Request
from embpack.model.weights import WeightFit
from embpack.nn import module_kind
from embpack.quantizers import Settings
from embpack.quantizers.allocation import allocate
from embpack.quantizers.settings import DEFAULT_BUDGET
from embpack.quantizers.statistics import checked_importance
from embpack.quantizers.survey import check_matrix, survey

Wish = Changes | str  # what the overrides ask of a weight, or why it is left alone


@dataclass(frozen=True)
class Plan:
    weights: tuple[WeightFit, ...]
    skipped: tuple[SkippedEntry, ...]
    model_bytes: int
    # With a size: the settings that each weight may take, unless the user gave it a width.
    offers: Mapping[WeightFit, list[Settings]] = field(default_factory=dict)
    other_bytes: int = 0  # that the plan adds to the saved file, beside its tables


class Planner:
    """Plans a model's tables. A recipe's planner changes `wishes` and `settle`.

    Planning reads the model and changes nothing in it. A glob that matches any of a weight's tied
    modules speaks for all of them.
    """

    def __init__(self, kind: Kind, request: Request) -> None:
        self.model, self.request = kind.model, request
        self.found = finding.find_weights(self.model)
        self.token_tables = kind.token_tables()
        self.matcher = Matcher(self.model, self.parts, self.unserved)
        self.overrides = self.matcher.overrides(request.overrides)
        self._unsavable = kind.unsavable()
        self._kept_for_behaviour = False

    def plan(self) -> Plan:
        chosen, skipped = {}, []
        for shared, wish in self.wishes().items():
            reason = wish if isinstance(wish, str) else self.obstacle(shared)
            if reason is None and any(module in self._unsavable for module in shared.modules):
                reason = "its library could not load it back quantized"
            if reason is not None:
                skipped.append(SkippedEntry(shared.names, reason))
            elif isinstance(wish, dict):
                chosen[shared] = wish
        for name in finding.fused_experts(self.model) if self.request.is_whole else ():
            skipped.append(SkippedEntry((name,), "experts that embpack cannot split into Linears"))
        counts, weights, offers = self._counts(list(chosen)), [], {}
        for shared, changes in chosen.items():
            changes = dict(changes)
            own = changes.pop("importance", None)
            with naming(shared.name):
                check_matrix(shared.weight)
                weights.append(self.settle(shared, changes))
                if offered := self._offered(weights[-1], self.asked(shared, changes)):
                    offers[weights[-1]], weights[-1].settings = offered, offered[0]
                self._check(weights[-1], counts.get(shared) if own is None else own, bool(offered))
        plan = Plan(tuple(weights), tuple(skipped), model_bytes(self.model), offers)
        self.require_work(plan)
        return plan

    def _offered(self, weight: WeightFit, asked: Changes) -> list[Settings]:
        is_pinned = asked.get("bits") or asked.get("budget") or asked.get("group_size") == "tensor"
        if self.request.size is None or is_pinned:
            return []
        return self.offer(weight, asked) or [weight.settings]

    def asked(self, shared: SharedWeight, changes: Changes) -> Changes:
        """What the user said of one weight."""
        return merged(vars(self.request.settings) if self.is_table(shared) else {}, changes)

    def offer(self, weight: WeightFit, asked: Changes) -> list[Settings]:
        """The settings among which a size may choose."""
        return []

    def why_not_by_default(self, shared: SharedWeight) -> str | None:
        return finding.why_not_by_default(shared, self.token_tables)

    def parts(self, module: nn.Module) -> Collection[str]:
        return (WEIGHT,) if module_kind(module) else ()

    def unserved(self, module_type: type) -> None:
        """A glob named a module of this type, and nothing that can be quantized."""

    def is_table(self, shared: SharedWeight) -> bool:
        known = [self.token_tables[m] for m in shared.modules if m in self.token_tables]
        return any(known) if known else shared.is_looked_up

    def named_by(self, modules: Collection[nn.Module]) -> list[SharedWeight]:
        return [shared for shared in self.found if any(m in modules for m in shared.modules)]

    def wishes(self) -> dict[SharedWeight, Wish]:
        """`only` replaces the default choice, and the most specific override wins whole."""
        reasons = {shared: self.why_not_by_default(shared) for shared in self.found}
        tables = [shared for shared in self.found if shared.is_looked_up or not reasons[shared]]
        wishes: dict[SharedWeight, Wish] = {shared: reasons[shared] or {} for shared in tables}

        def wish(glob: str, modules: Collection[nn.Module], changes: Changes) -> None:
            named = self.named_by(modules)
            if changes.get("bits") == FLOAT:
                left = [shared for shared in named if shared in wishes]
                wishes.update(dict.fromkeys(left, f"left alone, as {glob!r} asks"))
                return
            # Only a glob that names no table can mean other Linear layers.
            for shared in [shared for shared in named if shared in tables] or named:
                earlier = wishes.get(shared)
                counts = earlier.get("importance") if isinstance(earlier, dict) else None
                wishes[shared] = {"importance": counts} | changes

        if self.request.only:
            wishes = dict.fromkeys(wishes, "not among those asked for")
        for glob in self.request.only:
            wish(glob, self.matcher.modules(glob), {})
        for glob, matches in groupby(self.overrides, lambda override: override.glob):
            overrides = by_module_name(list(matches))
            wish(glob, {override.module for override in overrides}, overrides[0].changes)
        for glob in self.request.skip:
            wish(glob, self.matcher.modules(glob), {"bits": FLOAT})
        return wishes

    def obstacle(self, shared: SharedWeight) -> str | None:
        reason = finding.obstacle(shared)
        if reason is None and (reason := finding.forward_obstacle(shared)):
            self._kept_for_behaviour = True
        return reason

    def settle(self, shared: SharedWeight, changes: Changes) -> WeightFit:
        """Fill in the defaults for the table's use."""
        settings = Settings(**merged(vars(self.request.settings), changes))
        packed = replace(settings, budget=None, tiers=None, codes="even")
        if shared.kinds == {"bag"} and settings.group_size is None:
            with suppress(ValueError):  # the target may have no rowwise format
                rowwise = replace(packed, group_size="row")
                rowwise.packed_format(shared.weight.shape[1])
                packed = rowwise
        if settings.budget is not None:
            return WeightFit(shared, settings)
        takes_adaptive = settings.target is None or bool(get_target(settings.target).tiers)
        by_default = takes_adaptive and not settings.wants_packed and shared.kinds != {"bag"}
        if settings.wants_adaptive or by_default:
            return WeightFit(shared, replace(settings, budget=DEFAULT_BUDGET), fallback=packed)
        return WeightFit(shared, packed)

    def require_work(self, plan: Plan) -> None:
        if not plan.weights and not self._kept_for_behaviour:
            raise InputError(
                f"found no table to quantize in {type(self.model).__name__}: "
                + (causes(plan) or "it has no nn.Embedding or nn.EmbeddingBag")
            )

    def _counts(self, chosen: list[SharedWeight]) -> dict[SharedWeight, Counts]:
        importance = self.request.importance
        if importance is None:
            return {}
        if isinstance(importance, Mapping):
            return {
                shared: importance[glob]
                for glob in most_specific_last(importance)
                for shared in self.named_by(self.matcher.modules(glob))
            }
        tables = list(filter(self.is_table, chosen)) if self.request.is_whole else chosen
        fitting = [shared for shared in tables if len(shared.weight) == len(importance)]
        return dict.fromkeys(fitting or tables[:1], importance)

    def _check(self, weight: WeightFit, counts: Counts | None, is_open: bool) -> None:
        settings, (rows, width) = weight.settings, weight.shape
        peaks = survey(weight.matrix)  # before calibration, which a NaN would derail
        if not settings.wants_adaptive:
            settings.packed_format(width, peaks)
        elif weight.fallback is None and not (settings.prune or is_open):
            _check_budget(weight.matrix, settings)
        if counts is not None or not self.request.recipe:  # a recipe may prune by calibration
            settings.check_importance(given=counts is not None)
        weight.importance = None if counts is None else checked_importance(counts, rows)


def causes(plan: Plan) -> str:
    """Why the first few weights are left alone."""
    return "; ".join(map(str, plan.skipped[:4])) + "; ..." * (len(plan.skipped) > 4)


def _check_budget(weight: Tensor, settings: Settings) -> None:
    """Raise BudgetError if even the narrowest tier is too large. Rows of zeros cost nothing."""
    rows, width = weight.shape
    stored = int(torch.linalg.vector_norm(weight, math.inf, dim=1).count_nonzero())
    demands, counts = torch.tensor([0.0, 1.0]), torch.tensor([rows - stored, stored])
    allocate(demands, counts, width, settings.scale_dtype or torch.float16, settings)
