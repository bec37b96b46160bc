"""A sentence-transformers model, which has layers of its own after its encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embpack.integrations.folders import save_folder
from embpack.integrations.kinds.plain import PlainModule
from embpack.integrations.sentence_transformers import (
    holds_sentence_transformer,
    is_sentence_transformer,
    load_sentence_transformer,
)
from embpack.model.intercept import Call
from embpack.model.kind import Sampling
from embpack.model.runners import BATCH, Runner
from embpack.texts import FilePath


class SentenceModel(PlainModule):
    name = "sentence"
    compared_by = ("similarity",)

    @classmethod
    def matches(cls, model: Any) -> bool:
        return is_sentence_transformer(model)

    @classmethod
    def holds(cls, name: str, revision: str | None = None) -> bool:
        return holds_sentence_transformer(name, revision)

    @classmethod
    def load(cls, name: str, dtype: torch.dtype | None, revision: str | None = None) -> Any:
        return load_sentence_transformer(name, dtype, revision)

    def save(self, path: FilePath, tokenizer: Any = None) -> None:
        save_folder(self.model, path, tokenizer=tokenizer)

    def call(self, batch: Any) -> Call:
        if self.parts:
            return self._whole(self.parts[0].call(batch))
        return super().call((dict(batch),) if isinstance(batch, Mapping) else batch)

    def sample(self, sampling: Sampling) -> list[Call]:
        return list(map(self._whole, super().sample(sampling)))

    def text_calls(self, windows: list[Tensor], seed: int) -> list[Call]:
        return list(map(self._whole, super().text_calls(windows, seed)))

    def _whole(self, call: Call) -> Call:
        """The encoder's call as one of the whole model, unless a router picks among several."""
        if len(self.parts) != 1 or "input_ids" not in call.kwargs:
            return call
        mask = torch.ones_like(call.kwargs["input_ids"])
        return Call(self.model, ({"attention_mask": mask} | call.kwargs,), {})

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return SentenceRunner(self.model)


class SentenceRunner:
    """A sentence-transformers model, with its own pooling."""

    def __init__(self, model: Any):
        self.model = model

    def embed(self, texts: Sequence[str]) -> Tensor:
        vectors = self.model.encode(
            list(texts), batch_size=BATCH, convert_to_tensor=True, show_progress_bar=False
        )
        return vectors.float().cpu()
