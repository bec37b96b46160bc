"""Qualcomm's HTP, through ONNX Runtime: a QDQ graph of fixed shapes, and its context binary."""

from embpack.exporters.qnn.writer import write

__all__ = ["write"]
