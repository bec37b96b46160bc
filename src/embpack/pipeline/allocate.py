"""`allocate`: a format for each matrix, or a width for each row, within the size.

Each weight's choices make a rate-distortion curve, whose errors the Fisher information prices.
One threshold then serves all the curves. It reads the weights, and does not run the model.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from embpack.errors import naming
from embpack.formats import Transform
from embpack.pipeline.awq import balancing_scales
from embpack.pipeline.budget import Choices
from embpack.pipeline.fisher import Fisher, mean_square
from embpack.pipeline.measure import Measurement
from embpack.pipeline.plan import Plan
from embpack.pipeline.weights import PlannedWeight
from embpack.quantizers import Settings, fit
from embpack.quantizers.adaptive import MOST_GAIN, coded_energy, with_kept
from embpack.quantizers.allocation import (
    RateDistortionCurve,
    allocate_bytes,
    bits_by_row,
    rows_by_tier,
    tier_curve,
)
from embpack.quantizers.survey import row_chunks
from embpack.quantizers.trellis import adaptive_format
from embpack.storage.work import release_freed_memory

# The samples are few, so each row also gets this share of its matrix's mean.
_LAYER_FLOOR, _TABLE_FLOOR = 0.1, 0.25
_TRIAL_VALUES, _LEAST_TRIAL_ROWS = 1 << 14, 16  # on which a packed format's error is measured
_EXPERT_PRIOR_TOKENS = 32  # with so many, an expert's own cost counts as much as the usual one
_EXPERT_NUMBER = re.compile(r"(\.experts(?:\.\w+_proj)?)\.\d+")


@dataclass(frozen=True)
class Allotment:
    """What one weight is to become. A size settles an adaptive table's transform and widths."""

    settings: Settings
    transform: Transform | None = None
    row_bits: Tensor | None = None


Allocation = Mapping[str, Allotment]
_Take = Callable[[Sequence[int]], Allotment]  # from how many took each step of a curve


class _ErrorCost(NamedTuple):
    """A squared error in row `i` and column `j` costs `shares[i] * columns[j]`."""

    shares: Tensor
    columns: Tensor  # the Hessian's pivots under GPTQ, and its diagonal under round to nearest
    is_rtn: bool
    kept: Tensor | None  # rows that get the widest tier
    fisher: Fisher | None


@torch.no_grad()
def allocate(plan: Plan, measured: Measurement) -> Allocation:
    if (budget := plan.budget) is None or not plan.needs_fisher:
        return {weight.name: Allotment(weight.settings) for weight in plan.weights}
    costs, curves, takes = _error_costs(plan, measured), [], []
    stacks = _stacks(plan, budget.choices)
    for stack in stacks:
        weight, choices = stack[0], budget.choices[stack[0].name]
        with naming(weight.name):
            if choices.transform is None:
                curve, take = _packed_curve(stack, choices, costs, plan)
            else:
                curve, take = _adaptive_curve(weight, choices.transform, costs[weight.name])
                release_freed_memory(weight.shape.numel())
        curves.append(curve)
        takes.append(take)
    allocation: dict[str, Allotment] = {}
    taken = allocate_bytes(curves, budget.limit - budget.least)
    for stack, take, steps in zip(stacks, takes, taken, strict=True):
        allotted = take(steps)
        if plan.request.fast and allotted.transform and allotted.settings.method is None:
            allotted = replace(allotted, settings=replace(allotted.settings, method="search"))
        allocation |= {weight.name: allotted for weight in stack}
    return allocation


def siblings(weights: Sequence[PlannedWeight]) -> list[list[PlannedWeight]]:
    """One projection of all of a layer's experts together, and any other weight alone."""
    groups = defaultdict(list)
    for weight in weights:
        groups[_EXPERT_NUMBER.sub(r"\1", weight.name)].append(weight)
    return list(groups.values())


def _stacks(plan: Plan, choices: Mapping[str, Choices]) -> list[list[PlannedWeight]]:
    """The weights that must take one format together."""
    target, stacks = plan.request.settings.target, []
    for group in siblings(plan.weights):
        is_alike = all(choices[w.name].sizes == choices[group[0].name].sizes for w in group)
        stacks += [group] if target and target.stacks_experts and is_alike else [[w] for w in group]
    return stacks


def _error_costs(plan: Plan, measured: Measurement) -> dict[str, _ErrorCost]:
    def scale(weight: PlannedWeight) -> float:
        return max(mean_square(weight.matrix, 256), 1e-30) / weight.shape[0]

    fishers = {weight: measured.weights[weight.name].fisher for weight in plan.weights}
    # What calibration never reached, such as a tower for images, is taken to be ordinary.
    usual = torch.stack([f.pivots.mean() * scale(w) for w, f in fishers.items() if f]).median()
    costs = {}
    for weight, fisher in fishers.items():
        rows = fisher.rows if fisher else torch.zeros(weight.shape[0])
        kept, floor = None, _LAYER_FLOOR
        if weight.role != "layer":
            seen = measured.statistics(weight)
            rows = rows if seen.importance is None else seen.importance
            kept, floor = seen.kept, _TABLE_FLOOR
        shares = (rows.double() / rows.sum() if rows.any() else rows.double()) + floor / len(rows)
        if weight.settings.prune and weight.importance is not None:
            shares *= weight.importance > 0
        # A packed table has its whole Hessian, and so gets GPTQ even when it is to be fast.
        is_rtn = plan.request.fast and (weight.role == "layer" or weight.settings.wants_adaptive)
        if fisher is None:
            columns = (usual / scale(weight)).expand(weight.shape[1])
        else:
            columns = fisher.diagonal if is_rtn else fisher.pivots
        costs[weight.name] = _ErrorCost(shares / shares.sum(), columns, is_rtn, kept, fisher)
    for experts in siblings(plan.weights):
        reached = [costs[w.name].columns.mean() for w in experts if fishers[w]]
        if len(experts) > 1 and reached:
            ordinary = torch.stack(reached).mean()
            costs |= {w.name: _toward(costs[w.name], ordinary) for w in experts}
    return costs


