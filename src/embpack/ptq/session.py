"""The pipeline, paused: from `prepare` to `convert`, the user's own calls calibrate the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.nn.swap import recipe_of
from embpack.pipeline.allocate import Allocation, allocate
from embpack.pipeline.apply import activation_quantizers, apply
from embpack.pipeline.fit import FITTING, Fit, fit
from embpack.pipeline.measure import Measurement, Meter
from embpack.pipeline.plan import Plan
from embpack.progress import Counts, listening
from embpack.ptq.simulation import WeightObserver
from embpack.ptq.wrappers import MODES, Mode, Wrapper, wrapper_for
from embpack.tasks.base import Task
from embpack.tasks.calls import Call, Forward, entrances
from embpack.tasks.running import unfused

M = TypeVar("M", bound=nn.Module)
Progress = Callable[[int, int], None]  # weights fitted, of how many

SESSION_ATTRIBUTE = "_embpack_session"


class Session:
    """It wraps the plan's modules, and starts calibrating."""

    def __init__(self, task: Task, plan: Plan) -> None:
        self._task, self._plan, model = task, plan, task.model
        self._observers = {weight: WeightObserver(weight) for weight in plan.weights}
        by_module = {m: each for weight, each in self._observers.items() for m in weight.modules}
        self.wrappers = [
            wrapper_for(type(module))(name, module, by_module.get(module), specs)
            for name, specs in plan.activations.items()
            for module in [model.get_submodule(name)]
        ]
        self.meter, self._fit = Meter(task, plan), Fit()
        self._settled: tuple[Allocation, Measurement] | None = None
        task.record_source()  # fine-tuning may follow
        simulating = entrances(model, plan.activations, self._simulate)
        self._installed = [*self.wrappers, *simulating, *self.meter.intercepts]
        for intercept in self._installed:
            intercept.install()
        vars(model)[SESSION_ATTRIBUTE] = self
        self._switch("calibrating")

    def close(self) -> None:
        while self._installed:
            self._installed.pop().remove()
        del vars(self._task.model)[SESSION_ATTRIBUTE]

    def set_mode(self, mode: Mode) -> None:
        if mode == "quantized":
            self._require_calibration()
            before = self.wrappers[0].mode
            self._switch("pass_through")
            try:
                measured = self._finish_fit()
            finally:
                self._switch(before)
            quantizers = activation_quantizers(self._plan, self._fit, measured)
            for wrapper in self.wrappers:
                wrapper.quantizers = quantizers[wrapper.name]
        self._switch(mode)

    def convert(self) -> None:
        if any(wrapper.mode != "quantized" for wrapper in self.wrappers):
            self.set_mode("quantized")
        trained = {weight.name: each.current_table() for weight, each in self._observers.items()}
        apply(self._task, self._plan, replace(self._fit, tables=trained), self._finish_fit())
        self.close()

    def _finish_fit(self) -> Measurement:
        """An interrupted fit goes on. Returns the measurement, with the ranges as they are now."""
        if self._settled is None:
            measured = self.meter.result()
            self._settled = allocate(self._plan, measured), measured
            self.meter.watches_weights = False
        if not all(each.is_fitted for each in self._observers.values()):
            self._fit = fit(
                self._task, self._plan, *self._settled, start=self._fit, checkpoint=self._keep
            )
            for weight, observer in self._observers.items():
                observer.track(self._fit.tables[weight.name], self._fit.scales_of(weight))
        return replace(self._settled[1], ranges=self.meter.ranges())

    def _keep(self, part: Fit) -> Fit:
        self._fit |= part
        return part

    def _simulate(self, call: Call, forward: Forward) -> Any:
        """Code above a module may read its weight and never call it."""
        with ExitStack() as stack:
            if quantized := [wrapper for wrapper in self.wrappers if wrapper.mode == "quantized"]:
                stack.enter_context(unfused())
            for wrapper in quantized:
                stack.enter_context(wrapper.simulated_weight())
            return forward(*call.args, **call.kwargs)

    def _switch(self, mode: Mode) -> None:
        self.meter.is_on = mode == "calibrating"
        for wrapper in self.wrappers:
            wrapper.mode = mode

    def _require_calibration(self) -> None:
        if self.meter.uncalibrated() and not self.meter.has_run:
            raise InputError(
                "the model is not calibrated: after prepare, run sample inputs through it "
                "in calibrating mode, and only then quantize or convert it"
            )
        self.meter.warn_of_uncalibrated()


def refuse_if_begun(model: nn.Module) -> None:
    """A model takes one recipe."""
    if recipe_of(model) or any(SESSION_ATTRIBUTE in vars(m) for m in model.modules()):
        state = "converted" if recipe_of(model) else "prepared"
        raise InputError(f"this {type(model).__name__} is {state} already")


def session_of(model: nn.Module) -> Session:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a prepared model, got {type(model).__name__}")
    if SESSION_ATTRIBUTE not in vars(model):
        done = "is converted already" if recipe_of(model) else "is not prepared: call prepare first"
        raise InputError(f"this {type(model).__name__} {done}")
    return vars(model)[SESSION_ATTRIBUTE]


def _counting(progress: Progress | None) -> AbstractContextManager[None]:
    def count(task: str, done: int, total: int) -> None:
        if progress and task == FITTING:
            progress(done, total)

    return listening(progress and Counts(count))


def wrappers_of(model: nn.Module) -> dict[str, Wrapper]:
    """A prepared model's wrappers by module name; empty for any other model."""
    found = session_of(model).wrappers if SESSION_ATTRIBUTE in vars(model) else []
    return {wrapper.name: wrapper for wrapper in found}


def set_mode(model: nn.Module, mode: Mode, *, progress: Progress | None = None) -> None:
    """Put every wrapper in "pass_through", "calibrating" or "quantized" mode.

    The codes are fitted on first entering "quantized". `progress` is then called with how many
    weights are fitted, and of how many.
    """
    if mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    with _counting(progress):
        session_of(model).set_mode(mode)


def recalibrate(model: nn.Module) -> None:
    """Forget the activation ranges and calibrate again. Weights keep statistics and codes."""
    set_mode(model, "calibrating")
    session_of(model).meter.reset_ranges()


def convert(model: M, *, progress: Progress | None = None) -> M:
    """Replace a calibrated model's simulation by quantized modules, in place.

    Returns the model; `ptq.report_of(model)` then says what was done.
    """
    with _counting(progress):
        session_of(model).convert()
    return model
