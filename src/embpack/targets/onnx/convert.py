"""From a graph of PyTorch modules to an ONNX model, through PyTorch's own ONNX exporter.

While it is traced, each use of a table is one stand-in node. `Forms` then chooses its operators.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.extras import require
from embpack.tables import PackedTable
from embpack.targets.base import ExportJob
from embpack.targets.lowering import GraphTable, LoweredTable, inline_quantizers, lower
from embpack.targets.onnx import fusing, tables
from embpack.targets.onnx.nodes import Nodes, finish, store_halves
from embpack.targets.onnx.recurrence import runtime_linear_attention, use_standard_scans
from embpack.targets.onnx.rounding import Rounding, address
from embpack.targets.onnx.tables import FORMATS, StoredBlocks
from embpack.targets.onnx.truncation import close_cut_texts
from embpack.tasks.recurrent import replace_linear_attention
from embpack.tasks.tracing import Graph, capture, graph_module, quiet
from embpack.torch_internals import sizes_kept_free

_DOMAIN = "embpack"

OPSET = 21
MOST_FOLDED_VALUES = 256

# The oldest ONNX Runtime that runs a graph rightly. `make loaders` runs each release named here.
OLDEST = "1.20"
# By operator, and by its bits where it has any.
_SINCE = {
    ("GroupQueryAttention", None): "1.22",  # takes a mask
    ("MatMulNBits", 8): "1.23",  # 1.22 lacks some of its kernels on a CPU with AVX2 alone
    ("MatMulNBits", 2): "1.26",
    ("LinearAttention", None): "1.26",
    ("GatherBlockQuantized", 8): "1.23",
    ("GatherBlockQuantized", 4): "1.23",
    ("GatherBlockQuantized", 2): "1.27",
}

# transformers.js sizes an empty cache by the name `batch_size`.
_HUB_SIZES = {
    "batch": "batch_size",
    "tokens": "sequence_length",
    "past_tokens": "past_sequence_length",
    "all_tokens": "total_sequence_length",
}


class StandIn(LoweredTable):
    """Number `index` of a graph's packed tables and tiers."""

    def __init__(self, index: int, table: PackedTable, use: GraphTable):
        super().__init__()
        self.index, self.table, self.use = index, table, use

    def _node(self, name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::{name}",
            [x],
            {"index": self.index},
            dtype=torch.float32,
            shape=shape,
            version=1,
        )

    def lookup(self, ids: Tensor) -> Tensor:
        return self._node("Lookup", ids, (ids.shape[0], self.table.width))

    def linear(self, x: Tensor) -> Tensor:
        return self._node("Product", x, (*x.shape[:-1], self.table.rows))


@dataclass(frozen=True, kw_only=True)
class Forms:
    portable: bool  # only the standard's operators
    fast: bool  # the runtime may round a product's input to 8 bits
    roundings: Mapping[int, Rounding]  # by each table's address

    def _rounding(self, use: GraphTable) -> Rounding:
        return self.roundings.get(address(use.table), Rounding())

    def _lookup(self, table: StoredBlocks, ids: Any) -> Any:
        # The standard one loads in every release.
        is_standard = self.portable or self.fast
        return (tables.standard_lookup if is_standard else tables.runtime_lookup)(table, ids)

    def _product(self, table: StoredBlocks, x: Any, rounding: Rounding) -> Any:
        op, smoothing = table.nodes, rounding.smoothing
        if smoothing is not None:
            x = op("Mul", x, tables.smoothing_factors(op, smoothing))

        def product(x: Any) -> Any:
            if rounding.is_integer:
                return tables.integer_product(table, x, smoothing=smoothing)
            if self.portable:
                return tables.standard_product(table, x)
            level = tables.INT8_ACTIVATIONS * self.fast
            return tables.block_product(table, x, accuracy_level=level)

        if rounding.is_wide:
            return tables.in_two_parts(table, x, rounding.wide_block(table.table), product)
        return product(x)

    def _join_products(self, nodes: Nodes, stand_ins: list[StandIn]) -> None:
        """Tables of one format that multiply one input, as q, k and v do, become one table."""
        groups = defaultdict(list)
        for node in (node for node in nodes.graph if node.domain == _DOMAIN):
            one = stand_ins[node.attributes.get_int("index")]
            rounding = self._rounding(one.use)
            if node.op_type == "Product" and len(one.use.nodes) == 1 and not rounding.is_integer:
                groups[node.inputs[0], one.table.format, rounding.is_wide].append((node, one))
        for (x, fmt, is_wide), members in groups.items():
            if len(members) > 1:
                products, joined = zip(*members, strict=True)
                table = PackedTable(torch.cat([one.table.data for one in joined]), fmt)
                stored = StoredBlocks(nodes, f"table_{joined[0].index}", table, multiplied=True)
                whole = self._product(stored, x, Rounding(is_wide=is_wide))
                rows = [one.table.rows for one in joined]
                parts = nodes.outputs(len(rows), "Split", whole, rows, axis=-1)
                for product, part in zip(products, parts, strict=True):
                    nodes.replace(product.outputs[0], part)
                nodes.graph.remove(products, safe=True)

    def replace(self, nodes: Nodes, stand_ins: list[StandIn]) -> None:
        """Put operators in the place of every stand-in's nodes."""
        if self.fast:
            self._join_products(nodes, stand_ins)
        stored = [
            StoredBlocks(
                nodes,
                f"table_{one.index}",
                one.table,
                multiplied=one.use.multiplied and not self._rounding(one.use).is_integer,
            )
            for one in stand_ins
        ]
        for node in [node for node in nodes.graph if node.domain == _DOMAIN]:
            index, (x,) = node.attributes.get_int("index"), node.inputs
            if node.op_type == "Lookup":
                new = self._lookup(stored[index], x)
            else:
                new = self._product(stored[index], x, self._rounding(stand_ins[index].use))
            nodes.replace(node.outputs[0], new)


