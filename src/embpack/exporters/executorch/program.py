"""From a job to a `.pte` file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from embpack.errors import InputError, option, refusing
from embpack.exporters.capture import capture, graph_module
from embpack.exporters.executorch.language import CachedLanguageModel
from embpack.exporters.executorch.runtime import executorch_module, load_runtime
from embpack.exporters.executorch.tables import lower_tables
from embpack.exporters.job import ExportJob
from embpack.exporters.quiet import quiet
from embpack.exporters.wrappers import PooledEncoder, planned_tokens
from embpack.torch_internals import tree_leaves

DEFAULT_TOKENS = 512


def _bounded_shapes(inputs: tuple[Any, ...], tokens: int) -> Any:
    """Memory is planned for the largest call: the token axis may grow, the others only shrink."""
    shapes = torch.export.ShapesCollection()
    for value in tree_leaves(inputs):
        if isinstance(value, Tensor) and value.dim():
            most = list(value.shape)
            token_axis = -2 if value.is_floating_point() and value.dim() > 1 else -1
            most[token_axis] = max(most[token_axis], tokens)
            # ExecuTorch traces as if a dynamic size were at least 2, so a bound of 2 would fix it.
            shapes[value] = tuple(Dim.AUTO(max=max(n, 3)) if n > 1 else None for n in most)
    return shapes


def _encoder_constants(job: ExportJob) -> dict[str, Any]:
    model: Any = next(module for module in job.model.modules() if hasattr(module, "base_model"))
    return {
        "get_max_seq_len": planned_tokens(job.model, job.max_seq_len, DEFAULT_TOKENS),
        "get_vocab_size": model.config.vocab_size,
    }


def _interface(job: ExportJob) -> tuple[nn.Module, tuple[Any, ...], Any, dict[str, Any]]:
    """The module to export, its example inputs and dynamic shapes, and its constant methods."""
    if job.kind == "causal":
        model = CachedLanguageModel(job.model, job.max_seq_len)
        return model, *model.example(), model.constants()
    if job.kind == "encoder":
        constants, ids = _encoder_constants(job), torch.zeros(1, 2, dtype=torch.long)
        shapes = ({1: Dim.DYNAMIC(max=constants["get_max_seq_len"])},) * 2
        return PooledEncoder(job.model), (ids, torch.ones_like(ids)), shapes, constants
    default = _bounded_shapes(job.inputs, job.max_seq_len or DEFAULT_TOKENS)
    return job.model, job.inputs, job.dynamic_shapes or default, {}


def _partitioner() -> Any:
    """Delegates Linear layers, and nothing else."""
    linear = executorch_module("backends.xnnpack.partition.config.gemm_configs").LinearConfig
    partition = executorch_module("backends.xnnpack.partition.xnnpack_partitioner")
    partitioner = partition.XnnpackPartitioner(configs=[linear])
    # This spec skips the passes for other operators, each of which retraces every partition.
    spec = executorch_module("exir.backend.compile_spec_schema").CompileSpec
    partitioner.delegation_spec.compile_specs.append(spec("dqlinear_partitioner", b""))
    return partitioner


def _require_bounded(program: ExportedProgram) -> None:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = (size for value in values if isinstance(value, Tensor) for size in value.shape)
    for size in sizes:
        if isinstance(size, torch.SymInt):
            node = size.node
            if not node.shape_env.bound_sympy(node.expr).upper.is_Integer:
                raise InputError("ExecuTorch plans memory ahead: give each dynamic size a max")


def _require_kernels(program: Any) -> None:
    """ExecuTorch writes a file whatever it calls, and fails only when that is loaded."""
    available = load_runtime().Runtime.get().operator_registry.operator_names
    called = {
        f"{operator.name}.{operator.overload}".removesuffix(".")
        for plan in program.executorch_program.execution_plan
        for operator in plan.operators
    }
    if missing := sorted(called - available):
        hint = ' (a bag needs it for mode="max")' if "scatter_reduce" in str(missing) else ""
        raise InputError(
            f"ExecuTorch has no kernel for {', '.join(missing)}{hint}; "
            f"use {option('target', 'onnx')}"
        )


def write(job: ExportJob, path: Path) -> None:
    load_runtime()
    exir = executorch_module("exir")
    module, inputs, shapes, constants = _interface(job)
    with quiet(), refusing("ExecuTorch cannot convert this model"):
        captured = capture(module, inputs, shapes)
        _require_bounded(captured)
        program = exir.to_edge_transform_and_lower(
            capture(lower_tables(graph_module(captured)), inputs, shapes),
            partitioner=[_partitioner()],
            constant_methods=constants or None,
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        ).to_executorch()
    _require_kernels(program)
    with path.open("wb") as file:
        program.write_to_file(file)
