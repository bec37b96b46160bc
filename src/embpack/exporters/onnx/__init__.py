"""ONNX Runtime: tables as `GatherBlockQuantized` and `MatMulNBits`."""

from embpack.exporters.onnx.writer import write

__all__ = ["write"]
