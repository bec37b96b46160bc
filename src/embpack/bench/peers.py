"""Other libraries' kernels, on our codes wherever they take them. Absent ones are left out."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from embpack.bench.timer import Contender
from embpack.formats.packing import pack_bits, unpack_bits
from embpack.integrations.torchrec import to_fbgemm
from embpack.tables import PackedTable, TableCollection
from embpack.torch_internals import int4_product

OPTIONAL = ("faiss", "fbgemm_gpu", "onnx", "onnxruntime", "torchao")
HALF_TOLERANCE = 0.02  # for bfloat16, 8-bit activations and rows that were rounded again
_OWN_CODES_TOLERANCE = 0.2


def installed(*modules: str) -> bool:
    return all(find_spec(module) for module in modules)


def rowwise(bits: int, operation: str) -> Any:
    """One of PyTorch's fused rowwise operators."""
    kind = "byte" if bits == 8 else f"{bits}bit"
    return getattr(torch.ops.quantized, f"embedding_bag_{kind}_{operation}")


def fbgemm(collection: TableCollection) -> dict[str, Contender]:
    if not installed("fbgemm_gpu"):
        return {}
    module = to_fbgemm(collection)

    def narrowed(ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return ids.int(), offsets.int()

    return {"FBGEMM": Contender(module, prepare=narrowed, tolerance=HALF_TOLERANCE)}


def faiss_fast_scan(table: PackedTable, k: int) -> dict[str, Contender]:
    """On a table whose scales are all 1. Each four bits of a row are one of faiss's codes."""
    if not installed("faiss"):
        return {}
    import faiss

    fmt = table.format
    nibbles = 2 * fmt.code_bytes
    levels = unpack_bits(torch.arange(16, dtype=torch.uint8)[:, None], fmt.bits, 4 // fmt.bits)
    centroids = (levels - fmt.implied_zero_point).repeat(nibbles, 1)
    plain = faiss.IndexPQ(table.width, nibbles, 4, faiss.METRIC_INNER_PRODUCT)
    faiss.copy_array_to_vector(centroids.flatten().numpy(), plain.pq.centroids)
    plain.is_trained = True
    plain.add_sa_codes(table.data[:, : fmt.code_bytes].contiguous().numpy())
    index = faiss.IndexPQFastScan(plain)
    index.referenced_objects = [plain]
    faiss.omp_set_num_threads(torch.get_num_threads())
    contender = Contender(
        lambda x: index.search(x, k)[0],
        prepare=lambda x: (x.numpy(),),
        tolerance=HALF_TOLERANCE,
        own_threads=True,
    )
    return {"faiss fast scan": contender}


def torch_int4(table: PackedTable) -> dict[str, Contender]:
    """`aten._weight_int4pack_mm`, which decodes (code - 8) * scale + zero."""
    parts, group = table.parts(), table.format.group_width
    terms = torch.stack([parts.scales.T, torch.zeros_like(parts.scales.T)], dim=2)
    terms = terms.bfloat16().contiguous()  # its float32 form is 20 times slower
    contender = Contender(
        int4_product(parts.codes, group, terms),
        prepare=lambda x: (x.bfloat16(),),
        tolerance=HALF_TOLERANCE,
    )
    return {"PyTorch int4": contender}


def torchao(module: nn.Linear | nn.Embedding) -> dict[str, Contender]:
    """torchao's 4-bit weights in groups of 32. It quantizes the module's weight itself."""
    if not installed("torchao"):
        return {}
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    config = IntxWeightOnlyConfig(weight_dtype=vars(torch)["int4"], granularity=PerGroup(32))
    quantize_(module, config, filter_fn=lambda *_: True)
    return {"torchao": Contender(module, tolerance=_OWN_CODES_TOLERANCE)}


def _onnx_node(
    operator: str, inputs: dict[str, Tensor | None], input_type: int, **attributes: Any
) -> Contender:
    """A graph of one of ONNX Runtime's own operators. Its input is the one given as None."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["y"], domain="com.microsoft", **attributes)],
        operator,
        [helper.make_tensor_value_info("x", input_type, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(t.numpy(), name) for name, t in inputs.items() if t is not None],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a run, as by default, but not through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Contender(
        lambda x: session.run(None, {"x": x})[0],
        prepare=lambda x: (x.numpy(),),
        tolerance=HALF_TOLERANCE,
        own_threads=True,
    )


def onnx_matmul(table: PackedTable) -> dict[str, Contender]:
    if not installed("onnx", "onnxruntime"):
        return {}
    from onnx import TensorProto

    parts, fmt = table.parts(), table.format
    codes = pack_bits(parts.codes, fmt.bits).view(table.rows, fmt.groups, -1)
    inputs = {"x": None, "codes": codes, "scales": parts.scales.float()}
    shape = {"K": table.width, "N": table.rows, "bits": fmt.bits, "block_size": fmt.group_width}
    return {
        name: _onnx_node("MatMulNBits", inputs, TensorProto.FLOAT, accuracy_level=level, **shape)
        for name, level in {"ONNX Runtime": 0, "ONNX Runtime, int8": 4}.items()
    }


def onnx_gather(table: PackedTable) -> dict[str, Contender]:
    if not installed("onnx", "onnxruntime"):
        return {}
    from onnx import TensorProto

    parts, fmt = table.parts(), table.format
    zeros = torch.full(parts.scales.shape, int(fmt.implied_zero_point), dtype=torch.uint8)
    inputs = {
        "codes": pack_bits(parts.codes, fmt.bits),
        "x": None,
        "scales": parts.scales.float(),
        "zeros": pack_bits(zeros, fmt.bits),
    }
    shape = {"bits": fmt.bits, "block_size": fmt.group_width}
    return {"ONNX Runtime": _onnx_node("GatherBlockQuantized", inputs, TensorProto.INT64, **shape)}
