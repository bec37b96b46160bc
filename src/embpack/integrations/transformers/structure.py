"""What a transformers model is made of. Nothing here imports transformers."""

import copy
import sys
from typing import Any

from torch import nn

from embpack.errors import InputError
from embpack.nn import float_matrix, module_kind
from embpack.torch_internals import uncompiled

# Indexed by token too: Gemma 3n's and Gemma 4's inputs for each layer, and NeoMME's for attention.
_FURTHER_TABLES = ("embed_tokens_per_layer", "value_embeddings")
# Granite's published names for its layers, which transformers respells and other readers need.
GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
# Llama 4's chunks and temperature, GPT-Neo's and RecurrentGemma's windows, and Mamba 2's chunks.
_TURNING_FIELDS = (
    "attention_chunk_size", "floor_scale", "window_size", "attention_window_size", "chunk_size",
    "mamba_chunk_size",
)  # fmt: skip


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


def output_head(model: Any) -> nn.Module | None:
    return _embeddings(model, "get_output_embeddings")


def token_tables(model: nn.Module) -> list[nn.Module] | None:
    """A transformers model's tables of tokens, and then its head; None for any other module."""
    if not is_transformers_model(model):
        return None
    inputs = _embeddings(model, "get_input_embeddings")
    if inputs is not None and module_kind(inputs) == "linear":  # it projects patches or frames
        inputs = None
    outputs = output_head(model)
    if inputs is not None and outputs is not None:
        (tokens, _), (rows, width) = float_matrix(inputs).shape, float_matrix(outputs).shape
        if rows == width != tokens:  # DeBERTa names a hidden layer as its output embeddings
            outputs = None
    further = (m for name, m in model.named_modules() if is_further_table(name))
    others = [table for table in further if isinstance(table, nn.Embedding)]
    return [module for module in (inputs, *others, outputs) if module is not None]


def is_further_table(name: str) -> bool:
    """It takes the token table's ids. Gemma 3n's lacks the last, which are for images and sound."""
    return name.endswith(_FURTHER_TABLES)


def unwrapped(model: Any) -> Any:
    """The model inside torch.compile's or peft's wrapper."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def predicts_tokens(model: Any) -> bool:
    return is_transformers_model(model) and output_head(model) is not None


def vocabulary_size(model: Any) -> int:
    tables = (table for inner in model.modules() for table in token_tables(inner) or ())
    if (first := next(tables, None)) is None:
        raise InputError(f"{type(model).__name__} has no table of tokens")
    return len(float_matrix(first))


def position_limit(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def sliding_window(model: Any) -> int | None:
    """How many tokens some of its layers see, if they do not see all."""
    config = model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return (getattr(config, "sliding_window", None) or None) if slides else None


def rotary_switch(model: Any) -> int | None:
    """The length past which LongRoPE takes its other factors."""
    rotation = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_long = rotation.get("rope_type") == "longrope"
    return rotation["original_max_position_embeddings"] if is_long else None


def turning_lengths(model: Any) -> list[int]:
    """The lengths past which the model treats a text in another way."""
    named = (getattr(model.config.get_text_config(), name, None) for name in _TURNING_FIELDS)
    lengths = (sliding_window(model), rotary_switch(model), *named)
    return [length for length in lengths if isinstance(length, int) and length > 0]


def usable_positions(model: Any) -> int | None:
    """The most tokens of one text. RoBERTa's positions start after its padding index."""
    limit = position_limit(model) or getattr(model.config, "max_target_positions", None)
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    tables = (module for name, module in modules if name.endswith("embeddings.position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit and limit - (0 if padding is None else padding + 1)


def context_length(model: Any, wanted: int) -> int:
    """`wanted`, or less if the model has fewer positions. RoBERTa's kind reserves two."""
    limit = position_limit(model)
    return wanted if limit is None else max(2, min(wanted, limit - 2))


def stop_rescaling(model: nn.Module) -> None:
    """RWKV divides its weights in place on its first call, which no table or shared weight bears.

    That only keeps float16 from overflowing, so without it the model computes the same.
    """
    parts: list[Any] = [each for each in model.modules() if hasattr(each, "layers_are_rescaled")]
    for part in parts:
        every = part.config.rescale_every
        for index, block in enumerate(part.blocks if part.layers_are_rescaled and every else ()):
            for layer in block.attention.output, block.feed_forward.value:
                old = layer.weight
                layer.weight = nn.Parameter(old.detach() * 2 ** (index // every), old.requires_grad)
        part.config = copy.copy(part.config)  # another model may share it
        part.config.rescale_every = 0
    for outer in outermost_models(model) if parts else ():
        outer.config = outer.base_model.config


def has_adapter(model: nn.Module) -> bool:
    """Whether peft has put an adapter on the model, or on one inside it."""
    return any(getattr(module, "peft_config", None) for module in model.modules())
