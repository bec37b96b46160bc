"""The vocabulary of an acc graph: its files, its targets and its literals."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from embpack.torch_internals import schema_of

GRAPH_FILE, WEIGHTS_FILE = "graph.json", "weights.safetensors"
VERSION_KEY, VERSION = "embpack_acc_version", 1

ROWWISE = {
    8: torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
    4: torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
}
BAG_TARGETS = {bits: f"acc_ops.{op.__name__}" for bits, op in ROWWISE.items()}
FUSED_DTYPES = {bits: f"acc.uint{bits}fused" for bits in ROWWISE}

_ATEN = """
    _local_scalar_dense _log_softmax _native_batch_norm_legit_no_training _softmax _to_copy abs add
    addmm alias amax amin any arange argmax argmin bitwise_and bitwise_not bitwise_or bmm cat ceil
    clamp clone constant_pad_nd convolution cos cumsum diagonal div elu embedding embedding_bag eq
    erf exp expand flip floor full full_like gather ge gelu gt hardtanh index index_put
    index_select isinf isnan layer_norm le leaky_relu linear log log1p logical_and logical_not
    logical_or lt max maximum mean min minimum mm mul native_layer_norm ne neg permute pow prod
    reciprocal relu remainder repeat round rsqrt scalar_tensor scatter scatter_add select
    select_scatter sigmoid sign sin slice slice_scatter sort split_with_sizes sqrt squeeze sub sum
    sym_numel sym_size tanh topk tril tril_indices triu triu_indices unsqueeze var view where
"""
_PYTHON = (
    *(operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv),
    *(operator.mod, operator.neg, operator.truediv, torch.sym_max, torch.sym_min),
)


def _rowwise_bag(bits: int, /, **keywords: Any) -> Tensor:
    """PyTorch's kernels take only contiguous tensors."""
    dense = {k: v.contiguous() if isinstance(v, Tensor) else v for k, v in keywords.items()}
    return ROWWISE[bits](**dense)


def _aten_targets() -> dict[str, Callable[..., Any]]:
    packets = (getattr(torch.ops.aten, name) for name in _ATEN.split())
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return {str(op): op for op in overloads if not schema_of(op).is_mutable}


# All that a file can call.
TARGETS: dict[str, Callable[..., Any]] = {
    **{name: partial(_rowwise_bag, bits) for bits, name in BAG_TARGETS.items()},
    **{f"{function.__module__.lstrip('_')}.{function.__name__}": function for function in _PYTHON},
    **_aten_targets(),
}

# Arguments that JSON has no value for are written as their text.
LITERALS = {
    str(value): value
    for value in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.strided, torch.contiguous_format, torch.preserve_format, torch.device("cpu")),
        *(math.inf, -math.inf, math.nan),
    )
}


def describe(tensor: Tensor, dtype: str | None = None) -> dict[str, Any]:
    return {
        "dtype": dtype or str(tensor.dtype),
        "shape": str(list(tensor.shape)),
        "stride": str(list(tensor.stride())),
        "requires_grad": str(tensor.requires_grad),
        "is_quantized": False,  # this marks PyTorch's quantized types, which fused rows are not
    }
