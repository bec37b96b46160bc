"""llama.cpp's codebooks, and the way between their entries and a code for each column."""

from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from embpack.extras import require
from embpack.formats.packed import GGML_TYPES, VECTOR, Codebook, Format


class CodedVectors(NamedTuple):
    """Rows on a codebook grid, as they are stored."""

    indices: Tensor  # int32 [rows, width / an entry's columns]
    signs: Tensor  # uint8 [rows, width / VECTOR, sign bits]; 1 is negative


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


def _numbers(magnitudes: Tensor, book: Codebook) -> Tensor:
    """The last dimension as the digits of one number."""
    places = len(book.magnitudes) ** torch.arange(book.columns, device=magnitudes.device)
    return (magnitudes * places.int()).sum(-1)


def to_vectors(codes: Tensor, fmt: Format) -> CodedVectors:
    """`codes` must be some that the codebook has."""
    book, entries = cast(Codebook, fmt.codebook), entries_of(fmt).to(codes.device)
    index = codes.new_zeros(len(book.magnitudes) ** book.columns, dtype=torch.int32)
    index[_numbers(entries, book)] = torch.arange(len(entries), device=codes.device).int()
    indices = index[_numbers(codes.unflatten(1, (-1, book.columns)) % VECTOR, book)]
    return CodedVectors(indices, (codes // VECTOR).unflatten(1, (-1, VECTOR))[..., : fmt.sign_bits])


def from_vectors(vectors: CodedVectors, fmt: Format) -> Tensor:
    indices, signs = vectors
    if fmt.sign_bits < VECTOR:
        signs = torch.cat([signs, signs.sum(2, keepdim=True, dtype=torch.uint8) % 2], dim=2)
    return entries_of(fmt).to(indices.device)[indices].flatten(1) + signs.flatten(1) * VECTOR
