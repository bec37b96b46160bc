"""What a kind may tell the fit of an architecture. It works without."""

from dataclasses import dataclass, field

from torch import Tensor, nn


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
