"""A whole model as a GGUF file."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from embpack.errors import InputError
from embpack.extras import require
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.integrations.transformers.structure import outermost_models
from embpack.sources.opening import source_of
from embpack.targets.base import ExportJob
from embpack.targets.gguf.blocks import Encoded
from embpack.targets.gguf.families import (
    FAMILIES,
    FAMILY_NAMES,
    Family,
    Keys,
    head_width,
    rotation_of,
)
from embpack.targets.gguf.publishing import add_source, named_by_types, published_keys
from embpack.targets.gguf.tables import (
    HEAD,
    TABLE,
    TOKEN_TYPES,
    Weight,
    are_tied,
    by_gguf_name,
    paired_halves,
)
from embpack.targets.gguf.vocabulary import refuse_writing_whole, vocabulary_keys
from embpack.tasks.sentence import default_prompt

_POOLINGS = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}
_HEADER_BYTES = 2048  # the counts, and the keys that are added on writing, such as a description
_RECORD_BYTES = 40 + 31  # a tensor's record without its name, and the most padding after its data


def network_of(job: ExportJob) -> Any:
    """The transformers model that llama.cpp runs."""
    inner = outermost_models(job.packed)
    if len(inner) != 1:
        refuse_writing_whole(f"{type(job.packed).__name__} is not one transformers model")
    return inner[0] if job.is_causal else inner[0].base_model


def _family(network: Any) -> Family:
    name, config = type(network).__name__, network.config.get_text_config()
    if (family := FAMILIES.get(config.model_type)) is None:
        refuse_writing_whole(f"only {FAMILY_NAMES} are written whole, and this is a {name}")
    if (rotation := rotation_of(config)["rope_type"]) not in family.rotations:
        refuse_writing_whole(f"this {name} has {rotation} rotary scaling, which is not written")
    for assumption, holds in family.assumes.items():
        if not holds(config):
            raise InputError(
                f"llama.cpp's {family.architecture} has {assumption}, and this {name} does not"
            )
    return family


def _pooling(model: Any) -> str:
    if not is_sentence_transformer(model):
        return "MEAN"
    steps = [type(step).__name__ for step in list(model)[1:]]
    if steps not in (["Pooling"], ["Pooling", "Normalize"]):
        problem = f"the steps {', '.join(steps) or 'none'} after its encoder"
    elif (mode := model[1].pooling_mode) not in _POOLINGS:
        problem = f"the pooling {mode}"
    elif model.truncate_dim:
        problem = "truncate_dim"
    elif default_prompt(model) and not model[1].include_prompt:
        problem = "a prompt that is left out of the pooling"
    else:
        return _POOLINGS[mode]
    raise InputError(
        "llama.cpp gives the whole mean, first or last of the tokens' states, and this model has "
        f"{problem}; target onnx carries that"
    )


def _context(network: Any) -> int:
    """The most tokens for which llama.cpp computes the same. Only its Gemma keeps to a window."""
    config = network.config.get_text_config()
    family, positions = FAMILIES[config.model_type], config.max_position_embeddings
    if family.counts_from_padding:
        return positions - config.pad_token_id - 1
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    if slides and "sliding_window" not in family.keys(config):
        return min(positions, getattr(config, "sliding_window", None) or positions)
    return positions


def _title(job: ExportJob) -> str:
    """llama.cpp drops the spaces after special tokens if and only if the name says Phi-3."""
    name = Path(source_of(job.packed) or "model").name
    added = job.tokenizer.added_tokens_decoder.values()
    has_phi_tokens = {"</s>", "<s>", "<unk>", "<|endoftext|>"} <= {token.content for token in added}
    strips = has_phi_tokens and any(token.rstrip for token in added)
    if strips == ("phi-3" in name.lower() or "phi3" in name.lower()):
        return name
    return f"{name} (Phi-3)" if strips else "model"


def metadata(job: ExportJob) -> tuple[Family, Keys]:
    """Raises InputError if the model cannot be written whole. It needs no optional package."""
    network = network_of(job)
    family, config = _family(network), network.config.get_text_config()
    if job.tokenizer is None:
        raise InputError("a GGUF file holds its tokenizer: pass tokenizer=")
    keys = {
        "name": _title(job),
        "vocab_size": config.vocab_size,
        "context_length": _context(network),
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "pooling_type": None if job.is_causal else _pooling(job.packed),
    }
    keys |= family.keys(config) | vocabulary_keys(job.tokenizer, network) | published_keys(job)
    if config is not network.config:  # Gemma with an image encoder ignores this setting
        keys["final_logit_softcapping"] = None
    return family, {key: value for key, value in keys.items() if value is not None}


def _rotary_factors(config: Any) -> dict[str, Any]:
    """What each frequency is divided by."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rotation = rotation_of(config)
    if rotation["rope_type"] == "longrope":
        return {f"rope_factors_{span}": rotation[f"{span}_factor"] for span in ("long", "short")}
    if rotation["rope_type"] != "llama3":
        return {}
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return {
        "rope_freqs": rotation["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    }


def _arranged(name: str, weight: Weight, family: Family, config: Any) -> Weight:
    if family.rotates_neighbours and name.split(".")[-2] in ("attn_q", "attn_k"):
        return replace(weight, order=paired_halves(len(weight.rows), head_width(config)))
    if family.counts_from_padding and name == "position_embd.weight":
        return replace(weight, order=weight.rows[config.pad_token_id + 1 :])
    return replace(weight, shift=family.norm_shift) if name.endswith("norm.weight") else weight


def weights_of(job: ExportJob) -> dict[str, Weight]:
    network = network_of(job)
    family, config, weights = _family(network), network.config.get_text_config(), {}
    for name, weight in by_gguf_name(network, family.architecture, config.num_hidden_layers):
        if name is None:
            raise InputError(
                f"llama.cpp's {family.architecture} has no place for {weight.name}; if that is of "
                "an adapter, merge it before quantizing"
            )
        weights[name] = _arranged(name, weight, family, config)
    if HEAD in weights and are_tied(weights[HEAD], weights[TABLE]):
        del weights[HEAD]
    for name, factors in _rotary_factors(config).items():
        weights[f"{name}.weight"] = Weight(name, nn.Identity(), torch.as_tensor(factors))
    return weights


def _stored_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return 8 + len(value.encode() if isinstance(value, str) else value)
    if isinstance(value, dict):
        return sum(64 + _stored_bytes(each) for each in value.values())
    return sum(map(_stored_bytes, value)) if isinstance(value, list) else 4


def _converters_overhead(job: ExportJob) -> int:
    """About that of a file for `into`, in which a token has a type, a score and a merge."""
    tokens = list(job.tokenizer.get_vocab()) if job.tokenizer else []
    records = sum(_RECORD_BYTES + len(name) for name, _ in job.packed.named_parameters())
    templates = _stored_bytes(getattr(job.tokenizer, "chat_template", None))
    return _HEADER_BYTES + 2 * _stored_bytes(tokens) + 8 * len(tokens) + templates + records


def metadata_bytes(job: ExportJob) -> int:
    """At least the bytes that are not the model's parameters, and a few thousand more at most."""
    try:
        weights, (_, keys) = weights_of(job), metadata(job)
    except InputError:
        return _converters_overhead(job)
    widened = (w for name, w in weights.items() if name == TOKEN_TYPES or name.startswith("rope_"))
    records = sum(_RECORD_BYTES + len(name) for name in weights)
    floats = sum(4 * weight.value.shape.numel() for weight in widened)
    return _HEADER_BYTES + _stored_bytes(keys) + records + floats


def file_type(tensors: Iterable[Encoded]) -> int:
    """llama.cpp's label for the file, from the type that takes the most bytes."""
    labels, sizes = require("gguf", "gguf").LlamaFileType.__members__, Counter[str]()
    for data, kind in tensors:
        sizes[kind] += data.numel()
    usual = sizes.most_common(1)[0][0]
    return labels.get(f"MOSTLY_{usual}") or labels.get(f"MOSTLY_{usual}_M", 0)


def write_whole(
    job: ExportJob, weights: dict[str, Weight], path: Path, *, description: str = ""
) -> None:
    gguf, (family, keys) = require("gguf", "gguf"), metadata(job)
    tensors = {name: weight.outline(name) for name, weight in weights.items()}
    keys |= {
        "file_type": file_type(tensors.values()),
        "quantization_version": gguf.GGML_QUANT_VERSION,
    }
    keys = named_by_types(keys, tensors.values(), description)
    enums = {"pooling_type": gguf.PoolingType, "rope_scaling_type": gguf.RopeScalingType}
    with closing(gguf.GGUFWriter(path, family.architecture)) as writer:
        for key, value in keys.items():
            getattr(writer, f"add_{key}")(enums[key][value.upper()] if key in enums else value)
        add_source(writer, job)
        for name, (data, kind) in tensors.items():
            code = gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(name, data.shape, np.dtype(np.uint8), data.numel(), code)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.items():  # one at a time in memory
            writer.write_tensor_data(weight.encoded(name).data.numpy())
