"""From a job to an ONNX file, through PyTorch's own ONNX exporter."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embpack.errors import InputError
from embpack.exporters.activations import inline_quantizers
from embpack.exporters.capture import capture, every_dim_dynamic, graph_module
from embpack.exporters.graph import find_tables, require_tables
from embpack.exporters.job import ExportJob
from embpack.exporters.lowering import lower
from embpack.exporters.onnx.operators import OnnxTable
from embpack.exporters.onnx.saving import cache_names, save
from embpack.exporters.quiet import quiet
from embpack.exporters.wrappers import GrowingCacheLM, PooledEncoder, token_limit
from embpack.extras import require
from embpack.integrations.transformers.structure import outermost_models

OPSET = 21
MOST_FOLDED_VALUES = 256


class _Interface(NamedTuple):
    module: nn.Module
    inputs: tuple[Any, ...]
    shapes: Any
    input_names: list[str] | None
    output_names: list[str] | None


def _two_of_each(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """transformers takes short cuts for one text or one token, which would fix those sizes."""
    shapes = {x.shape if isinstance(x, Tensor) else () for x in inputs}
    if [len(shape) for shape in shapes] != [2]:
        return inputs
    return tuple(x.repeat([2 if size == 1 else 1 for size in x.shape]) for x in inputs)


def _interface(job: ExportJob) -> _Interface:
    if job.kind == "module":
        inputs, shapes = job.inputs, job.dynamic_shapes
        if shapes is None:
            inputs = _two_of_each(inputs) if outermost_models(job.model) else inputs
            shapes = every_dim_dynamic(inputs)
        return _Interface(job.model, inputs, shapes, job.input_names, None)
    names = ["input_ids", "attention_mask"]
    if job.kind == "encoder":
        encoder = PooledEncoder(job.model)
        return _Interface(encoder, *encoder.example(), names, ["sentence_embedding"])
    model = GrowingCacheLM(job.model)
    inputs, shapes = model.example()
    names += ["position_ids", *cache_names("past_key_values", len(inputs[-1]))]
    outputs = ["logits", *cache_names("present", len(inputs[-1]))]
    return _Interface(model, inputs, shapes, names, outputs)


def _keep_tables_as_stored(node: Any) -> bool | None:
    """Forbid folding that would store a table's tensor wider, or twice. None leaves it open."""
    names = (value.name or "" for value in node.inputs if value is not None)
    return False if any(name.startswith("table_") for name in names) else None


def _name_sizes(graph: Any, job: ExportJob) -> None:
    if job.kind == "module":
        return
    masked = "all_tokens" if job.kind == "causal" else "tokens"
    axes = {"attention_mask": ["batch", masked], "sentence_embedding": ["batch"]}
    axes |= {name: ["batch", "tokens"] for name in ("input_ids", "position_ids", "logits")}
    cache_axes = {"past_key_values": "past_tokens", "present": "all_tokens"}
    for value in (*graph.inputs, *graph.outputs):
        prefix = value.name.partition(".")[0]
        sizes = axes.get(prefix) or ("batch", value.shape[1], cache_axes[prefix])
        value.shape = type(value.shape)([*sizes, *value.shape[len(sizes) :]])


def _tidy(model: Any, job: ExportJob) -> None:
    require("onnxscript.optimizer", "onnx").optimize_ir(
        model, output_size_limit=MOST_FOLDED_VALUES, should_fold=_keep_tables_as_stored
    )
    # Stack traces would put the user's paths into the file, and megabytes with them.
    require("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(model)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # the runtime infers them, under the sizes' new names
    _name_sizes(model.graph, job)


def write(job: ExportJob, path: Path) -> dict[str, Any]:
    require("onnxscript", "onnx")
    module, inputs, shapes, input_names, output_names = _interface(job)
    captured = graph_module(capture(module, inputs, shapes))
    require_tables(find_tables(captured, "onnx"))
    lowered = lower(
        captured, "onnx", lambda table, use: OnnxTable(table, multiplied=use.multiplied)
    )
    inline_quantizers(lowered)
    with quiet():
        try:
            converted = torch.onnx.export(
                capture(lowered, inputs, shapes),
                input_names=input_names,
                output_names=output_names,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(f"PyTorch cannot convert this model to ONNX: {cause}") from error
        _tidy(converted.model, job)  # type: ignore[union-attr]
    save(converted.model, path)  # type: ignore[union-attr]
    return {} if job.kind == "module" else {"max_seq_len": token_limit(job.model)}
