"""Quantizers pick a table's bytes."""

from embpack.quantizers.api import fit, quantize
from embpack.quantizers.settings import Settings
from embpack.quantizers.statistics import Statistics

__all__ = ["Settings", "Statistics", "fit", "quantize"]
