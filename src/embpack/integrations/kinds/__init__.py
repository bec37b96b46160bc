"""The kinds of model that embpack knows. To add one, write its file and list it here."""

from typing import Any

from torch import nn

from embpack.errors import InputTypeError
from embpack.integrations.kinds.causal import CausalModel
from embpack.integrations.kinds.dual_encoder import DualEncoder
from embpack.integrations.kinds.encoder import Encoder
from embpack.integrations.kinds.encoder_decoder import EncoderDecoder
from embpack.integrations.kinds.heads import Classifier, QuestionAnswering, Tagger
from embpack.integrations.kinds.masked import MaskedModel
from embpack.integrations.kinds.plain import PlainModule
from embpack.integrations.kinds.sentence import (
    CrossEncoder,
    MultiVectorEncoder,
    SentenceModel,
    SparseEncoder,
)
from embpack.integrations.kinds.speech import Speech
from embpack.integrations.kinds.vision_language import VisionLanguage
from embpack.integrations.transformers.structure import outermost_models, unwrapped

# A model is of the first kind that matches it.
KINDS: tuple[type[PlainModule], ...] = (
    CrossEncoder,
    SparseEncoder,
    MultiVectorEncoder,
    SentenceModel,
    Classifier,
    Tagger,
    QuestionAnswering,
    DualEncoder,
    Speech,
    EncoderDecoder,
    VisionLanguage,
    CausalModel,
    MaskedModel,
    Encoder,
    PlainModule,
)


def kind_of(model: Any, tokenizer: Any = None) -> PlainModule:
    """The model with its kind's answers. `tokenizer` takes the place of the one it came with."""
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"the model must be an nn.Module, got {type(model).__name__}")
    core = unwrapped(model)
    tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    parts = [kind_of(inner, tokenizer) for inner in outermost_models(core) if inner is not core]
    return next(kind for kind in KINDS if kind.matches(core))(model, tokenizer, parts)
