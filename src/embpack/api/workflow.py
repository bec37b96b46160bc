"""The job behind `embpack quantize`: open a model, quantize it, save it, and see what it cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from embpack import evaluation
from embpack.errors import InputError, NotAFolderError
from embpack.integrations.folders import check_savable, save_folder
from embpack.integrations.opening import OpenedModel, open_model
from embpack.integrations.quantizing import apply_plan, calibrate_plan, uses_calibration
from embpack.model import Plan, Progress, Report, plan_tables
from embpack.model.planning import Importance
from embpack.model.twins import Caster
from embpack.quantizers import Settings, Statistics
from embpack.storage import check_output
from embpack.texts import check_text


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    output: Path
    settings: Settings
    progress: Progress
    calibration: Path | None = None
    importance: Importance | None = None
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    force: bool = False
    tokenizer: str | None = None
    params: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    opened: OpenedModel  # quantized by now
    reference: Any  # the float model, over the same memory but for what was quantized
    report: Report


# Quantizes `opened.model` in place, in one way or another.
Quantizer = Callable[[Job, OpenedModel], Report]


def plan_job(job: Job, opened: OpenedModel) -> Plan:
    plan = plan_tables(
        opened.model, job.settings, importance=job.importance, only=job.only, skip=job.skip
    )
    if not plan.items:
        raise InputError(f"no table can be quantized: {'; '.join(map(str, plan.skipped))}")
    check_savable(opened.model, [item.modules[0] for item in plan.items])
    return plan


def calibrate_job(job: Job, opened: OpenedModel, plan: Plan) -> dict[str, Statistics]:
    """Calibrate in float32, whatever type the model is stored in."""
    if not any(map(uses_calibration, plan.items)):
        if job.calibration is not None:
            job.progress("--calibration has no effect: it serves adaptive tables and heads")
        return {}
    return calibrate_plan(
        Caster(torch.float32).ready(opened.model),
        plan,
        calibration=job.calibration,
        tokenizer=opened.tokenizer,
        progress=job.progress,
    )


def quantize_tables(job: Job, opened: OpenedModel) -> Report:
    plan = plan_job(job, opened)
    return apply_plan(opened.model, plan, calibrate_job(job, opened, plan), progress=job.progress)


def _check_paths(job: Job) -> None:
    if job.output.resolve() == Path(job.model).resolve() and job.output.exists():
        raise InputError(f"{job.output} is the float model itself, which would be lost")
    check_output(job.output, force=job.force)
    if job.output.is_file():
        raise NotAFolderError(f"{job.output} is a file, and a model is saved as a folder")
    if job.calibration is not None:
        check_text(job.calibration)


def run_job(job: Job, quantizer: Quantizer = quantize_tables) -> Outcome:
    """Quantize and save. Whatever can be refused without the model is refused first."""
    _check_paths(job)
    job.progress(f"Loading {job.model}")
    opened = open_model(job.model, tokenizer=job.tokenizer, params=job.params)
    if opened.packed:
        origin = f", {opened.source}" if opened.source else ""
        raise InputError(f"{job.model} is already quantized: start from its float model{origin}")
    reference = evaluation.twin(opened.model)
    report = quantizer(job, opened)
    job.progress(f"Saving to {job.output}")
    check_output(job.output, force=job.force)  # minutes may have passed
    save_folder(opened.model, job.output, tokenizer=opened.tokenizer)
    return Outcome(opened=opened, reference=reference, report=report)


def measure(job: Job, outcome: Outcome) -> dict[str, Any]:
    """The summary's figures. The model is saved by now, so one that has none is no failure."""
    if outcome.opened.tokenizer is None:
        job.progress("Not compared with the float model: it has no tokenizer (see --tokenizer)")
        return {}
    job.progress("Comparing with the float model")
    try:
        return evaluation.summarize(
            outcome.opened.model, outcome.reference, tokenizer=outcome.opened.tokenizer
        )
    except (ValueError, TypeError) as error:
        job.progress(f"Not compared with the float model: {error}")
        return {}
