"""The work folder: `measure` and `fit` leave their results there, for a later run to go on from.

embpack-KEY/             for one model, and all that its measurement depends on
    samples.*.pt         until the measurement is done
    measurement.*.pt     stays, for other sizes and targets
    fit-KEY/N.*.pt       each weight of one allocation, until the whole job is done
    embpack-wrote-KEY/       what an unfinished command has written, and so may write again
"""

import os
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from itertools import chain, count
from os import PathLike
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from torch import Tensor

import embpack
from embpack import progress
from embpack.errors import AccessError, option
from embpack.formats import AdaptiveFormat, Format
from embpack.integrations.transformers.structure import outermost_models
from embpack.kernels import _core
from embpack.pipeline.allocate import allocate
from embpack.pipeline.awq import Scales
from embpack.pipeline.fisher import Fisher
from embpack.pipeline.fit import Fit, fit
from embpack.pipeline.measure import MeasuredWeight, Measurement, measure, sampling_for
from embpack.pipeline.plan import Plan
from embpack.pipeline.recording import Sample
from embpack.quantizers import Statistics
from embpack.sources.folders import own_processor_files
from embpack.storage.paths import nearest_existing
from embpack.storage.work import Store, digest, private_folder
from embpack.tables import AdaptiveTable, PackedTable
from embpack.tasks.base import Sampling, Task
from embpack.tasks.calls import Call
from embpack.texts import FilePath

_RECORDS = (
    *(Measurement, MeasuredWeight, Statistics, Fisher, Sample, Call),
    *(Fit, Scales, PackedTable, AdaptiveTable, Format, AdaptiveFormat),
)


class Work:
    """The steps of one job on one model. This one keeps their results in memory only."""

    folder: Path | None = None

    def has_measured(self, task: Task, plan: Plan) -> bool:
        return False

    def measure(self, task: Task, plan: Plan) -> Measurement:
        return measure(task, plan)

    def fit(self, task: Task, plan: Plan, measured: Measurement) -> Fit:
        return fit(task, plan, allocate(plan, measured), measured)

    def finish(self) -> None:
        """The whole job has succeeded."""


class WorkFolder(Work):
    """Without `lasting`, no other run uses its results, and `finish` leaves none."""

    folder: Path

    def __init__(self, folder: Path, *, lasting: bool) -> None:
        self.folder, self.lasting = folder, lasting
        self._model: object = None
        self._own_key = uuid.uuid4()
        self._passing: list[Store] = []

    def has_measured(self, task: Task, plan: Plan) -> bool:
        return any(self._store(task, plan).folder.glob("measurement.*.pt"))

    def measure(self, task: Task, plan: Plan) -> Measurement:
        store = self._store(task, plan)
        private_folder(store.folder)
        self._passing += [] if self.lasting else [store]

        def draw(sampling: Sampling) -> list[Call]:
            if (calls := store.get("samples")) is None:
                calls = store.put("samples", _named(task, task.sample(sampling)))
            return _placed(task, calls)

        if (found := store.get("measurement")) is not None:
            progress.note("Using an earlier measurement")
        else:
            found = measure(task, plan, draw=draw, scratch=store.folder)
            found = store.put("measurement", _with_calls(found, _named, task))
            store.drop("samples")
        return _with_calls(found, _placed, task)

    def fit(self, task: Task, plan: Plan, measured: Measurement) -> Fit:
        allocation, request = allocate(plan, measured), plan.request
        wishes = [(w.fallback, w.importance, w.observer, w.settings) for w in plan.weights]
        key = digest(allocation, wishes, plan.activations, str(request.device), request.to_ship)
        store = Store(private_folder(self._store(task, plan).folder) / f"fit-{key}", _RECORDS)
        self._passing.append(store)
        start, done = Fit(), 0
        while (part := store.get(str(done))) is not None:
            start, done = start | part, done + 1
        for later in range(done, 2 * len(plan.weights)) if store.folder.exists() else ():
            store.drop(str(later))  # each builds on those before it
        if done:
            progress.note(f"Going on after {len(start.tables)} of {len(plan.weights)} weights")
        names = map(str, count(done))

        def checkpoint(part: Fit) -> Fit:
            private_folder(store.folder.parent)  # another run's success may have removed it
            return store.put(next(names), part)

        return fit(task, plan, allocation, measured, start=start, checkpoint=checkpoint)

    def own_outputs(self, *command: Any) -> "OwnOutputs":
        key = digest(command if self.lasting else self._own_key)
        self._passing.append(store := Store(self.folder / f"embpack-wrote-{key}", ()))
        return OwnOutputs(store)

    def finish(self) -> None:
        while self._passing:
            self._passing.pop().discard()

    def _store(self, task: Task, plan: Plan) -> Store:
        request, given = plan.request, plan.request.calibration
        if not isinstance(given, str | PathLike | list | tuple | Tensor | Mapping | None):
            self.lasting, given = False, self._own_key  # it may be read only once
        given = Path(given) if isinstance(given, str | PathLike) else given
        self._model = self._model or (_model_key(task) if self.lasting else self._own_key)
        uses = [
            (w.names, w.role, w.is_table, w.is_sequential, w.wants_inputs)
            + (() if plan.budget else (w.settings.wants_adaptive,))
            for w in plan.weights
        ]
        key = digest(
            *(self._model, given, uses, plan.activations, plan.may_widen, plan.needs_fisher),
            *(sampling_for(task, plan), request.fit_tokens, request.fast, request.widens),
        )
        return Store(self.folder / f"embpack-{key}", _RECORDS)


