"""The one path through a model: find, plan, calibrate, fit, swap, report."""

from embpack.model.kind import Kind
from embpack.model.pipeline import Quantization
from embpack.model.report import Report, model_bytes
from embpack.model.request import Request

__all__ = ["Kind", "Quantization", "Report", "Request", "model_bytes"]
