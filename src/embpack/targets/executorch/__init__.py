"""Target `executorch`: a `.pte` on its embedding operators, with Linear layers on XNNPACK."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from embpack.errors import InputError, option, refusing
from embpack.targets.base import ExportJob, Opened, Target
from embpack.targets.checks import ROUNDED_DB
from embpack.targets.executorch.language import (
    CachedLanguageModel,
    StatefulRunner,
    attention_refusal,
    bounded_linear_attention,
)
from embpack.targets.executorch.planning import sizing_pass
from embpack.targets.executorch.runtime import Program, executorch_module, load_runtime, method_of
from embpack.targets.executorch.tables import FORMATS, imitate_xnnpack, lower_tables
from embpack.targets.files import ExportRecord
from embpack.tasks.causal import Generation
from embpack.tasks.dual_encoder import Towers
from embpack.tasks.encoder import TextEncoding
from embpack.tasks.encoder_decoder import Seq2Seq
from embpack.tasks.examples import FlatCall
from embpack.tasks.interface import row_by_row
from embpack.tasks.recurrent import replace_linear_attention
from embpack.tasks.tracing import Graph, capture, graph_module, quiet, with_cache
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


def _partitioner() -> Any:
    """Delegates Linear layers, and nothing else."""
    linear = executorch_module("backends.xnnpack.partition.config.gemm_configs").LinearConfig
    partition = executorch_module("backends.xnnpack.partition.xnnpack_partitioner")
    partitioner = partition.XnnpackPartitioner(configs=[linear])
    # This spec skips the passes for other operators, each of which retraces every partition.
    spec = executorch_module("exir.backend.compile_spec_schema").CompileSpec
    partitioner.delegation_spec.compile_specs.append(spec("dqlinear_partitioner", b""))
    return partitioner


def _bounds(program: ExportedProgram) -> list[list[tuple[int, int]]]:
    """The least and the most of each size of each input."""

    def bound(size: Any) -> tuple[int, int]:
        if not isinstance(size, torch.SymInt):
            return size, size
        found = size.node.shape_env.bound_sympy(size.node.expr)
        if not found.upper.is_Integer:
            raise InputError("ExecuTorch plans memory ahead: give each dynamic size a max")
        return int(found.lower), int(found.upper)

    nodes = program.graph.find_nodes(op="placeholder")
    given = (n.meta.get("val") for n in nodes if n.name in program.graph_signature.user_inputs)
    return [list(map(bound, value.shape)) for value in given if isinstance(value, Tensor)]


def _within(bounds: list[list[tuple[int, int]]], inputs: Sequence[Tensor]) -> bool:
    return all(
        least <= size <= most
        for tensor, sizes in zip(inputs, bounds, strict=True)
        for size, (least, most) in zip(tensor.shape, sizes, strict=True)
    )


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


def _lowered(graph: Graph) -> ExportedProgram:
    shapes = graph.shapes
    captured = capture(graph.module, graph.inputs, shapes)
    _bounds(captured)  # refuses an unbounded size before the slow part
    replace_linear_attention(module := graph_module(captured), bounded_linear_attention)
    return capture(lower_tables(module), graph.inputs, shapes)


def _write_program(methods: dict[str, ExportedProgram], constants: Any, path: Path) -> None:
    exir = executorch_module("exir")
    config = exir.ExecutorchBackendConfig(sym_shape_eval_pass=sizing_pass(methods.values()))
    program = exir.to_edge_transform_and_lower(
        methods,
        partitioner=[_partitioner()],
        constant_methods=constants,
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
    ).to_executorch(config)
    _require_kernels(program)
    with path.open("wb") as file:
        program.write_to_file(file)


def _graphs(job: ExportJob) -> tuple[list[Graph], dict[str, Any] | None, dict[str, Any]]:
    """The graphs with every size bounded, the program's constant methods, and what to record."""
    if job.is_module:
        tokens = job.max_seq_len or DEFAULT_TOKENS
        shapes = job.dynamic_shapes or _bounded_shapes(job.inputs, tokens)
        return [Graph(module=job.model, inputs=job.inputs, given_shapes=shapes)], None, {}
    if job.is_causal:
        model = CachedLanguageModel(job.interface)
        return [model.graph()], model.constants(), {"max_seq_len": model.positions}
    tokens = job.interface.planned_tokens(DEFAULT_TOKENS)
    graphs = [graph.fixing(batch=1) for graph in job.interface.graphs]
    most = defaultdict(lambda: tokens, job.interface.planned_sizes())
    graphs = [replace(graph, most=most) for graph in graphs]
    constants = {"get_max_seq_len": tokens, "get_vocab_size": job.interface.task.vocabulary}
    names = {method_of(graph.name): (graph.input_names, graph.output_names) for graph in graphs}
    details = {"max_seq_len": tokens, "methods": names, "past": graphs[-1].cache_shapes}
    return graphs, constants, details


class ExecuTorch(Target):
    formats = FORMATS
    runtime = "ExecuTorch"
    suffix = ".pte"
    carries = (Generation, TextEncoding, Seq2Seq, Towers)
    options = ("dynamic_shapes", "max_seq_len")
    bounds_examples = True
    bytes_per_layer = 12_000

    def refusal(self, job: ExportJob) -> str | None:
        return attention_refusal(job.model) if job.is_causal else None

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        load_runtime()
        graphs, constants, details = _graphs(job)
        with quiet(), refusing("ExecuTorch cannot convert this model"):
            methods = {method_of(graph.name): _lowered(graph) for graph in graphs}
            if job.is_module:
                details["bounds"] = _bounds(methods["forward"])
            _write_program(methods, constants, path)
        return details

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        attention = ["from executorch.extension.llm.custom_ops import custom_ops"]
        return [
            "from executorch.runtime import Runtime",
            "import executorch.kernels.quantized",
            *(attention if job.is_causal else []),
            f"program = Runtime.get().load_program({str(path)!r})",
        ]

    def open(self, path: Path, record: ExportRecord) -> Opened:
        program, details = Program(path), record.details
        forward = partial(program.run, "forward")
        if record.is_module:
            return FlatCall(lambda x: forward(*x), takes=partial(_within, details["bounds"]))
        if record.is_causal:
            return StatefulRunner(lambda *x: forward(*x)[0], lambda name: program.run(name)[0])

        def run(graph: str, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
            inputs, outputs = details["methods"][method_of(graph)]
            feeds = with_cache(feeds, details.get("past", {}))
            found = program.run(method_of(graph), *(feeds[name] for name in inputs))
            return dict(zip(outputs, found, strict=True))

        return row_by_row(run)

    def least_db(self, job: ExportJob) -> float:
        return ROUNDED_DB

    def round_like_runtime(self, job: ExportJob, model: nn.Module, record: ExportRecord) -> None:
        imitate_xnnpack(model)

    def in_pytorch(self, job: ExportJob) -> Opened | None:
        if not job.is_causal:
            return super().in_pytorch(job)
        load_runtime()  # for its attention operator
        model = CachedLanguageModel(job.interface)
        return StatefulRunner(model, model.constants().get)
