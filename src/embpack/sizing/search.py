"""The search itself. A fit is slow, so it predicts where the limit lies and does not bisect."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from embpack.errors import InputError, option
from embpack.quantizers.settings import LEAST_BUDGET, MOST_BUDGET

FIRST_BUDGET = 3.5
STEP = 0.05  # budgets are multiples of this
CLOSE_ENOUGH = 0.08  # bits a weight that are not worth another fit
MARGIN = 0.93  # stay below the limit, so that the unseen samples usually meet it at once
OVERSHOOT = 0.9  # guess a little high, since a near miss costs another fit
# Each bit halves the error, and KL and 1 - cosine go with its square.
USUAL_SLOPE, LEAST_SLOPE = math.log(4), math.log(2)
TINY = 1e-12


class GoalMissedError(InputError):
    """Not even the largest budget meets the limit."""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A limit on KL or on cosine. Either way the search sees a loss, which is zero at best."""

    max_kl: float | None = None
    min_cosine: float | None = None

    def __post_init__(self) -> None:
        kl, cosine = option("max_kl"), option("min_cosine")
        if (self.max_kl is None) == (self.min_cosine is None):
            raise InputError(f"give {kl} for a language model, or {cosine} for an encoder")
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise InputError(f"{kl} must be above 0, got {self.max_kl}")
        if self.min_cosine is not None and not 0 < self.min_cosine < 1:
            raise InputError(f"{cosine} must lie between 0 and 1, got {self.min_cosine}")

    @property
    def loss(self) -> float:
        return self.max_kl or 1 - (self.min_cosine or 0)

    @property
    def figure(self) -> str:
        return "KL" if self.max_kl else "cosine"

    @property
    def loss_name(self) -> str:
        return "KL" if self.max_kl else "1 − cosine"

    def show(self, loss: float) -> str:
        return f"{loss:.3g}" if self.max_kl else f"{1 - loss:.5f}"

    def __str__(self) -> str:
        return f"KL at most {self.max_kl}" if self.max_kl else f"cosine at least {self.min_cosine}"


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
                f"no budget gives {goal}: the largest, {MOST_BUDGET}, gives {reached}"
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
