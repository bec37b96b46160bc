"""Target `qnn`: a QDQ graph of fixed shapes for Qualcomm's HTP, and its context binary."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from embpack.errors import InputError, InputTypeError, option
from embpack.formats.packed import check_count
from embpack.integrations.transformers.experts import has_experts
from embpack.nn import QuantizedModule, module_kind
from embpack.nn.activations import ActivationQuantizer, StaticQuantizer
from embpack.targets.base import ExportJob, Opened, Target
from embpack.targets.checks import ROUNDED_DB, Check, Reference, run_trials
from embpack.targets.files import ExportRecord
from embpack.targets.lowering import find_tables, require_tables
from embpack.targets.onnx.nodes import save_model
from embpack.targets.onnx.runtime import run_in_order
from embpack.targets.qnn import runtime
from embpack.targets.qnn.interfaces import PaddedEncoder, StepLM, StepRunner, padded_encoder
from embpack.targets.qnn.operators import Translation, require_translatable
from embpack.targets.qnn.ranges import GiantTokens, RangeTracer
from embpack.targets.qnn.simplify import simplify
from embpack.targets.qnn.tables import FORMATS
from embpack.tasks.cache import has_state, state_refusal
from embpack.tasks.causal import Generation, one_way_refusal
from embpack.tasks.encoder import Vectors
from embpack.tasks.examples import FlatCall
from embpack.tasks.interface import weight_count
from embpack.tasks.tracing import capture, float32_inputs, graph_module
from embpack.torch_internals import tree_leaves

DEFAULT_LENGTH = 128
MOST_LENGTH = 2048  # the table of masks has the square of this many entries
# The simulator takes seconds for a token of a model with so many weights, so that gets few steps.
_MANY_WEIGHTS, _FEW_STEPS = 10**7, 6
_HTP_DB = 20.0  # its softmax, norms and products are less exact than their grids


def _observed(module: Any, inputs: tuple[Any, ...], positions: int = 0) -> tuple[RangeTracer, Any]:
    """A tracer of the module's graph, and its tables. With `positions`, input 1 is one."""
    graph = graph_module(capture(module, inputs))
    tables = find_tables(graph, FORMATS)
    require_tables(tables)
    simplify(graph)
    position = graph.graph.find_nodes(op="placeholder")[1] if positions else None
    tracer = RangeTracer(graph, position, positions)
    require_translatable(tracer)
    return tracer, tables


def _keep_for_check(job: ExportJob, translation: Translation, opened: Callable[..., Any]) -> None:
    """`opened` makes of a flat call what `open` gives."""
    job.for_check["traced"] = opened(partial(translation.in_pytorch, rounded=False))
    job.for_check["rounded"] = opened(partial(translation.in_pytorch, rounded=True))


def _opened(session: Any, record: ExportRecord) -> Opened:
    if record.is_causal:
        return StepRunner.in_session(session)
    call = partial(run_in_order, session)
    if record.is_module:
        return FlatCall(call)
    return padded_encoder(call, record.details["max_seq_len"])


def _translate_module(job: ExportJob) -> Any:
    example = tree_leaves(job.inputs)
    if not all(isinstance(value, Tensor) for value in example):
        raise InputTypeError("the inputs of a qnn graph must all be tensors")
    tracer, tables = _observed(job.model, job.inputs)
    outputs = tracer(*example)
    for inputs in job.calibration or ():
        sample = tree_leaves(float32_inputs(inputs))
        shapes, expected = ([list(np.shape(x)) for x in given] for given in (sample, example))
        if shapes != expected:
            raise InputError(f"calibration inputs must have the shapes {expected}, got {shapes}")
        tracer(*sample)
    names = job.input_names or [node.name for node in tracer.inputs]
    output_names = [f"output_{index}" for index in range(len(outputs))]
    _keep_for_check(job, translation := Translation(tracer, tables), FlatCall)
    return translation.run(names, output_names)


def _length(job: ExportJob) -> int:
    length = job.interface.planned_tokens(DEFAULT_LENGTH)
    check_count("max_seq_len for qnn", length, 2, MOST_LENGTH)
    return length


