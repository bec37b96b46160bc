"""What `ship` does with a fitted model: exports it, measures it, and holds it to a limit."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, filterfalse
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from embpack import targets
from embpack.api.export import export_with_record
from embpack.errors import Error, GoalMissedError, InputError, PathTakenError, option
from embpack.evaluation.flow import Baseline
from embpack.evaluation.gates import Gates, Verdict, ruined
from embpack.evaluation.run import describe
from embpack.formats.packed import GGML_GRIDS
from embpack.nn.swap import packed_tables
from embpack.pipeline.report import Report
from embpack.pipeline.request import Goal
from embpack.progress import Listener, listening, note
from embpack.quantizers.settings import MOST_BUDGET
from embpack.sizes import in_words
from embpack.storage import Destination
from embpack.tasks.base import Task
from embpack.tasks.encoder import no_tokenizer
from embpack.tasks.runners import Runner, compared_by, searches

Quality = dict[str, dict[str, Any]]

# Bits a weight to add to the advice. A ruined model's figures level off, and understate its error.
_MARGIN, _RUINED_MARGIN = 0.25, 1.0


@dataclass(frozen=True)
class Delivery:
    """Where an export goes, and `export`'s keywords for it."""

    to: Destination
    target: str
    options: dict[str, Any]
    check: bool
    command: str

    @property
    def path(self) -> Path:
        return self.to.path

    def refuse_model(self, task: Task) -> None:
        """While it is still float."""
        folder = targets.exporter_of(self.target).writes_folder(self.path)
        asked = {"task": self.options["task"], "folder": folder, "tokenizer": task.tokenizer}
        asked["into"] = self.options["into"]
        if refusal := targets.refusal_of(task.model, self.target, check=self.check, **asked):
            raise InputError(refusal)

    @contextmanager
    def trial(self, tokenizer: Any, model: nn.Module) -> Iterator[Runner | None]:
        """A search's candidate in its runtime; None if that cannot be had."""
        with TemporaryDirectory() as folder, listening(Listener()):
            path, runner = Path(folder, self.path.absolute().name), None
            options: Any = self.options | {"target": self.target, "check": False}
            with suppress(Error):  # the real export will say why
                targets.run_export(model, None, path, tokenizer=tokenizer, **options)
                runner = targets.open_exported(path, tokenizer).runner
            yield runner

    def export(
        self, task: Task, reference: Baseline, limit: "Limit"
    ) -> tuple[targets.Exported, Quality, bool]:
        """The export, its figures, and whether they are its own and not the PyTorch model's.

        It is measured and judged before it takes its place, so a bad one replaces nothing.
        """
        quality, in_runtime = Quality(), False

        def measure(draft: Path) -> dict[str, str]:
            nonlocal quality, in_runtime
            in_runtime = bool(quality := self._measure(draft, task, reference))
            limit.enforce(quality := quality or compare(task, reference))
            where = "" if in_runtime else ", in PyTorch"
            rows = (describe(name, quality[name]) for name in quality if name != "prompt")
            return {key + where: text for each in rows for key, text in each if key}

        note(f"Exporting to {self.path}")
        options = self.options | {"target": self.target, "check": self.check}
        options |= {"force": self.to.force, "inputs": self.to.inputs, "command": self.command}
        exported = export_with_record(
            task.model, None, self.path, tokenizer=task.tokenizer, measure=measure, **options
        )
        return exported, quality, in_runtime

    def _measure(self, draft: Path, task: Task, reference: Baseline) -> Quality:
        if not self.check:
            return {}
        note("Comparing the export with the float model")
        sample = targets.exporter_of(self.target).recorded
        try:
            return reference.summarize(draft, task.tokenizer, sample=sample)
        except Error as error:
            note(f"Not measured in its runtime: {error}".replace(str(draft), str(self.path)))
            return {}


@contextmanager
def keeping_the_fit(
    task: Task, path: Path, *, saved: Path | None = None, delivery: Delivery | None = None
) -> Iterator[None]:
    """If writing `path` fails, the quantized model is saved beside it, unless it is `saved`."""
    try:
        yield
    except BaseException as error:
        with suppress(Error, OSError):  # the first error is the one to tell
            kept = f"The fit is kept in {(saved := saved or _save_beside(task, path))}"
            if delivery:
                again = ["embpack", "export", saved, "--target", delivery.target, "-o", path]
                if into := delivery.options["into"]:
                    again += ["--into", into, "--all-tensors"]
                kept += f". To export it: {shlex.join(map(str, again))}"
            note(kept)
            error.add_note(kept)
        raise


