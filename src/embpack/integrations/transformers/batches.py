"""Calibration batches for a whole model: its own samples, and the user's text if there is any."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.integrations.transformers import sampling
from embpack.integrations.transformers.calibrating import as_keywords, even_sample, text_windows
from embpack.integrations.transformers.structure import model_kind, outermost_models
from embpack.texts import FilePath, read_chunks

SAMPLES, SAMPLE_LENGTH = 96, 168  # together just under the tokens that the fit replays
_BATCH = 4
_CHAT_SHARE = 1 / 4  # every prompt of a chat model begins with its template


def _text_batches(owner: Any, tokenizer: Any, text: FilePath) -> list[Tensor]:
    if tokenizer is None:
        raise InputError("calibration on text needs a tokenizer: give --tokenizer")
    length, known = sampling.context_length(owner, SAMPLE_LENGTH), sampling.vocabulary_size(owner)
    windows = even_sample(text_windows(read_chunks(text), tokenizer, length))
    if (largest := int(torch.cat(windows).max())) >= known:
        raise InputError(f"the tokenizer gives id {largest}, but the model has {known:,} tokens")
    return [window[None] for window in windows]


def _own_batches(
    owner: Any, tokenizer: Any, count: int, seed: int, progress: sampling.Progress | None
) -> list[Tensor]:
    if model_kind(owner) == "causal":
        ids = sampling.sample_ids(
            owner,
            tokenizer,
            count=count,
            length=SAMPLE_LENGTH,
            seed=seed,
            chat_share=_CHAT_SHARE,
            progress=progress,
        )
    else:
        generator = torch.Generator().manual_seed(seed)
        length = sampling.context_length(owner, SAMPLE_LENGTH)
        ids = sampling.made_up_inputs(owner, tokenizer, count, length, generator)
        if model_kind(owner) == "masked":
            ids[::2] = sampling.hide_some(ids[::2], tokenizer, generator)[0]
    return list(ids.split(_BATCH))


def calibration_calls(
    model: Any,
    tokenizer: Any,
    *,
    text: FilePath | None = None,
    seed: int = 0,
    progress: sampling.Progress | None = None,
) -> list[Callable[[], object]]:
    """Each runs one batch through the model. A text takes the place of half of the samples."""
    owner = outermost_models(model)[0]
    if owner.main_input_name != "input_ids":
        raise InputError(
            f"{type(owner).__name__} does not read tokens, so it cannot make its own calibration "
            "data: use embpack.prepare and embpack.convert, with your inputs between them"
        )
    batches = [] if text is None else _text_batches(owner, tokenizer, text)
    batches += _own_batches(owner, tokenizer, SAMPLES // 2 if batches else SAMPLES, seed, progress)
    if owner is model:
        return [partial(model, **as_keywords(owner, ids)) for ids in batches]
    # sentence-transformers has layers of its own after the encoder.
    masked = ({"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches)
    return [partial(model, as_keywords(owner, features)) for features in masked]
