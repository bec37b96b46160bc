"""Keeps a mapped model's results, and its file's bytes, the same from one save to the next.

safetensors aligns its data to 8 bytes, and MKL rounds a one-token product differently when a
float32 matrix does not start on a multiple of 16.
"""

from pathlib import Path

import torch
from torch import nn

from embpack.storage.header import encode_header, map_tensors, read_header, write_aligned

NEEDED = 16


def _is_sensitive(dtype: torch.dtype, dims: int) -> bool:
    return dims > 1 and dtype in (torch.float32, torch.float64)


def align_parameters(model: nn.Module) -> None:
    """Copy the matrices that a mapped file left off the boundary."""
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and not weight.is_sparse
        if is_plain and _is_sensitive(weight.dtype, weight.dim()) and weight.data_ptr() % NEEDED:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


def tidy_file(path: Path) -> None:
    """Align a newly written file's matrices, and sort its header, whose order is random."""
    header = read_header(path)
    entries = dict(sorted(header.entries.items(), key=lambda item: (item[1].start, item[1].stop)))
    layout = {name: (*e.declared, e.stop - e.start) for name, e in entries.items()}
    length = min((entry.start for entry in entries.values()), default=0)
    text, _ = encode_header(layout, header.metadata, length=length)
    matrices = (entry for entry in entries.values() if _is_sensitive(entry.dtype, len(entry.shape)))
    if len(text) == length and not any(entry.start % NEEDED for entry in matrices):
        with path.open("rb+") as file:
            file.write(text)
    else:
        write_aligned(path.with_suffix(".aligned"), layout, map_tensors(header), header.metadata)
        path.with_suffix(".aligned").replace(path)
