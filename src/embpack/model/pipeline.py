"""The steps of quantizing one model, in order."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from embpack import progress
from embpack.errors import InputError, option
from embpack.model.budget.spending import Budget
from embpack.model.calibration import Calibration
from embpack.model.fitting import Fitter
from embpack.model.intercept import Call, intercepting
from embpack.model.kind import Kind, Sampling
from embpack.model.placing import BorrowedProducts, in_float32, on_device
from embpack.model.planning import Plan
from embpack.model.report import Report, SizeEntry, model_bytes
from embpack.model.request import Request
from embpack.model.running import running
from embpack.nn.swap import swap_tables
from embpack.tables import Table
from embpack.torch_internals import has_native_bfloat16, own_parameters

FOR_TABLES = Sampling(count=160, length=80)
FOR_SMALL_TABLES = Sampling(count=64, length=32)  # a small vocabulary has little to estimate
# Just under the tokens that the fit replays. Every prompt of a chat model begins with its template.
FOR_LAYERS = Sampling(count=96, length=168, chat_share=1 / 4)
FOR_FAST = Sampling(count=32, length=24, chat_share=1 / 8)
_SMALL_ROWS = 8192

_REPORTS: WeakKeyDictionary[nn.Module, Report] = WeakKeyDictionary()


class Attempt(NamedTuple):
    """One fit of several, among which a search chooses."""

    weights: list[dict[str, Any]]
    fitter: Fitter
    limit: int


class Quantization:
    """Carries out a plan. Nothing in the model changes before `swap`, which is all or nothing."""

    def __init__(self, kind: Kind, request: Request, plan: Plan) -> None:
        self.kind, self.model, self.request, self.plan = kind, kind.model, request, plan
        self.weights = plan.weights
        self.calibration = Calibration(kind, self.weights, request)
        self._fitter = Fitter(kind, self.weights)
        self.budget: Budget | None = None

    def run(self) -> Report:
        self.calibrate()
        self.fit()
        return self.swap()

    @property
    def calibrates_layers(self) -> bool:
        return self.budget is not None or any(weight.in_turn for weight in self.weights)

    def calibrate(self) -> None:
        """Run the user's data and the model's own samples through it. Each counts for half."""
        has_data = self.request.calibration is not None
        if not (self.calibrates_layers or any(w.wants_calibration for w in self.weights)):
            if has_data:
                progress.note(
                    f"{option('calibration')} has no effect: it serves adaptive tables and heads"
                )
            return
        with (
            torch.inference_mode(False),
            self._placed(widened=True),
            running(self.model),
            self.kind.undisturbed(),
        ):
            if has_data:  # first, so that bad data is refused before the long part
                self._run_given()
            if self.calibrates_layers:
                sampling = FOR_FAST if self.request.fast else FOR_LAYERS
                self._run_samples(replace(sampling, count=sampling.count // (1 + has_data)))
            else:
                self._watch_sampling()

    @contextmanager
    def _placed(self, *, widened: bool) -> Iterator[None]:
        """The model as it is to run: in float32 if that was asked for, and on the device."""
        request = self.request
        layers = [own_parameters(w.modules[0])["weight"] for w in self.weights if not w.looked_up]
        with ExitStack() as stack:
            if widened and (request.in_float32 or request.size is not None):
                stack.enter_context(in_float32(self.model))
            if widened and request.size is not None and has_native_bfloat16():
                stack.enter_context(BorrowedProducts(rough=True))
            if request.device is not None:
                stack.enter_context(on_device(self.model, request.device, layers))
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.calibration.is_on = True
        try:
            with intercepting(self.calibration.intercepts):
                yield
        finally:
            self.calibration.is_on = False

    def _run_given(self) -> None:
        progress.note("Calibrating on the given data")
        calls, ids = self.kind.given(self.request.calibration, self.request.settings.seed)
        tokens = self.kind.token_tables()
        counted = [w for w in self.weights if ids is not None and any(map(tokens.get, w.modules))]
        if self.calibrates_layers or not counted or any(w.multiplied for w in self.weights):
            self._watch(calls)
        for weight in self.weights:
            if ids is not None and weight in counted:
                rows = weight.shape[0]
                weight.usage.counted = torch.bincount(ids, minlength=rows)[:rows]
            weight.set_aside_as_given()

    def _watch(self, calls: Iterable[Call]) -> None:
        with self.watching():
            for call in (call.to(self.request.device) for call in calls):
                if self.budget is None:
                    call.run()
                else:
                    self.budget.weigh(call, self.calibration.recorder.latest)

    def _run_samples(self, sampling: Sampling) -> None:
        calls = self.kind.sample(replace(sampling, seed=self.request.settings.seed))
        if not calls and self.request.calibration is None:
            raise InputError(
                f"{type(self.model).__name__} cannot make its own calibration data: in Python, "
                "pass its inputs as calibration=, or run them between prepare and convert"
            )
        self._watch(progress.track("Calibrating", calls))

    def _watch_sampling(self) -> None:
        """Tables learn all that they need while the samples are drawn."""
        is_small = max(weight.shape[0] for weight in self.weights) < _SMALL_ROWS
        sampling = FOR_SMALL_TABLES if is_small else FOR_TABLES
        progress.note("Calibrating")
        with self.watching():
            self.kind.sample(replace(sampling, seed=self.request.settings.seed))
        for weight in self.weights:
            weight.usage.lookup_share = 0.0  # the ids were only drawn from the predictions

    def fit(self) -> None:
        with self.kind.undisturbed(), torch.inference_mode(False), torch.no_grad():
            if self.budget is not None:
                self.budget.allot()
            calls = [] if self.request.fast else self.calibration.recorder.calls()
            with self._placed(widened=bool(calls)):
                self._fitter.fit_all(calls)
        for weight in self.weights:
            weight.move_home()

    def try_fit(self) -> Attempt:
        """Fit afresh, with the weights' settings or the budget's limit as they are now."""
        for weight in self.weights:
            weight.forget_fit()
        self._fitter = Fitter(self.kind, self.weights)
        self.fit()
        states = [dict(vars(weight)) for weight in self.weights]
        return Attempt(states, self._fitter, self.budget.limit if self.budget else 0)

    def resume(self, attempt: Attempt) -> None:
        self._fitter = attempt.fitter
        for weight, state in zip(self.weights, attempt.weights, strict=True):
            vars(weight).update(state)
        if self.budget is not None:
            self.budget.limit = attempt.limit

    def fill(self, copy: nn.Module, dtype: torch.dtype) -> None:
        """Make a float copy of the model what the model itself would be after `swap`."""
        swap_tables(copy, {name: table.to(dtype) for name, table in self.tables().items()})
        self._fitter.folding.apply(
            {m: copy.get_submodule(n) for n, m in self.model.named_modules()}
        )

    def tables(self) -> dict[str, Table]:
        """The fitted tables, by the name of each module."""
        fitted = {weight: weight.current_table() for weight in self.weights}
        return {name: table for weight, table in fitted.items() for name in weight.names}

    @torch.inference_mode(False)  # or no gradient would pass a folded norm later
    def swap(self) -> Report:
        entries = tuple(weight.entry() for weight in self.weights)
        self.kind.record_source()
        size = self.budget.entry() if self.budget else None
        swap_tables(self.model, self.tables())
        self._fitter.folding.apply()
        self.kind.adopt_tables()
        self.calibration.recorder.clear()
        report = Report(
            tables=entries,
            size=size,
            skipped=self.plan.skipped,
            bytes_before=self.plan.model_bytes,
            bytes_after=model_bytes(self.model),
            layers=tuple(weight.names[0] for weight in self.weights if not weight.is_table),
        )
        _REPORTS[self.model] = report = self._finish(report)
        return report

    def _finish(self, report: Report) -> Report:
        """Whatever else follows the swap."""
        return report


def size_of(model: nn.Module) -> SizeEntry | None:
    """The size that this very object was quantized to, if any."""
    return _REPORTS[model].size if model in _REPORTS else None


def report_of(model: nn.Module) -> Report:
    """The report of the `convert` or `quantize_model` that this very object went through."""
    if model not in _REPORTS:
        raise InputError(
            f"this {type(model).__name__} has no report: it was loaded, copied or never quantized"
        )
    return _REPORTS[model]
