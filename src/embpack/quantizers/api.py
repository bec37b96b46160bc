"""`quantize`: from settings to the quantizer that serves them."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import Codes, Grid, GroupSize
from embpack.quantizers.adaptive import fit_adaptive
from embpack.quantizers.coding import Coder
from embpack.quantizers.feedback import encode_calibrated
from embpack.quantizers.ranges import encode_rows, fit_ranges
from embpack.quantizers.settings import Method, Settings
from embpack.quantizers.statistics import Statistics, checked_importance
from embpack.quantizers.survey import check_matrix, survey, without_autocast
from embpack.tables import AdaptiveTable, PackedTable, Table


def _pruned(weight: Tensor, importance: Tensor) -> Tensor:
    unused = checked_importance(importance, len(weight)) == 0
    return torch.where(unused[:, None].to(weight.device), 0, weight.detach())


@without_autocast()
def fit(
    weight: Tensor, settings: Settings, statistics: Statistics | None = None
) -> PackedTable | AdaptiveTable:
    """Quantize with what calibration learned about the table's use, if anything."""
    check_matrix(weight)
    if settings.prune and statistics and statistics.importance is not None:
        weight = _pruned(weight, statistics.importance)
    dtype = weight.dtype if weight.itemsize > 1 else torch.float32
    statistics = statistics or Statistics()
    if settings.method == "calibrated" and statistics.moment is None:
        raise InputError(
            'method="calibrated" needs the inputs of a head: use quantize_model with calibration'
        )
    if settings.wants_adaptive:
        survey(weight)
        return fit_adaptive(weight, settings, statistics).to(weight.device, dtype)
    if settings.method in (None, "calibrated") and statistics.moment is not None:
        fmt = settings.packed_format(weight.shape[1], survey(weight))
        data = encode_calibrated(weight, fmt, statistics, signed_scales=settings.signed_scales)
    else:
        data, fmt = fit_ranges(weight, settings)
    return PackedTable(data.to(weight.device), fmt, dtype=dtype)


def round_like(table: Table, rows: Tensor, span: slice, *, signed_scales: bool) -> Table:
    """The float `rows` for `table[span]`, with the same widths, and rounded with no calibration."""
    plain: Table
    if isinstance(table, AdaptiveTable):
        on_cpu, fmt = table.to("cpu"), table.format
        coder = Coder(on_cpu.transform, codes=fmt.codes, lean=fmt.lean)
        plain = coder.table(rows, on_cpu.locate()[0][span].clone(), scale_dtype=fmt.scale_dtype)
    else:
        packed = cast(PackedTable, table).format
        plain = PackedTable(encode_rows(rows, packed, signed_scales=signed_scales), packed)
    return plain.to(table.device, table.dtype)


def quantize(
    weight: Tensor,
    *,
    bits: int | None = None,
    group_size: GroupSize | None = None,
    grid: Grid | None = None,
    scale_dtype: torch.dtype | None = None,
    method: Method | None = None,
    budget: float | None = None,
    tiers: Sequence[int] | None = None,
    codes: Codes = "even",
    importance: Tensor | Sequence[float] | None = None,
    prune: bool = False,
    target: str | None = None,
    seed: int = 0,
) -> PackedTable | AdaptiveTable:
    """Quantize a `[rows, width]` matrix. The default is 4 bits, symmetric, in groups of 32.

    Args:
        bits: 2, 3, 4, 5, 6 or 8. Gives a PackedTable.
        group_size: How many columns share a scale, or "row".
        grid: "symmetric" (the default for groups), "offset" (the default for rows),
            "zero_point" or "centered"; or llama.cpp's "nonlinear", "nested", "nested_offset" or
            "nested_nonlinear".
        scale_dtype: float16, bfloat16 or float32. By default the smallest that serves every row.
        method: "search" (the default) looks for the range with the least error; "minmax" is faster.
        budget: The most bits a weight, from 1.25 to 8.5, with every byte counted.
            Gives an AdaptiveTable.
        tiers: The bit widths that an AdaptiveTable may use.
        codes: "trellis" gives an AdaptiveTable with about half the error of "even" codes at 4
            bits. Only embpack's own kernels read it.
        importance: How often each row is used, such as access counts, for an AdaptiveTable.
        prune: Store nothing for rows whose importance is 0. They read as zeros.
        target: Keep to the formats that this runtime takes.
        seed: The same seed gives the same bytes.
    """
    settings = Settings(
        bits=bits,
        group_size=group_size,
        grid=grid,
        scale_dtype=scale_dtype,
        method=method,
        budget=budget,
        tiers=tiers,
        codes=codes,
        prune=prune,
        target=target,
        seed=seed,
    )
    settings.check_importance(given=importance is not None)
    if importance is None:
        return fit(weight, settings)
    return fit(weight, settings, Statistics(importance=torch.as_tensor(importance)))
