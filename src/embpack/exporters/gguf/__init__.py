"""Target `gguf`: Q4_0 or Q8_0 tables in a file that llama.cpp runs."""

from pathlib import Path

from embpack.exporters.gguf.llama import write_llama
from embpack.exporters.gguf.replace import replace_tables
from embpack.exporters.job import ExportJob
from embpack.exporters.wrappers import ByKeyword

__all__ = ["write"]


def write(job: ExportJob, path: Path) -> None:
    # No graph is traced, so a wrapper that only names the example inputs is of no use.
    model = job.model.model if isinstance(job.model, ByKeyword) else job.model
    if job.into is None:
        write_llama(model, job.tokenizer, path)
    else:
        replace_tables(model, job.into, path)
