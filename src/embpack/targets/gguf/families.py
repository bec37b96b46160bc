"""The families that are written whole: what llama.cpp calls them, reads of them and assumes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

# Metadata, by the names of `gguf.GGUFWriter`'s `add_` methods.
Keys = dict[str, Any]
# Each key's value: a field of the config, or a function of it. None leaves the key out.
Fields = Mapping[str, str | Callable[[Any], Any]]
# What llama.cpp has built in, and so cannot be told by a file.
Assumptions = Mapping[str, Callable[[Any], bool]]

_FULL, _SLIDING = "full_attention", "sliding_attention"


def head_width(config: Any) -> int:
    """Of the layers that attend to the whole text."""
    if config.model_type == "gemma4_text":
        config = config.per_layer_config[_FULL]
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotation_of(config: Any) -> Mapping[str, Any]:
    """Of the layers that attend to the whole text."""
    parameters = getattr(config, "rope_parameters", None) or {"rope_type": "none"}
    return parameters.get(_FULL, parameters)


def expert_count(config: Any) -> int:
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    return (count or 0) * getattr(config, "enable_moe_block", True)


def shared_layers(config: Any) -> range:
    """Those that attend to an earlier layer's keys and values."""
    return range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)


def _rotary_keys(config: Any) -> Keys:
    if (rotation := rotation_of(config))["rope_type"] == "none":
        return {}
    keys = {
        "rope_dimension_count": int(head_width(config) * rotation.get("partial_rotary_factor", 1)),
        "rope_freq_base": rotation["rope_theta"],
    }
    kind, trained = rotation["rope_type"], rotation.get("original_max_position_embeddings", 0)
    factor = rotation.get("factor") or config.max_position_embeddings / (trained or 1)
    if kind in ("linear", "yarn"):
        keys |= {"rope_scaling_type": kind, "rope_scaling_factor": factor}
    if kind in ("yarn", "longrope"):
        keys["rope_scaling_orig_ctx_len"] = trained
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), trained))
        keys["rope_scaling_attn_factors"] = rotation.get("attention_factor") or usual
    return keys


def _period(config: Any) -> int:
    """The count of layers up to the first with full attention."""
    return [*config.layer_types, _FULL].index(_FULL) + 1


def _later_period(config: Any) -> int:
    """For ModernBERT, whose first layer has full attention."""
    return [*config.layer_types, _FULL].index(_FULL, 1)


def _every(flags: list[bool], period: int) -> bool:
    return flags == [(index + 1) % period == 0 for index in range(len(flags))]


def _hybrid_key_heads(config: Any) -> list[int]:
    """Zero marks a layer that keeps a state in place of attention."""
    return [config.num_key_value_heads * (kind == _FULL) for kind in config.layer_types]


