"""Fits a plan's weights, without touching the model: tables, then the Linears as they run."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from embpack import progress
from embpack.errors import naming
from embpack.model.drift import LayerInputs, Rows
from embpack.model.folding import Folding
from embpack.model.heldout import HeldOut
from embpack.model.intercept import Call
from embpack.model.kind import Kind
from embpack.model.replay import Arrival, Stop, replay
from embpack.model.running import running
from embpack.model.weights import WeightFit

FITTING = "Fitting"

# From this width on, a weight's error is too small to be worth undoing in later layers.
_NEGLIGIBLE_BITS = 8


def _inputs(arrivals: list[Arrival]) -> list[Tensor]:
    return [arrival.padding.drop(arrival.x) for arrival in arrivals]


def _token_weights(stop: Stop) -> Tensor | None:
    """How much each input matters, if a backward pass has said so."""
    known = [stop.weight.token_weights.get(id(arrival.call)) for arrival in stop.seen]
    weights = [entry[1] for entry in known if entry is not None]
    counts = [x.shape[:-1].numel() for x in _inputs(stop.seen)]
    return torch.cat(weights) if list(map(len, weights)) == counts else None


def _stream(stop: Stop) -> tuple[Rows, Rows] | None:
    """The residual stream that the output will join, as seen and exact."""
    exact, seen = (
        [each.padding.drop(each.stream) for each in arrivals if each.stream is not None]
        for arrivals in (stop.exact, stop.seen)
    )
    return (Rows(seen), Rows(exact)) if len(exact) == len(stop.seen) else None


class Fitter:
    """An interrupted fit goes on where it stopped."""

    def __init__(self, kind: Kind, weights: Sequence[WeightFit]) -> None:
        self._kind, self._weights = kind, weights
        self._structure = kind.structure()
        self.folding = Folding(self._structure.folds, weights)
        self._sources: list[Tensor] = []
        self._inputs: LayerInputs | None = None

    def fit_all(self, calls: Sequence[Call]) -> None:
        # A tied table goes before the body, which then learns to undo its error as an input.
        for weight in self._weights:
            if not weight.in_turn:
                self._fit_alone(weight)
        if calls:
            self._fit_in_turns(calls)
        for weight in self._weights:  # those that no recorded call reached
            self._fit_alone(weight)

    def _fit_in_turns(self, calls: Sequence[Call]) -> None:
        narrow = any((weight.settings.bits or 0) < _NEGLIGIBLE_BITS for weight in self._weights)
        stops = replay(self._weights, self._structure.streams, calls, with_exact=narrow)
        try:
            with running(self._kind.model), closing(stops):
                for stop in stops:
                    self._fit_in_turn(stop)
        finally:
            self._sources, self._inputs = [], None

    def _fit_alone(self, weight: WeightFit) -> None:
        if not weight.is_fitted:
            if weight.is_table:
                progress.note(f"Fitting {weight.name} ({weight.shape[0]:,} x {weight.shape[1]:,})")
            with naming(weight.name):
                self._fit(weight, None, None, weight.holder.held_out())

    def _fit_in_turn(self, stop: Stop) -> None:
        weight, seen, _ = stop
        if seen[0].x.shape[-1] != weight.shape[1] or not any(map(Tensor.numel, _inputs(seen))):
            return self._fit_alone(weight)
        with naming(weight.name), torch.autocast(weight.matrix.device.type, enabled=False):
            inputs, stream = self._inputs_of(stop), _stream(stop)
            goal = inputs.corrected(weight.matrix, stream)
            self._fit(weight, inputs.moment.to(goal.device), goal, inputs.held_out(stream))

    def _inputs_of(self, stop: Stop) -> LayerInputs:
        """The last Linear's, if it was given the very same tensors."""
        sources = [arrival.x for arrival in stop.seen]
        if self._inputs is None or list(map(id, sources)) != list(map(id, self._sources)):
            self._inputs, self._sources = None, sources  # frees the old before building the new
            self._inputs = LayerInputs(
                Rows(_inputs(stop.seen)), Rows(_inputs(stop.exact)), _token_weights(stop)
            )
        return self._inputs

    def _fit(
        self, weight: WeightFit, moment: Tensor | None, goal: Tensor | None, held: HeldOut | None
    ) -> None:
        prior = None if weight.encoder else self._kind.with_prior  # its rows have their widths
        statistics = weight.statistics(prior, moment)
        if (moment := statistics.moment) is not None:
            moment = moment.to(weight.matrix.device)
            self.folding.balance(weight, moment)
            if (scales := weight.column_scales) is not None:
                moment = (moment / scales).div_(scales[:, None])
        weight.fit(replace(statistics, moment=moment), goal, held)
        done = sum(weight.is_fitted for weight in self._weights)
        progress.advance(FITTING, done, len(self._weights))
