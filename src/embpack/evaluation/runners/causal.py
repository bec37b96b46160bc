"""Runners for causal language models in PyTorch, float or packed."""

from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError, InputTypeError
from embpack.evaluation.runners.cached import CachedRunner

PREFILL_BLOCK = 256
DEFAULT_SEQ_LEN = 512


def position_limit(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def device_of(model: nn.Module) -> torch.device:
    return next(iter([*model.parameters(), *model.buffers()])).device


class CausalRunner(CachedRunner):
    """A transformers model.

    Mode "kv" takes one token a step through a cache of fixed size; "hybrid" prefills in blocks.
    """

    def __init__(self, model: Any, *, mode: str = "hybrid", max_seq_len: int | None = None):
        limit = position_limit(model)
        if max_seq_len is None:
            max_seq_len = limit or DEFAULT_SEQ_LEN
            if mode == "kv":  # every step attends over the whole cache, however empty
                max_seq_len = min(max_seq_len, DEFAULT_SEQ_LEN)
        if limit and max_seq_len > limit:
            raise InputError(f"max_seq_len {max_seq_len} exceeds the model's {limit} positions")
        super().__init__(
            max_seq_len=max_seq_len,
            vocab_size=model.config.get_text_config().vocab_size,
            block=1 if mode == "kv" else PREFILL_BLOCK,
        )
        self.model = model
        self._fixed_size = mode == "kv"
        self._device = device_of(model)
        self._cache: Any = None

    @torch.no_grad()
    def step(self, ids: Tensor, position: int) -> Tensor:
        if position == 0:
            self._cache = self._empty_cache()
        output = self.model(input_ids=ids[None].to(self._device), cache=self._cache, use_cache=True)
        self._cache = getattr(output, "cache", None)
        if self._cache is None:
            raise InputError(f"{type(self.model).__name__} keeps no KV cache")
        return output.logits[0].cpu()

    def _empty_cache(self) -> Any:
        from transformers import StaticCache

        if self._fixed_size:
            return StaticCache(config=self.model.config, max_cache_len=self.max_seq_len)
        return None  # the model makes the growing cache that suits it


class PlainRunner(CachedRunner):
    """Any module from `[1, n]` ids to `[1, n, vocab]` logits. Each step reruns the sequence."""

    def __init__(self, model: nn.Module, *, max_seq_len: int | None = None):
        self.model = model
        self._device = device_of(model)
        self._ids = torch.zeros(0, dtype=torch.long)
        vocab_size = self.step(torch.zeros(1, dtype=torch.long), 0).shape[1]
        max_seq_len = max_seq_len or DEFAULT_SEQ_LEN
        super().__init__(max_seq_len=max_seq_len, vocab_size=vocab_size, block=max_seq_len)

    @torch.no_grad()
    def step(self, ids: Tensor, position: int) -> Tensor:
        self._ids = torch.cat([self._ids[:position], ids])
        output = self.model(self._ids[None].to(self._device))
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, len(self._ids)):
            raise InputTypeError(
                f"{type(self.model).__name__} does not map [1, n] ids to [1, n, vocab] logits: "
                "pass a runner for it instead"
            )
        return logits[0, position:].cpu()
