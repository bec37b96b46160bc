"""A sentence-transformers model's settings: those for the host's text, and those for the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError
from embpack.integrations.transformers.internals import leave_prompt_out_with
from embpack.nn import QuantizedEmbedding, QuantizedModule

UNLIMITED_TOKENS = 8192  # for a model that states no limit


@dataclass(frozen=True)
class TextSettings:
    """What the host does to a text before the graph gets its ids."""

    max_seq_len: int
    prompt: str = ""

    def tokenize(
        self,
        tokenizer: Any,
        texts: Sequence[str],
        seconds: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        **options: Any,
    ) -> Any:
        prompted = [self.prompt + text for text in texts]
        most = limit or self.max_seq_len
        return tokenizer(prompted, seconds, truncation=True, max_length=most, **options)


def _is(module: nn.Module, name: str) -> bool:
    return any(base.__name__ == name for base in type(module).__mro__)


def text_settings(model: Any) -> TextSettings:
    cutting = getattr(model.tokenizer, "truncation", None)  # a static model's own
    limit = cutting["max_length"] if cutting else model.max_seq_length
    prompt = model.prompts.get(model.default_prompt_name) or ""
    return TextSettings(limit if limit and limit < 2**20 else UNLIMITED_TOKENS, prompt)


def as_transformers_tokenizer(tokenizer: Any) -> Any:
    """A static model's is of the `tokenizers` library, and is used without special tokens."""
    import tokenizers
    import transformers

    if not isinstance(tokenizer, tokenizers.Tokenizer):
        return tokenizer
    plain = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    plain.post_processor = tokenizers.processors.Sequence([])
    # The mask keeps padding out of the mean, and a new special token would change how text splits.
    special = (token for token in plain.get_added_tokens_decoder().values() if token.special)
    pad = next((token.content for token in special), None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token=pad)


def refuse_unless_plain_text(model: Any) -> None:
    for module in model.modules():
        if "message" in getattr(module, "modality_config", ()):
            raise InputError(
                f"this {type(model).__name__} puts each text into a chat template, which a single "
                "file does not hold; export it as an ONNX folder"
            )


class _MaskedBag(nn.Module):
    """A static model's mean, over a padded batch."""

    def __init__(self, bag: Any) -> None:
        super().__init__()
        if isinstance(bag, QuantizedModule):
            self.rows: nn.Module = QuantizedEmbedding(bag.table)
        else:
            self.rows = nn.Embedding.from_pretrained(bag.weight)

    def forward(self, features: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        weights = features["attention_mask"][..., None].float()
        total = (self.rows(features["input_ids"]) * weights).sum(1)
        return features | {"sentence_embedding": total / weights.sum(1).clamp(min=1)}


class _Splade(nn.Module):
    """The library's own loops over the tokens, which would fix their number."""

    def __init__(self, pooling: Any) -> None:
        super().__init__()
        self.is_max = pooling.pooling_strategy == "max"
        self.twice = pooling.activation_function == "log1p_relu"

    def forward(self, features: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        logits = features["token_embeddings"] * features["attention_mask"][..., None]
        weights = logits.relu().log1p().log1p() if self.twice else logits.relu().log1p()
        return features | {"sentence_embedding": weights.amax(1) if self.is_max else weights.sum(1)}


def _after_prompt(mask: Tensor, length: int) -> Tensor:
    return mask * (mask.cumsum(1) > length)


class SentenceVectors(nn.Module):
    """`encode`, from the ids on. It changes `model`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.extra = model, {}
        if prompt := text_settings(model).prompt:
            length = model.preprocess(["a"], prompt=prompt).get("prompt_length")
            self.extra = {"prompt_length": length} if length else {}
        for module in list(model.modules()):
            if _is(module, "Pooling"):
                leave_prompt_out_with(module, _after_prompt)
            elif _is(module, "StaticEmbedding") and not hasattr(module, "masked"):
                module.masked = _MaskedBag(module.embedding)
                module.forward = module.masked.forward
            elif _is(module, "SpladePooling"):
                module.forward = _Splade(module).forward

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask} | self.extra
        vectors = self.model(features)["sentence_embedding"]
        if most := getattr(self.model, "max_active_dims", None):
            kept = vectors.abs().topk(min(most, vectors.shape[1])).indices
            return torch.zeros_like(vectors).scatter(1, kept, vectors.gather(1, kept))
        width = getattr(self.model, "truncate_dim", None)
        return vectors[:, :width] if width else vectors
