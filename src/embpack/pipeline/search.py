"""`search`: about the smallest size that meets a goal, by fitting a few and judging each.

A fit is slow, so it does not bisect. It predicts where the limit lies, from

    loss = c * 4 ** -bits
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import nn

from embpack.errors import GoalMissedError, InputError, option
from embpack.pipeline.apply import swap_in
from embpack.pipeline.fit import Fit
from embpack.pipeline.measure import Measurement
from embpack.pipeline.plan import Plan
from embpack.pipeline.request import Goal
from embpack.pipeline.work import Work
from embpack.progress import Listener, listening, note
from embpack.quantizers.allocation import BudgetError
from embpack.quantizers.settings import LEAST_BUDGET, MOST_BUDGET
from embpack.tasks.base import Task

FIRST_BUDGET = 3.5
STEP = 0.05  # budgets are multiples of this
CLOSE_ENOUGH = 0.08  # bits a weight that are not worth another fit
MARGIN = 0.93  # stay below the limit, so that the unseen samples usually meet it at once
OVERSHOOT = 0.9  # guess a little high, since a near miss costs another fit
# Each bit halves the error, and KL and 1 - cosine go with its square.
USUAL_SLOPE, LEAST_SLOPE = math.log(4), math.log(2)
TINY = 1e-12


@dataclass
class Trial:
    budget: float
    nbytes: int
    loss: float
    unseen_loss: float | None = None


@dataclass(frozen=True)
class Search:
    goal: Goal
    trials: tuple[Trial, ...]
    chosen: Trial

    def __str__(self) -> str:
        unseen = self.goal.show(self.chosen.unseen_loss or 0)
        return (
            f"Budget {self.chosen.budget:g} meets {self.goal}: {unseen} on samples that the search "
            f"did not see ({len(self.trials)} size{'s' * (len(self.trials) > 1)} tried)"
        )


class Judge(Protocol):
    goal: Goal

    def loss(self, quantize: Callable[[nn.Module], None], *, unseen: bool) -> float:
        """Of a float copy of the model after `quantize`: on samples to tune on, or on others."""


def search(
    task: Task, plan: Plan, measured: Measurement, judge: Judge, work: Work
) -> tuple[Plan, Fit, Search]:
    """A budget is in bits a weight: of each table, or with a size of all matrices together."""
    goal, tried = judge.goal, dict[float, tuple[Plan, Fit]]()

    def judged(bits: float, *, unseen: bool) -> float:
        loss = judge.loss(lambda model: swap_in(model, *tried[bits]), unseen=unseen)
        note(f"Budget {bits:g}{', on unseen samples' * unseen}: {goal.figure} {goal.show(loss)}")
        return loss

    def attempt(bits: float) -> Trial | None:
        note(f"Trying budget {bits:g}")
        sized = plan.at_bits(bits)
        if (budget := sized.budget) and budget.limit < budget.least:
            return None
        try:
            with listening(None if budget else Listener()):  # tables are fitted in a moment
                fitted = work.fit(task, sized, measured)
        except BudgetError:
            return None
        tried[bits], nbytes = (sized, fitted), sum(t.nbytes for t in fitted.tables.values())
        nbytes = budget.entry(plan.weights, fitted.tables).used if budget else nbytes
        return Trial(bits, nbytes, judged(bits, unseen=False))

    found = find_budget(goal, attempt, partial(judged, unseen=True))
    return *tried[found.chosen.budget], found


def find_budget(
    goal: Goal, attempt: Callable[[float], Trial | None], confirm: Callable[[float], float]
) -> Search:
    """About the smallest budget that meets the goal.

    Args:
        attempt: Fits a budget and measures it, always on the same samples. Returns None if the
            budget is too small for the tables.
        confirm: The loss of a budget already attempted, on samples that `attempt` does not use.
    """
    trials: list[Trial] = []
    too_small = LEAST_BUDGET - STEP  # the largest budget that is ruled out whatever its loss
    aim = goal.loss * MARGIN
    while True:
        budget = _next_budget(trials, aim, too_small)
        if budget is not None:
            if (trial := attempt(budget)) is None:
                too_small = budget
            else:
                trials.append(trial)
            continue
        if not trials:
            raise InputError(f"the tables are too small for any budget: use {option('bits')}")
        best = _best(trials, aim, too_small)
        best.unseen_loss = confirm(best.budget)
        if best.unseen_loss <= goal.loss and best.loss <= goal.loss:
            return Search(goal, tuple(trials), best)
        if best.budget >= MOST_BUDGET:
            reached = goal.show(max(best.loss, best.unseen_loss))
            raise GoalMissedError(
                f"no budget gives {goal}: the largest, {MOST_BUDGET}, gives {reached}; "
                "nothing was saved"
            )
        too_small = best.budget
        aim = min(aim, best.loss * goal.loss * MARGIN / best.unseen_loss)


def _best(trials: list[Trial], aim: float, too_small: float) -> Trial:
    """The smallest that meets the aim, or failing that the largest."""
    good = [trial for trial in trials if trial.loss <= aim and trial.budget > too_small]
    return min(good, key=_budget) if good else max(trials, key=_budget)


def _budget(trial: Trial) -> float:
    return trial.budget


def _next_budget(trials: list[Trial], aim: float, too_small: float) -> float | None:
    """What to try next, or None if nothing is left to gain."""
    if not trials:
        budget = FIRST_BUDGET if too_small < FIRST_BUDGET else min(too_small + 1.5, MOST_BUDGET)
        return budget if budget > too_small else None
    best = _best(trials, aim, too_small)
    is_good = best.loss <= aim and best.budget > too_small
    smaller = [trial for trial in trials if trial.budget < best.budget]
    below = max(smaller, key=_budget, default=None)
    guess = _crossing(best, below, aim * OVERSHOOT)
    if not is_good:
        floor = max(best.budget, too_small)
        return None if floor >= MOST_BUDGET else _round_up(max(guess, floor + 2 * STEP))
    floor = max(too_small, below.budget if below else 0)
    if guess <= too_small and too_small >= LEAST_BUDGET:  # where the tables stop fitting is unknown
        guess = (floor + best.budget) / 2
    guess = max(guess, floor + STEP)
    return None if best.budget - guess < CLOSE_ENOUGH else _round_up(guess)


def _crossing(trial: Trial, below: Trial | None, aim: float) -> float:
    """Where the loss reaches the aim, if it falls exponentially with the budget."""
    if not math.isfinite(trial.loss):
        return MOST_BUDGET
    loss, slope = max(trial.loss, TINY), USUAL_SLOPE
    if below is not None and math.isfinite(below.loss):
        fall = math.log(max(below.loss, TINY) / loss)
        slope = max(fall / (trial.budget - below.budget), LEAST_SLOPE)
    return trial.budget + math.log(loss / max(aim, TINY)) / slope


def _round_up(budget: float) -> float:
    return min(round(math.ceil(budget / STEP - 1e-6) * STEP, 2), MOST_BUDGET)
