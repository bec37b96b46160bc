"""Shares a budget among rows: each byte goes where it removes the most weighted error."""

import math
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import TIER_BITS, AdaptiveFormat
from embpack.quantizers.coding import ROW_ERROR
from embpack.quantizers.ladders import Ladder, climb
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

    allowed = settings.allowed_tiers
    sizes = [layout({}).tier_format(bits).row_bytes for bits in allowed]
    ladder = Ladder(demands, counts, sizes, [ROW_ERROR[settings.codes][bits] for bits in allowed])
    tiers = [allowed[rung] for rung in ladder.rungs]
    least = layout({0: rows - stored, tiers[0]: stored}).nbytes
    reach = [stored, *climb([ladder], _spare_bytes(least, rows, width, settings))[0], 0]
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
