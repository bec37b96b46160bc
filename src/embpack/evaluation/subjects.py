"""From whatever the caller has (a module, a runner, a name, a folder, a file) to a runner."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embpack.errors import InputError, InputTypeError, MissingFileError
from embpack.evaluation.options import Options
from embpack.evaluation.runners import Runner, Subject
from embpack.evaluation.runners.causal import CausalRunner, PlainRunner
from embpack.evaluation.runners.encoders import (
    EncoderRunner,
    MaskedRunner,
    SentenceRunner,
    Seq2SeqRunner,
)
from embpack.evaluation.runners.files import is_exported, open_exported
from embpack.integrations.opening import model_kind, open_model, open_source, open_tokenizer
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.model.twins import Caster
from embpack.texts import FilePath

Model = nn.Module | Runner | FilePath

NO_TOKENIZER = "the model has no tokenizer to turn text into ids: pass tokenizer= or --tokenizer"
_ENCODERS = {"masked": MaskedRunner, "encoder-decoder": Seq2SeqRunner, "encoder": EncoderRunner}


def open_subjects(
    model: Model, reference: Model | None, tokenizer: Any, options: Options
) -> tuple[Subject, Subject | None]:
    """The model and its reference, which by default is the model that it was made from."""
    caster = Caster(options.torch_dtype)
    if isinstance(tokenizer, str | PathLike):
        tokenizer = open_tokenizer(tokenizer)
    subject = _open(model, tokenizer, options, caster)
    if tokenizer is not None:
        subject = replace(subject, tokenizer=tokenizer)
    if reference is None and subject.source is None:
        return subject, None
    if reference is None:
        reference = open_origin(subject, options.torch_dtype)
    # The reference takes the quick way: the modes agree, and only the model's is under test.
    options = replace(options, model_mode="hybrid", max_seq_len=None)
    return subject, _open(reference, subject.tokenizer, options, caster)


def open_origin(subject: Subject, dtype: torch.dtype | None) -> nn.Module:
    """The float model that a folder or an exported file was made from."""
    try:
        if subject.opened is not None:
            return open_source(subject.opened, dtype=dtype)
        opened = open_model(str(subject.source), dtype=dtype)
        return open_source(opened, dtype=dtype) if opened.packed else opened.model
    except (OSError, ValueError) as error:
        raise MissingFileError(
            f"cannot open {subject.source}, which the model was made from ({error}); "
            "name the float model with --reference"
        ) from error


def open_as_stored(name: FilePath) -> nn.Module | None:
    """The module in the type that it is stored in, to count its bytes. None for an export."""
    return None if is_exported(Path(name)) else open_model(name).model


def _open(model: Model, tokenizer: Any, options: Options, caster: Caster) -> Subject:
    if isinstance(model, Runner):
        return Subject(model, tokenizer)
    if isinstance(model, nn.Module):
        tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        return Subject(runner_for(caster.ready(model), tokenizer, options), tokenizer)
    if not isinstance(model, str | PathLike):
        raise InputTypeError(f"a model is a module, a runner or a path, got {type(model).__name__}")
    if is_exported(Path(model)):
        subject = _limited(open_exported(Path(model)), options.max_seq_len)
        return replace(subject, tokenizer=tokenizer) if subject.tokenizer is None else subject
    opened = open_model(model, dtype=options.torch_dtype)
    tokenizer = tokenizer if opened.tokenizer is None else opened.tokenizer
    source = opened.source if opened.packed else None
    return Subject(runner_for(opened.model, tokenizer, options), tokenizer, source, opened)


def _limited(subject: Subject, max_seq_len: int | None) -> Subject:
    size = getattr(subject.runner, "max_seq_len", None)
    if max_seq_len is not None and size is not None:
        if max_seq_len > size:
            raise InputError(f"max_seq_len {max_seq_len} exceeds the file's KV cache of {size}")
        subject.runner.max_seq_len = max_seq_len  # type: ignore[union-attr]
    return subject


def runner_for(model: nn.Module, tokenizer: Any, options: Options) -> Runner:
    if is_sentence_transformer(model):
        return SentenceRunner(model)
    if not hasattr(model, "get_input_embeddings"):
        if options.model_mode == "kv":
            raise InputError(f"{type(model).__name__} has no KV cache that model_mode kv could use")
        return PlainRunner(model, max_seq_len=options.max_seq_len)
    kind = model_kind(model)
    if kind == "causal":
        return CausalRunner(model, mode=options.model_mode, max_seq_len=options.max_seq_len)
    if tokenizer is None:
        raise InputError(NO_TOKENIZER)
    return _ENCODERS[kind](model, tokenizer, max_seq_len=options.max_seq_len)
