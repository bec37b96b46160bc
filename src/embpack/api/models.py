"""`quantize_model`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from embpack.formats import Grid, GroupSize
from embpack.integrations.quantizing import apply_plan, calibrate_plan
from embpack.model import Progress, Report, plan_tables
from embpack.model.overrides import Overrides
from embpack.model.planning import Importance
from embpack.quantizers import Settings
from embpack.quantizers.settings import Method


def quantize_model(
    model: nn.Module,
    *,
    bits: int | None = None,
    group_size: GroupSize | None = None,
    grid: Grid | None = None,
    scale_dtype: torch.dtype | None = None,
    method: Method | None = None,
    budget: float | None = None,
    tiers: Sequence[int] | None = None,
    importance: Importance | None = None,
    prune: bool = False,
    target: str | None = None,
    seed: int = 0,
    calibration: Any = None,
    overrides: Overrides | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
) -> Report:
    """Quantize a model's tables in place, with the Linear layers tied to them.

    In a transformers model these are the input and output embeddings; in any other module, every
    Embedding and EmbeddingBag of 4,096 weights or more. If anything fails, nothing has changed.

    The settings are those of `quantize`. By default a bag gets 4 bits with a scale and an offset a
    row, and any other table a budget of 4.25 bits a weight.

    Args:
        importance: How often each row is used: counts for the tables with that many rows, or a
            dict from a module-name glob to counts.
        calibration: Batches (a tensor, a tuple of arguments or a dict of keywords each), texts, or
            a text file's path. A language model also calibrates on its own seeded samples.
        overrides: From a module-name glob to a dict of settings, which also adds a table, or to
            None, which leaves it alone. Where several globs match, the most specific wins.
        tokenizer: For calibration. By default, the one that came with the model.
        progress: Called now and then with a line about the work in hand.

    Returns:
        A report of each table's size before and after, and of what was skipped and why.
    """
    settings = Settings(
        bits=bits,
        group_size=group_size,
        grid=grid,
        scale_dtype=scale_dtype,
        method=method,
        budget=budget,
        tiers=None if tiers is None else tuple(tiers),
        prune=prune,
        target=target,
        seed=seed,
    )
    plan = plan_tables(model, settings, overrides=overrides, importance=importance)
    statistics = calibrate_plan(
        model, plan, calibration=calibration, tokenizer=tokenizer, progress=progress
    )
    return apply_plan(model, plan, statistics, progress=progress)
