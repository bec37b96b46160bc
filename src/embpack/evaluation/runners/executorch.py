"""Runners for the language models and encoders of `embpack export --target executorch`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, OutOfRangeError
from embpack.evaluation.runners.files import Subject
from embpack.exporters.executorch.runtime import load_runtime
from embpack.exporters.files import companion_folder, read_manifest
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.model.runners import CachedRunner


class _Program:
    def __init__(self, path: Path):
        self._path = path
        try:
            self._program = load_runtime().Runtime.get().load_program(path)
            self._program.load_method("forward")
        except (RuntimeError, KeyError) as error:
            raise InputError(f"ExecuTorch cannot load {path}: {error}") from None

    def run(self, method: str, *inputs: Tensor) -> Any:
        if method not in self._program.method_names:
            raise InputError(f"{self._path} has no method {method}: embpack did not export it")
        return self._program.load_method(method).execute([x.contiguous() for x in inputs])[0]


class ExecuTorchRunner(CachedRunner):
    """The cache is inside the program. Slots past the position are never read, so none is reset."""

    def __init__(self, path: Path):
        self._program = _Program(path)
        super().__init__(
            max_seq_len=self._program.run("get_max_context_len"),
            vocab_size=self._program.run("get_vocab_size"),
            block=self._program.run("get_max_seq_len"),
        )

    def step(self, ids: Tensor, position: int) -> Tensor:
        return self._program.run("forward", ids[None], torch.tensor([position]))[0]


class ExecuTorchEncoder:
    """One text a call, cut to the length that the program was planned for."""

    def __init__(self, path: Path, tokenizer: Any):
        self._program, self._tokenizer = _Program(path), tokenizer
        self._length = self._program.run("get_max_seq_len")
        self._rows = self._program.run("get_vocab_size")

    def embed(self, texts: Sequence[str]) -> Tensor:
        encoded = self._tokenizer(list(texts), truncation=True, max_length=self._length)
        return torch.cat([self._pool(torch.tensor([ids])) for ids in encoded["input_ids"]])

    def _pool(self, ids: Tensor) -> Tensor:
        if ids.max() >= self._rows:  # the 4-bit and 2-bit kernels would read past the table
            raise OutOfRangeError(
                f"token id {int(ids.max())} is out of range for {self._rows} rows"
            )
        return self._program.run("forward", ids, torch.ones_like(ids))


def open_program(path: Path) -> Subject:
    manifest = read_manifest(path)
    tokenizer = load_tokenizer(str(companion_folder(path)))
    if manifest.kind == "causal":
        return Subject(ExecuTorchRunner(path), tokenizer, manifest.source)
    if tokenizer is None:
        raise InputError(f"{path} was exported without its tokenizer: pass tokenizer= to export")
    return Subject(ExecuTorchEncoder(path, tokenizer), tokenizer, manifest.source)