def _translate_text_model(job: ExportJob) -> Any:
    length = _length(job)
    model = (StepLM if job.is_causal else PaddedEncoder)(job.interface, length)
    tracer, tables = _observed(model, model.example(), length)
    tracer(*model.example())
    model.calibrate(tracer, job.calibration)
    if job.is_causal:
        GiantTokens(tracer).shrink()
    _keep_for_check(job, translation := Translation(tracer, tables), model.opened)
    return translation.run(model.input_names, model.output_names)


def _suits_an_npu(module: nn.Module) -> bool:
    if isinstance(module, ActivationQuantizer):
        return isinstance(module, StaticQuantizer) and (module.low, module.high) == (0, 2**16 - 1)
    return isinstance(module, QuantizedModule) or module_kind(module) != "linear"


class Qnn(Target):
    formats = FORMATS
    runtime = "the HTP"
    suffix = ".onnx"
    carries = (Generation, Vectors)
    options = ("max_seq_len", "soc", "calibration")
    bytes_per_layer = 12_000

    def refusal(self, job: ExportJob) -> str | None:
        remedy = f"use {option('target', 'onnx')}"
        if not job.is_causal:
            return None
        name = type(job.model).__name__
        if has_experts(job.model):
            return f"{name} routes tokens to experts, which qnn has no form for; {remedy}"
        if has_state(job.model) and not state_refusal(job.model):
            return f"{name} keeps a state other than a key-value cache; {remedy}"
        return state_refusal(job.model) or one_way_refusal(job.model)

    def suits(self, model: nn.Module) -> bool:
        return all(map(_suits_an_npu, model.modules()))

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        soc = runtime.check_soc(job.soc or runtime.DEFAULT_SOC)
        runtime.htp_devices()  # a missing extra shows before the calibration
        save_model((_translate_module if job.is_module else _translate_text_model)(job), path)
        runtime.htp_session(path, soc, write_context=True)
        return {"soc": soc} if job.is_module else {"soc": soc, "max_seq_len": _length(job)}

    def holds_model(self, file: Path, path: Path) -> bool:
        """Users ship the context binary and its loader, and not the graph that it is made from."""
        return file.name.startswith(runtime.context_path(path).stem)

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        chip = runtime.SOCS[runtime.check_soc(job.soc or runtime.DEFAULT_SOC)]
        settings = json.dumps({"offload_graph_io_quantization": "0", **chip})
        return [
            "import onnxruntime as ort, onnxruntime_qnn as qnn",
            "ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())",
            "devices = [d for d in ort.get_ep_devices() if d.ep_name == qnn.get_ep_name()]",
            f'settings = {settings} | {{"backend_path": qnn.get_qnn_htp_path()}}',
            "options = ort.SessionOptions()",
            "options.add_provider_for_devices(devices, settings)",
            f"session = ort.InferenceSession({str(runtime.context_path(path))!r}, options)",
        ]

    def open(self, path: Path, record: ExportRecord) -> Opened:
        """From its context binary, wholly on the HTP or on its simulator."""
        soc = runtime.check_soc(record.details["soc"])
        return _opened(runtime.htp_session(runtime.context_path(path), soc), record)

    def check(self, job: ExportJob, path: Path, record: ExportRecord) -> list[Check]:
        """The graph also runs on the CPU, which keeps to its grids and is quick on a long text."""
        on_cpu = _opened(runtime.cpu_session(path), record)
        checks = run_trials(
            *(job.interface, "ONNX Runtime", on_cpu, ROUNDED_DB),
            tokens=super().trial_tokens(job, record),
            reference=self.reference(job, record),
            twin=self.in_pytorch(job),
        )
        return [*super().check(job, path, record), *checks]

    def least_db(self, job: ExportJob) -> float:
        return _HTP_DB

    def reference(self, job: ExportJob, record: ExportRecord) -> Reference:
        """It rounds and clips every tensor, and not only the Linears' inputs."""
        return lambda trial: trial.found(job.for_check["rounded"])

    def trial_tokens(self, job: ExportJob, record: ExportRecord) -> int:
        tokens = super().trial_tokens(job, record)
        is_slow = job.is_causal and weight_count(job.packed) > _MANY_WEIGHTS
        return min(tokens, _FEW_STEPS) if is_slow else tokens

    def in_pytorch(self, job: ExportJob) -> Opened | None:
        return job.for_check["traced"]
