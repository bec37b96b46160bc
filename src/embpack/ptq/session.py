"""A recipe on the one path: its wrappers stay on the model from `prepare` to `convert`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from embpack.errors import InputError
from embpack.model import Kind, Quantization, Report, Request
from embpack.model.intercept import Call, Forward, entrances
from embpack.model.running import unfused
from embpack.nn.activations import attach
from embpack.nn.recipe_state import RECIPE_ATTRIBUTE, recipe_of
from embpack.ptq.planning import RecipePlanner
from embpack.ptq.wrappers import Mode

SESSION_ATTRIBUTE = "_embpack_session"


class Session(Quantization):
    def __init__(self, kind: Kind, request: Request) -> None:
        model = kind.model
        if recipe_of(model) or any(SESSION_ATTRIBUTE in vars(m) for m in model.modules()):
            state = "converted" if recipe_of(model) else "prepared"
            raise InputError(f"this {type(model).__name__} is {state} already")
        planner = RecipePlanner(kind, request)
        super().__init__(kind, request, planner.plan())
        self.wrappers = planner.wrappers(self.plan)
        self.plan = replace(self.plan, other_bytes=sum(w.range_bytes for w in self.wrappers) + 96)
        for wrapper in self.wrappers:
            wrapper.unpadded = self._unpadded
            if wrapper.weight is not None and "act_in" in wrapper.activations:
                wrapper.weight.act_in = wrapper.activations["act_in"]
        self._entrances = entrances(model, (w.name for w in self.wrappers), self._simulate)
        self._installed: list[Any] = []

    def open(self) -> None:
        """Wrap the modules, and start calibrating."""
        self.kind.record_source()  # fine-tuning may follow
        if self.request.in_float32:  # bfloat16 has fewer significant bits than 16-bit activations
            self.model.float()
        self._installed = [*self.wrappers, *self._entrances, *self.calibration.intercepts]
        for intercept in self._installed:
            intercept.install()
        vars(self.model)[SESSION_ATTRIBUTE] = self
        self._switch("calibrating")

    def close(self) -> None:
        while self._installed:
            self._installed.pop().remove()
        vars(self.model).pop(SESSION_ATTRIBUTE, None)

    def run(self) -> Report:
        self.open()
        try:
            self.calibrate()
            return self.convert()
        finally:
            self.close()

    def _unpadded(self, x: Tensor) -> Tensor:
        return self.calibration.padding.drop(x)

    def _simulate(self, call: Call, forward: Forward) -> Any:
        """Code above a module may read its weight and never call it."""
        with ExitStack() as stack:
            if quantized := [wrapper for wrapper in self.wrappers if wrapper.mode == "quantized"]:
                stack.enter_context(unfused())
            for wrapper in quantized:
                stack.enter_context(wrapper.simulated_weight())
            return forward(*call.args, **call.kwargs)

    def _switch(self, mode: Mode) -> None:
        self.calibration.is_on = mode == "calibrating"
        for wrapper in self.wrappers:
            wrapper.mode = mode

    @contextmanager
    def _in_mode(self, mode: Mode) -> Iterator[None]:
        before = self.wrappers[0].mode
        self._switch(mode)
        try:
            yield
        finally:
            self._switch(before)

    @property
    def calibrates_layers(self) -> bool:
        ranged = any(each.is_static for w in self.wrappers for each in w.activations.values())
        return ranged or self.budget is not None or any(w.wants_inputs for w in self.weights)

    def calibrate(self) -> None:
        with self._in_mode("pass_through"):
            super().calibrate()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._in_mode("calibrating"):
            yield

    def set_mode(self, mode: Mode) -> None:
        if mode == "quantized":
            self._require_calibration()
            with self._in_mode("pass_through"):
                self.fit()
            for wrapper in self.wrappers:
                wrapper.freeze_ranges()
        self._switch(mode)

    def _require_calibration(self) -> None:
        waiting = [wrapper for wrapper in self.wrappers if wrapper.lacks_calibration]
        if waiting and not any(wrapper.tokens for wrapper in self.wrappers):
            raise InputError(
                "the model is not calibrated: after prepare, run sample inputs through it "
                "in calibrating mode, and only then quantize or convert it"
            )
        if waiting:
            names = ", ".join(wrapper.name for wrapper in waiting[:5])
            warnings.warn(
                f"calibration never called {len(waiting)} modules ({names}"
                f"{', ...' * (len(waiting) > 5)}): their weights are rounded without it, "
                "and their activations stay float",
                stacklevel=4,
            )

    def convert(self) -> Report:
        if any(wrapper.mode != "quantized" for wrapper in self.wrappers):
            self.set_mode("quantized")
        return self.swap()

    def _finish(self, report: Report) -> Report:
        self.close()
        recipe = self.request.recipe.name
        for entrance in self._entrances:  # a part of the model may be saved on its own
            vars(entrance.module)[RECIPE_ATTRIBUTE] = recipe
        for wrapper in self.wrappers:
            for place, quantizer in wrapper.quantizers.items():
                attach(wrapper.module, place, quantizer.train(wrapper.module.training))
        self.kind.adopt_tables()  # layers beside these quantizers keep their precision
        activations = sum(len(wrapper.quantizers) for wrapper in self.wrappers)
        return replace(report, recipe=recipe, activations=activations)
