"""An export's model card, and the command that it shows. Neither names a local path."""

import shlex
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

import embpack
from embpack.errors import option, speaks_in_flags
from embpack.sizes import format_bytes
from embpack.sources.credits import CARD_FILE
from embpack.sources.hub import public_name
from embpack.targets.checks import Check
from embpack.targets.files import ExportRecord

_PATHS = ("model", "path", "tokenizer", "params", "calibration", "importance", "into", "trim_text")
_WITHOUT_EFFECT = ("save", "report", "work", "force", "progress", "dry_run")  # on the export


def _shown(key: str, value: Any) -> Any:
    """A path's last part. Data, which may be long or private, becomes an ellipsis."""
    if key in _PATHS and isinstance(value, str | PathLike):
        is_on_hub = key in ("model", "tokenizer") and public_name(str(value))
        return str(value) if is_on_hub else Path(value).absolute().name
    if isinstance(value, list | tuple) and key not in ("calibration", "importance"):
        return [_shown(key, each) for each in value]
    if isinstance(value, Mapping) and key not in _PATHS:
        return {name: _shown(name, each) for name, each in value.items()}
    return value if isinstance(value, str | int | float | torch.dtype | None) else ...


def _is_given(key: str, value: Any) -> bool:
    if isinstance(value, bool | int | list | tuple) and key not in _WITHOUT_EFFECT:
        return bool(value) != (key == "check")
    return value is not None and key not in _WITHOUT_EFFECT


def command_of(verb: str, settings: Mapping[str, Any]) -> str:
    """A call of `ship` or `export`, as a command if it came from the command line."""
    given = {key: _shown(key, value) for key, value in settings.items() if _is_given(key, value)}
    model, path = given.pop("model", ...), given.pop("path", ...)
    if not speaks_in_flags():
        inputs = [given.pop("example_inputs", None)] if verb == "export" else []
        arguments = [*map(repr, (model, *inputs, path)), *(f"{k}={v!r}" for k, v in given.items())]
        return f"embpack.{verb}({', '.join(arguments)})".replace("Ellipsis", "...")
    words = ["quantize", model, "--export"] if verb == "ship" else [verb, model, "-o"]
    words.append(path)
    for key, value in given.items():
        values = value if isinstance(value, list) else [value]
        for each in [",".join(map(str, values))] if key == "tiers" else values:
            words += [option(key, each)] if isinstance(each, bool) else [option(key), each]
    return shlex.join(["embpack", *map(str, words)])


def write_card(
    folder: Path,
    record: ExportRecord,
    *,
    figures: Mapping[str, str],
    checks: Sequence[Check],
    notes: Sequence[str],
    loading_lines: Sequence[str],
) -> None:
    from huggingface_hub import ModelCardData

    credits = dict(record.credits)
    name, base = credits.pop("name", None), credits.get("base_model")
    front = ModelCardData(
        **credits,
        base_model_relation="quantized" if base else None,
        pipeline_tag=record.task,
        tags=["embpack", record.target],
    )
    licence = credits.get("license_name") or credits.get("license")
    terms = f"Its source's licence is {licence}." if licence else "Its licence is not known."
    # Why a check did not run may name a file.
    ran = [f"- {check}" for check in checks if check.status != "not run"]
    measured = [f"- {label}: {text}" for label, text in figures.items()]
    blocks = [
        f"---\n{front.to_yaml()}\n---",
        f"# {base or name or 'A model'}, quantized for {record.target}",
        " ".join([f"It takes {format_bytes(record.size)}.", terms, *notes]),
        "\n".join(["```", *loading_lines, "```"]),
        "## Against the float model",
        "\n".join(measured) or "It was not measured. `embpack eval` does that.",
        "## Checks of the export",
        "\n".join(ran) or "It was not checked.",
        f"## Made with embpack {embpack.__version__}",
        f"```\n{record.command}\n```" if record.command else "",
    ]
    (folder / CARD_FILE).write_text("\n\n".join(blocks).strip() + "\n", encoding="utf-8")
