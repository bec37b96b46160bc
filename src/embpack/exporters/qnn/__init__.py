"""Qualcomm's HTP, through ONNX Runtime: a QDQ graph of fixed shapes, and its context binary."""

from embpack.exporters.onnx import overhead
from embpack.exporters.qnn.checking import check
from embpack.exporters.qnn.writer import loading_lines, refusal, write

__all__ = ["check", "loading_lines", "overhead", "refusal", "write"]
