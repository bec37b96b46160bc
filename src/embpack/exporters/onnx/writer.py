"""From a job to an ONNX file, through PyTorch's own ONNX exporter."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from embpack.errors import InputError
from embpack.exporters.activations import inline_quantizers
from embpack.exporters.capture import capture, graph_module
from embpack.exporters.files import graph_file
from embpack.exporters.graph import find_tables, require_tables
from embpack.exporters.graphs import Graph, graphs_of
from embpack.exporters.job import ExportJob
from embpack.exporters.lowering import lower
from embpack.exporters.onnx.operators import OnnxTable
from embpack.exporters.onnx.saving import save
from embpack.exporters.quiet import quiet
from embpack.exporters.sizes import graph_bytes
from embpack.exporters.wrappers import state_refusal, token_limit
from embpack.extras import require

OPSET = 21
MOST_FOLDED_VALUES = 256


def _keep_tables_as_stored(node: Any) -> bool | None:
    """Forbid folding that would store a table's tensor wider, or twice. None leaves it open."""
    names = (value.name or "" for value in node.inputs if value is not None)
    return False if any(name.startswith("table_") for name in names) else None


def _name_sizes(converted: Any, graph: Graph) -> None:
    for value in (*converted.inputs, *converted.outputs) if graph.axes else ():
        sizes = zip_longest(graph.axes[value.name], value.shape)
        value.shape = type(value.shape)([name or size for name, size in sizes])


def _tidy(model: Any, graph: Graph) -> None:
    require("onnxscript.optimizer", "onnx").optimize_ir(
        model, output_size_limit=MOST_FOLDED_VALUES, should_fold=_keep_tables_as_stored
    )
    # Stack traces would put the user's paths into the file, and megabytes with them.
    require("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(model)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # the runtime infers them, under the sizes' new names
    _name_sizes(model.graph, graph)


def convert(graph: Graph, job: ExportJob) -> Any:
    """An `onnx_ir.Model`."""
    inputs, shapes = graph.inputs, graph.shapes
    captured = graph_module(capture(graph.module, inputs, shapes))
    require_tables(find_tables(captured, "onnx"))
    lowered = lower(
        captured, "onnx", lambda table, use: OnnxTable(table, multiplied=use.multiplied)
    )
    inline_quantizers(lowered)
    with quiet():
        try:
            converted = torch.onnx.export(
                capture(lowered, inputs, shapes),
                input_names=graph.input_names,
                output_names=graph.output_names,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(f"PyTorch cannot convert this model to ONNX: {cause}") from error
        _tidy(converted.model, graph)  # type: ignore[union-attr]
    return converted.model  # type: ignore[union-attr]


def refusal(job: ExportJob) -> str | None:
    return state_refusal(job.model) if job.kind == "causal" else None


def overhead(job: ExportJob) -> int:
    return graph_bytes(job, per_layer=8_000)


def loading_lines(job: ExportJob, path: Path) -> list[str]:
    *others, main = (graph.name for graph in graphs_of(job))
    files = {name: graph_file(path, name, main) for name in others} | {"session": path}
    lines = (
        f"{name} = onnxruntime.InferenceSession({str(file)!r})" for name, file in files.items()
    )
    return ["import onnxruntime", *lines]


def write(job: ExportJob, path: Path) -> dict[str, Any]:
    require("onnxscript", "onnx")
    graphs = graphs_of(job)
    for graph in graphs:
        save(convert(graph, job), graph_file(path, graph.name, graphs[-1].name))
    return (
        {}
        if job.kind == "module"
        else {"max_seq_len": token_limit(job.model), "graphs": [graph.name for graph in graphs]}
    )
