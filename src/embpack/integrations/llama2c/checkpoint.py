"""Builds a transformers Llama from a checkpoint's sizes and weights."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, MissingFileError, option
from embpack.integrations.llama2c.binary import read_binary
from embpack.integrations.llama2c.pickled import read_pickled
from embpack.integrations.llama2c.shape import HEAD, Shape

_BOS, _EOS = 1, 2


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether the name is that of a checkpoint file, which need not exist."""
    return Path(path).suffix.lower() in (".bin", ".pt", ".pth") and not Path(path).is_dir()


def _halves_from_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """llama2.c rotates neighbouring channels of a head; transformers rotates its two halves."""
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _build(shape: Shape, weights: dict[str, Tensor]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=shape.dim,
        intermediate_size=shape.hidden_dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.max_seq_len,
        rms_norm_eps=float(shape.norm_eps),
        rope_parameters={"rope_type": "default", "rope_theta": float(shape.rope_theta)},
        tie_word_embeddings=HEAD not in weights,
        bos_token_id=_BOS,
        eos_token_id=_EOS,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    state = {}
    for slot in shape.slots():
        if (weight := weights.pop(slot.name, None)) is not None:
            rotated = slot.name.endswith(("wq.weight", "wk.weight"))
            weight = _halves_from_pairs(weight, shape.head_dim) if rotated else weight
            state[slot.llama_name] = weight.contiguous()
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its buffers were left empty
    # llama2.c's stories end where the next one would begin.
    model.generation_config.eos_token_id = [_BOS, _EOS]
    model.generation_config.pad_token_id = _EOS
    return model.eval()


def load_checkpoint(
    path: str | os.PathLike[str], *, params: str | os.PathLike[str] | None = None
) -> Any:
    """A float32 `LlamaForCausalLM` from a llama2.c `.bin` or `.pt`, or a Meta-style `.pth`.

    `params` names the params.json of a checkpoint that does not record its own sizes.
    """
    path, params = Path(path), None if params is None else Path(params)
    for file in filter(None, (path, params)):
        if not file.is_file():
            raise MissingFileError(f"there is no file {file}")
    binary = path.suffix.lower() == ".bin"
    if binary and params is not None:
        raise InputError(
            f"{path} records its own sizes: {option('params')} is for .pt and .pth checkpoints"
        )
    try:
        shape, weights = read_binary(path) if binary else read_pickled(path, params)
    except ValueError as error:
        raise InputError(f"cannot read {path} as a Llama checkpoint: {error}") from None
    return _build(shape, weights)
