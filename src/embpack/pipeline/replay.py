"""Runs recorded calls side by side, and pauses them all at each Linear that is still to be fitted.

Each call is the model's own forward, run as a coroutine. So any architecture is fitted in one
pass, and only the activations at the present layer are alive.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from embpack.integrations.transformers.blocks import Stream
from embpack.pipeline.recording import Sample
from embpack.pipeline.weights import PlannedWeight, showing
from embpack.tables import Table
from embpack.tasks.calls import Call, Forward, Intercept, Padding, intercepting


class Arrival(NamedTuple):
    """What one call brought to a Linear."""

    x: Tensor
    stream: Tensor | None  # the residual stream that its output will join, in that output's units
    padding: Padding
    sample: Sample


class Stop(NamedTuple):
    """The calls that wait at one Linear."""

    weight: PlannedWeight
    seen: list[Arrival]  # behind the layers that are already quantized
    exact: list[Arrival]  # in the float model; empty unless it matches `seen` call for call


class Fitted(Protocol):
    """The fit so far, which grows between the stops."""

    def is_pending(self, weight: PlannedWeight) -> bool:
        """Whether the runs are to pause at it."""

    def stand_in(self, weight: PlannedWeight, x: Any) -> Table | Tensor | None:
        """What takes the float weight's place for this input, once it is fitted."""


class _Run(greenlet):
    def __init__(self, sample: Sample, exact: bool, device: torch.device | None) -> None:
        call = sample.call.to(device)
        super().__init__(call.run)
        self.sample, self.exact, self.padding = sample, exact, Padding(call)
        self.waits_at: PlannedWeight | None = None
        self.arrival: Any = None
        self.stream: tuple[nn.Module, Tensor] | None = None


def replay(
    weights: Sequence[PlannedWeight],
    streams: Mapping[nn.Module, Stream],
    samples: Sequence[Sample],
    fitted: Fitted,
    *,
    device: torch.device | None,
    with_exact: bool,
) -> Generator[Stop, None, None]:
    """The caller fits each stop's weight, and the runs go on through the fitted codes.

    Activations are not rounded.
    """
    runs = [_Run(s, exact, device) for exact in (False, True)[: 1 + with_exact] for s in samples]
    order = {weight: index for index, weight in enumerate(weights)}
    noted = {stream.module for stream in streams.values()}
    intercepts = [Intercept(module, _note_stream) for module in noted] + [
        Intercept(module, partial(_serve, weight, streams.get(module), fitted))
        for weight in weights
        for module in weight.modules
    ]
    with intercepting(intercepts), ExitStack() as unwinding:
        for run in runs:
            unwinding.callback(run.throw)  # a forward that is still paused
        moving = runs
        while any(map(fitted.is_pending, weights)):
            for run in moving:
                run.switch()
            waiting = [run.waits_at for run in runs if run.waits_at is not None]
            if not waiting:
                return
            # The runs pass a fitted weight together too, so that it is decoded only once.
            weight = min(waiting, key=lambda each: (fitted.is_pending(each), order[each]))
            moving = [run for run in runs if run.waits_at is weight]
            if fitted.is_pending(weight):
                yield _stop(weight, moving)


def _note_stream(call: Call, forward: Forward) -> Any:
    run: Any = getcurrent()
    run.stream = call.module, call.input
    return forward(*call.args, **call.kwargs)


def _serve(
    weight: PlannedWeight,
    stream: Stream | None,
    fitted: Fitted,
    call: Call,
    forward: Forward,
) -> Any:
    run: Any = getcurrent()
    if weight.is_sequential:
        joined = None
        if stream and run.stream and run.stream[0] is stream.module:
            joined = run.stream[1] if stream.factor == 1 else run.stream[1] * stream.factor
        run.arrival = Arrival(call.input, joined, run.padding, run.sample)
        run.waits_at = weight
        run.parent.switch()
        run.waits_at = run.arrival = None
    if run.exact or (shown := fitted.stand_in(weight, call.input)) is None:
        return forward(*call.args, **call.kwargs)
    with showing(call.module, shown):
        return forward(*call.args, **call.kwargs)


def _stop(weight: PlannedWeight, runs: list[_Run]) -> Stop:
    seen = [run.arrival for run in runs if not run.exact]
    exact = [run.arrival for run in runs if run.exact]
    paired = [arrival.x.shape for arrival in seen] == [arrival.x.shape for arrival in exact]
    return Stop(weight, seen or exact, exact if paired else [])