def _save_beside(task: Task, path: Path) -> Path:
    places = (Path(f"{path.resolve()}.fit{n or ''}") for n in count())
    while True:
        with suppress(PathTakenError):  # by another run, just now
            task.save(place := next(filterfalse(lexists, places)), task.tokenizer)
            return place


def compare(task: Task, reference: Baseline) -> Quality:
    """In PyTorch. A model that has no figures is no failure."""
    if task.tokenizer is None:
        note(f"Not compared with the float model: it has no tokenizer (see {option('tokenizer')})")
        return {}
    note("Comparing with the float model")
    # PyTorch decodes llama.cpp's types anew for each token, so a sample of text takes many minutes.
    grids = {getattr(table.format, "grid", None) for table in packed_tables(task.model).values()}
    try:
        return reference.summarize(task.model, task.tokenizer, sample=grids.isdisjoint(GGML_GRIDS))
    except (Error, ValueError) as error:
        note(f"Not compared with the float model: {error}")
        return {}


def refuse_unsearchable(task: Task) -> None:
    if task.tokenizer is None:
        raise no_tokenizer()
    if not searches(task.runner()):
        raise InputError(
            f"{option('text')} is for an encoder that gives one vector a text, which a "
            f"{type(task.model).__name__} does not: eval measures any model on your text"
        )


def refuse_unmeasurable(task: Task, goal: Goal) -> None:
    """A limit on a figure that this model does not have would always pass."""
    if task.tokenizer is None:
        raise no_tokenizer()
    methods = compared_by(task.runner())
    if Gates(**vars(goal)).methods(methods)[0] not in methods:
        other = option("min_cosine" if goal.max_kl else "max_kl")
        raise InputError(f"a {type(task.model).__name__} has no {goal.figure}: use {other}")


@dataclass(frozen=True)
class Limit:
    """The quality that a result must have: the user's `goal`, or else not to be ruined."""

    goal: Goal | None
    report: Report
    is_confirmed: bool  # a search has held the result to the goal, on more text than a summary has

    def enforce(self, quality: Quality) -> None:
        if self.is_confirmed:
            return
        if self.goal is None:
            missed = ruined(quality)
        elif quality:
            missed = [each for each in Gates(**vars(self.goal)).judge(quality) if not each.passed]
        else:
            raise GoalMissedError(f"the result could not be measured, so {self.goal} may not hold")
        for verdict in missed[:1]:
            found = f"its {verdict.figure} against the float model is {verdict.value:.3g}"
            problem = f"the result misses {self.goal}" if self.goal else "the result is ruined"
            looser = (
                ""
                if self.goal or verdict.gate == "min_sqnr"
                else f", or allow it with {option(verdict.gate)}"
            )
            advice = self._advice(verdict) + looser
            if "vocabulary" in quality:
                advice += (
                    f". Trimming counts too, and costs less with a larger {option('trim_keep')}"
                )
            raise GoalMissedError(f"{problem}: {found}. {advice}")

    def _advice(self, verdict: Verdict) -> str:
        """Each further bit a weight leaves a quarter of the squared error."""
        report, size = self.report, self.report.size
        if report.activations and report.recipe not in ("16a4w", "16a8w"):
            return f"Try wider activations, with {option('recipe', '16a8w')}"
        if size is None and report.recipe:
            wider = "16a8w" if report.activations else "w8"
            return f"Try wider weights, with {option('recipe', wider)}"
        if size is None:
            return f"Try {option('bits', 8)}"
        if size.bits_per_weight >= MOST_BUDGET or not math.isfinite(verdict.excess):
            return f"No size would do; leave the layers that suffer float with {option('skip')}"
        more = math.log(verdict.excess, 4) + (_MARGIN if self.goal else _RUINED_MARGIN)
        nbytes = int(size.used * (1 + more / size.bits_per_weight))
        return f"{option('size', in_words(nbytes, up=True))} should do"
