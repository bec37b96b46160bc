"""What a GGUF file will hold of a float model, and in how many bytes."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from embpack.errors import InputError, option
from embpack.extras import require
from embpack.formats.targets import Candidate, Contents
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn import module_kind
from embpack.targets.base import ExportJob
from embpack.targets.gguf.blocks import FORMATS
from embpack.targets.gguf.families import expert_count, family_of
from embpack.targets.gguf.into import FileMatcher, read_file
from embpack.targets.gguf.layout import by_gguf_name
from embpack.targets.gguf.mixes import mix_types
from embpack.targets.gguf.tables import FULL_PRECISION, HEAD, TABLE, Weight, are_tied, bytes_in
from embpack.targets.gguf.whole import metadata_bytes, weights_of

_EIGHT_BITS = (Candidate(8, 32),)
_BLOCKS_OF_32 = tuple(
    each for each in FORMATS.candidates if not each.grid.startswith(("nested", "codebook"))
)


class _File(NamedTuple):
    """The file of the float model."""

    header: int  # all but the tensors' own bytes
    shapes: dict[str, list[int]]
    sizes: dict[str, int]
    weights: dict[str, Weight]  # of the tensors that we write


def _guessed_weights(model: nn.Module) -> dict[str, Weight]:
    """About what the converter makes of a family that is not written whole."""
    network: Any = next(iter(outermost_models(model)), model)
    config = network.config.get_text_config() if outermost_models(model) else None
    known = {re.sub("[-_]", "", n): n for n in require("gguf", "gguf").MODEL_ARCH_NAMES.values()}
    architecture = known.get(re.sub("[-_]", "", getattr(config, "model_type", "")), "llama")
    weights, owners = {}, dict[int, str]()
    for name, weight in by_gguf_name(network, config, architecture):
        if owners.setdefault(weight.parts[0].data.data_ptr(), weight.name) == weight.name:
            weights[name or weight.name] = weight  # a tied one is stored once
    return weights


def _float_file(job: ExportJob) -> _File:
    if job.into is not None:
        reader = read_file(job.into)
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
        return _File(
            int(reader.data_offset) + (int(reader.alignment) - 1) * len(sizes),
            {tensor.name: tensor.shape.tolist()[::-1] for tensor in reader.tensors},
            sizes,
            FileMatcher(job.packed, reader, job.into).replaceable(),
        )
    try:
        weights = weights_of(job)
    except InputError:
        weights = _guessed_weights(job.packed)
    shapes = {name: weight.shape for name, weight in weights.items()}
    sizes = {name: bytes_in(weight.kind(name), weight.shape) for name, weight in weights.items()}
    return _File(metadata_bytes(job, weights), shapes, sizes, weights)


def header_bytes(job: ExportJob) -> int:
    return _float_file(job).header


def contents_of(job: ExportJob) -> Contents:
    file = _float_file(job)
    rest, matrices = file.header + sum(file.sizes.values()), Counter[nn.Module]()
    narrowed = {}
    for name, weight in file.weights.items():
        if not (weight.is_matrix and module_kind(weight.module)) or FULL_PRECISION.search(name):
            continue
        rest -= file.sizes[name]
        matrices.update(dict.fromkeys(weight.modules, file.sizes[name] // len(weight.modules)))
        if (repeated := len(weight.rows) - weight.parts[0].shape[0]) > 0:
            rest += bytes_in("Q8_0", [repeated, weight.shape[-1]])
        if weight.columns is not None:
            narrowed[weight.module] = _BLOCKS_OF_32
        elif name.startswith("altup"):  # a stack, but not of experts, which take one type anyway
            narrowed |= dict.fromkeys(weight.modules, _EIGHT_BITS)
    tables = [file.weights[name] for name in (TABLE, HEAD) if name in file.weights]
    return Contents(
        overhead=rest,
        matrices=matrices,
        narrowed=narrowed,
        weights=sum(map(math.prod, file.shapes.values())),
        has_tied_twice=len(tables) == 2 and are_tied(*tables),
    )


def mix_bytes(job: ExportJob, mix: str) -> int:
    if len(inner := outermost_models(job.packed)) != 1:
        raise InputError(f"{option('size', mix)} is for one transformers model: give bytes")
    file, config = _float_file(job), inner[0].config.get_text_config()
    heads, family = getattr(config, "num_attention_heads", 1), family_of(config)
    if family is None:
        key_heads = getattr(config, "num_key_value_heads", None) or heads
    elif isinstance(key_heads := family.keys(config).get("head_count_kv", heads), list):
        key_heads = key_heads[0]
    types = mix_types(
        *(mix, file.shapes),
        blocks=config.num_hidden_layers,
        groups=key_heads and heads // key_heads,
        experts=expert_count(config),
    )
    if job.into is None:
        types["position_embd.weight"] = "F32"  # as the converter has it
    return file.header + sum(
        bytes_in(types[name], shape) if name in types else file.sizes[name]
        for name, shape in file.shapes.items()
    )
