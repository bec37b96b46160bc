"""Inputs that a fit is not shown, on which it must then do better than plain rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

_STRIDE, _RUN = 16, 16  # of every so many runs of neighbouring inputs, one is held out
_ENOUGH = 256
_MOST_ROWS = 128  # of the weight, on which a fit is judged


def held_rows(count: int) -> Tensor:
    """Which of so many inputs are held out. They are spread evenly, so that no topic is lost."""
    run = min(max(count // _STRIDE**2, 1), _RUN)
    return torch.arange(count) // run % _STRIDE == _STRIDE - 1


class HeldOut(NamedTuple):
    """Held-out inputs, as the quantized layers before this one gave them."""

    seen: Tensor
    drift: Tensor | None = None  # what the float model's inputs have beyond `seen`
    stream_drift: Tensor | None = None  # the same for the stream that the output will join

    def judged_rows(self, ids: Tensor) -> Tensor:
        return ids[:: len(ids) // _MOST_ROWS | 1]  # odd, to reach all of a head's rows

    def error(self, span: Tensor, exact: Tensor, fitted: Tensor) -> float:
        """How far the outputs `span` are from the float model's, given both sets of those rows."""
        exact, fitted = exact.to(self.seen), fitted.to(self.seen)
        errors = self.seen @ (fitted - exact).T
        if self.drift is not None:
            errors -= self.drift @ exact.T
        if self.stream_drift is not None:
            errors -= self.stream_drift[:, span]
        return float(errors.cpu().double().square().sum())


class Holder:
    """Takes a few inputs out of a stream of them, for a table that keeps only their Hessian."""

    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._passed = 0

    def without_held(self, x: Tensor) -> Tensor:
        """The other rows of `[inputs, width]`."""
        if sum(map(len, self._rows)) >= _ENOUGH:
            return x
        held = (torch.arange(len(x), device=x.device) + self._passed) % 31 == 30
        self._passed += len(x)
        self._rows.append(x[held].detach().to("cpu", torch.float32))
        return x[~held]

    def held_out(self) -> Tensor | None:
        return torch.cat(self._rows) if any(map(len, self._rows)) else None
