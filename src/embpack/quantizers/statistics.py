"""What calibration learns about how a table is used."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Statistics:
    moment: Tensor | None = None  # float64 [width, width]: the mean of x x^T over a head's inputs
    importance: Tensor | None = None  # [rows]: how often each row is used
