"""The job behind `embpack quantize --ptq`: prepare, calibrate and convert a whole model."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from embpack import ptq
from embpack.api.workflow import Job, Quantizer
from embpack.errors import InputError
from embpack.integrations.folders import check_savable
from embpack.integrations.opening import OpenedModel
from embpack.integrations.transformers.batches import calibration_calls
from embpack.model import Progress, Report
from embpack.model.finding import default_choices, find_groups
from embpack.model.overrides import matching
from embpack.model.report import QuantizedEntry, SkippedEntry, model_bytes
from embpack.nn.activations import ActivationQuantizer
from embpack.nn.swap import packed_tables
from embpack.ptq.api import session_of
from embpack.ptq.specs import get_recipe
from embpack.sizes import format_bytes

_PROGRESS_STEPS = 4


@dataclass(frozen=True, kw_only=True, repr=False)
class RecipeReport(Report):
    """Lists the token tables, and sums up the hundreds of other weights."""

    recipe: str
    body: tuple[str, ...]  # the first name of each weight that is not a token table
    activations: int

    def __str__(self) -> str:
        body = [entry for entry in self.tables if entry.names[0] in self.body]
        tables = tuple(entry for entry in self.tables if entry.names[0] not in self.body)
        *lines, total = Report.__str__(replace(self, tables=tables)).split("\n")
        for fmt, count in Counter(str(entry.format) for entry in body).items():
            alike = [entry for entry in body if str(entry.format) == fmt]
            before = format_bytes(sum(entry.bytes_before for entry in alike))
            after = format_bytes(sum(entry.bytes_after for entry in alike))
            lines.append(f"{count} Linear layers: {before} -> {after} ({fmt})")
        return "\n".join([f"Recipe {self.recipe}", *lines, self._activations(), total])

    def _activations(self) -> str:
        return f"Activations: {f'{self.activations} quantized' if self.activations else 'float'}"


def _in_steps(progress: Progress, doing: str) -> Callable[[int, int], None]:
    shown = set()

    def show(done: int, total: int) -> None:
        if (step := _PROGRESS_STEPS * done // total) not in shown:
            shown.add(step)
            progress(f"{doing}: {100 * step // _PROGRESS_STEPS}%")

    return show


def _left_out(job: Job, model: nn.Module) -> dict[str, None]:
    """Overrides for what --only and --skip leave in float."""
    groups = find_groups(model)
    chosen = [group for glob in job.only for group in matching(glob, groups)] or groups
    skipped = [group for glob in job.skip for group in matching(glob, groups)]
    left = (group for group in groups if group in skipped or group not in chosen)
    return {name: None for group in left for name in group.names}


def _quantize(recipe: ptq.Recipe, job: Job, opened: OpenedModel) -> Report:
    model = opened.model
    if job.importance is not None:
        raise InputError("--ptq finds each row's importance by calibration: leave out --importance")
    groups, choices, before = find_groups(model), default_choices(model), model_bytes(model)
    sizes = {name: group.weight.nbytes for group in groups for name in group.names}
    # bfloat16 has fewer significant bits than 16-bit activations have.
    ptq.prepare(model.float(), recipe, overrides=_left_out(job, model), **vars(job.settings))
    check_savable(model, [wrapper.module for wrapper in ptq.wrappers_of(model).values()])
    skipped = session_of(model).skipped
    _calibrate(job, opened)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        ptq.convert(model, progress=_in_steps(job.progress, "Fitting layer by layer"))
    for warning in caught:
        job.progress(str(warning.message))
    entries = tuple(
        QuantizedEntry(
            names=names,
            shape=(table.rows, table.width),
            format=table.format,
            bytes_before=sizes[names[0]],
            bytes_after=table.nbytes,
        )
        for names, table in packed_tables(model).items()
    )
    return RecipeReport(
        recipe=recipe.name,
        tables=entries,
        body=tuple(g.name for g in groups if not any(map(choices.get, g.modules))),
        activations=sum(isinstance(module, ActivationQuantizer) for module in model.modules()),
        skipped=_by_reason(skipped),
        bytes_before=before,
        bytes_after=model_bytes(model),
    )


def _by_reason(skipped: dict[str, str]) -> tuple[SkippedEntry, ...]:
    """One entry for each reason."""
    first = {reason: name for name, reason in reversed(skipped.items())}
    return tuple(
        SkippedEntry((first[reason] + f" and {count - 1} more" * (count > 1),), reason)
        for reason, count in Counter(skipped.values()).items()
    )


@torch.no_grad()
def _calibrate(job: Job, opened: OpenedModel) -> None:
    ptq.set_mode(opened.model, "pass_through")
    calls = calibration_calls(
        opened.model,
        opened.tokenizer,
        text=job.calibration,
        seed=job.settings.seed,
        progress=_in_steps(job.progress, "Sampling the model's own text"),
    )
    ptq.set_mode(opened.model, "calibrating")
    show = _in_steps(job.progress, "Calibrating")
    for done, call in enumerate(calls, start=1):
        call()
        show(done, len(calls))


def recipe_quantizer(recipe: str) -> Quantizer:
    """Raises ValueError for an unknown recipe, before any model is loaded."""
    return partial(_quantize, get_recipe(recipe))
