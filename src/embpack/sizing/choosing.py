"""Runs the size search on a real model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from embpack.errors import InputError
from embpack.evaluation.options import Options
from embpack.evaluation.run import Progress, silent
from embpack.evaluation.subjects import runner_for
from embpack.integrations.adopting import adopt_tables
from embpack.integrations.opening import model_kind
from embpack.integrations.quantizing import calibrate_plan
from embpack.model.fitting import fit_plan
from embpack.model.planning import Plan
from embpack.model.report import Report
from embpack.model.twins import Caster, twin
from embpack.nn.swap import swap_tables
from embpack.quantizers.adaptive import BudgetError
from embpack.sizing.probes import CosineProbe, KlProbe
from embpack.sizing.samples import UserTexts, language_samples, split_file
from embpack.sizing.search import Goal, Search, Trial, find_budget
from embpack.tables import Table
from embpack.texts import FilePath


def quantize_to_goal(
    model: nn.Module,
    plan: Plan,
    goal: Goal,
    *,
    tokenizer: Any,
    calibration: FilePath | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> tuple[Report, Search]:
    """Give the plan's tables, in place, about the smallest budget that meets the goal."""
    texts = _texts_for(model, goal, calibration)
    reference = Caster(torch.float32).ready(model)
    judge = _Judge(reference, tokenizer, goal, texts, seed)
    given = texts.calibration or None
    statistics = calibrate_plan(
        reference, plan, calibration=given, tokenizer=tokenizer, progress=progress
    )
    fitted: dict[float, tuple[dict[str, Table], Report]] = {}

    def attempt(budget: float) -> Trial | None:
        progress(f"Trying budget {budget:g}")
        try:
            tables, report = fitted[budget] = fit_plan(_at(plan, budget), statistics)
        except BudgetError:
            return None
        loss = judge.loss(tables, unseen=False)
        progress(f"Budget {budget:g}: {goal.figure} {goal.show(loss)}")
        return Trial(budget, sum(entry.bytes_after for entry in report.tables), loss)

    def confirm(budget: float) -> float:
        loss = judge.loss(fitted[budget][0], unseen=True)
        progress(f"Budget {budget:g}, on unseen samples: {goal.figure} {goal.show(loss)}")
        return loss

    search = find_budget(goal, attempt, confirm)
    tables, report = fitted[search.chosen.budget]
    swap_tables(model, tables)
    adopt_tables(model)
    return report, search


def _texts_for(model: nn.Module, goal: Goal, calibration: FilePath | None) -> UserTexts:
    kind = model_kind(model)
    if goal.max_kl is not None and kind == "encoder":
        raise InputError("an encoder has no logits for --max-kl: use --min-cosine")
    if goal.min_cosine is not None and kind == "causal":
        raise InputError("--min-cosine is for an encoder: use --max-kl for a language model")
    if calibration is None:
        return UserTexts([], [], [])
    return split_file(calibration, by_line=goal.min_cosine is not None)


def _at(plan: Plan, budget: float) -> Plan:
    items = (
        replace(item, settings=replace(item.settings, budget=budget), fallback=None)
        for item in plan.items
    )
    return replace(plan, items=tuple(items))


class _Judge:
    """Scores fitted tables in a twin of the reference, which is itself left alone."""

    def __init__(
        self, reference: nn.Module, tokenizer: Any, goal: Goal, texts: UserTexts, seed: int
    ):
        self._candidate = twin(reference)
        self._reference = runner_for(reference, tokenizer, Options())
        self._runner = runner_for(self._candidate, tokenizer, Options())
        self._tokenizer, self._goal, self._texts, self._seed = tokenizer, goal, texts, seed
        self._probes: dict[bool, list[KlProbe] | list[CosineProbe]] = {}

    def loss(self, tables: dict[str, Table], *, unseen: bool) -> float:
        """The worst loss of any kind of text."""
        if unseen not in self._probes:
            self._probes = {unseen: self._new_probes(unseen)}  # one set's logits at a time
        swap_tables(self._candidate, {name: t.to(torch.float32) for name, t in tables.items()})
        losses = [probe.loss(self._runner) for probe in self._probes[unseen]]
        return math.nan if any(map(math.isnan, losses)) else max(losses)

    def _new_probes(self, unseen: bool) -> list[KlProbe] | list[CosineProbe]:
        texts = self._texts.unseen if unseen else self._texts.search
        if self._goal.min_cosine is not None:
            return [CosineProbe(self._reference, texts)]
        groups = language_samples(
            self._reference, self._tokenizer, texts, seed=self._seed, unseen=unseen
        )
        return [KlProbe(self._reference, group) for group in groups]
