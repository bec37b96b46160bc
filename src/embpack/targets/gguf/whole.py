"""A whole model as a GGUF file."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from embpack.errors import InputError
from embpack.extras import require
from embpack.formats.packed import BLOCK, Coding, Format
from embpack.integrations.sentence_transformers import is_sentence_transformer
from embpack.integrations.transformers.structure import outermost_models
from embpack.sources.opening import source_of
from embpack.tables import PackedTable
from embpack.targets.base import ExportJob
from embpack.targets.gguf.blocks import Encoded
from embpack.targets.gguf.families import (
    Family,
    Keys,
    family_of,
    head_width,
    rotation_of,
    shared_layers,
)
from embpack.targets.gguf.layout import by_gguf_name
from embpack.targets.gguf.publishing import add_source, named_by_types, published_keys
from embpack.targets.gguf.tables import (
    HEAD,
    TABLE,
    Weight,
    are_tied,
    own_weights,
)
from embpack.targets.gguf.vocabulary import pair_keys, refuse_writing_whole, vocabulary_keys
from embpack.tasks.encoder import Vectors
from embpack.tasks.heads import Scores
from embpack.tasks.sentence import default_prompt

_POOLINGS = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}
_HEADER_BYTES = 2048  # the counts, and the keys that are added on writing, such as a description
_RECORD_BYTES = 40 + 31  # a tensor's record without its name, and the most padding after its data


def network_of(job: ExportJob) -> Any:
    """The transformers model that llama.cpp runs."""
    inner = outermost_models(job.packed)
    if len(inner) != 1:
        refuse_writing_whole(f"{type(job.packed).__name__} is not one transformers model")
    return inner[0].base_model if issubclass(job.interface_class, Vectors) else inner[0]


def ranks(job: ExportJob) -> bool:
    return issubclass(job.interface_class, Scores)


def answer_ids(job: ExportJob) -> list[int] | None:
    """The ids of yes and no, of a reranker that scores by how much likelier the first one is."""
    model: Any = job.packed
    steps = list(model)[1:] if ranks(job) and is_sentence_transformer(model) else []
    if [type(step).__name__ for step in steps] != ["LogitScore"] or steps[0].false_token_id is None:
        return None
    return [steps[0].true_token_id, steps[0].false_token_id]


def _answering_keys(job: ExportJob, templates: Any) -> Keys:
    """llama-server puts a pair into the template named rerank, which is the model's own prompt."""
    model: Any = job.packed
    ids = model.preprocess([("{query}", "{document}")], prompt=default_prompt(model) or None)
    prompt = job.tokenizer.decode(ids["input_ids"][0], clean_up_tokenization_spaces=False)
    if "{query}" not in prompt or "{document}" not in prompt:
        raise InputError("this reranker's chat template leaves out the query or the document")
    others = (
        [{"name": "default", "template": templates}] if isinstance(templates, str) else templates
    )
    return {
        "chat_template": [*(others or ()), {"name": "rerank", "template": prompt}],
        "classifier_output_labels": job.tokenizer.convert_ids_to_tokens(answer_ids(job)),
    }


def _family(job: ExportJob) -> Family:
    network = network_of(job)
    name, config = type(network).__name__, network.config.get_text_config()
    if (family := family_of(config)) is None:
        refuse_writing_whole(f"only some families are written whole, and this is a {name}")
    if (rotation := rotation_of(config)["rope_type"]) not in family.rotations:
        refuse_writing_whole(f"this {name} has {rotation} rotary scaling, which is not written")
    is_encoder = family.keys(config).get("causal_attention") is False
    has_head = ranks(job) and not (family.ranks_by_answer and answer_ids(job))
    if (job.is_causal and is_encoder) or (has_head and family.ranks is None):
        raise InputError(f"llama.cpp's {family.architecture} does not have the head of a {name}")
    of_head = {"one score for a pair": lambda c: c.num_labels == 1, **(family.ranks or {})}
    for assumption, holds in {**family.assumes, **(of_head if has_head else {})}.items():
        if not holds(config):
            raise InputError(
                f"llama.cpp's {family.architecture} has {assumption}, and this {name} does not"
            )
    return family


def _dense_layers(job: ExportJob, family: Family) -> dict[str, Any]:
    """EmbeddingGemma's two, after its pooling, if the model has them as llama.cpp does."""
    if family.architecture != "gemma-embedding" or not is_sentence_transformer(job.packed):
        return {}
    model: Any = job.packed
    steps = [step for step in list(model)[2:4] if type(step).__name__ == "Dense"]
    is_linear = all(isinstance(s.activation_function, nn.Identity) and not s.bias for s in steps)
    if len(steps) != 2 or not is_linear or steps[0].in_features != steps[1].out_features:
        return {}
    return {"dense_2": steps[0], "dense_3": steps[1]}


def _pooling(job: ExportJob, family: Family) -> str:
    model: Any = job.packed
    if not is_sentence_transformer(model):
        return "RANK" if ranks(job) else "MEAN"
    steps = [type(step).__name__ for step in list(model)[1:]]
    if ranks(job) and (not steps or answer_ids(job)):
        return "RANK"
    usual = ["Pooling", *("Dense" for _ in _dense_layers(job, family))]
    if ranks(job) or steps not in (usual, [*usual, "Normalize"]):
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


