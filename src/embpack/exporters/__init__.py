"""Carries packed models into other runtimes: one captured graph, and a lowering for each target."""

from embpack.exporters.checks import Check
from embpack.exporters.entry import Exported, export, run_export
from embpack.exporters.registry import EXPORTERS
from embpack.exporters.request import check_destination, overhead, refusal_of, targets_for

__all__ = [
    "EXPORTERS",
    "Check",
    "Exported",
    "check_destination",
    "export",
    "overhead",
    "refusal_of",
    "run_export",
    "targets_for",
]
