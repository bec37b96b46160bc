"""A whole Llama-architecture model as a GGUF file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.exporters.gguf.blocks import HEAD, TABLE, Encoded, encode_floats, encode_table
from embpack.exporters.gguf.vocabulary import add_vocabulary, refuse_writing_whole
from embpack.extras import require
from embpack.nn import QuantizedModule

_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# Kinds of rotary embedding that only rescale each frequency, once and for all.
_FIXED_ROTATIONS = ("default", "linear", "llama3")


def _require_llama(model: Any, tokenizer: Any) -> None:
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) != "llama" or not hasattr(model, "lm_head"):
        problem = f"is a {type(model).__name__}"
    elif model.config.hidden_act != "silu":
        problem = f"has the activation {model.config.hidden_act}"
    elif (rotation := model.config.rope_parameters["rope_type"]) not in _FIXED_ROTATIONS:
        problem = f"has {rotation} rotary scaling"
    elif tokenizer is None:
        raise InputError("a GGUF file holds its tokenizer: pass tokenizer=")
    else:
        return
    refuse_writing_whole(f"only a plain Llama model is written whole, and this one {problem}")


def _pair_halves(rows: Tensor, head_width: int) -> Tensor:
    """transformers rotates row j of a head with row j + width / 2, llama.cpp with the next one."""
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _module_tensors(name: str, module: Any, head_width: int) -> Iterator[tuple[str, Encoded]]:
    rotated = name.endswith(("attn_q", "attn_k"))
    quantized = isinstance(module, QuantizedModule)
    data, kind = encode_table(name, module.table) if quantized else encode_floats(module.weight)
    yield f"{name}.weight", Encoded(_pair_halves(data, head_width) if rotated else data, kind)
    if (bias := getattr(module, "bias", None)) is not None:
        yield f"{name}.bias", encode_floats(_pair_halves(bias, head_width) if rotated else bias)


def _address(module: Any) -> int:
    return (module.table.data if isinstance(module, QuantizedModule) else module.weight).data_ptr()


def _tensors(model: Any) -> dict[str, Encoded]:
    body, config = model.model, model.config
    modules = {TABLE.removesuffix(".weight"): body.embed_tokens, "output_norm": body.norm}
    if _address(model.lm_head) != _address(body.embed_tokens):
        modules[HEAD.removesuffix(".weight")] = model.lm_head
    for index, layer in enumerate(body.layers):
        modules |= {f"blk.{index}.{name}": layer.get_submodule(own) for name, own in _LAYER.items()}
    tensors: dict[str, Encoded] = {}
    for name, module in modules.items():
        tensors.update(_module_tensors(name, module, config.head_dim))
    if config.rope_parameters["rope_type"] != "default":
        # Built anew, since the model's own frequencies may have been cast to 16 bits.
        rotary = type(body.rotary_emb)(config)
        plain, _ = rotary.compute_default_rope_parameters(config)
        tensors["rope_freqs.weight"] = encode_floats(plain / rotary.inv_freq)
    return tensors


def _add_architecture(writer: Any, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


@torch.no_grad()
def write_llama(model: Any, tokenizer: Any, path: Path) -> None:
    gguf = require("gguf", "gguf")
    _require_llama(model, tokenizer)
    tensors = _tensors(model)
    usual = Counter(t.type for t in tensors.values() if t.data.dim() == 2).most_common(1)[0][0]
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        _add_architecture(writer, model.config)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_vocabulary(writer, tokenizer, model.config.vocab_size)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
