"""Decides which tables to quantize and how, and refuses what would fail later."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError, InputTypeError
from embpack.formats.targets import get_target
from embpack.model import finding
from embpack.model.finding import Group
from embpack.model.overrides import Overrides, matching, most_specific_last, overridden
from embpack.model.report import SkippedEntry, model_bytes
from embpack.quantizers import Settings
from embpack.quantizers.allocation import allocate
from embpack.quantizers.settings import DEFAULT_BUDGET
from embpack.quantizers.statistics import checked_importance
from embpack.quantizers.survey import check_matrix, survey

Counts = Tensor | Sequence[float]
Importance = Counts | Mapping[str, Counts]


@dataclass(frozen=True, kw_only=True, eq=False)
class PlannedTable(Group):
    settings: Settings
    fallback: Settings | None = None  # for a table too small for a budget that nobody asked for
    importance: Tensor | None = None  # the user's counts


@dataclass(frozen=True)
class Plan:
    items: tuple[PlannedTable, ...]
    skipped: tuple[SkippedEntry, ...]
    model_bytes: int


@contextmanager
def naming(group: Group) -> Iterator[None]:
    """Say which table an error is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args = (f"{group.name}: {error}",)
        raise


def _for_its_use(group: Group, settings: Settings) -> tuple[Settings, Settings | None]:
    """The settings with the defaults filled in, and what to fall back on."""
    packed = replace(settings, budget=None, tiers=None)
    if group.kinds == {"bag"} and settings.group_size is None:
        with suppress(ValueError):  # the target may have no rowwise format
            rowwise = replace(packed, group_size="row")
            rowwise.packed_format(group.weight.shape[1])
            packed = rowwise
    if settings.budget is not None:
        return settings, None
    takes_adaptive = settings.target is None or bool(get_target(settings.target).tiers)
    by_default = takes_adaptive and not settings.wants_packed and group.kinds != {"bag"}
    if settings.tiers is not None or by_default:
        return replace(settings, budget=DEFAULT_BUDGET), packed
    return packed, None


def _check_budget(weight: Tensor, settings: Settings) -> None:
    """Raise BudgetError if even the narrowest tier is too large. Rows of zeros cost nothing."""
    rows, width = weight.shape
    stored = int(torch.linalg.vector_norm(weight, math.inf, dim=1).count_nonzero())
    demands, counts = torch.tensor([0.0, 1.0]), torch.tensor([rows - stored, stored])
    allocate(demands, counts, width, settings.scale_dtype or torch.float16, settings)


def _planned(group: Group, settings: Settings, counts: Counts | None) -> PlannedTable:
    with naming(group):
        check_matrix(group.weight)
        peaks = survey(group.weight)  # before calibration, which a NaN would derail
        rows, width = group.weight.shape
        settings, fallback = _for_its_use(group, settings)
        if not settings.wants_adaptive:
            settings.packed_format(width, peaks)
        elif fallback is None and not settings.prune:
            _check_budget(group.weight, settings)
        settings.check_importance(given=counts is not None)
        importance = None if counts is None else checked_importance(counts, rows)
    return PlannedTable(**vars(group), settings=settings, fallback=fallback, importance=importance)


def _counts_by_table(importance: Importance | None, groups: list[Group]) -> dict[Group, Counts]:
    if importance is None:
        return {}
    if isinstance(importance, Mapping):
        globs = most_specific_last(importance)
        return {group: importance[glob] for glob in globs for group in matching(glob, groups)}
    fitting = [group for group in groups if len(group.weight) == len(importance)]
    return dict.fromkeys(fitting or groups[:1], importance)


class _Wishes:
    """For each weight: the user's settings, or why it is left alone."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.groups = finding.find_groups(model)
        choices = finding.default_choices(model)
        reasons = {group: finding.why_not_by_default(group, choices) for group in self.groups}
        self.tables = [g for g in self.groups if g.is_looked_up or reasons[g] is None]
        self.wishes: dict[Group, Settings | str] = {g: reasons[g] or settings for g in self.tables}
        self.counts: dict[Group, Counts] = {}
        self._settings = settings

    def _named_by(self, glob: str) -> list[Group]:
        """Only a glob that names no table can mean other Linear layers."""
        found = matching(glob, self.groups)
        return [group for group in found if group in self.tables] or found

    def keep_only(self, globs: Sequence[str]) -> None:
        self.wishes = dict.fromkeys(self.wishes, "not among those asked for")
        for glob in globs:
            self.wishes |= dict.fromkeys(self._named_by(glob), self._settings)

    def override(self, glob: str, changes: Mapping[str, Any] | None) -> None:
        if changes is None:
            named = [group for group in matching(glob, self.groups) if group in self.wishes]
            self.wishes |= dict.fromkeys(named, f"left alone, as {glob!r} asks")
            return
        named = self._named_by(glob)
        self.wishes |= dict.fromkeys(named, overridden(self._settings, glob, changes))
        if changes.get("importance") is not None:
            self.counts |= dict.fromkeys(named, changes["importance"])


def _no_table_found(model: nn.Module, skipped: list[SkippedEntry]) -> ValueError:
    causes = "; ".join(map(str, skipped[:4])) + "; ..." * (len(skipped) > 4)
    return InputError(
        f"found no table to quantize in {type(model).__name__}: "
        + (causes or "it has no nn.Embedding or nn.EmbeddingBag")
    )


def plan_tables(
    model: nn.Module,
    settings: Settings,
    *,
    overrides: Overrides | None = None,
    importance: Importance | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
) -> Plan:
    """What to quantize, and how. Reads the model and changes nothing in it.

    `only` replaces the default choice of tables, `overrides` adjusts it, and `skip` has the last
    word. A glob that matches any of a table's tied modules speaks for all of them.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"the model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(overrides or {}, Mapping):
        raise InputTypeError(f"overrides maps globs to settings or None, got {overrides!r}")
    wishes, overrides = _Wishes(model, settings), overrides or {}
    if only:
        wishes.keep_only(only)
    for glob in most_specific_last(overrides):
        wishes.override(glob, overrides[glob])
    for glob in skip:
        wishes.override(glob, None)

    chosen, skipped, kept_for_behaviour = {}, [], False
    for group, wish in wishes.wishes.items():
        reason = wish if isinstance(wish, str) else finding.obstacle(group)
        if reason is None and (reason := finding.forward_obstacle(group)):
            kept_for_behaviour = True
        if reason is not None:
            skipped.append(SkippedEntry(group.names, reason))
        elif isinstance(wish, Settings):
            chosen[group] = wish
    if not chosen and not kept_for_behaviour:
        raise _no_table_found(model, skipped)
    counts = _counts_by_table(importance, list(chosen)) | wishes.counts
    items = tuple(_planned(group, wish, counts.get(group)) for group, wish in chosen.items())
    return Plan(items, tuple(skipped), model_bytes(model))
