"""Runs the size search on a real model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from embpack.errors import InputError, option
from embpack.integrations.kinds import kind_of
from embpack.model import Quantization, Report, Request
from embpack.model.budget.size import Size
from embpack.model.pipeline import Attempt
from embpack.model.runners import InfillRunner, LogitsRunner
from embpack.model.twins import Caster, twin
from embpack.progress import Listener, listening, note
from embpack.quantizers.allocation import BudgetError
from embpack.quantizers.settings import MOST_BUDGET
from embpack.sizing.probes import CosineProbe, KlProbe
from embpack.sizing.samples import UserTexts, language_samples, split_file
from embpack.sizing.search import Goal, Search, Trial, find_budget


def request_for(goal: Goal, request: Request) -> Request:
    """The request with a budget for the search to vary. Refuses one that also sets a size."""
    limits = f"{option('max_kl')} and {option('min_cosine')}"
    if request.recipe is not None:
        raise InputError(f"{limits} do not go with a recipe: leave out {option('recipe')}")
    if request.size is not None and not request.size.is_auto:
        raise InputError(f"{limits} choose the size: give {option('size', 'auto')}")
    has_width = request.settings.wants_packed or request.settings.budget is not None
    if has_width and request.size is None:
        sizes = ", ".join(map(option, ("budget", "bits", "group_size", "grid")))
        raise InputError(f"{limits} choose the budget: leave out {sizes}")
    if goal.min_cosine is not None and request.calibration is None:
        raise InputError(
            f"{option('min_cosine')} needs texts to measure on: {option('calibration', 'FILE')}"
        )
    if request.size is not None:
        return replace(request, size=Size(is_searched=True))
    return replace(request, settings=replace(request.settings, budget=MOST_BUDGET))


def quantize_to_goal(quantization: Quantization, goal: Goal) -> tuple[Report, Search]:
    """Quantize in place, with about the smallest budget that meets the goal.

    It counts the bits a weight of each table, or with a size those of the whole model.
    """
    request, weights, whole = quantization.request, quantization.weights, quantization.budget
    texts = UserTexts([], [], [])
    if request.calibration is not None:
        texts = split_file(request.calibration, by_line=goal.min_cosine is not None)
    reference = Caster(torch.float32).ready(quantization.model)
    judge = _Judge(reference, quantization.kind.tokenizer, goal, texts, request.settings.seed)
    quantization.request = replace(request, calibration=texts.calibration or None)
    quantization.calibrate()
    fitted: dict[float, Attempt] = {}

    def attempt(budget: float) -> Trial | None:
        note(f"Trying budget {budget:g}")
        if whole is None:
            for weight in weights:
                weight.settings = replace(weight.settings, budget=budget)
        else:
            whole.limit = int(budget * whole.parameters / 8)
            if whole.limit < whole.least:
                return None
        try:
            with listening(None if whole else Listener()):
                fitted[budget] = quantization.try_fit()
        except BudgetError:
            return None
        loss = judge.loss(quantization, unseen=False)
        note(f"Budget {budget:g}: {goal.figure} {goal.show(loss)}")
        tables = sum(weight.current_table().nbytes for weight in weights)
        return Trial(budget, whole.entry().used if whole else tables, loss)

    def confirm(budget: float) -> float:
        quantization.resume(fitted[budget])
        loss = judge.loss(quantization, unseen=True)
        note(f"Budget {budget:g}, on unseen samples: {goal.figure} {goal.show(loss)}")
        return loss

    search = find_budget(goal, attempt, confirm)
    quantization.resume(fitted[search.chosen.budget])
    return quantization.swap(), search


class _Judge:
    """Scores fitted tables in a twin of the reference, which is itself left alone."""

    def __init__(
        self, reference: nn.Module, tokenizer: Any, goal: Goal, texts: UserTexts, seed: int
    ):
        self._model = reference
        self._reference = kind_of(reference, tokenizer).runner()
        kl, cosine = option("max_kl"), option("min_cosine")
        if goal.max_kl is not None and not isinstance(self._reference, LogitsRunner | InfillRunner):
            raise InputError(f"an encoder has no logits for {kl}: use {cosine}")
        if goal.min_cosine is not None and isinstance(self._reference, LogitsRunner):
            raise InputError(f"{cosine} is for an encoder: use {kl} for a language model")
        self._tokenizer, self._goal, self._texts, self._seed = tokenizer, goal, texts, seed
        self._probes: dict[bool, list[KlProbe] | list[CosineProbe]] = {}

    def loss(self, quantization: Quantization, *, unseen: bool) -> float:
        """The worst loss of any kind of text."""
        if unseen not in self._probes:
            self._probes = {unseen: self._new_probes(unseen)}  # one set's logits at a time
        quantization.fill(candidate := twin(self._model), torch.float32)
        kind = kind_of(candidate, self._tokenizer)
        kind.adopt_tables()  # so that it rounds activations as the result will
        runner = kind.runner()
        losses = [probe.loss(runner) for probe in self._probes[unseen]]
        return math.nan if any(map(math.isnan, losses)) else max(losses)

    def _new_probes(self, unseen: bool) -> list[KlProbe] | list[CosineProbe]:
        texts = self._texts.unseen if unseen else self._texts.search
        if self._goal.min_cosine is not None:
            return [CosineProbe(self._reference, texts)]
        groups = language_samples(
            self._reference, self._tokenizer, texts, seed=self._seed, unseen=unseen
        )
        return [KlProbe(self._reference, group) for group in groups]
