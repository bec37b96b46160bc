"""Reads llama2.c's original `.bin`: seven 32-bit sizes, then every weight as float32."""

import math
import os
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.integrations.llama2c.shape import HEAD, Shape

_HEADER = struct.Struct("<7i")
_VERSIONED_MAGIC = 0x616B3432


def _parse_header(header: bytes) -> tuple[Shape, bool]:
    """The sizes, and whether the head is the table: a negative vocabulary says that it is not."""
    if len(header) < _HEADER.size:
        raise InputError(f"it has {len(header)} bytes, fewer than a header")
    dim, hidden_dim, layers, heads, kv_heads, vocabulary, positions = _HEADER.unpack(header)
    if dim == _VERSIONED_MAGIC:
        raise InputError(
            f"it is llama2.c's export version {hidden_dim}; export it again with --version 0"
        )
    shape = Shape(
        dim=dim,
        hidden_dim=hidden_dim,
        n_layers=layers,
        n_heads=heads,
        n_kv_heads=kv_heads,
        vocab_size=abs(vocabulary),
        max_seq_len=positions,
    )
    return shape, vocabulary > 0


def read_binary(path: Path) -> tuple[Shape, dict[str, Tensor]]:
    """The header must account for the file's size exactly before any weight is read."""
    with path.open("rb") as file:
        shape, tied = _parse_header(file.read(_HEADER.size))
        slots = [slot for slot in shape.slots() if not (tied and slot.name == HEAD)]
        rotary_bytes = 4 * shape.max_seq_len * shape.head_dim  # cosines and sines, before the head
        expected = _HEADER.size + rotary_bytes + 4 * sum(math.prod(slot.shape) for slot in slots)
        if (size := path.stat().st_size) != expected:
            raise InputError(f"its header implies {expected:,} bytes, but it has {size:,}")
        weights = {}
        for slot in slots:
            if slot.name == HEAD:
                file.seek(rotary_bytes, os.SEEK_CUR)
            values = np.fromfile(file, "<f4", math.prod(slot.shape))
            weights[slot.name] = torch.from_numpy(values).view(slot.shape)
    return shape, weights
