"""Finds a model's tables and their ties, plans, fits, swaps and reports."""

from embpack.model.adapters import SELECTORS
from embpack.model.finding import Group, find_groups
from embpack.model.fitting import Progress, fit_plan
from embpack.model.planning import Plan, PlannedTable, plan_tables
from embpack.model.report import Report, model_bytes

__all__ = [
    "SELECTORS",
    "Group",
    "Plan",
    "PlannedTable",
    "Progress",
    "Report",
    "find_groups",
    "fit_plan",
    "model_bytes",
    "plan_tables",
]