def _lfm2_width(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width, step = 2 * config.intermediate_size // 3, config.block_multiple_of
    if config.block_ffn_dim_multiplier is None:
        return width
    return math.ceil(int(config.block_ffn_dim_multiplier * width) / step) * step


def _windowed_head(config: Any) -> int:
    return config.per_layer_config[_SLIDING].head_dim


_DECODER: Fields = {
    "feed_forward_length": "intermediate_size",
    "head_count_kv": "num_key_value_heads",
    "key_length": head_width,
    "value_length": head_width,
    "layer_norm_rms_eps": "rms_norm_eps",
}
_MIXTURE: Fields = {
    **_DECODER,
    "expert_count": lambda c: expert_count(c) or None,
    "expert_used_count": lambda c: c.num_experts_per_tok if expert_count(c) else None,
    "expert_feed_forward_length": "moe_intermediate_size",
}
_WINDOW: Fields = {
    "sliding_window": lambda c: c.sliding_window if _SLIDING in c.layer_types else None,
    "sliding_window_pattern": _period,
    "rope_freq_base_swa": lambda c: c.rope_parameters.get(_SLIDING, {}).get("rope_theta"),
}
_BOTH_WAYS: Fields = {
    **_WINDOW,
    "sliding_window": lambda c: 2 * c.sliding_window,  # transformers has that of one side
    "causal_attention": lambda c: False,
}
_GEMMA_KEYS: Fields = {**_DECODER, **_WINDOW, "final_logit_softcapping": "final_logit_softcapping"}
_GEMMA3N_KEYS: Fields = {
    **_GEMMA_KEYS,
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shared_kv_layers": "num_kv_shared_layers",
}
_GEMMA4_KEYS: Fields = {
    **_MIXTURE,
    **_GEMMA3N_KEYS,
    "expert_used_count": lambda c: c.top_k_experts if expert_count(c) else None,
    "feed_forward_length": lambda c: [
        c.intermediate_size * (1 + (c.use_double_wide_mlp and layer in shared_layers(c)))
        for layer in range(c.num_hidden_layers)
    ],
    "head_count_kv": lambda c: [c.per_layer_config[k].num_key_value_heads for k in c.layer_types],
    "sliding_window_pattern": lambda c: [kind == _SLIDING for kind in c.layer_types],
    "final_logit_softcapping": lambda c: c.final_logit_softcapping or 0.0,
    "rope_dimension_count": head_width,  # its rotary factors hold the rest of a head still
    "rope_dimension_count_swa": _windowed_head,
    "key_length_swa": _windowed_head,
    "value_length_swa": _windowed_head,
}
_QWEN35_KEYS: Fields = {
    **_MIXTURE,
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": _period,
    "rope_dimension_sections": lambda c: [*rotation_of(c).get("mrope_section", (11, 11, 10)), 0],
    "ssm_conv_kernel": "linear_conv_kernel_dim",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
    "ssm_inner_size": lambda c: c.linear_num_value_heads * c.linear_value_head_dim,
}
_LFM2_KEYS: Fields = {
    **_DECODER,
    "feed_forward_length": _lfm2_width,
    "head_count_kv": _hybrid_key_heads,
    "layer_norm_rms_eps": "norm_eps",
    "shortconv_l_cache": "conv_L_cache",
}
_GRANITE_KEYS: Fields = {
    **_MIXTURE,
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GRANITE4_KEYS: Fields = {
    **_GRANITE_KEYS,
    "feed_forward_length": lambda c: (
        c.intermediate_size if expert_count(c) else c.shared_intermediate_size
    ),
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope_scaling_finetuned": lambda c: c.position_embedding_type == "rope",  # whether it rotates
}
_MAMBA_KEYS: Fields = {
    "head_count_kv": _hybrid_key_heads,
    "ssm_conv_kernel": "mamba_d_conv",
    "ssm_state_size": "mamba_d_state",
    "ssm_group_count": "mamba_n_groups",
    "ssm_time_step_rank": "mamba_n_heads",
    "ssm_inner_size": lambda c: c.mamba_expand * c.hidden_size,
}
_GPT2_KEYS: Fields = {
    "feed_forward_length": lambda c: c.n_inner or 4 * c.n_embd,
    "layer_norm_eps": "layer_norm_epsilon",
}
_BERT_KEYS: Fields = {
    "feed_forward_length": "intermediate_size",
    "layer_norm_eps": "layer_norm_eps",
    "causal_attention": lambda c: False,
    "token_type_count": "type_vocab_size",
}


def _fixed(**values: Any) -> Assumptions:
    def holds(name: str, config: Any) -> bool:
        return getattr(config, name) == values[name]

    return {f"{name}={value!r}": partial(holds, name) for name, value in values.items()}


_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1}
_SILU: Assumptions = {
    "the activation silu": lambda c: c.hidden_act in ("silu", "swish"),
    "YaRN's usual constants": lambda c: (
        rotation_of(c)["rope_type"] != "yarn"
        or all(rotation_of(c).get(name, usual) == usual for name, usual in _YARN.items())
    ),
}
_NO_BIAS: Assumptions = {
    "no biases": lambda c: not (getattr(c, "attention_bias", 0) or getattr(c, "mlp_bias", 0))
}
_EVEN_HEADS: Assumptions = {
    "heads that add up to the width": lambda c: (
        head_width(c) * c.num_attention_heads == c.hidden_size
    )
}
_OWN_HEAD: Assumptions = {"a head that is not tied": lambda c: not c.tie_word_embeddings}
_PERIODIC: Assumptions = {
    "full attention at even intervals": lambda c: _every(
        [kind == _FULL for kind in c.layer_types], _period(c)
    )
}
_PLAIN_WINDOWS: Assumptions = {
    "plain rotation in the windowed layers": lambda c: (
        c.rope_parameters.get(_SLIDING, {}).get("rope_type", "default") == "default"
    )
}
_GEMMA: Assumptions = {
    **_NO_BIAS,
    **_PLAIN_WINDOWS,
    **_fixed(hidden_activation="gelu_pytorch_tanh"),
}
_GEMMA3: Assumptions = {
    **_GEMMA,
    **_PERIODIC,
    "no cap on attention scores": lambda c: c.attn_logit_softcapping is None,
    "the usual query_pre_attn_scalar": lambda c: (
        c.query_pre_attn_scalar
        == (c.hidden_size // c.num_attention_heads if c.num_hidden_layers == 62 else c.head_dim)
    ),
}
_SHARING: Assumptions = {
    "a windowed and a full layer before those that share keys": lambda c: (
        not (shared := shared_layers(c)) or c.layer_types[: shared[0]][-2:] == [_SLIDING, _FULL]
    ),
    "windowed layers": lambda c: _SLIDING in c.layer_types,
}
_GEMMA3N: Assumptions = {
    **_GEMMA,
    **_PERIODIC,
    **_SHARING,
    **_fixed(altup_num_inputs=4, altup_active_idx=0, altup_correct_scale=True, laurel_rank=64),
    **_fixed(hidden_size_per_layer_input=256, final_logit_softcapping=30),
    "shared keys after 20 layers": lambda c: shared_layers(c) == range(20, c.num_hidden_layers),
    "sparse activations in the first ten layers": lambda c: all(
        share == 0.95 * (layer < 10) for layer, share in enumerate(c.activation_sparsity_pattern)
    ),
}
_GEMMA4: Assumptions = {
    **_GEMMA,
    **_SHARING,
    "attention to earlier tokens only": lambda c: c.use_bidirectional_attention != "all",
}
_QWEN3_MOE: Assumptions = {
    **_SILU,
    **_NO_BIAS,
    **_fixed(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]),
}
_QWEN35: Assumptions = {
    **_SILU,
    **_NO_BIAS,
    **_PERIODIC,
    "linear attention whose keys and values have one width, a multiple of 32": lambda c: (
        c.linear_key_head_dim == c.linear_value_head_dim and c.linear_key_head_dim % 32 == 0
    ),
}
_MAMBA = _fixed(mamba_expand=2, mamba_n_groups=1, mamba_conv_bias=True, mamba_proj_bias=False)
_SMOLLM3: Assumptions = {
    "no rotation in every fourth layer": lambda c: _every(
        [not rotates for rotates in c.no_rope_layers[: c.num_hidden_layers]], 4
    )
}
_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")
_GPT2: Assumptions = {
    "the activation gelu": lambda c: c.activation_function in _GELUS,
    "the usual scale of attention scores": lambda c: (
        c.scale_attn_weights and not c.scale_attn_by_inverse_layer_idx
    ),
    "no cross-attention": lambda c: not c.add_cross_attention,
}
_BERT: Assumptions = {
    "the activation gelu": lambda c: c.hidden_act in _GELUS,
    "an encoder": lambda c: not c.is_decoder,
}
_MODERNBERT: Assumptions = {
    **_NO_BIAS,
    **_PLAIN_WINDOWS,
    **_fixed(norm_bias=False),
    "the activation gelu": lambda c: c.hidden_activation in _GELUS,
    "full attention at even intervals": lambda c: _every(
        [kind == _FULL for kind in c.layer_types[1:]], _later_period(c)
    ),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    assumes: Assumptions
    fields: Fields = field(default_factory=lambda: _DECODER)
    names: Mapping[str, str] = field(default_factory=dict)  # of modules that `gguf` does not map
    rotations: tuple[str, ...] = ("default", "linear", "yarn")
    rotates_neighbours: bool = False  # where transformers rotates row j with row j + width / 2
    norm_shift: float = 0.0  # what its norms add to their weights
    counts_from_padding: bool = False  # its first position is the padding id plus one
    ranks: Assumptions | None = None  # of a reranker's head, if llama.cpp has one
    ranks_by_answer: bool = False  # it serves a language model that ranks by saying yes or no

    def keys(self, config: Any) -> Keys:
        keys = _rotary_keys(config)
        for key, source in self.fields.items():
            keys[key] = getattr(config, source, None) if isinstance(source, str) else source(config)
        return {key: value for key, value in keys.items() if value is not None}


_LLAMA = Family(
    architecture="llama",
    assumes=_SILU,
    rotations=("default", "linear", "yarn", "llama3"),
    rotates_neighbours=True,
)
_GRANITE = Family(
    architecture="granite",
    assumes=_SILU,
    fields=_GRANITE_KEYS,
    rotations=("none", "default", "linear", "yarn"),
    rotates_neighbours=True,
)
_QWEN3_5 = Family(architecture="qwen35", assumes=_QWEN35, fields=_QWEN35_KEYS, norm_shift=1.0)
_GEMMA_3 = Family(
    architecture="gemma3",
    assumes=_GEMMA3,
    fields=_GEMMA_KEYS,
    rotations=("default", "linear"),
    norm_shift=1.0,
)
_ENCODER = Family(
    architecture="bert", assumes=_BERT, fields=_BERT_KEYS, rotations=("none",), ranks={}
)

# By the `model_type` of the text's config.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, fields=_MIXTURE),
    "qwen2": Family(architecture="qwen2", assumes={**_SILU, **_EVEN_HEADS}),
    "qwen3": Family(architecture="qwen3", assumes={**_SILU, **_NO_BIAS}, ranks_by_answer=True),
    "qwen3_moe": Family(architecture="qwen3moe", assumes=_QWEN3_MOE, fields=_MIXTURE),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, architecture="qwen35moe"),
    "gemma3_text": _GEMMA_3,
    "gemma3n_text": Family(
        architecture="gemma3n", assumes=_GEMMA3N, fields=_GEMMA3N_KEYS, rotations=("default",)
    ),
    "gemma4_text": Family(
        architecture="gemma4", assumes=_GEMMA4, fields=_GEMMA4_KEYS, rotations=("proportional",)
    ),
    "lfm2": Family(
        architecture="lfm2", assumes={**_EVEN_HEADS, **_fixed(conv_bias=False)}, fields=_LFM2_KEYS
    ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, architecture="granitemoe"),
    "granitemoehybrid": replace(
        _GRANITE,
        architecture="granitehybrid",
        assumes={**_SILU, **_MAMBA},
        fields={**_GRANITE4_KEYS, **_MAMBA_KEYS},
    ),
    "gpt_oss": Family(
        architecture="gpt-oss",
        assumes={**_SILU, **_OWN_HEAD, **_PERIODIC, **_fixed(attention_bias=True, swiglu_limit=7)},
        fields={**_MIXTURE, **_WINDOW, "expert_feed_forward_length": "intermediate_size"},
    ),
    "olmo2": Family(
        architecture="olmo2", assumes={**_SILU, **_NO_BIAS, **_EVEN_HEADS, **_OWN_HEAD}
    ),
    "smollm3": Family(
        architecture="smollm3", assumes={**_SILU, **_NO_BIAS, **_SMOLLM3}, rotates_neighbours=True
    ),
    "phi3": Family(
        architecture="phi3", assumes={**_SILU, **_EVEN_HEADS}, rotations=("default", "longrope")
    ),
    "gpt2": Family(architecture="gpt2", assumes=_GPT2, fields=_GPT2_KEYS, rotations=("none",)),
    "bert": _ENCODER,
    "roberta": replace(_ENCODER, counts_from_padding=True),
    "xlm-roberta": replace(_ENCODER, counts_from_padding=True),
    "modernbert": Family(
        architecture="modern-bert",
        assumes=_MODERNBERT,
        fields={
            **_BOTH_WAYS,
            "feed_forward_length": "intermediate_size",
            "layer_norm_eps": "norm_eps",
            "sliding_window_pattern": _later_period,
        },
        rotations=("default",),
        ranks=_fixed(
            classifier_pooling="mean", classifier_activation="gelu", classifier_bias=False
        ),
    ),
    "nomic_bert": Family(
        architecture="nomic-bert",
        assumes={**_SILU, **_EVEN_HEADS},
        fields=_BERT_KEYS,
        names={
            **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
            "post_attention_layernorm": "attn_output_norm",
            "post_mlp_layernorm": "layer_output_norm",
        },
        rotations=("default",),
    ),
}
# Some configs of a type are another architecture to llama.cpp: when, and which.
_VARIANTS: dict[str, tuple[Callable[[Any], bool], Family]] = {
    "gemma3_text": (
        lambda c: c.use_bidirectional_attention,
        replace(_GEMMA_3, architecture="gemma-embedding", fields={**_DECODER, **_BOTH_WAYS}),
    ),
    "granitemoehybrid": (
        lambda c: set(c.layer_types) == {_FULL},
        replace(_GRANITE, fields=_GRANITE4_KEYS),
    ),
}


def family_of(config: Any) -> Family | None:
    kind = getattr(config, "model_type", "")
    is_variant, variant = _VARIANTS.get(kind, (None, None))
    return variant if is_variant and is_variant(config) else FAMILIES.get(kind)
