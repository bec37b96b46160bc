"""Statistics for a model's tables, from its own samples, its tokenizer and the user's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError, InputTypeError
from embpack.integrations.transformers import sampling
from embpack.integrations.transformers.hub import load_tokenizer
from embpack.integrations.transformers.priors import kept_ids, token_prior
from embpack.integrations.transformers.sampling import Progress
from embpack.integrations.transformers.structure import model_kind, outermost_models, token_tables
from embpack.model.calibration import Tables, observe_batches, observing
from embpack.nn import float_matrix, module_kind
from embpack.quantizers import Statistics
from embpack.quantizers.statistics import blend
from embpack.texts import read_chunks

# Tokens are counted in this much of the user's text, and the model runs on an even sample of it.
MOST_CHARACTERS = 1 << 23
MOST_RUN_TOKENS = 8192
_WINDOW = 256
# The tokenizer's share of the importance. A causal LM's samples are the most like real text.
_PRIOR_SHARE = {"causal": 0.15, "encoder-decoder": 0.5, "masked": 0.5, "encoder": 0.5}
_SAMPLERS: dict[str, Callable[..., object]] = {
    "causal": sampling.sample_ids,
    "encoder-decoder": sampling.sample_answers,
    "masked": sampling.sample_fillings,
}

Found = dict[str, Statistics]


def calibrate(
    model: nn.Module,
    tables: Tables,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Found:
    """How each table is used. The model is left as it was.

    `calibration` is a text file's path, texts, or batches. In a transformers model it counts for
    half, so that one domain does not starve the others.
    """
    if not tables:
        return {}
    found = {name: Statistics() for name in tables}
    owners = [inner for inner in outermost_models(model) if _token_tables_of(inner, tables)]
    if tokenizer is None and len(owners) == 1:
        tokenizer = _own_tokenizer(model, owners[0])
    if calibration is not None:  # first, so that bad data is refused before the long part
        found = _from_user(model, owners, tables, calibration, tokenizer, seed)
    for owner in owners:
        for name, own in _from_model(owner, tables, tokenizer, seed, progress).items():
            found[name] = blend(own, found[name])
    return found


def _token_tables_of(owner: Any, tables: Tables) -> list[str]:
    tokens = token_tables(owner) or []
    return [name for name, modules in tables.items() if any(m in tokens for m in modules)]


def _own_tokenizer(model: nn.Module, owner: Any) -> Any:
    """The tokenizer that came with the model, if it is to be had."""
    if (carried := getattr(model, "tokenizer", None)) is not None:  # as sentence-transformers does
        return carried
    with suppress(OSError, ValueError, ImportError):
        return load_tokenizer(owner.name_or_path) if owner.name_or_path else None
    return None


def _from_model(
    owner: Any, tables: Tables, tokenizer: Any, seed: int, progress: Progress | None
) -> Found:
    inside = set(owner.modules())
    tables = {name: modules for name, modules in tables.items() if inside.intersection(modules)}
    kind, found = model_kind(owner), {name: Statistics() for name in tables}
    if kind in _SAMPLERS and owner.main_input_name == "input_ids":
        # A small vocabulary has little to estimate.
        count, length = (160, 80) if sampling.vocabulary_size(owner) >= 8192 else (64, 32)
        with observing(owner, tables) as observer:
            _SAMPLERS[kind](
                owner, tokenizer, count=count, length=length, seed=seed, progress=progress
            )
        found = observer.statistics(lookup_share=0.0)
    for name in _token_tables_of(owner, tables):
        found[name] = _with_prior(owner, tokenizer, tables[name][0], found[name])
    return found


def _with_prior(owner: Any, tokenizer: Any, table: nn.Module, observed: Statistics) -> Statistics:
    rows, kind = len(float_matrix(table)), model_kind(owner)
    guessed = tokenizer is not None or kind != "encoder"
    prior = Statistics(
        importance=token_prior(tokenizer, rows) if guessed else None,
        kept=kept_ids(owner, tokenizer, rows),
    )
    return blend(observed, prior, _PRIOR_SHARE[kind])


def add_prior(model: nn.Module, table: nn.Module, observed: Statistics) -> Statistics:
    """`observed`, with what the model's tokenizer says if `table` is one of its token tables."""
    for owner in outermost_models(model):
        if table in (token_tables(owner) or []):
            return _with_prior(owner, _own_tokenizer(model, owner), table, observed)
    return observed