def _context(family: Family, config: Any) -> int:
    """The most tokens for which llama.cpp computes the same: few families keep to a window."""
    positions = config.max_position_embeddings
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
    family, config = _family(job), network.config.get_text_config()
    if job.tokenizer is None:
        raise InputError("a GGUF file holds its tokenizer: pass tokenizer=")
    keys = {
        "name": _title(job),
        "vocab_size": config.vocab_size,
        "context_length": _context(family, config),
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "pooling_type": None if job.is_causal else _pooling(job, family),
    }
    keys |= family.keys(config) | vocabulary_keys(job.tokenizer, network) | published_keys(job)
    if network.config.model_type == "gemma3":  # with an image encoder, it ignores this setting
        keys["final_logit_softcapping"] = None
    if answer_ids(job):
        keys |= _answering_keys(job, keys["chat_template"])
    elif ranks(job):
        keys |= pair_keys(job.tokenizer, config)
    return family, {key: value for key, value in keys.items() if value is not None}


def _rotary_factors(config: Any) -> dict[str, Any]:
    """What each frequency is divided by."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rotation = rotation_of(config)
    if rotation["rope_type"] == "longrope":
        return {f"rope_factors_{span}": rotation[f"{span}_factor"] for span in ("long", "short")}
    if rotation["rope_type"] == "proportional":  # only the first frequencies turn
        pairs = torch.arange(head_width(config) // 2)
        turns = pairs < int(rotation.get("partial_rotary_factor", 1) * len(pairs))
        return {"rope_freqs": torch.where(turns, float(rotation.get("factor", 1)), 1e30)}
    if rotation["rope_type"] != "llama3":
        return {}
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return {
        "rope_freqs": rotation["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    }


def _unread_tensors(config: Any) -> dict[str, Any]:
    """llama.cpp's Gemma 3n asks for the keys and values of the layers that share others'."""
    if config.model_type != "gemma3n_text" or not shared_layers(config):
        return {}
    width, rows = config.hidden_size, config.num_key_value_heads * config.head_dim
    smallest: Any = (4, 32, "symmetric") if width % BLOCK else (2, 16, "nested_offset")
    fmt = Format(**Coding(*smallest)._asdict(), scale_dtype=torch.float16, width=width)
    zeros = PackedTable(torch.zeros(rows, fmt.row_bytes, dtype=torch.uint8), fmt)
    tensors = {"attn_k": zeros, "attn_v": zeros, "attn_k_norm": torch.ones(config.head_dim)}
    return {f"blk.{i}.{name}": x for i in shared_layers(config) for name, x in tensors.items()}


def weights_of(job: ExportJob) -> dict[str, Weight]:
    network, family, weights = network_of(job), _family(job), {}
    config = network.config.get_text_config()
    for name, weight in by_gguf_name(network, config, family.architecture):
        if name is None:
            raise InputError(
                f"llama.cpp's {family.architecture} has no place for {weight.name}; if that is of "
                "an adapter, merge it before quantizing"
            )
        if ranks(job) or not name.startswith("cls."):
            weights[name] = weight
    if answers := answer_ids(job):  # of the whole head, it reads these two rows
        head = weights.pop(HEAD)
        rows = torch.cat([head.values(torch.tensor([index])) for index in answers])
        weights["cls.output.weight"] = Weight(head.name, (nn.Identity(),), (rows,))
    if HEAD in weights and are_tied(weights[HEAD], weights[TABLE]):
        del weights[HEAD]
    for name, step in _dense_layers(job, family).items():
        (weights[f"{name}.weight"],) = own_weights(step)
    for name, value in (_rotary_factors(config) | _unread_tensors(config)).items():
        part = torch.tensor(value) if isinstance(value, list) else value
        weights[f"{name}.weight"] = Weight(name, (nn.Identity(),), (part,))
    return weights


def _stored_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return 8 + len(value.encode() if isinstance(value, str) else value)
    if isinstance(value, dict):
        return sum(64 + _stored_bytes(each) for each in value.values())
    return sum(map(_stored_bytes, value)) if isinstance(value, list) else 4


def metadata_bytes(job: ExportJob, names: Iterable[str]) -> int:
    """At least the bytes that are not those of the named tensors, and a few thousand more at most.

    Of a model that is not written whole, about those of the converter's file.
    """
    header = _HEADER_BYTES + sum(_RECORD_BYTES + len(name) for name in names)
    try:
        return header + _stored_bytes(metadata(job)[1])
    except InputError:  # there a token has a type, a score and a merge
        tokens = list(job.tokenizer.get_vocab()) if job.tokenizer else []
        templates = _stored_bytes(getattr(job.tokenizer, "chat_template", None))
        return header + 2 * _stored_bytes(tokens) + 8 * len(tokens) + templates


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
        for name, step in _dense_layers(job, family).items():
            writer.add_dense_features_dims(name, step.in_features, step.out_features)
        add_source(writer, job)
        for name, (data, kind) in tensors.items():
            code = gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(name, data.shape, np.dtype(np.uint8), data.numel(), code)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.items():  # one at a time in memory
            writer.write_tensor_data(weight.encoded(tensors[name].type).numpy())
