"""The `act_in` and `act_out` observers: from calibrated ranges to activation quantizers."""

from torch import Tensor

from embpack.nn.activations import (
    ActivationQuantizer,
    ChannelQuantizer,
    DynamicQuantizer,
    StaticQuantizer,
    grid_for,
)
from embpack.ptq.observers import OBSERVERS, Observer
from embpack.ptq.specs import Spec


class ActivationObserver:
    """One activation's spec, and what calibration saw of it."""

    def __init__(self, spec: Spec) -> None:
        spec.require("granularity", "tensor", "channel", "token")
        spec.require("observer", *OBSERVERS, Observer)
        self.spec = spec
        self.is_static = spec.granularity != "token"
        self.reset()

    def reset(self) -> None:
        self.observer = self.spec.new_observer()

    @property
    def is_ready(self) -> bool:
        return not self.is_static or self.observer.has_observed

    def observe(self, x: Tensor) -> None:
        if self.is_static:
            self.observer.observe(x)

    def quantizer(self, divisors: Tensor | None = None) -> ActivationQuantizer:
        """For the activation as observed, or with each channel over its divisor."""
        (low, high), symmetric = self.spec.codes, bool(self.spec.symmetric)
        if not self.is_static:
            return DynamicQuantizer(low=low, high=high, symmetric=symmetric)
        least, most = self.observer.channel_range()
        if divisors is not None:
            least, most = least / divisors.to(least), most / divisors.to(most)
        if self.spec.granularity == "tensor":
            scale, zero = grid_for(least.min(), most.max(), low, high, symmetric)
            return StaticQuantizer(scale=float(scale), zero_point=int(zero), low=low, high=high)
        scales, zeros = grid_for(least, most, low, high, symmetric)
        return ChannelQuantizer(
            scales=scales.tolist(), zero_points=zeros.long().tolist(), low=low, high=high
        )
