"""Runners for the language models and encoders of `embpack export --target executorch`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, OutOfRangeError
from embpack.evaluation.runners.files import Subject
from embpack.exporters.executorch.runtime import Program
from embpack.exporters.files import companion_folder, read_manifest
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.model.runners import CachedRunner


class _Program(Program):
    def first(self, method: str, *inputs: Tensor) -> Any:
        return self.run(method, *inputs)[0]


class ExecuTorchRunner(CachedRunner):
    """The cache is inside the program. Slots past the position are never read, so none is reset."""

    def __init__(self, path: Path):
        self._program = _Program(path)
        super().__init__(
            max_seq_len=self._program.first("get_max_context_len"),
            vocab_size=self._program.first("get_vocab_size"),
            block=self._program.first("get_max_seq_len"),
        )

    def step(self, ids: Tensor, position: int) -> Tensor:
        return self._program.first("forward", ids[None], torch.tensor([position]))[0]


class ExecuTorchEncoder:
    """One text a call, cut to the length that the program was planned for."""

    def __init__(self, path: Path, tokenizer: Any):
        self._program, self._tokenizer = _Program(path), tokenizer
        self._length = self._program.first("get_max_seq_len")
        self._rows = self._program.first("get_vocab_size")

    def embed(self, texts: Sequence[str]) -> Tensor:
        encoded = self._tokenizer(list(texts), truncation=True, max_length=self._length)
        return torch.cat([self._pool(torch.tensor([ids])) for ids in encoded["input_ids"]])

    def _pool(self, ids: Tensor) -> Tensor:
        if ids.max() >= self._rows:  # the 4-bit and 2-bit kernels would read past the table
            raise OutOfRangeError(
                f"token id {int(ids.max())} is out of range for {self._rows} rows"
            )
        return self._program.first("forward", ids, torch.ones_like(ids))


def open_program(path: Path, tokenizer: Any = None) -> Subject:
    manifest = read_manifest(path)
    if manifest.task not in (None, "text-generation", "feature-extraction"):
        raise InputError(f"eval does not run an export for {manifest.task}")
    tokenizer = load_tokenizer(str(companion_folder(path))) or tokenizer
    if manifest.kind == "causal":
        return Subject(ExecuTorchRunner(path), tokenizer, manifest.source)
    if tokenizer is None:
        raise InputError(f"{path} was exported without its tokenizer: pass tokenizer= to export")
    return Subject(ExecuTorchEncoder(path, tokenizer), tokenizer, manifest.source)