def _keep_tables_as_stored(node: Any) -> bool | None:
    """Forbid folding that would store a table's tensor wider, or twice. None leaves it open."""
    names = (value.name or "" for value in node.inputs if value is not None)
    return False if any(name.startswith("table_") for name in names) else None


def trace(graph: Graph) -> tuple[Any, list[StandIn]]:
    """An `onnx_ir.Model`, and the stand-ins whose nodes it has in the place of tables."""
    optimizer = require("onnxscript.optimizer", "onnx")
    stand_ins: list[StandIn] = []

    def stand_in(table: PackedTable, use: GraphTable) -> StandIn:
        stand_ins.append(StandIn(len(stand_ins), table, use))
        return stand_ins[-1]

    captured = graph_module(capture(graph.module, graph.inputs, graph.shapes))
    lowered = lower(captured, FORMATS, stand_in)
    inline_quantizers(lowered)
    replace_linear_attention(lowered, runtime_linear_attention)
    with quiet(), sizes_kept_free():
        try:
            converted: Any = torch.onnx.export(
                capture(lowered, graph.inputs, graph.shapes),
                input_names=graph.input_names,
                output_names=graph.output_names,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(f"PyTorch cannot convert this model to ONNX: {cause}") from error
        try:
            optimizer.optimize_ir(
                converted.model,
                output_size_limit=MOST_FOLDED_VALUES,
                should_fold=_keep_tables_as_stored,
            )
        except RuntimeError as error:  # whose text only lists onnxscript's passes
            raise InputError("onnxscript's optimizer fails on this model's graph") from error
    # Stack traces would put the user's paths into the file, and megabytes with them.
    require("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(converted.model)
    return converted.model, stand_ins


def oldest_runtime(graph: Any) -> str:
    uses = {(node.op_type, node.attributes.get_int("bits")) for node in graph}
    return max([OLDEST, *(_SINCE.get(use, OLDEST) for use in uses)])


def _name_sizes(converted: Any, graph: Graph, names: dict[str, str]) -> None:
    for node in converted:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None  # the runtime infers them, under the new names
    for value in (*converted.inputs, *converted.outputs) if graph.axes else ():
        sizes: Any = zip_longest(graph.axes[value.name], value.shape)
        value.shape = type(value.shape)([names.get(name, name) or size for name, size in sizes])


def convert_graph(graph: Graph, job: ExportJob, forms: Forms) -> tuple[Any, list[StandIn]]:
    """An `onnx_ir.Model`, and the packed tables that it reads."""
    if fuses_attention(job):
        from embpack.targets.onnx.attention import with_fused_attention  # it imports transformers

        graph = with_fused_attention(graph, job.model)
    model, stand_ins = trace(graph)
    nodes = Nodes(model.graph)
    if job.folder:
        close_cut_texts(nodes, job)
        store_halves(nodes)
        fusing.fuse_rotations(nodes)
        fusing.drop_round_trips(nodes)
        fusing.divide_by_norms(nodes)
        fusing.keep_norms_apart(nodes)
    if job.portable:
        use_standard_scans(nodes)
    forms.replace(nodes, stand_ins)
    finish(model)
    _name_sizes(model.graph, graph, _HUB_SIZES if job.folder else {})
    model.metadata_props["oldest_onnxruntime"] = oldest_runtime(model.graph)
    return model, stand_ins


def fuses_attention(job: ExportJob) -> bool:
    return job.folder and job.is_causal and not job.portable
