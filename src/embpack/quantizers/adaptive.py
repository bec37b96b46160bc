"""Fits an adaptive table to a budget."""

import torch
from torch import Tensor

from embpack.formats import AdaptiveFormat, Transform
from embpack.quantizers.ranges import encode_rows
from embpack.quantizers.settings import DEFAULT_BUDGET, Settings
from embpack.quantizers.statistics import Statistics
from embpack.tables import AdaptiveTable


class BudgetError(ValueError):
    """The table is too small or narrow for the budget."""


def fit_adaptive(weight: Tensor, settings: Settings, statistics: Statistics) -> AdaptiveTable:
    weight = weight.detach().float().cpu()
    rows, width = weight.shape
    signs = torch.randint(2, (2, width), generator=torch.Generator().manual_seed(settings.seed))
    none = torch.zeros(0, width)
    transform = Transform(weight.mean(0), signs[0] * 2.0 - 1, signs[1] * 2.0 - 1, none, none)
    fmt = AdaptiveFormat(
        width=width, tier_rows=(rows,) + (0,) * 7, rank=0, scale_dtype=torch.float16
    )
    spare = int((settings.budget or DEFAULT_BUDGET) * rows * width / 8) - fmt.nbytes
    row_bits, used = torch.zeros(rows, dtype=torch.long), 0
    for bits in settings.allowed_tiers:
        step = fmt.tier_format(bits).row_bytes - used
        count = min(rows, spare // step)
        if not used and count < rows:
            raise BudgetError("the budget is too small for this table")
        row_bits[:count], spare, used = bits, spare - count * step, used + step
        if count < rows:
            break
    row_bits[(weight == 0).all(1)] = 0
    coded = transform.code(weight)
    widths = [bits for bits in row_bits.unique().tolist() if bits]
    packed = {b: encode_rows(coded[row_bits == b], fmt.tier_format(b)) for b in widths}
    return AdaptiveTable.from_parts(transform, row_bits, packed, scale_dtype=fmt.scale_dtype)
