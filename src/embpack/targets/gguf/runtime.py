"""Runs a GGUF file in the llama.cpp that is installed."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, MissingExtraError, option
from embpack.tasks.runners import PREFILL_BLOCK, Answer, CachedRunner

RUNTIME = "llama.cpp"
SOURCE_KEY = "general.source.huggingface.repository"
_PROGRAMS = ("llama-cli", "llama-server", "llama-quantize", "llama")
_LIBRARIES = ("libllama.so*", "libllama.dylib", "libllama.*.dylib", "llama.dll", "libllama.dll")
_COMPLAINT = re.compile(r"error|GGML_ASSERT|what\(\)", re.IGNORECASE)
_LACKS_KEY = re.compile("hyperparameters|key not found")


class LlamaCppError(InputError):
    """llama.cpp did not open or run a file."""


def find_program(name: str) -> str | None:
    """On PATH, or beside this Python, where conda puts it."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def _library_folders() -> Iterator[Path]:
    """llama.cpp's own builds keep it beside their programs, and package managers under a prefix."""

    def under(prefix: Path) -> Iterator[Path]:
        for name in ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
            yield from (prefix / name, prefix / name / "llama", prefix / name / "llama.cpp")

    def listed(variable: str) -> Iterator[Path]:
        return map(Path, filter(None, os.environ.get(variable, "").split(os.pathsep)))

    yield from listed("LLAMA_CPP_LIB_PATH")
    for program in filter(None, map(find_program, _PROGRAMS)):
        yield (folder := Path(program).resolve().parent)
        yield from under(folder.parent)
    yield from listed("LD_LIBRARY_PATH")
    if (package := find_spec("llama_cpp")) and package.origin:  # llama-cpp-python
        yield from under(Path(package.origin).parent)
    for prefix in (sys.prefix, "/usr/local", "/opt/homebrew", "/usr"):
        yield from under(Path(prefix))


def find_library() -> Path:
    for folder in _library_folders():
        for file in sorted(file for name in _LIBRARIES for file in folder.glob(name)):
            if file.is_file():
                return file.absolute()
    raise MissingExtraError(
        "llama.cpp is not on PATH, or was built without libllama. Name that library's folder in "
        "LLAMA_CPP_LIB_PATH, or install it with conda install -c conda-forge llama.cpp"
    )


class LlamaCpp:
    """One file, for sequences of at most `tokens`. Close it, or it lasts as long as this object."""

    def __init__(self, path: Path, tokens: int) -> None:
        worker = Path(__file__).with_name("worker.py")
        threads = torch.get_num_threads()
        command = [sys.executable, "-I", worker, find_library(), path, tokens, threads]
        with ExitStack() as stack:
            self._log = stack.enter_context(TemporaryFile())
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))
            stack.callback(self._process.kill)
            found = self._ask("describe", SOURCE_KEY)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.rows: int = found["rows"]
        self.tokens: int = found["tokens"]
        self.pools: bool = found["pools"]  # whether the file is for vectors
        self.ranks: bool = found["ranks"]  # whether those are a reranker's scores
        self.ends: list[int] = found["ends"]
        self.source: str | None = found["value"] or None

    def _ask(self, *request: Any) -> Any:
        process: Any = self._process
        with suppress(BrokenPipeError):  # its log says why
            process.stdin.raw.write(json.dumps(request).encode() + b"\n")
        if line := process.stdout.readline():
            return json.loads(line)
        status = process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        said = next(filter(_COMPLAINT.search, lines), f"status {status}")
        raise LlamaCppError(f"llama.cpp stops with: {said.strip()}")

    def _floats(self, *request: Any) -> Tensor:
        process: Any = self._process
        return torch.frombuffer(
            bytearray(process.stdout.read(self._ask(*request))), dtype=torch.float32
        )

    def tokenize(self, text: str) -> list[int]:
        """With the special tokens that the file asks for, and those that are written out."""
        return self._ask("tokenize", text)

    def logits(self, ids: Tensor, *, afresh: bool = True) -> Tensor:
        """`[len(ids), rows]`, after the earlier ids unless `afresh`."""
        return self._floats("logits", ids.tolist(), afresh).view(len(ids), -1)

    def vector(self, text: str, most: int) -> Tensor:
        """Pooled as the file says, and not normalized. A long text keeps its last token."""
        ids = self.tokenize(text)
        return self._floats("vector", ids[:-1][: most - 1] + ids[-1:])

    def score(self, query: str, document: str) -> Tensor:
        return self._floats("score", query, document)


@cache
def _complaint(library: Path, architecture: str) -> str | None:
    """Of a file that has only its architecture, a sound llama.cpp says that a key is missing."""
    key, value = b"general.architecture", architecture.encode()
    # Version 3, no tensors, and one key whose type is string.
    header = struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, len(key)) + key
    with TemporaryDirectory() as folder:
        path = Path(folder, "empty.gguf")
        path.write_bytes(header + struct.pack("<IQ", 8, len(value)) + value + bytes(32))
        try:
            LlamaCpp(path, 1).close()
        except LlamaCppError as error:
            return None if _LACKS_KEY.search(str(error)) else str(error)
    return None


def require_architecture(architecture: str) -> None:
    """Raises if the llama.cpp that is installed is broken, or too old. Having none is no error."""
    with suppress(MissingExtraError):
        if complaint := _complaint(library := find_library(), architecture):
            raise LlamaCppError(
                f"{library} cannot run a {architecture} model ({complaint}): install a newer "
                f"llama.cpp, or write the file without it, with {option('check', False)}"
            )


class LlamaCppRunner(CachedRunner):
    def __init__(self, file: LlamaCpp):
        super().__init__(max_seq_len=file.tokens, vocab_size=file.rows, block=PREFILL_BLOCK)
        self.file = file

    def step(self, ids: Tensor, position: int) -> Tensor:
        return self.file.logits(ids, afresh=position == 0)


class LlamaCppEncoder:
    """Texts go through the file's own tokenizer."""

    def __init__(self, file: LlamaCpp):
        self.file, self.max_seq_len = file, file.tokens

    def embed(self, texts: Sequence[str]) -> Tensor:
        return torch.stack([self.file.vector(text, self.max_seq_len) for text in texts])


class LlamaCppReranker:
    finds, takes_pairs = "labels", True

    def __init__(self, file: LlamaCpp):
        self.file = file

    def answer(self, text: str, second: str | None = None) -> Answer:
        return Answer(self.file.score(text, second or "")[None], frozenset())
