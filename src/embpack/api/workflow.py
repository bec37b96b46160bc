"""The jobs behind `embpack quantize` and `trim`: change a stored model, save it, see the cost."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from embpack import evaluation
from embpack.api.models import plan_quantization
from embpack.api.shipping import Shipment
from embpack.errors import Error, InputError, NotAFolderError, flags_beginning, option
from embpack.integrations.folders import check_savable
from embpack.integrations.kinds import kind_of
from embpack.integrations.kinds.encoder import no_tokenizer
from embpack.integrations.kinds.with_media import is_media
from embpack.integrations.opening import StoredModel
from embpack.model import Kind, Report, Request
from embpack.model.planning import causes
from embpack.progress import note
from embpack.sizing import Goal, Search
from embpack.sizing.choosing import quantize_to_goal, request_for
from embpack.storage import check_output
from embpack.texts import check_text
from embpack.trimming.flow import Trimmed, Wanted, trim


@dataclass(frozen=True, kw_only=True)
class Job:
    source: StoredModel
    output: Path | None  # None only with a shipment
    request: Request
    goal: Goal | None = None  # a quality to keep, for which a size is to be found
    trimming: Wanted | None = None
    shipment: Shipment | None = None
    force: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcome:
    kind: Kind  # with the model, which is quantized by now
    reference: Any  # the float model, over the same memory but for what was quantized
    report: Report
    search: Search | None
    trimmed: Trimmed | None = None  # if so, the reference is trimmed too


def _check_folder(output: Path, source: StoredModel, *, force: bool) -> None:
    if output.resolve() == Path(source.name).resolve() and output.exists():
        raise InputError(f"{output} is the float model itself, which would be lost")
    check_output(output, force=force)
    if output.is_file():
        raise NotAFolderError(f"{output} is a file, and a model is saved as a folder")


def trim_and_save(source: StoredModel, output: Path, wanted: Wanted, *, force: bool) -> Trimmed:
    _check_folder(output, source, force=force)
    note(f"Loading {source.name}")
    trimmed = trim(source.model, source.tokenizer, **vars(wanted))
    note(f"Saving to {output}")
    check_output(output, force=force)
    trimmed.save(output)
    return trimmed


def _check_paths(job: Job) -> None:
    if job.output is not None:
        _check_folder(job.output, job.source, force=job.force)
    if job.shipment is not None:
        job.shipment.check_destination(job.source.name, job.output)
    if (given := job.request.calibration) is not None and not is_media(given):
        check_text(given)


def _quantize(kind: Kind, request: Request, goal: Goal | None) -> tuple[Report, Search | None]:
    quantization = plan_quantization(kind, request)
    if not quantization.weights and request.recipe is None:
        raise InputError(f"no table can be quantized: {causes(quantization.plan)}")
    check_savable(kind.model, [weight.modules[0] for weight in quantization.weights])
    with warnings.catch_warnings(record=True) as caught, kind.undisturbed():
        warnings.simplefilter("always", UserWarning)
        done = (quantization.run(), None) if goal is None else quantize_to_goal(quantization, goal)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        note(message)
    return done


def run_job(job: Job) -> Outcome:
    """Quantize and save. Whatever can be refused without the model is refused first."""
    source = job.source
    request = job.request if job.goal is None else request_for(job.goal, job.request)
    _check_paths(job)
    note(f"Loading {source.name}")
    if source.is_quantized:
        origin = f", {source.source}" if source.source else ""
        raise InputError(f"{source.name} is already quantized: start from its float model{origin}")
    trimmed = None
    if job.trimming is not None:
        if source.tokenizer is None:
            raise no_tokenizer()
        with flags_beginning("trim-"):
            trimmed = trim(source.model, source.tokenizer, **vars(job.trimming))
        source.model, source.tokenizer = trimmed  # which frees the whole table
        if isinstance(counts := request.importance, Tensor) and len(counts) == trimmed.old_rows:
            request = replace(request, importance=counts[list(trimmed.old_ids)])
    kind, reference = kind_of(source.model, source.tokenizer), evaluation.twin(source.model)
    if job.shipment is not None:
        job.shipment.check_model(kind)
    with kind.taken_apart(request):
        report, search = _quantize(kind, request, job.goal)
    if job.output is not None:
        note(f"Saving to {job.output}")
        check_output(job.output, force=job.force)  # minutes may have passed
        kind.save(job.output, source.tokenizer)
    return Outcome(kind=kind, reference=reference, report=report, search=search, trimmed=trimmed)


def measure(outcome: Outcome) -> dict[str, Any]:
    """The summary's figures. The model is saved by now, so one that has none is no failure."""
    model, tokenizer = outcome.kind.model, outcome.kind.tokenizer
    if tokenizer is None:
        note(f"Not compared with the float model: it has no tokenizer (see {option('tokenizer')})")
        return {}
    note("Comparing with the float model")
    try:
        return evaluation.summarize(model, outcome.reference, tokenizer=tokenizer)
    except (Error, ValueError) as error:
        note(f"Not compared with the float model: {error}")
        return {}
