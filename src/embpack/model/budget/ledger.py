"""Counts the bytes of the file that a size bounds: our own, or a target's."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from embpack.formats import AnyFormat
from embpack.formats.targets import Target
from embpack.model.weights import WeightFit
from embpack.storage.manifest import Manifest, TableRecord
from embpack.torch_internals import own_parameters

_FILE_BYTES = 192  # a header's length, its padding, and the keys that transformers adds
_ENTRY = '"":{"data_offsets":[,],"dtype":"BF16","shape":},'


def float_tensors(model: nn.Module, weights: Iterable[WeightFit]) -> dict[str, Tensor]:
    """What is saved beside the tables, each tensor once."""
    seen = {id(own_parameters(module)["weight"]) for weight in weights for module in weight.modules}
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach()
    return tensors


def exported_bytes(tensors: Mapping[str, Tensor], target: Target) -> int:
    """An export has float32, or 16 bits for a matrix that they hold exactly."""

    def size(tensor: Tensor) -> int:
        if not tensor.is_floating_point():
            return tensor.nbytes
        exact = (tensor.to(half).to(tensor.dtype).equal(tensor) for half in target.halves)
        return tensor.numel() * (2 if tensor.dim() > 1 and any(exact) else 4)

    return sum(map(size, tensors.values()))


def header_bytes(
    tensors: Mapping[str, Tensor], formats: Mapping[WeightFit, AnyFormat], most: int
) -> int:
    """At least the header of a saved model that has at most `most` bytes."""
    records = tuple(TableRecord(w.names, fmt, torch.bfloat16) for w, fmt in formats.items())
    metadata = Manifest(contents="model", tables=records).to_metadata()
    shapes = chain(
        ((name, tensor.shape) for name, tensor in tensors.items()),
        ((f"{weight.names[0]}.weight", [most]) for weight in formats),
    )
    entries = (
        len(_ENTRY) + len(json.dumps(name)) + len(str(list(shape))) + 2 * len(str(most))
        for name, shape in shapes
    )
    return _FILE_BYTES + len(json.dumps(metadata)) + sum(entries)
