"""Target `acc`: a graph as JSON, with fused rowwise bags, and its tensors as safetensors."""

from embpack.exporters.acc.reader import load
from embpack.exporters.acc.writer import write

__all__ = ["load", "write"]
