"""Shares a budget among rows: each byte goes where it removes the most weighted error."""

import math
from fractions import Fraction
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import TIER_BITS, AdaptiveFormat
from embpack.quantizers.coding import ROW_ERROR
from embpack.quantizers.settings import DEFAULT_BUDGET, MOST_BUDGET, Settings


class BudgetError(InputError):
    """The table is too small or narrow for the budget."""


def allocate(
    demands: Tensor, counts: Tensor, width: int, scale_dtype: torch.dtype, settings: Settings
) -> AdaptiveFormat:
    """The format with the least weighted error within the budget, every byte counted.

    `counts[i]` rows have `demands[i]`, which ascend. Rows fill the format's tiers in that order,
    and those with a demand of 0 are the rows of zeros.
    """
    demands, rows = demands.double(), int(counts.sum())
    stored = int(counts[demands > 0].sum())

    def layout(tier_rows: dict[int, int]) -> AdaptiveFormat:
        by_tier = tuple(tier_rows.get(bits, 0) for bits in TIER_BITS)
        return AdaptiveFormat(
            width=width,
            tier_rows=by_tier,
            scale_dtype=scale_dtype,
            codes=settings.codes,
            lean=settings.lean,
        )

    # Of tiers whose rows take the same bytes, as in a very narrow table, the widest stays.
    by_size = {layout({}).tier_format(bits).row_bytes: bits for bits in settings.allowed_tiers}
    tiers = list(by_size.values())
    least = layout({0: rows - stored, tiers[0]: stored}).nbytes
    spare = _spare_bytes(least, rows, width, settings)
    prices = [larger - smaller for smaller, larger in pairwise(by_size)]
    errors = ROW_ERROR[settings.codes]
    gains = [errors[narrow] - errors[wide] for narrow, wide in pairwise(tiers)]
    worths = list(accumulate((g / p for g, p in zip(gains, prices, strict=True)), min))
    reach = [stored, *_rows_promoted(demands, counts, worths, prices, spare), 0]
    tier_rows = {bits: a - b for bits, (a, b) in zip(tiers, pairwise(reach), strict=True)}
    return layout({0: rows - stored, **tier_rows})


def assign_tiers(
    demands: Tensor, scale_dtype: torch.dtype, width: int, settings: Settings
) -> Tensor:
    """Each row's bit width, from each row's demand."""
    ascending, order = demands.sort(stable=True)
    fmt = allocate(ascending, torch.ones_like(order), width, scale_dtype, settings)
    widths = torch.tensor(TIER_BITS, dtype=torch.uint8)
    row_bits = widths.new_empty(len(demands))
    row_bits[order] = widths.repeat_interleave(torch.tensor(fmt.tier_rows))
    return row_bits


def _spare_bytes(least: int, rows: int, width: int, settings: Settings) -> int:
    budget = float(settings.budget or DEFAULT_BUDGET)
    spare = int(Fraction(str(budget)) * rows * width / 8) - least
    if spare >= 0:
        return spare
    needed = math.ceil(Fraction(800 * least, rows * width)) / 100
    remedy = "raise the budget, or use bits=" if needed <= MOST_BUDGET else "use bits= instead"
    raise BudgetError(
        f"a table of {rows:,} x {width:,} cannot meet a budget of {budget:g} bits a weight: with "
        f"its scales, row map and transform, the least is {needed:g} in the "
        f"{settings.allowed_tiers[0]}-bit tier; {remedy}"
    )


def _rows_promoted(
    demands: Tensor, counts: Tensor, worths: list[float], prices: list[int], spare: int
) -> list[int]:
    """How many rows take each step up: a row does if its demand times the step's worth is high."""
    rows_from = torch.cat([counts.flip(0).cumsum(0).flip(0), counts.new_zeros(1)])
    worth = torch.tensor(worths, dtype=torch.float64)

    def promoted(log_threshold: float) -> list[int]:
        return rows_from[torch.searchsorted(demands, math.exp(log_threshold) / worth)].tolist()

    def cost(rows: list[int]) -> int:
        return sum(count * price for count, price in zip(rows, prices, strict=True))

    low, high = -700.0, 690.0  # nearly all of float64
    for _ in range(56):
        middle = (low + high) / 2
        low, high = (middle, high) if cost(promoted(middle)) > spare else (low, middle)
    # Rows on the threshold cannot all move up: as many do as the remaining bytes allow.
    taken = promoted(high)
    for step, wanted in enumerate(promoted(low)):
        wanted = min(wanted, taken[step - 1]) if step else wanted
        taken[step] += min(wanted - taken[step], (spare - cost(taken)) // prices[step])
    return taken
