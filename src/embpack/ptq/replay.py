"""Runs recorded calls side by side, and pauses them all at each Linear that is still to be fitted.

Each call is the model's own forward, run as a coroutine. So any architecture is fitted in one
pass, and only the activations at the present layer are alive.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from embpack.model.structure import Call
from embpack.nn.activations import first_input
from embpack.ptq.recording import copy_call
from embpack.ptq.wrappers import Wrapper


class Arrival(NamedTuple):
    """What one call brought to a Linear."""

    x: Tensor
    stream: Tensor | None  # the residual stream that its output will join, if known


class Stop(NamedTuple):
    wrapper: Wrapper
    seen: list[Arrival]  # behind the layers that are already quantized
    exact: list[Arrival]  # in the float model; empty unless it matches `seen` call for call


class _Run(greenlet):
    def __init__(self, call: Call, exact: bool) -> None:
        module, args, kwargs = copy_call(call) or call
        super().__init__(lambda: module(*args, **kwargs))
        self.exact = exact
        self.waits_at: Wrapper | None = None
        self.arrival: Any = None
        self.stream: tuple[nn.Module, Tensor] | None = None


def _note_stream(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    run: Any = getcurrent()
    run.stream = module, first_input(args, kwargs)


class Replay:
    """`wanted` says whether a wrapper still needs its inputs. Activations are not rounded."""

    def __init__(
        self,
        wrappers: Sequence[Wrapper],
        streams: Mapping[nn.Module, nn.Module],
        wanted: Callable[[Wrapper], bool],
    ) -> None:
        self._wrappers = wrappers
        self._streams = streams
        self._wanted = wanted

    def stops(self, calls: Sequence[Call], *, with_exact: bool) -> Iterator[Stop]:
        """The caller fits each stop's wrapper, and the runs go on through the fitted codes."""
        kinds = (False, True) if with_exact else (False,)
        runs = [_Run(call, exact) for exact in kinds for call in calls]
        order = {wrapper: index for index, wrapper in enumerate(self._wrappers)}
        with self._detours(runs):
            moving = runs
            while any(map(self._wanted, self._wrappers)):
                for run in moving:
                    run.switch()
                waiting = [run.waits_at for run in runs if run.waits_at is not None]
                if not waiting:
                    return
                wrapper = min(waiting, key=order.__getitem__)
                moving = [run for run in runs if run.waits_at is wrapper]
                yield _stop(wrapper, moving)

    @contextmanager
    def _detours(self, runs: list[_Run]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for module in set(self._streams.values()):
                stack.enter_context(
                    module.register_forward_pre_hook(_note_stream, with_kwargs=True)
                )
            for wrapper in self._wrappers:
                wrapper.detour = self._serve
                stack.callback(setattr, wrapper, "detour", None)
            for run in runs:
                stack.callback(run.throw)  # unwinds a forward that is still paused
            yield

    def _serve(self, wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        run: Any = getcurrent()
        if self._wanted(wrapper):
            joins = run.stream is not None and run.stream[0] is self._streams.get(wrapper.module)
            run.arrival = Arrival(first_input(args, kwargs), run.stream[1] if joins else None)
            run.waits_at = wrapper
            run.parent.switch()
            run.waits_at = run.arrival = None
        if run.exact:
            return wrapper.__wrapped__(*args, **kwargs)
        return wrapper.simulate(args, kwargs, {})


def _stop(wrapper: Wrapper, runs: list[_Run]) -> Stop:
    seen = [run.arrival for run in runs if not run.exact]
    exact = [run.arrival for run in runs if run.exact]
    paired = [arrival.x.shape for arrival in seen] == [arrival.x.shape for arrival in exact]
    return Stop(wrapper, seen or exact, exact if paired else [])
