"""Keeps a mapped model's results, and its file's bytes, the same from one save to the next.

safetensors aligns its data to 8 bytes, and MKL rounds a one-token product differently when a
float32 matrix does not start on a multiple of 16.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embpack.storage.header import Header, map_tensors, read_header

NEEDED, WRITTEN = 16, 64


def _is_sensitive(dtype: torch.dtype, dims: int) -> bool:
    return dims > 1 and dtype in (torch.float32, torch.float64)


def align_parameters(model: nn.Module) -> None:
    """Copy the matrices that a mapped file left off the boundary."""
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and not weight.is_sparse
        if is_plain and _is_sensitive(weight.dtype, weight.dim()) and weight.data_ptr() % NEEDED:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


def _text(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False, sort_keys=True).encode()


def _rewrite_aligned(header: Header, fields: dict[str, Any]) -> None:
    """The format allows no gaps, so the tensors of the roundest sizes go first."""
    tensors = map_tensors(header)
    names = sorted(tensors, key=lambda name: (-math.gcd(tensors[name].nbytes, WRITTEN), name))
    start = 0
    for name in names:
        fields[name]["data_offsets"] = [start, start + tensors[name].nbytes]
        start += tensors[name].nbytes
    text = _text(fields)
    text += b" " * (-(8 + len(text)) % WRITTEN)
    aligned = header.path.with_suffix(".aligned")
    with aligned.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors.pop(name).flatten().view(torch.uint8).numpy().data)
    aligned.replace(header.path)


def tidy_file(path: Path) -> None:
    """Align a newly written file's matrices, and sort its header, whose order is random."""
    header = read_header(path)
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        fields = json.loads(file.read(length))
        matrices = (e for e in header.entries.values() if _is_sensitive(e.dtype, len(e.shape)))
        if len(_text(fields)) <= length and not any(e.start % NEEDED for e in matrices):
            file.seek(8)
            file.write(_text(fields).ljust(length))
            return
    _rewrite_aligned(header, fields)
