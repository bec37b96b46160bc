"""Target `gguf`: Q4_0 or Q8_0 tables in a file that llama.cpp runs."""

import shlex
from pathlib import Path
from typing import Any

from embpack.errors import option
from embpack.exporters.checks import Check, not_run
from embpack.exporters.gguf.llama import write_llama
from embpack.exporters.gguf.replace import replace_tables
from embpack.exporters.job import ExportJob
from embpack.exporters.wrappers import ByKeyword

__all__ = ["check", "loading_lines", "overhead", "refusal", "write"]


def write(job: ExportJob, path: Path) -> None:
    # No graph is traced, so a wrapper that only names the example inputs is of no use.
    model = job.model.model if isinstance(job.model, ByKeyword) else job.model
    if job.into is None:
        write_llama(model, job.tokenizer, path)
    else:
        replace_tables(model, job.into, path)


def refusal(job: ExportJob) -> str | None:
    is_llama = job.kind == "causal" and getattr(job.model.config, "model_type", None) == "llama"
    if is_llama or job.into is not None:
        return None
    return (
        f"only a plain Llama model is written whole, and this one is a {type(job.model).__name__}; "
        f"convert it with llama.cpp, and pass that file with {option('into')}"
    )


def overhead(job: ExportJob) -> int:
    return 0 if job.tokenizer is None else 48 * len(job.tokenizer)


def check(job: ExportJob, path: Path, details: dict[str, Any]) -> list[Check]:
    return [not_run("llama.cpp", "embpack does not start it")]


def loading_lines(job: ExportJob, path: Path) -> list[str]:
    return [shlex.join(["llama-completion", "-m", str(path), "-p", "Once upon a time"])]
