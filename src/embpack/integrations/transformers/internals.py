"""Every use of a private part of transformers, or of the libraries built on it.

The exception is the quantizer, which overrides the two `_process_model_*` methods that
transformers documents for that.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_ATTENTION = "embpack"


def has_loaded_adapter(model: nn.Module) -> bool:
    """Whether `add_adapter` or `load_adapter` was used, so that only the adapter is saved."""
    return getattr(model, "_hf_peft_config_loaded", False)


def keep_keys_on_saving(model: Any) -> None:
    """Stop `save_pretrained` from renaming weights back to those of the original checkpoint."""
    model._weight_conversions = []


def as_checkpoint(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A state dict under the names, and in the pieces, of its family's published checkpoints."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def set_tied_weights(model: Any, ties: dict[str, str]) -> None:
    """Replace the ties, target to source, that loading and `tie_weights` restore."""
    model.all_tied_weights_keys, model._tied_weights_keys = ties, dict(ties)


def mark_initialized(parameter: Any) -> None:
    """Stop `from_pretrained` from filling a parameter, or a module's, that it did not load."""
    parameter._is_hf_initialized = True


def expert_activation(experts: Any, x: torch.Tensor) -> torch.Tensor:
    """What the experts do between their two projections."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def expert_output(experts: Any, y: torch.Tensor, expert: int | torch.Tensor) -> torch.Tensor:
    """And after the second, for one expert's rows or with each row's expert."""
    if not experts.has_post_expert_norm:
        return y
    return experts._apply_post_expert_norm(y, y.new_zeros(y.shape[:1], dtype=torch.long) + expert)


def takes_static_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def compile_on_any_device(model: Any, settings: Any) -> None:
    """`generate` would leave a model on a CPU as it is, and reuse what it compiled for another."""
    settings._compile_all_devices = True
    # A window's cache counts its tokens in Python, and each count would be compiled anew.
    config: Any = torch.compiler.config
    if (count := ".*cumulative_length_int") not in config.dynamic_sources:
        config.dynamic_sources = ",".join(filter(None, (config.dynamic_sources, count)))
    model.generation_config.compile_config = settings
    for name in ("_compiled_call", "_previous_max_cache_length"):
        vars(model).pop(name, None)


def ignore_unexpected_keys(model: Any, patterns: Iterable[str]) -> None:
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*known, *patterns}


def execution_device(module: Any) -> torch.device:
    """Where accelerate runs a module whose weights it has offloaded."""
    return torch.device(module._hf_hook.execution_device)


def takes_other_attention(model: Any) -> bool:
    return model._supports_attention_backend or model._can_set_attn_implementation()


def with_cpu_attention(config: Any) -> Any:
    """The config, or a copy if it names an attention that may need a GPU or a compiler."""
    if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
        config = copy.copy(config)
        config._attn_implementation_internal = "eager"  # the setter would reach shared sub-configs
    return config


@contextmanager
def attending_with(
    config: Any, attend: Callable[..., Any], *, masked: bool = False
) -> Iterator[None]:
    """Inside the block, the layers that read `config` call `attend` as their attention.

    If `masked`, it gets the mask that eager attention adds to its scores.
    """
    from transformers.masking_utils import AttentionMaskInterface, eager_mask
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    previous, name = config._attn_implementation, _ATTENTION + "_masked" * masked
    if masked:
        AttentionMaskInterface.register(name, eager_mask)
    ALL_ATTENTION_FUNCTIONS[name], config._attn_implementation = attend, name
    try:
        yield
    finally:
        config._attn_implementation = previous
        del ALL_ATTENTION_FUNCTIONS[name]


def scale_rotary_without_state(rotary: Any) -> None:
    """Dynamic scaling branches on the length that it last saw. Here each call works it out."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def forward(x: torch.Tensor, position_ids: torch.Tensor, layer_type: Any = None) -> Any:
        view, named = copy.copy(rotary), {"layer_type": layer_type} if layer_type else {}
        if (rotary.rope_type[layer_type] if layer_type else rotary.rope_type) == "dynamic":
            length = position_ids.max() + 1
            found, _ = ROPE_INIT_FUNCTIONS["dynamic"](rotary.config, seq_len=length, **named)
            vars(view)[f"{layer_type}_inv_freq" if layer_type else "inv_freq"] = found
            view.rope_type = {layer_type: "default"} if layer_type else "default"
        return type(rotary).forward(view, x, position_ids, **named)

    rotary.forward = forward


def names_called(module_class: Any) -> set[str]:
    """The global names and the attributes that a module's own `forward` reads."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return set(code.co_names if code else ())


def calling_instead(module: Any, functions: Mapping[str, Any], method: str = "forward") -> None:
    """Make this one module's method call `functions` in the place of its file's of those names."""
    own = inspect.unwrap(getattr(type(module), method))
    changed = FunctionType(own.__code__, own.__globals__ | functions, argdefs=own.__defaults__)
    setattr(module, method, MethodType(changed, module))


def fix_deberta_sizes(attention: Any) -> None:
    """Two sizes that a trace would take to vary: a head's width, and the table of distances.

    DeBERTa cuts that table to the text's length, but the whole of it gives the same.
    """
    heads = attention.num_attention_heads

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)

    whole = {"compute_attention_span": lambda *sizes: sizes[-1]}
    attention.transpose_for_scores = by_head
    calling_instead(attention, whole, "disentangled_att_bias")


def load_with_classes(model_class: Any, name: str, classes: dict[str, type], **options: Any) -> Any:
    """A sentence-transformers model whose modules.json may name `classes`, and no other code."""
    return model_class._load_with_module_classes(name, classes, **options)


def leave_prompt_out_with(pooling: Any, function: Callable[[Any, int], Any]) -> None:
    """Replace how one Pooling module masks a prompt: its own way branches on the mask's values."""
    pooling._exclude_prompt_from_mask = function
