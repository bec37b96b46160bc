"""Gives language models and encoders an interface of plain tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from embpack.errors import InputError, option

UNLIMITED_TOKENS = 8192  # for a model that states no limit


class _GrowingLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor):
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def get_seq_length(self) -> int:
        return self.keys.shape[-2]


def _use_plain_attention(model: nn.Module) -> None:
    """Fused attention picks its masks by looking at values, which a graph cannot."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.set_attn_implementation("eager")


def empty_cache(model: Any, batch: int, length: int) -> list[Tensor]:
    """Zeros `[batch, heads, length, head width]`: keys, then values, for each layer in turn."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(input_ids=torch.zeros(1, 1, dtype=torch.long), cache=cache, use_cache=True)
    states = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    shapes = [state.shape for state in states if isinstance(state, Tensor) and state.dim() == 4]
    if not shapes or len(shapes) != len(states):
        raise InputError(
            f"{type(model).__name__} keeps a state other than a key-value cache; "
            "export it from Python with example inputs"
        )
    return [torch.zeros(batch, heads, length, width) for _, heads, _, width in shapes]


class GrowingCacheLM(nn.Module):
    """`(input_ids, attention_mask, position_ids, past) -> (logits, *present)`, all sizes free."""

    def __init__(self, model: nn.Module):
        super().__init__()
        _use_plain_attention(model)
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        past: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        layers = [_GrowingLayer(*pair) for pair in zip(past[::2], past[1::2], strict=True)]
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=Cache(layers=layers),
            use_cache=True,
        ).logits
        return logits, *(state for layer in layers for state in (layer.keys, layer.values))

    def example(self) -> tuple[tuple[Any, ...], Any]:
        """Example inputs, and their `dynamic_shapes`."""
        batch, tokens, seen = 2, 3, 4
        ids = torch.zeros(batch, tokens, dtype=torch.long)
        mask = torch.ones(batch, seen + tokens, dtype=torch.long)
        positions = torch.arange(seen, seen + tokens).repeat(batch, 1)
        past = empty_cache(self.model, batch, seen)
        free = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
        shapes = (free, free, free, [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * len(past))
        return (ids, mask, positions, past), shapes


class ByKeyword(nn.Module):
    """Passes its positional arguments on under `names`."""

    def __init__(self, model: nn.Module, names: list[str]):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values: Any) -> Any:
        return self.model(**dict(zip(self.names, values, strict=True)))


def without_cache(model: nn.Module) -> None:
    """Make any transformers model inside `model` return only tensors, in place."""
    _use_plain_attention(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.use_cache = False


def is_sentence_model(model: nn.Module) -> bool:
    return any(base.__name__ == "SentenceTransformer" for base in type(model).__mro__)


def token_limit(model: Any) -> int:
    """The most tokens that a language model or an encoder takes."""
    if is_sentence_model(model):
        return model.max_seq_length or UNLIMITED_TOKENS
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", UNLIMITED_TOKENS)
    # RoBERTa's positions start after its padding index.
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def planned_tokens(model: Any, max_seq_len: int | None, default: int) -> int:
    """The length for a target that plans its memory ahead."""
    limit = token_limit(model)
    if max_seq_len is not None and max_seq_len > limit:
        raise InputError(
            f"{option('max_seq_len', max_seq_len)} exceeds the model's {limit} positions"
        )
    return max_seq_len or min(default, limit)


class PooledEncoder(nn.Module):
    """`(input_ids, attention_mask) -> [batch, width]`.

    A sentence-transformers model keeps its own pooling. Any other takes the mean of its tokens.
    """

    def __init__(self, model: nn.Module):
        super().__init__()
        _use_plain_attention(model)
        self.own_pooling = is_sentence_model(model)
        self.model: Any = model if self.own_pooling else model.base_model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.own_pooling:
            return self.model(features)["sentence_embedding"]
        weights = attention_mask[..., None].float()
        return (self.model(**features)[0] * weights).sum(1) / weights.sum(1).clamp(min=1)

    def example(self, *, most: int | None = None) -> tuple[tuple[Any, ...], Any]:
        """Example inputs, and `dynamic_shapes` that allow up to `most` texts and tokens."""
        ids = torch.zeros(2, 3, dtype=torch.long)
        free = dict.fromkeys((0, 1), Dim.DYNAMIC(max=most))
        return (ids, torch.ones_like(ids)), (free, free)
