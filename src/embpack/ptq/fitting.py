"""Fits every weight of a calibrated model: tables first, then the Linears in the order they run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from embpack.model.structure import PRIORS, Call
from embpack.ptq.drift import LayerInputs, as_rows
from embpack.ptq.folding import Folder
from embpack.ptq.replay import Replay, Stop
from embpack.ptq.weights import WeightObserver
from embpack.ptq.wrappers import Wrapper

Progress = Callable[[int, int], None]  # weights fitted, of how many

# From this width on, a weight's error is too small to be worth undoing in later layers.
_NEGLIGIBLE_BITS = 8


def awaits_inputs(wrapper: Wrapper) -> bool:
    """Whether it is a body Linear that is still to be fitted to what it multiplies."""
    weight = wrapper.weight
    return bool(weight and weight.wants_inputs and not (weight.is_fitted or weight.looked_up))


@contextmanager
def _naming(wrapper: Wrapper) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise type(error)(f"cannot quantize {wrapper.name or 'the module'}: {error}") from None


def _stream_drift(stop: Stop) -> Tensor | None:
    exact = [arrival.stream for arrival in stop.exact if arrival.stream is not None]
    seen = [arrival.stream for arrival in stop.seen if arrival.stream is not None]
    return as_rows(exact).sub_(as_rows(seen)) if len(exact) == len(stop.seen) else None


class Fitter:
    def __init__(
        self,
        model: nn.Module,
        wrappers: Sequence[Wrapper],
        folder: Folder,
        progress: Progress | None,
    ) -> None:
        self._model = model
        self._wrappers = wrappers
        self._folder = folder
        self._progress = progress
        self._weights = {wrapper.weight for wrapper in wrappers if wrapper.weight}
        self._sources: list[Tensor] = []
        self._inputs: LayerInputs | None = None

    def fit_all(self, calls: Sequence[Call], streams: dict[nn.Module, nn.Module]) -> None:
        # A tied table goes before the body, which then learns to undo its error as an input.
        for wrapper in self._wrappers:
            if not awaits_inputs(wrapper):
                self._fit_alone(wrapper)
        narrow = any(weight.spec.bits < _NEGLIGIBLE_BITS for weight in self._weights)
        replay = Replay(self._wrappers, streams, awaits_inputs)
        with closing(replay.stops(calls, with_exact=narrow)) as stops:  # type: ignore[type-var]
            for stop in stops:
                self._fit_in_turn(stop)
        for wrapper in self._wrappers:  # those that no recorded call reached
            self._fit_alone(wrapper)

    def _fit_alone(self, wrapper: Wrapper) -> None:
        if wrapper.weight is not None and not wrapper.weight.is_fitted:
            with _naming(wrapper):
                self._fit(wrapper, wrapper.weight, None, None)

    def _fit_in_turn(self, stop: Stop) -> None:
        wrapper, seen, _ = stop
        weight = wrapper.weight
        if weight is None or seen[0].x.shape[-1] != weight.matrix.shape[1]:
            return self._fit_alone(wrapper)
        if not any(arrival.x.numel() for arrival in seen):
            return self._fit_alone(wrapper)
        with _naming(wrapper), torch.autocast(weight.matrix.device.type, enabled=False):
            inputs = self._inputs_of(stop)
            goal = inputs.corrected(weight.matrix, _stream_drift(stop))
            self._fit(wrapper, weight, inputs.moment, goal)

    def _inputs_of(self, stop: Stop) -> LayerInputs:
        """The last Linear's, if it was given the very same tensors."""
        sources = [arrival.x for arrival in stop.seen]
        if self._inputs is None or list(map(id, sources)) != list(map(id, self._sources)):
            self._inputs, self._sources = None, sources  # frees the old before building the new
            self._inputs = LayerInputs(sources, [arrival.x for arrival in stop.exact])
        return self._inputs

    def _fit(
        self, wrapper: Wrapper, weight: WeightObserver, moment: Tensor | None, goal: Tensor | None
    ) -> None:
        statistics = weight.statistics()
        if weight.settings.wants_adaptive:
            for prior in PRIORS:
                statistics = prior(self._model, wrapper.module, statistics)
        if (moment := statistics.moment if moment is None else moment) is not None:
            self._folder.balance(wrapper.module, moment)
            if (scales := weight.column_scales) is not None:
                moment = moment / scales / scales[:, None]
        weight.fit(replace(statistics, moment=moment), goal)
        if self._progress is not None:
            self._progress(sum(weight.is_fitted for weight in self._weights), len(self._weights))
