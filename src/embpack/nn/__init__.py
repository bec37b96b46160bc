"""Modules that run on tables. Each is still an instance of the torch module that it stands for."""

from embpack.nn.base import QuantizedModule
from embpack.nn.conversion import float_matrix, module_kind, pack_module
from embpack.nn.modules import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear
from embpack.nn.weight import PackedWeight

__all__ = [
    "PackedWeight",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "QuantizedLinear",
    "QuantizedModule",
    "float_matrix",
    "module_kind",
    "pack_module",
]