def _items(calibration: Any) -> Iterator[Any]:
    if isinstance(calibration, str | PathLike):
        return read_chunks(calibration)
    if isinstance(calibration, Tensor | Mapping):  # one batch
        return iter([calibration])
    if not isinstance(calibration, Iterable):
        raise InputTypeError(
            "calibration must be a text file's path, texts or batches, "
            f"got {type(calibration).__name__}"
        )
    return iter(calibration)


def _from_user(
    model: nn.Module, owners: list[Any], tables: Tables, calibration: Any, tokenizer: Any, seed: int
) -> Found:
    items = _items(calibration)
    first = next(items, None)
    if first is None:
        raise InputError("calibration holds no texts or batches")
    items = chain([first], items)
    # sentence-transformers and peft only wrap the model that takes the tokenizer's output.
    wraps = hasattr(model, "get_base_model") or hasattr(model, "tokenizer")
    owner = owners[0] if owners and (wraps or owners[0] is model) else None
    if not isinstance(first, str):
        if owner is None:
            return observe_batches(model, tables, items)
        return observe_batches(owner, tables, (as_keywords(owner, batch) for batch in items))
    if tokenizer is None:
        raise InputError("calibration on text needs a tokenizer: pass tokenizer=, or batches")
    windows = text_windows(items, tokenizer, _WINDOW)
    if not owners:
        return observe_batches(model, tables, (ids[None] for ids in even_sample(windows)))
    return _from_text(owners[0], tables, windows, tokenizer, seed)


def as_keywords(owner: Any, batch: Any) -> Any:
    """A batch of ids, or a tokenizer's output, as the model's keywords on its device."""
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor):
        batch = dict(zip(("input_ids", "attention_mask"), batch, strict=False))
    given = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    keywords = {
        key: torch.atleast_2d(torch.as_tensor(value)).to(owner.device)
        for key, value in given.items()
        if value is not None and not isinstance(value, str)
    }
    answered = keywords.keys() & {"labels", "decoder_input_ids"}
    if getattr(owner.config, "is_encoder_decoder", False) and not answered:
        keywords["decoder_input_ids"] = keywords["input_ids"]  # the decoder reads the text too
    return keywords


def text_windows(texts: Iterator[str], tokenizer: Any, length: int) -> list[Tensor]:
    windows: list[Tensor] = []
    room = MOST_CHARACTERS
    for text in texts:
        if not isinstance(text, str):
            raise InputTypeError(f"calibration mixes texts with {type(text).__name__}")
        if text.strip() and (ids := tokenizer.encode(text[:room], verbose=False)):
            windows += torch.tensor(ids).split(length)
        room -= len(text)
        if room <= 0:
            break
    if not windows:
        raise InputError("calibration holds no text")
    return windows


def even_sample(windows: list[Tensor]) -> list[Tensor]:
    return windows[:: -(-sum(map(len, windows)) // MOST_RUN_TOKENS)]


def _from_text(
    owner: Any, tables: Tables, windows: list[Tensor], tokenizer: Any, seed: int
) -> Found:
    ids, known = torch.cat(windows), sampling.vocabulary_size(owner)
    if ids.max() >= known:
        raise InputError(
            f"the tokenizer gives id {int(ids.max())}, but the model has {known:,} tokens"
        )
    found = {name: Statistics() for name in tables}
    multiplies = any(module_kind(m) == "linear" for modules in tables.values() for m in modules)
    if multiplies and owner.main_input_name == "input_ids":
        length = sampling.context_length(owner, _WINDOW)
        run = [piece for window in even_sample(windows) for piece in window.split(length)]
        if model_kind(owner) == "masked":
            generator = torch.Generator().manual_seed(seed)
            run = [sampling.hide_some(window, tokenizer, generator)[0] for window in run]
        found = observe_batches(owner, tables, (as_keywords(owner, window) for window in run))
    for name in _token_tables_of(owner, tables):
        rows = len(float_matrix(tables[name][0]))
        counts = Statistics(importance=torch.bincount(ids, minlength=rows)[:rows])
        found[name] = blend(found[name], counts)
    return found
