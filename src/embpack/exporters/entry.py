"""`export`: checks a request, and hands it to its target."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from embpack.errors import InputError, InputTypeError, option
from embpack.exporters.bare import BareTables
from embpack.exporters.capture import float32_copy, float32_inputs
from embpack.exporters.files import ExportRecord, staged, write_companion
from embpack.exporters.job import ExportJob, Kind
from embpack.exporters.refusal import require_supported
from embpack.exporters.wrappers import ByKeyword, is_sentence_model, without_cache
from embpack.formats.packed import check_count
from embpack.integrations.folders import own_tokenizer
from embpack.integrations.kinds import kind_of
from embpack.integrations.opening import source_of
from embpack.integrations.transformers.structure import is_transformers_model
from embpack.nn.swap import packed_tables
from embpack.tables import Table
from embpack.torch_internals import uncompiled

MAX_SEQ_LEN = 2**20


@dataclass(frozen=True)
class Exporter:
    """`embpack.exporters.<name>.write(job, path)` writes it, and may return details to record."""

    options: tuple[str, ...]
    suffix: str = ""
    evaluated: bool = False  # `embpack eval` runs its files, so they get a companion folder
    folder: bool = False  # `write` makes a folder at `path`


EXPORTERS = {
    "onnx": Exporter(("dynamic_shapes",), ".onnx", evaluated=True),
    "qnn": Exporter(("max_seq_len", "soc", "calibration"), ".onnx", evaluated=True),
    "executorch": Exporter(("dynamic_shapes", "max_seq_len"), ".pte", evaluated=True),
    "circle": Exporter(("dynamic_shapes", "max_seq_len"), ".circle"),
    "gguf": Exporter(("into",), ".gguf"),
    "acc": Exporter(("dynamic_shapes",), folder=True),
}


def check_request(target: str, path: Path, options: dict[str, Any]) -> None:
    """Refuse what is wrong whatever the model is."""
    if target not in EXPORTERS:
        raise InputError(f"target must be one of {', '.join(EXPORTERS)}, got {target!r}")
    for name, value in options.items():
        if value is not None and name not in EXPORTERS[target].options:
            takers = ", ".join(key for key, entry in EXPORTERS.items() if name in entry.options)
            raise InputError(f"{option(name)} does not apply to target {target}, only to {takers}")
    if options["max_seq_len"] is not None:
        check_count("max_seq_len", options["max_seq_len"], 2, MAX_SEQ_LEN)
    # `eval` goes by the suffix, and a slip must not replace a file of the model itself.
    suffix = EXPORTERS[target].suffix
    if suffix and path.suffix.lower() != suffix:
        raise InputError(f"target {target} writes a {suffix} file, such as {path.stem}{suffix}")


def _kind(model: Any) -> Kind:
    if is_sentence_model(model):
        return "encoder"
    if not is_transformers_model(model) or model.config.is_encoder_decoder:
        return "module"
    return "causal" if kind_of(model).name == "causal" else "encoder"


def _with_inputs(job: ExportJob, inputs: Any) -> ExportJob:
    without_cache(job.model)
    if not isinstance(inputs, Mapping):
        return replace(job, inputs=float32_inputs(inputs))
    names, values = list(inputs), float32_inputs(list(inputs.values()))
    return replace(job, model=ByKeyword(job.model, names).eval(), inputs=values, input_names=names)


def _job(model: Any, inputs: Any, target: str, *, patching: bool) -> ExportJob:
    if isinstance(model, Table | Mapping):
        bare = BareTables(model, bags=target == "acc")
        job = ExportJob(model=float32_copy(bare), kind="module", input_names=bare.input_names())
        return replace(job, inputs=bare.example() if inputs is None else float32_inputs(inputs))
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"can export a model or tables, not {type(model).__name__}")
    model = uncompiled(model)
    if inputs is not None:
        return _with_inputs(ExportJob(model=float32_copy(model), kind="module"), inputs)
    kind = _kind(model)
    if kind == "module" and not patching:
        raise InputError(
            f"{type(model).__name__} is neither a causal language model nor an encoder, so it "
            "needs example inputs: embpack.export(model, example_inputs, path)"
        )
    if EXPORTERS[target].evaluated:  # tracing a whole model takes a while, so refuse before it
        for names, table in packed_tables(model).items():
            require_supported(names[0], table, target)
    return ExportJob(model=float32_copy(model), kind=kind)


def export(
    model: nn.Module | Table | Mapping[str, Table],
    example_inputs: Any,
    path: str | PathLike[str],
    *,
    target: str = "onnx",
    tokenizer: Any = None,
    dynamic_shapes: Any = None,
    max_seq_len: int | None = None,
    soc: str | None = None,
    calibration: Iterable[Any] | None = None,
    into: str | PathLike[str] | None = None,
) -> Path:
    """Write a quantized model for another runtime, with its tables still packed.

    A table that the target does not take is refused, with the settings that would work. The model
    is left as it is, and a failed export leaves no file.

    Args:
        model: A module; or a table or a dict of tables, each of which becomes a lookup.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords for `model`. With None,
            a language model is exported with a key-value cache, and an encoder with its pooling.
        target: "onnx", "qnn", "executorch", "circle", "gguf" or "acc".
        tokenizer: Saved beside the file, so that `embpack eval` can run it. By default, that
            of the folder or hub model that `model` was loaded from.
        dynamic_shapes: As for `torch.export`. By default every size that can vary does.
        max_seq_len: The most tokens, for targets whose memory is planned ahead.
        soc: The Qualcomm chip, "SM8650" (the default) or "SM8750".
        calibration: For "qnn": texts, token ids or tuples of inputs that set activation ranges.
        into: For "gguf": a file to copy with only its table replaced.
    """
    options: dict[str, Any] = {
        "dynamic_shapes": dynamic_shapes,
        "max_seq_len": max_seq_len,
        "soc": soc,
        "calibration": calibration,
        "into": None if into is None else Path(into),
    }
    check_request(target, Path(path), options)
    job = _job(model, example_inputs, target, patching=into is not None)
    if tokenizer is None and job.kind != "module":
        tokenizer = getattr(model, "tokenizer", None) or own_tokenizer(model)
    job = replace(job, tokenizer=tokenizer, **options)
    with staged(Path(path).absolute(), folder=EXPORTERS[target].folder) as draft:
        details = import_module(f"embpack.exporters.{target}").write(job, draft)
        if job.kind != "module" and EXPORTERS[target].evaluated:
            manifest = ExportRecord(
                target=target, kind=job.kind, source=source_of(model), details=details or {}
            )
            write_companion(draft, manifest, tokenizer)
    return Path(path)
