"""The state of a prepared model, from `prepare` to `convert`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from embpack.errors import InputError
from embpack.integrations.adopting import adopt_tables
from embpack.model.structure import Call, structure_of
from embpack.nn.activations import attach
from embpack.nn.recipe_state import RECIPE_ATTRIBUTE
from embpack.nn.swap import swap_tables
from embpack.ptq.fitting import Fitter, Progress, awaits_inputs
from embpack.ptq.folding import Folder
from embpack.ptq.patch import ForwardPatch
from embpack.ptq.recording import Recorder
from embpack.ptq.wrappers import Mode, Wrapper


class _Entrance(ForwardPatch):
    """On each module above a wrapper, so that the outermost call is seen however it is made."""

    def __init__(self, module: nn.Module, session: "Session") -> None:
        super().__init__(module)
        self.session = session

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.session.is_running:
            return self.__wrapped__(*args, **kwargs)
        with self.session.outermost(Call(self.module, args, kwargs)):
            return self.__wrapped__(*args, **kwargs)


class Session:
    def __init__(
        self, model: nn.Module, recipe: str, wrappers: list[Wrapper], recorder: Recorder
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.wrappers = wrappers
        self.skipped: dict[str, str] = {}
        self.is_running = False
        self._recorder = recorder
        self._structure = structure_of(model)
        by_module = {wrapper.module: wrapper for wrapper in wrappers}
        self._folder = Folder(self._structure.folds, by_module)
        above = {name[:at] for name in (w.name for w in wrappers) for at in _dots(name)} | {""}
        entrances = [_Entrance(model.get_submodule(name), self) for name in above]
        self._patches: list[ForwardPatch] = [*wrappers, *entrances]
        for patch in self._patches:
            patch.install()

    @contextmanager
    def outermost(self, call: Call) -> Iterator[None]:
        """Records the call for the fit; or shows simulated weights to code that reads them."""
        learning = [w for w in self.wrappers if w.mode == "calibrating" and awaits_inputs(w)]
        before = [wrapper.tokens for wrapper in learning]
        with ExitStack() as stack:
            stack.enter_context(self._running(any(w.mode != "pass_through" for w in self.wrappers)))
            for wrapper in self.wrappers:
                if wrapper.mode == "quantized":
                    stack.enter_context(wrapper.simulated_weight())
            if learning:
                self._recorder.begin(call)
            yield
        if learning:
            self._recorder.count(max(w.tokens - n for w, n in zip(learning, before, strict=True)))

    @contextmanager
    def _running(self, watched: bool) -> Iterator[None]:
        """torch's fused transformer layers would not call their Linears."""
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(fused and not watched)
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            torch.backends.mha.set_fastpath_enabled(fused)

    def set_mode(self, mode: Mode, progress: Progress | None = None) -> None:
        if mode == "quantized":
            self._require_calibration()
            self._fit(progress)
        for wrapper in self.wrappers:
            if mode == "quantized":
                wrapper.freeze_ranges()
            wrapper.mode = mode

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

    def _fit(self, progress: Progress | None) -> None:
        if all(wrapper.weight.is_fitted for wrapper in self.wrappers if wrapper.weight):
            return
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with self._running(True), torch.inference_mode(False), torch.no_grad():
                fitter = Fitter(self.model, self.wrappers, self._folder, progress)
                fitter.fit_all(self._recorder.calls(), self._structure.streams)
        finally:
            for module in training:
                module.training = True
        self._recorder.clear()

    def convert(self, progress: Progress | None) -> None:
        if any(wrapper.mode != "quantized" for wrapper in self.wrappers):
            self.set_mode("quantized", progress)
        weights = {wrapper.weight for wrapper in self.wrappers if wrapper.weight}
        tables = {weight: weight.current_table().to(weight.matrix.dtype) for weight in weights}
        swap_tables(self.model, {w.name: tables[w.weight] for w in self.wrappers if w.weight})
        adopt_tables(self.model)
        for patch in reversed(self._patches):
            patch.remove()
            if isinstance(patch, _Entrance):  # a part of the model may be saved on its own
                vars(patch.module)[RECIPE_ATTRIBUTE] = self.recipe
        self._folder.apply()
        for wrapper in self.wrappers:
            for place, quantizer in wrapper.quantizers.items():
                attach(wrapper.module, place, quantizer.train(wrapper.module.training))


def _dots(name: str) -> list[int]:
    return [at for at, character in enumerate(name) if character == "."]
