"""llama.cpp's codebooks, and the way between their entries and a code for each column."""

from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from embpack.extras import require
from embpack.formats.packed import GGML_TYPES, VECTOR, Codebook, Format

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CodedVectors(NamedTuple):
    """Rows on a codebook grid, as they are stored."""

    indices: Tensor  # int32 [rows, width / an entry's columns]
    signs: Tensor  # uint8 [rows, width / VECTOR]; bit k is set if column k is negative


@cache
@torch.inference_mode(False)
def _entries(name: str) -> Tensor:
    kind = getattr(require("gguf.quants", "gguf"), name)
    kind.init_grid()
    values = torch.tensor(kind.grid[0, 0], device="cpu")
    return values.unique(return_inverse=True)[1].to(torch.uint8)


def entries_of(fmt: Format) -> Tensor:
    """`[entries, columns]`, as indices into the codebook's magnitudes."""
    return _entries(GGML_TYPES[fmt.layout].name)


def _numbers(digits: Tensor, count: int, base: int) -> Tensor:
    """Each `count` digits as one number, the lowest first. Floats multiply faster, and exactly."""
    places = (base ** torch.arange(count, device=digits.device)).float()
    with torch.autocast(digits.device.type, enabled=False):
        return (digits.reshape(-1, count).float() @ places).int()


def to_vectors(codes: Tensor, fmt: Format) -> CodedVectors:
    """`codes` must be some that the codebook has."""
    book, entries = cast(Codebook, fmt.codebook), entries_of(fmt).to(codes.device)
    digits = book.columns, len(book.magnitudes)
    index = codes.new_zeros(len(book.magnitudes) ** book.columns, dtype=torch.int32)
    index[_numbers(entries, *digits)] = torch.arange(len(entries), device=codes.device).int()
    indices = index.index_select(0, _numbers(codes & VECTOR - 1, *digits))
    signs = _numbers(codes >= VECTOR, VECTOR, 2).to(torch.uint8) & (1 << fmt.sign_bits) - 1
    return CodedVectors(
        indices.view(-1, fmt.width // book.columns), signs.view(-1, fmt.width // VECTOR)
    )


def from_vectors(vectors: CodedVectors, fmt: Format) -> Tensor:
    (indices, signs), device = vectors, vectors.signs.device
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(VECTOR, device=device) & 1
    if fmt.sign_bits < VECTOR:
        bits[:, -1] = bits[:, :-1].sum(1) % 2
    magnitudes = picked(entries_of(fmt).to(device), indices)
    return magnitudes + picked((bits * VECTOR).to(torch.uint8), signs)


def picked(entries: Tensor, indices: Tensor) -> Tensor:
    """`entries[indices].flatten(1)` for rows of 1, 2, 4 or 8 bytes, each moved as one word."""
    words = entries.view(_WORDS[entries.shape[1]]).flatten()
    found = words.index_select(0, indices.int().flatten()).view(torch.uint8)
    return found.view(-1, indices.shape[1] * entries.shape[1])
