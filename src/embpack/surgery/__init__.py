"""Finds a model's tables and their ties, plans, fits, swaps and reports."""

from embpack.surgery.adapters import FINISHERS, SELECTORS
from embpack.surgery.finding import Group, find_groups
from embpack.surgery.fitting import Progress, fit_plan
from embpack.surgery.planning import Plan, PlannedTable, plan_tables
from embpack.surgery.report import Report, model_bytes
from embpack.surgery.swap import packed_tables, swap_tables

__all__ = [
    "FINISHERS",
    "SELECTORS",
    "Group",
    "Plan",
    "PlannedTable",
    "Progress",
    "Report",
    "find_groups",
    "fit_plan",
    "model_bytes",
    "packed_tables",
    "plan_tables",
    "swap_tables",
]
