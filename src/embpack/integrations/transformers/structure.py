"""What a transformers model is made of. Nothing here imports transformers."""

import sys
from typing import Any, Literal

from torch import nn

from embpack.nn import float_matrix, module_kind

ModelKind = Literal["causal", "encoder-decoder", "masked", "encoder"]


def is_transformers_model(module: object) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def outermost_models(module: nn.Module) -> list[Any]:
    """The module itself if it is a transformers model, or else those that it wraps."""
    if is_transformers_model(module):
        return [module]
    found = (model for child in module.children() for model in outermost_models(child))
    return list(dict.fromkeys(found))


def _embeddings(model: Any, getter: str) -> nn.Module | None:
    try:
        module = getattr(model, getter)()
    except (NotImplementedError, AttributeError):  # a model of images or sound has none
        return None
    module = getattr(module, "base_layer", module)  # peft wraps the real one
    return module if isinstance(module, nn.Module) and module_kind(module) else None


def token_tables(model: nn.Module) -> list[nn.Module] | None:
    """A transformers model's input and output embeddings; None for any other module."""
    if not is_transformers_model(model):
        return None
    inputs = _embeddings(model, "get_input_embeddings")
    if inputs is not None and module_kind(inputs) == "linear":  # it projects patches or frames
        inputs = None
    outputs = _embeddings(model, "get_output_embeddings")
    if inputs is not None and outputs is not None:
        (tokens, _), (rows, width) = float_matrix(inputs).shape, float_matrix(outputs).shape
        if rows == width != tokens:  # DeBERTa names a hidden layer as its output embeddings
            outputs = None
    return [module for module in (inputs, outputs) if module is not None]


def model_kind(model: Any) -> ModelKind:
    """What a model predicts. One that gives no token logits counts as an encoder."""
    if hasattr(model, "get_base_model"):  # peft
        model = model.get_base_model()
    if not is_transformers_model(model) or _embeddings(model, "get_output_embeddings") is None:
        return "encoder"
    if getattr(model.config, "is_encoder_decoder", False):
        return "encoder-decoder"
    return "causal" if model.can_generate() else "masked"
