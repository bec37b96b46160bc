"""Watches a model run: learns how its weights are used, and keeps some calls to run again."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from embpack.model.intercept import Call, Forward, Intercept, entrances
from embpack.model.kind import Kind
from embpack.model.padding import Padding
from embpack.model.recording import Recorder
from embpack.model.request import Request
from embpack.model.running import unfused
from embpack.model.usage import predicted_shares
from embpack.model.weights import WeightFit
from embpack.nn import module_kind


class Calibration:
    """Sees whatever the model is given while its `intercepts` are installed and it `is_on`."""

    def __init__(self, kind: Kind, weights: Sequence[WeightFit], request: Request) -> None:
        self.is_on = False
        self.padding = Padding()  # of the call in hand
        self.recorder = Recorder(request.fit_tokens, request.settings.seed, kind.without_state)
        self._weights = [weight for weight in weights if weight.wants_calibration]
        self._tokens: Counter[WeightFit] = Counter()
        self.intercepts = [
            Intercept(module, partial(self._see_module, weight))
            for weight in self._weights
            for module in weight.modules
        ]
        names = [name for name, module in kind.model.named_modules() if module_kind(module)]
        self.intercepts += entrances(kind.model, names, self._see_outermost)

    def _see_outermost(self, call: Call, forward: Forward) -> Any:
        if not self.is_on:
            return forward(*call.args, **call.kwargs)
        recording = any(weight.awaits_turn for weight in self._weights)
        if recording:
            self.recorder.begin(call)
        self.padding, self._tokens = Padding(call), Counter()
        try:
            with unfused():
                output = forward(*call.args, **call.kwargs)
            self._see_output(output)
        finally:
            self.padding = Padding()
        if recording:
            self.recorder.count(max(self._tokens.values(), default=0))
        return output

    def _see_module(self, weight: WeightFit, call: Call, forward: Forward) -> Any:
        output, x = forward(*call.args, **call.kwargs), call.input
        if not self.is_on or weight.is_fitted or not isinstance(x, Tensor):
            return output
        if module_kind(call.module) != "linear":
            if not x.is_floating_point():
                weight.usage.add_ids(self.padding.drop(x))
        elif weight.wants_inputs and x.shape[-1] == weight.shape[1]:
            rows = self.padding.drop(x).reshape(-1, x.shape[-1])
            weight.usage.add_inputs(rows if weight.in_turn else weight.holder.without_held(rows))
            if weight.in_turn:
                self._tokens[weight] += x.shape[:-1].numel()
        return output

    def _see_output(self, output: Any) -> None:
        """Logits are what has that name, or a plain output as wide as a head has rows."""
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() < 2 or not logits.is_floating_point():
            return
        # Gemma 3n's per-layer table leaves out the last few ids, which are for images and sound.
        classes = logits.shape[-1]
        least = classes if logits is output else 0.99 * classes
        alike = [w for w in self._weights if least <= w.shape[0] <= classes and w.is_table]
        tables = [w for w in alike if w.settings.wants_adaptive and not w.is_fitted]
        if tables and (logits is not output or any(weight.multiplied for weight in alike)):
            shares = predicted_shares(self.padding.drop(logits))
            for weight in tables:
                weight.usage.add_predicted(shares[: weight.shape[0]])
