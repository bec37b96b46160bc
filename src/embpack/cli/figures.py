"""Prints an evaluation's results for people, or as strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

from embpack.cli.printing import say, say_columns


def say_results(results: Mapping[str, Mapping[str, Any]]) -> None:
    from embpack.evaluation.wording import describe

    for method, figures in results.items():
        say(f"\n{method}")
        say_columns(describe(method, figures), right=[False, False], indent=2)


def say_results_json(results: Mapping[str, Any]) -> None:
    # ASCII only, so printing it as it is cannot upset a terminal.
    print(json.dumps(_strict(results), indent=2, allow_nan=False, default=str), flush=True)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):  # a tensor or an array, from a user's method
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
