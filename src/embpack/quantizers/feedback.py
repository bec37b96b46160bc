"""The calibrated quantizer for packed tables."""

from torch import Tensor

from embpack.formats import Format
from embpack.quantizers.ranges import encode_rows
from embpack.quantizers.statistics import Statistics


def encode_calibrated(
    weight: Tensor, fmt: Format, statistics: Statistics, *, signed_scales: bool = True
) -> Tensor:
    return encode_rows(weight, fmt, signed_scales=signed_scales)
