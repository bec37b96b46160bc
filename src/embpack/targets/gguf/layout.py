"""A model's weights as llama.cpp names and arranges them."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from embpack.extras import require
from embpack.targets.gguf.families import Family, expert_count, family_of, head_width
from embpack.targets.gguf.tables import Weight, own_weights

Named = tuple[str | None, Weight]

# By how a module's path ends, where the `gguf` package has no name or another.
_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "router": "ffn_gate_inp",
    "per_expert_scale": "ffn_down_exps.scale",
    "dt": "ssm_dt",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}
_SUFFIX = re.compile(r"(?:\.(weight|scale)|[._](bias))$")
_HAS_SUFFIX = re.compile(r"\.scale$|\.ssm_[ad]$")


def paired_halves(rows: int, head_width: int) -> Tensor:
    """transformers rotates row j of a head with row j + width / 2, llama.cpp with the next one."""
    return torch.arange(rows).view(-1, 2, head_width // 2).transpose(1, 2).flatten()


def _name_of(own: str, known: Any, names: Mapping[str, str]) -> str | None:
    """`known` is a `gguf.TensorNameMap`."""
    match = _SUFFIX.search(own)
    stem, suffix = (own[: match.start()], match[1] or match[2]) if match else (own, "weight")
    name = next((name for end, name in names.items() if f".{stem}".endswith(f".{end}")), None)
    if name and (layer := re.search(r"\.(\d+)\.", own)):
        name = f"blk.{layer[1]}.{name}"
    for spelling in (stem, f"model.{stem}", stem.partition(".")[2]) if known else ():
        name = name or known.get_name(spelling)
    return name if name is None or _HAS_SUFFIX.search(name) else f"{name}.{suffix}"


def _changed(weight: Weight, change: Callable[[Any], Tensor]) -> Weight:
    return replace(weight, parts=tuple(map(change, weight.parts)))


def _gate_and_up(name: str, weight: Weight, *, alternate: bool) -> Iterator[Named]:
    """Two projections that the model keeps in one matrix."""
    biases: Any = weight.parts[0] if name.endswith(".bias") else None  # a row for each expert
    rows = weight.rows if biases is None else torch.arange(biases.shape[1])
    halves = rows.view(-1, 2).T if alternate else rows.view(2, -1)
    for part, own in zip(("gate", "up"), halves, strict=True):
        changes: Any = {"order": own} if biases is None else {"parts": (biases[:, own],)}
        yield name.replace("gate_up", part), replace(weight, **changes)


def _values_tiled(role: str, weight: Weight, config: Any) -> Weight:
    """Qwen3.5's value heads take their key heads in runs, and llama.cpp's take them in turn."""
    heads = torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1)
    if heads.shape[1] == 1:
        return weight
    if role == "ssm_out":
        return replace(weight, columns=heads.T.flatten())
    if role in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return replace(weight, order=heads.T.flatten())
    if role not in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        return weight
    width = config.linear_value_head_dim
    others, values = weight.rows.tensor_split([len(weight.rows) - heads.numel() * width])
    tiled = values.view(-1, width)[heads.T.flatten()]
    return replace(weight, order=torch.cat([others, tiled.flatten()]))


def _arranged(name: str, weight: Weight, family: Family, config: Any) -> Weight:
    role = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    if role == "ssm_a":  # the model has the logarithm of this rate of decay
        weight = _changed(weight, lambda x: -x.float().exp())
    if role in ("ssm_a", "ssm_d") and family.architecture == "granitehybrid":
        return _changed(weight, lambda x: x[:, None])
    if len(weight.parts[0].shape) == 3:  # a convolution of each channel alone
        weight = _changed(weight, lambda x: x[:, 0])
    if name.endswith("norm.weight"):
        return weight if role == "ssm_norm" else replace(weight, shift=family.norm_shift)
    if family.architecture.startswith("qwen35"):
        return _values_tiled(role, weight, config)
    if family.rotates_neighbours and role in ("attn_q", "attn_k"):
        return replace(weight, order=paired_halves(len(weight.rows), head_width(config)))
    if family.counts_from_padding and role == "position_embd":
        return replace(weight, order=weight.rows[config.pad_token_id + 1 :])
    if role == "per_layer_token_embd" and len(weight.rows) < config.vocab_size:
        ids = torch.arange(config.vocab_size)  # the model gives those past its table the first row
        return replace(weight, order=ids * (ids < len(weight.rows)))
    return weight


def by_gguf_name(
    model: nn.Module, config: Any, architecture: str, stored: Container[str] = ()
) -> Iterator[Named]:
    """Each weight with its name there, if it has one. That of a known family is arranged.

    A gate stays in one matrix with its up projection only if the `stored` names have that.
    """
    gguf, family = require("gguf", "gguf"), family_of(config)
    family = family if family and family.architecture == architecture else None
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    blocks = getattr(config, "num_hidden_layers", 0)
    known = gguf.get_tensor_name_map(codes[architecture], blocks) if architecture in codes else None
    for weight in own_weights(model):
        name = _name_of(weight.name, known, {**_NAMES, **(family.names if family else {})})
        if name and "shared_mlp" in weight.name and not expert_count(config):
            name = name.replace("_shexp", "")  # Granite's shared expert is then its only one
        if name and "gate_up" in name and name not in stored:
            yield from _gate_and_up(name, weight, alternate=architecture == "gpt-oss")
        else:
            yield name, _arranged(name, weight, family, config) if name and family else weight