class OwnOutputs:
    """A command that is run again may replace what it wrote itself, if that is unchanged."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, path: Path) -> None:
        private_folder(self._store.folder)
        self._store.put(digest(str(path.resolve())), _stamp(path))

    def __contains__(self, path: Path) -> bool:
        return path.exists() and self._store.get(digest(str(path.resolve()))) == _stamp(path)


def _stamp(path: Path) -> str:
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    return digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def open_work(folder: FilePath | None, *, lasting: bool) -> WorkFolder:
    """By default in the user's cache, or among the temporary files if that cannot be written."""
    from huggingface_hub import constants

    def is_writable(path: Path) -> bool:
        nearest = nearest_existing(path)
        return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)

    if folder is not None:
        if not is_writable(Path(folder)):
            raise AccessError(f"{option('work')} needs a folder that can be written, got {folder}")
        return WorkFolder(Path(folder), lasting=True)
    usual = Path(constants.HF_ASSETS_CACHE, "embpack", "work")
    return WorkFolder(usual if is_writable(usual) else Path(gettempdir()), lasting=lasting)


@cache
def _code_key() -> str:
    """A version number would not tell one checkout from the next."""
    root = Path(embpack.__file__).parent
    files = sorted([*root.rglob("*.py"), *root.rglob("*.txt"), Path(_core.__file__)])
    return digest(files, version("torch"), version("transformers"))


def _model_key(task: Task) -> str:
    model, tokenizer, inner = task.model, task.tokenizer, outermost_models(task.model)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return digest(
        *(_code_key(), dict(chain(model.named_parameters(), model.named_buffers())), repr(model)),
        [(m.config.to_json_string(), str(getattr(m, "generation_config", ""))) for m in inner],
        [own_processor_files(each) for each in inner],
        backend.to_str() if backend else tokenizer and tokenizer.get_vocab(),
        [getattr(tokenizer, name, None) for name in ("chat_template", "special_tokens_map")],
        [getattr(model, name, None) for name in ("prompts", "default_prompt_name")],
    )


def _named(task: Task, calls: Iterable[Call]) -> list[Call]:
    """With their modules' names in place of the modules."""
    names: Any = {module: name for name, module in task.model.named_modules()}
    return [call._replace(module=names[call.module]) for call in calls]


def _placed(task: Task, calls: Iterable[Any]) -> list[Call]:
    device = next(task.model.parameters()).device
    return [c._replace(module=task.model.get_submodule(c.module)).to(device) for c in calls]


def _with_calls(measured: Measurement, change: Any, task: Task) -> Measurement:
    calls = change(task, [sample.call for sample in measured.samples])
    pairs = zip(measured.samples, calls, strict=True)
    return replace(measured, samples=tuple(replace(sample, call=call) for sample, call in pairs))
