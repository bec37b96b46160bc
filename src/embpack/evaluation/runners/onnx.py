"""Runners for the files of the `onnx` and `qnn` targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.evaluation.runners.files import Subject
from embpack.exporters.files import companion_folder, graph_file, read_manifest
from embpack.exporters.onnx.checking import open_session
from embpack.exporters.qnn.runtime import check_soc, context_path, htp_session
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.model.runners import BATCH, PREFILL_BLOCK, CachedRunner, Runner


def _run(session: Any, *inputs: np.ndarray) -> list[np.ndarray]:
    names = (spec.name for spec in session.get_inputs())
    return session.run(None, dict(zip(names, inputs, strict=True)))


class GrowingRunner(CachedRunner):
    """A language model of the `onnx` target."""

    def __init__(self, session: Any, max_seq_len: int):
        vocab_size = session.get_outputs()[0].shape[-1]
        super().__init__(max_seq_len=max_seq_len, vocab_size=vocab_size, block=PREFILL_BLOCK)
        self._session = session
        shapes = [spec.shape for spec in session.get_inputs()[3:]]
        self._empty = [np.zeros((1, heads, 0, width), np.float32) for _, heads, _, width in shapes]
        self._past = self._empty

    def step(self, ids: Tensor, position: int) -> Tensor:
        end, past = position + len(ids), self._past if position else self._empty
        mask, positions = np.ones((1, end), np.int64), np.arange(position, end, dtype=np.int64)
        logits, *self._past = _run(self._session, ids[None].numpy(), mask, positions[None], *past)
        return torch.from_numpy(logits[0])


class StepRunner(CachedRunner):
    """A language model of the `qnn` target, in a session on the HTP or on the CPU."""

    def __init__(self, session: Any):
        self._session = session
        self._past = [np.zeros(spec.shape, np.float32) for spec in session.get_inputs()[2:]]
        vocab_size = session.get_outputs()[0].shape[-1]
        super().__init__(max_seq_len=self._past[0].shape[2] + 1, vocab_size=vocab_size)

    def step(self, ids: Tensor, position: int) -> Tensor:
        """What an earlier text left in the cache is masked, so nothing needs clearing."""
        place = np.array([position], np.int64)
        logits, *newest = _run(self._session, ids[None].numpy(), place, *self._past)
        pairs = zip(self._past, newest, strict=True)
        self._past = [np.concatenate([old[:, :, 1:], new], axis=2) for old, new in pairs]
        return torch.from_numpy(logits[0])


class BatchEncoder:
    """An encoder of the `onnx` target."""

    def __init__(self, session: Any, tokenizer: Any, max_seq_len: int):
        self._session, self._tokenizer, self._length = session, tokenizer, max_seq_len

    def embed(self, texts: Sequence[str]) -> Tensor:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        return torch.from_numpy(np.concatenate([self._vectors(batch) for batch in batches]))

    def _tokens(self, texts: Sequence[str], **padding: Any) -> tuple[np.ndarray, np.ndarray]:
        found = self._tokenizer(
            list(texts), truncation=True, max_length=self._length, return_tensors="np", **padding
        )
        return found["input_ids"].astype(np.int64), found["attention_mask"].astype(np.int64)

    def _vectors(self, texts: Sequence[str]) -> np.ndarray:
        return _run(self._session, *self._tokens(texts, padding=True))[0]


class OneTextEncoder(BatchEncoder):
    """An encoder of the `qnn` target: one text a run, padded to the graph's length."""

    def _vectors(self, texts: Sequence[str]) -> np.ndarray:
        ids, mask = self._tokens(texts, padding="max_length", padding_side="right")
        lasts = (mask.sum(1, keepdims=True) - 1).clip(min=0)
        rows = zip(ids, lasts, strict=True)
        return np.concatenate([_run(self._session, row[None], last)[0] for row, last in rows])


def open_onnx(path: Path, tokenizer: Any = None) -> Subject:
    """A `qnn` graph runs from its context binary, wholly on the HTP or on its simulator."""
    manifest = read_manifest(path)
    if manifest.task not in (None, "text-generation", "feature-extraction"):
        raise InputError(f"eval does not run an export for {manifest.task}")
    tokenizer = load_tokenizer(str(companion_folder(path))) or tokenizer
    if manifest.kind == "encoder" and tokenizer is None:
        raise InputError(f"{path} was exported without tokenizer=, which an encoder needs here")
    runner: Runner
    length, causal = manifest.details["max_seq_len"], manifest.kind == "causal"
    if manifest.target == "qnn":
        session = htp_session(context_path(path), check_soc(manifest.details["soc"]))
        runner = StepRunner(session) if causal else OneTextEncoder(session, tokenizer, length)
    else:
        session = open_session(graph_file(path, "model", "model"))
        runner = (
            GrowingRunner(session, length) if causal else BatchEncoder(session, tokenizer, length)
        )
    return Subject(runner, tokenizer, manifest.source)
