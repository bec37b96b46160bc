"""Carries out a plan on any model: calibrate, fit, swap."""

from typing import Any

from torch import nn

from embpack.integrations.adopting import adopt_tables
from embpack.integrations.transformers.calibrating import calibrate
from embpack.model import Plan, PlannedTable, Progress, Report, fit_plan
from embpack.nn.swap import swap_tables
from embpack.quantizers import Statistics

_PROGRESS_STEPS = 4


def uses_calibration(item: PlannedTable) -> bool:
    """An adaptive table learns which rows matter, and a head which errors do."""
    is_head = "linear" in item.kinds and item.settings.method in (None, "calibrated")
    return item.settings.wants_adaptive or is_head


def calibrate_plan(
    model: nn.Module,
    plan: Plan,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
) -> dict[str, Statistics]:
    """Statistics for `fit_plan`. `model` is the planned one, or a copy of it in another type."""
    items = [item for item in plan.items if uses_calibration(item)]
    if not items:
        return {}
    shown = -1

    def show(done: int, total: int) -> None:
        nonlocal shown
        if progress and (step := _PROGRESS_STEPS * done // total) != shown:
            shown = step
            progress(f"Calibrating on the model's own samples: {100 * step // _PROGRESS_STEPS}%")

    if progress and calibration is not None:
        progress("Calibrating on the given text")
    return calibrate(
        model,
        {
            item.names[0]: list(dict.fromkeys(map(model.get_submodule, item.names)))
            for item in items
        },
        calibration=calibration,
        tokenizer=tokenizer,
        seed=items[0].settings.seed,
        progress=show,
    )


def apply_plan(
    model: nn.Module,
    plan: Plan,
    statistics: dict[str, Statistics],
    *,
    progress: Progress | None = None,
) -> Report:
    """Fit every table, and only then change the model."""
    tables, report = fit_plan(plan, statistics, progress=progress)
    swap_tables(model, tables)
    adopt_tables(model)
    return report
