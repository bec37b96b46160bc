"""Runs recorded calls side by side, and pauses them all at each Linear that is still to be fitted.

Each call is the model's own forward, run as a coroutine. So any architecture is fitted in one
pass, and only the activations at the present layer are alive.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from embpack.model.intercept import Call, Forward, Intercept, intercepting
from embpack.model.padding import Padding
from embpack.model.weights import WeightFit, showing


class Arrival(NamedTuple):
    """What one call brought to a Linear."""

    x: Tensor
    stream: Tensor | None  # the residual stream that its output will join, if known
    padding: Padding
    call: Call


class Stop(NamedTuple):
    weight: WeightFit
    seen: list[Arrival]  # behind the layers that are already quantized
    exact: list[Arrival]  # in the float model; empty unless it matches `seen` call for call


class _Run(greenlet):
    def __init__(self, call: Call, exact: bool) -> None:
        super().__init__(call.run)
        self.call, self.exact, self.padding = call, exact, Padding(call)
        self.waits_at: WeightFit | None = None
        self.arrival: Any = None
        self.stream: tuple[nn.Module, Tensor] | None = None


def replay(
    weights: Sequence[WeightFit],
    streams: Mapping[nn.Module, nn.Module],
    calls: Sequence[Call],
    *,
    with_exact: bool,
) -> Generator[Stop, None, None]:
    """The caller fits each stop's weight, and the runs go on through the fitted codes.

    Activations are not rounded.
    """
    runs = [_Run(call, exact) for exact in (False, True)[: 1 + with_exact] for call in calls]
    order = {weight: index for index, weight in enumerate(weights)}
    # All the calls pass through one Linear before the next, so each is decoded about once.
    decoded = lru_cache(maxsize=1)(lambda weight, device: weight.dequantized().to(device))
    intercepts = [Intercept(module, _note_stream) for module in set(streams.values())] + [
        Intercept(module, partial(_serve, weight, streams.get(module), decoded))
        for weight in weights
        for module in weight.modules
    ]
    with intercepting(intercepts), ExitStack() as unwinding:
        for run in runs:
            unwinding.callback(run.throw)  # a forward that is still paused
        moving = runs
        while any(weight.awaits_turn for weight in weights):
            for run in moving:
                run.switch()
            waiting = [run.waits_at for run in runs if run.waits_at is not None]
            if not waiting:
                return
            weight = min(waiting, key=order.__getitem__)
            moving = [run for run in runs if run.waits_at is weight]
            yield _stop(weight, moving)


def _note_stream(call: Call, forward: Forward) -> Any:
    run: Any = getcurrent()
    run.stream = call.module, call.input
    return forward(*call.args, **call.kwargs)


def _serve(
    weight: WeightFit,
    stream: nn.Module | None,
    decoded: Callable[[WeightFit, torch.device], Tensor],
    call: Call,
    forward: Forward,
) -> Any:
    run: Any = getcurrent()
    if weight.awaits_turn:
        joins = run.stream is not None and run.stream[0] is stream
        run.arrival = Arrival(call.input, run.stream[1] if joins else None, run.padding, run.call)
        run.waits_at = weight
        run.parent.switch()
        run.waits_at = run.arrival = None
    if run.exact or weight.table is None:
        return forward(*call.args, **call.kwargs)
    shown = weight.table if weight.looked_up else decoded(weight, call.input.device)
    with showing(call.module, shown):
        return forward(*call.args, **call.kwargs)


def _stop(weight: WeightFit, runs: list[_Run]) -> Stop:
    seen = [run.arrival for run in runs if not run.exact]
    exact = [run.arrival for run in runs if run.exact]
    paired = [arrival.x.shape for arrival in seen] == [arrival.x.shape for arrival in exact]
    return Stop(weight, seen or exact, exact if paired else [])