def _toward(cost: _ErrorCost, ordinary: Tensor) -> _ErrorCost:
    """An expert that few of the samples' tokens chose may be the one that other texts need."""
    tokens = cost.fisher.tokens if cost.fisher else 0
    trust = tokens / (tokens + _EXPERT_PRIOR_TOKENS)
    shares = trust * cost.shares + (1 - trust) / len(cost.shares)
    return cost._replace(shares=shares, columns=trust * cost.columns + (1 - trust) * ordinary)


def _packed_curve(
    stack: Sequence[PlannedWeight], choices: Choices, costs: Mapping[str, _ErrorCost], plan: Plan
) -> tuple[RateDistortionCurve, _Take]:
    """The matrices take one format."""
    each = [_packed_errors(w, choices, costs[w.name], w.name in plan.scaled) for w in stack]
    errors = [sum(column) for column in zip(*each, strict=True)]
    sizes = [size * len(stack) for size in choices.sizes]
    curve = RateDistortionCurve(torch.ones(1), torch.ones(1).long(), sizes, errors)
    return curve, lambda taken: Allotment(choices.settings[curve.hull[sum(taken)]])


def _packed_errors(
    weight: PlannedWeight, choices: Choices, cost: _ErrorCost, is_scaled: bool
) -> list[float]:
    """Each format's error is measured, on a sample of the rows."""
    matrix, columns = weight.matrix, cost.columns.float()
    count = max(_LEAST_TRIAL_ROWS, _TRIAL_VALUES // matrix.shape[1])
    places = (torch.arange(count) + 0.5) / count  # rows are drawn by their shares
    ids = torch.searchsorted(cost.shares.cumsum(0), places.double()).clamp(max=len(matrix) - 1)
    rows = matrix[ids.to(matrix.device)].to("cpu", torch.float32)
    if is_scaled:  # as the activation-aware scales will leave it
        scales = balancing_scales(columns, rows.square().mean(0))
        rows, columns = rows * scales, columns / scales.square()

    def error(settings: Settings) -> float:
        table = fit(rows, replace(settings, method="search", prune=False))
        own = float((table.dequantize() - rows).double().square().mean(0) @ columns.double())
        if not (cost.fisher and settings.target and (block := settings.target.input_block)):
            return own
        return own + cost.fisher.rounding_cost(block(settings.packed_format(matrix.shape[1])))

    return list(map(error, choices.settings)) if len(choices.settings) > 1 else [0.0]


def _adaptive_curve(
    weight: PlannedWeight, transform: Transform, cost: _ErrorCost
) -> tuple[RateDistortionCurve, _Take]:
    """Each row takes a width of its own."""
    matrix, settings = weight.matrix, weight.settings
    spread = torch.zeros(matrix.shape[1], dtype=torch.float64)
    for start, rows in row_chunks(matrix):
        shares = cost.shares[start : start + len(rows)]
        spread += shares @ (rows - transform.mean).double().square_()
    gain = _gain(spread, cost.columns if cost.is_rtn else None)
    transform, squared = transform._replace(gain=transform.gain * gain).lean(), gain.double() ** 2
    # The rotation evens the columns out. Under GPTQ that leaves the pivots' geometric mean.
    columns = cost.columns * squared
    column = columns.mean() if cost.is_rtn else columns.log().mean().exp()
    energy = [coded_energy(rows, transform) * rows.any(dim=1) for _, rows in row_chunks(matrix)]
    demands, order = with_kept(torch.cat(energy) * cost.shares * column, cost.kept).sort(
        stable=True
    )
    like = adaptive_format(transform, settings.scale_dtype or torch.bfloat16, settings.codes)
    curve = tier_curve(demands, torch.ones_like(order), like, settings.allowed_tiers)

    def take(taken: Sequence[int]) -> Allotment:
        tier_rows = rows_by_tier(curve, settings.allowed_tiers, taken)
        return Allotment(settings, transform, bits_by_row(order, tier_rows))

    return curve, take


def _gain(spread: Tensor, cost: Tensor | None) -> Tensor:
    """What to divide the columns by, so that a row's spread times its errors' cost is least.

    With no `cost`, every column gets the same spread. That is best for a rotated row with error
    feedback, whose cost is a determinant that the gain changes alike for any inputs.
    """

    def logs(values: Tensor) -> Tensor:
        return (values + 1e-4 * values.mean() + 1e-300).log()

    gain = logs(spread) / 2 if cost is None else (logs(spread) - logs(cost)) / 4
    return (gain - gain.mean()).exp().clamp(1 / MOST_GAIN, MOST_GAIN).float()
