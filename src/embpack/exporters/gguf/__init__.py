"""Target `gguf`: Q4_0 or Q8_0 tables in a file that llama.cpp runs."""

from pathlib import Path

from embpack.exporters.gguf.llama import write_llama
from embpack.exporters.gguf.replace import replace_tables
from embpack.exporters.job import Job

__all__ = ["write"]


def write(job: Job, path: Path) -> None:
    if job.into is None:
        write_llama(job.model, job.tokenizer, path)
    else:
        replace_tables(job.model, job.into, path)
