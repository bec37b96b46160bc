"""Target `onnx`: one file for ONNX Runtime, or a folder in the hub's layout for stock loaders."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from embpack import progress
from embpack.extras import require
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.integrations.transformers.structure import outermost_models
from embpack.targets.base import ExportJob, Opened, Target
from embpack.targets.checks import ROUNDED_DB, SAME_FUNCTION_DB, Check, run_trials
from embpack.targets.files import ExportRecord
from embpack.targets.lowering import require_tables
from embpack.targets.onnx.convert import Forms, convert_graph, fuses_attention
from embpack.targets.onnx.folder import (
    later_modules,
    loader_lines,
    undescribed_part,
    write_settings,
)
from embpack.targets.onnx.nodes import save_model
from embpack.targets.onnx.rounding import choose_roundings, imitate
from embpack.targets.onnx.runtime import open_session, run_in_order, run_session, takes_sizes
from embpack.targets.onnx.tables import FORMATS
from embpack.tasks.cache import state_refusal
from embpack.tasks.examples import FlatCall
from embpack.tasks.interface import Interface


def _graph_files(path: Path, names: Sequence[str], *, folder: bool) -> dict[str, Path]:
    """Where each graph lies. Outside a folder, the last one is the file at `path`."""
    if folder:
        return {name: path / "onnx" / f"{name}.onnx" for name in names}
    others = {name: path.with_suffix(f".{name}{path.suffix}") for name in names[:-1]}
    return others | {names[-1]: path}


def _recorded_files(path: Path, record: ExportRecord) -> dict[str, Path]:
    return _graph_files(path, record.details["graphs"], folder=path.is_dir())


class Onnx(Target):
    formats = FORMATS
    runtime = "ONNX Runtime"
    suffix = ".onnx"
    folder = True
    carries = (Interface,)
    options = ("dynamic_shapes", "portable")
    bytes_per_layer = 4_000

    def refusal(self, job: ExportJob) -> str | None:
        if job.is_causal:
            return state_refusal(job.model)
        is_pipeline = is_sentence_transformer(job.model) and outermost_models(job.model)
        if job.folder and is_pipeline and (part := undescribed_part(job.model)):
            return (
                f"the loaders of an ONNX folder know nothing like this model's {part}; "
                "a path that ends in .onnx gives one file that computes the whole model"
            )
        return None

    def overhead(self, job: ExportJob) -> int:
        """A folder has a sentence model's later modules in its graph, and beside it too."""
        later = later_modules(job.model) if is_sentence_transformer(job.model) else []
        twice = sum(4 * x.numel() for _, module in later for x in module.parameters())
        return super().overhead(job) + twice

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        graphs, releases, tables = job.interface.graphs, [], []
        files = _graph_files(path, [graph.name for graph in graphs], folder=job.folder)
        forms = Forms(portable=job.portable, fast=job.folder, roundings=choose_roundings(job))
        for graph in graphs:
            progress.note(f"Tracing {graph.name}...")
            model, stand_ins = convert_graph(graph, job, forms)
            tables += stand_ins
            releases.append(model.metadata_props["oldest_onnxruntime"])
            files[graph.name].parent.mkdir(exist_ok=True)
            save_model(model, files[graph.name], data_suffix="_data" if job.folder else ".data")
        require_tables(tables)
        if job.folder:
            write_settings(job, path, model.graph)
        return {
            "needs": f"ONNX Runtime {max(releases)} or later",
            "max_seq_len": job.interface.task.token_limit,
            "graphs": list(files),
        }

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        if job.folder and (lines := loader_lines(job, path)):
            return lines
        names, lines = [graph.name for graph in job.interface.graphs], ["import onnxruntime"]
        for name, file in _graph_files(path, names, folder=job.folder).items():
            variable = "session" if name == names[-1] else name
            lines.append(f"{variable} = onnxruntime.InferenceSession({str(file)!r})")
        return lines

    def open(self, path: Path, record: ExportRecord) -> Opened:
        sessions = {name: open_session(f) for name, f in _recorded_files(path, record).items()}
        if record.is_module:
            session = sessions["model"]
            return FlatCall(partial(run_in_order, session), takes=partial(takes_sizes, session))
        return lambda name, feeds: run_session(sessions[name], feeds)

    def least_db(self, job: ExportJob) -> float:
        rounds_to_8_bits = job.folder or job.portable  # each product's input
        return ROUNDED_DB if rounds_to_8_bits else SAME_FUNCTION_DB

    def round_like_runtime(self, job: ExportJob, model: nn.Module, record: ExportRecord) -> None:
        imitate(model, choose_roundings(job))

    def check(self, job: ExportJob, path: Path, record: ExportRecord) -> list[Check]:
        checks = super().check(job, path, record)
        if fuses_attention(job) and all(check.status == "passed" for check in checks):
            checks += self._check_unrounded(job, _recorded_files(path, record)["model"], record)
        return checks

    def _check_unrounded(self, job: ExportJob, file: Path, record: ExportRecord) -> list[Check]:
        """With float products, since their rounding could hide a fault in the fused attention."""
        onnx, copy = require("onnx", "onnx"), file.with_name("unrounded.onnx")
        model = onnx.load(file, load_external_data=False)
        for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 0
        copy.write_bytes(model.SerializeToString())
        session = open_session(copy)
        copy.unlink()
        return run_trials(
            job.interface,
            f"{self.runtime} with float products",
            lambda _, feeds: run_session(session, feeds),
            SAME_FUNCTION_DB,
            tokens=self.trial_tokens(job, record),
            twin=self.in_pytorch(job),
        )

    def read_back(self, path: Path, record: ExportRecord) -> list[Check]:
        onnx = require("onnx", "onnx")
        try:
            for file in _recorded_files(path, record).values():
                onnx.checker.check_model(file)
        except onnx.checker.ValidationError as error:
            return [Check("the graph", "not valid ONNX", "failed", str(error))]
        return [Check("the graph", "valid ONNX")]
