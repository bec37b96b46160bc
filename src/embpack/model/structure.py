"""Where integrations tell the fit what they know of an architecture. It works without them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from embpack.quantizers import Statistics


@dataclass(frozen=True, eq=False)
class Fold:
    """Dividing `producer`'s output channels and multiplying the `consumers`' weight columns by the
    same scales leaves the model's function as it is.

    The producer is a Linear, or a norm that ends by applying its `weight` and any `bias`.
    """

    producer: nn.Module
    consumers: tuple[nn.Module, ...]
    channels: Tensor | None = None  # the producer's channel for each column, unless one to one

    def for_columns(self, per_channel: Tensor) -> Tensor:
        return per_channel if self.channels is None else per_channel[self.channels]


@dataclass(frozen=True)
class Structure:
    folds: list[Fold] = field(default_factory=list)
    # For a Linear whose output is added to a residual stream: a module whose input is that stream.
    streams: dict[nn.Module, nn.Module] = field(default_factory=dict)


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Given one module, such as a decoder layer, a describer that knows it returns its structure.
DESCRIBERS: list[Callable[[nn.Module], Structure | None]] = []

# Given a call and the one recorded before it, a rewriter returns an equivalent call that needs no
# outside state, such as a cache, and whether that call takes the earlier one's place.
REWRITERS: list[Callable[[Call, Call | None], tuple[Call, bool]]] = []

# Given a model and an adaptive table's module, a prior adds to what calibration saw of its rows.
PRIORS: list[Callable[[nn.Module, nn.Module, Statistics], Statistics]] = []


def structure_of(model: nn.Module) -> Structure:
    whole = Structure()
    for module in model.modules():
        for part in filter(None, (describe(module) for describe in DESCRIBERS)):
            whole.folds.extend(part.folds)
            whole.streams.update(part.streams)
    return whole
