"""ONNX Runtime: tables as `GatherBlockQuantized` and `MatMulNBits`."""

from embpack.exporters.onnx.checking import check
from embpack.exporters.onnx.writer import loading_lines, overhead, refusal, write

__all__ = ["check", "loading_lines", "overhead", "refusal", "write"]
