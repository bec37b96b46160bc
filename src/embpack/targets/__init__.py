"""The runtimes that a packed model is written for. `registry` lists them."""

from embpack.targets.card import command_of
from embpack.targets.checks import Check
from embpack.targets.export import (
    Exported,
    check_options,
    contents,
    export_destination,
    mix_bytes,
    overhead,
    refusal_of,
    run_export,
    targets_for,
)
from embpack.targets.registry import (
    exporter_of,
    formats_of,
    implied_by,
    open_exported,
    target_of,
    targets_taking,
)

__all__ = [
    "Check",
    "Exported",
    "check_options",
    "command_of",
    "contents",
    "export_destination",
    "exporter_of",
    "formats_of",
    "implied_by",
    "mix_bytes",
    "open_exported",
    "overhead",
    "refusal_of",
    "run_export",
    "target_of",
    "targets_for",
    "targets_taking",
]
