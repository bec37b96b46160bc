"""Fits the tables of a plan, without touching the model."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from embpack.formats import AdaptiveFormat, dtype_name
from embpack.model.planning import Plan, PlannedTable, naming
from embpack.model.report import QuantizedEntry, Report
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.allocation import BudgetError
from embpack.tables import Table

Progress = Callable[[str], None]

# In a small or narrow table the transform, the map and the scales eat the default budget.
LEAST_CODE_BITS = 2.5


def _code_bits(fmt: AdaptiveFormat) -> float:
    stored = {bits: rows for bits, rows in fmt.tiers.items() if bits}
    return sum(bits * rows for bits, rows in stored.items()) / max(sum(stored.values()), 1)


def _scale_notes(table: Table, settings: Settings) -> list[str]:
    usual = torch.float16
    if not settings.wants_adaptive:
        usual = settings.packed_format(table.width).scale_dtype
    if settings.scale_dtype is not None or table.format.scale_dtype == usual:
        return []
    wider = dtype_name(table.format.scale_dtype)
    return [f"{wider} scales, since some rows are too large or too small for {dtype_name(usual)}"]


def _fit(item: PlannedTable, statistics: Statistics) -> tuple[Table, list[str]]:
    if item.importance is not None:
        statistics = replace(statistics, importance=item.importance)
    try:
        table = fit(item.weight, item.settings, statistics)
        fmt = table.format
        starved = isinstance(fmt, AdaptiveFormat) and _code_bits(fmt) < LEAST_CODE_BITS
        if item.fallback is None or item.settings.tiers or not starved:
            return table, _scale_notes(table, item.settings)
    except BudgetError:
        if item.fallback is None:
            raise
    table = fit(item.weight, item.fallback, statistics)
    note = f"too small for the default budget of {item.settings.budget}, so packed instead"
    return table, [note, *_scale_notes(table, item.fallback)]


def fit_plan(
    plan: Plan, statistics: Mapping[str, Statistics], *, progress: Progress | None = None
) -> tuple[dict[str, Table], Report]:
    """The tables for `swap_tables`, and the report. `statistics` go by a table's first name."""
    tables: dict[str, Table] = {}
    entries = []
    for item in plan.items:
        rows, width = item.weight.shape
        if progress:
            progress(f"Fitting {item.name} ({rows:,} x {width:,})")
        with naming(item):
            table, notes = _fit(item, statistics.get(item.names[0]) or Statistics())
        tables |= dict.fromkeys(item.names, table)
        entries.append(
            QuantizedEntry(
                names=item.names,
                shape=(rows, width),
                format=table.format,
                bytes_before=item.weight.nbytes,
                bytes_after=table.nbytes,
                notes=tuple(notes),
            )
        )
    saved = sum(entry.bytes_before - entry.bytes_after for entry in entries)
    return tables, Report(
        tables=tuple(entries),
        skipped=plan.skipped,
        bytes_before=plan.model_bytes,
        bytes_after=plan.model_bytes - saved,
    )
