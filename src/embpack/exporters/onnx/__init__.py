"""ONNX Runtime: one file, or a folder in the hub's layout for the stock loaders."""

from embpack.exporters.onnx.checking import check
from embpack.exporters.onnx.loading import loading_lines
from embpack.exporters.onnx.writer import overhead, refusal, write

__all__ = ["check", "loading_lines", "overhead", "refusal", "write"]
