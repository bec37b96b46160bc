"""The verbs that work on whole models and on files."""

from embpack.api.files import load, save
from embpack.api.models import dequantize, quantize_model

__all__ = ["dequantize", "load", "quantize_model", "save"]
