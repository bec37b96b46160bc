"""Runners for PyTorch models that see a whole text at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.evaluation.runners.causal import DEFAULT_SEQ_LEN, device_of, position_limit

BATCH = 32
SENTINEL = "<extra_id_{}>"
SENTINELS = 100
MASK_STRIDE = 6  # about the 15% that such models are trained to restore
MASK_PASSES = 2
SPAN = 3


class SentenceRunner:
    """A sentence-transformers model, with its own pooling."""

    def __init__(self, model: Any):
        self.model = model

    def embed(self, texts: Sequence[str]) -> Tensor:
        vectors = self.model.encode(
            list(texts), batch_size=BATCH, convert_to_tensor=True, show_progress_bar=False
        )
        return vectors.float().cpu()


class EncoderRunner:
    """A transformers encoder. A text's vector is the mean of its last hidden states."""

    def __init__(self, model: Any, tokenizer: Any, *, max_seq_len: int | None = None):
        self.model = model
        self._tokenizer = tokenizer
        self._device = device_of(model)
        # RoBERTa's positions start at 2.
        limit = (position_limit(model) or DEFAULT_SEQ_LEN + 2) - 2
        self._length = min(max_seq_len or limit, limit)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        return torch.cat([self._pool(batch) for batch in batches])

    def _pool(self, texts: Sequence[str]) -> Tensor:
        inputs = self._tokenizer(
            list(texts), padding=True, truncation=True, max_length=self._length, return_tensors="pt"
        ).to(self._device)
        mask = inputs["attention_mask"]
        states = self._encoder()(input_ids=inputs["input_ids"], attention_mask=mask)[0].float()
        return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)).cpu()

    def _encoder(self) -> Any:
        is_pair = self.model.config.is_encoder_decoder
        return self.model.get_encoder() if is_pair else self.model.base_model

    def _encode(self, text: str, *, truncate: bool) -> Tensor:
        ids = self._tokenizer(text, truncation=truncate, max_length=self._length)["input_ids"]
        if len(ids) > self._length:
            raise InputError(f"the prompt has {len(ids)} tokens; the model takes {self._length}")
        return torch.tensor(ids, device=self._device)


class MaskedRunner(EncoderRunner):
    """A masked language model, asked for every third token in two passes."""

    @torch.no_grad()
    def infill(self, text: str) -> Tensor:
        ids = self._encode(text, truncate=True)
        special = torch.tensor(self._tokenizer.all_special_ids, device=self._device)
        phase = torch.arange(len(ids), device=self._device) % MASK_STRIDE
        phases = torch.arange(1, MASK_STRIDE, MASK_STRIDE // MASK_PASSES, device=self._device)
        hidden = (phase == phases[:, None]) & ~torch.isin(ids, special)
        masked = torch.where(hidden, self._tokenizer.mask_token_id, ids)
        return self.model(input_ids=masked).logits[hidden].float().cpu()

    @torch.no_grad()
    def complete(self, prompt: str | None, max_new_tokens: int) -> tuple[str, str]:
        mask = self._tokenizer.mask_token
        prompt = prompt or f"She opened the {mask} and let the cat in."
        ids = self._encode(prompt, truncate=False)
        hidden = ids == self._tokenizer.mask_token_id
        if not hidden.any():
            raise InputError(f"a masked language model needs {mask} in the prompt")
        filled = torch.where(hidden, self.model(input_ids=ids[None]).logits[0].argmax(-1), ids)
        return prompt, self._tokenizer.decode(filled, skip_special_tokens=True)


class Seq2SeqRunner(EncoderRunner):
    """An encoder-decoder, teacher-forced: on T5's span corruption, or else on copying the text."""

    @torch.no_grad()
    def infill(self, text: str) -> Tensor:
        source = target = self._encode(text, truncate=True)
        sentinels = self._sentinels()
        if sentinels and len(source) > SPAN + 1:
            source, target = self._corrupt(source.tolist(), sentinels)
        return self.model(input_ids=source[None], labels=target[None]).logits[0].float().cpu()

    @torch.no_grad()
    def complete(self, prompt: str | None, max_new_tokens: int) -> tuple[str, str]:
        task = "translate English to German: " if self._sentinels() else ""
        prompt = prompt or f"{task}The old bridge is closed until Friday."
        ids = self._encode(prompt, truncate=False)[None]
        output = self.model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False)
        return prompt, self._tokenizer.decode(output[0], skip_special_tokens=True)

    def _sentinels(self) -> list[int]:
        ids = self._tokenizer.convert_tokens_to_ids([SENTINEL.format(i) for i in range(SENTINELS)])
        return [i for i in ids if i not in (None, self._tokenizer.unk_token_id)]

    def _corrupt(self, ids: list[int], sentinels: list[int]) -> tuple[Tensor, Tensor]:
        source: list[int] = []
        target: list[int] = []
        kept = 0
        starts = range(1, len(ids) - SPAN, SPAN * MASK_STRIDE // MASK_PASSES)
        for start, sentinel in zip(starts, sentinels, strict=False):
            source += [*ids[kept:start], sentinel]
            target += [sentinel, *ids[start : start + SPAN]]
            kept = start + SPAN
        source += ids[kept:]
        return torch.tensor(source, device=self._device), torch.tensor(target, device=self._device)
