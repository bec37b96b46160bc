"""Feedback across rows: a row makes up for the errors of the rows before it, as a column does.

With `G` the Gram matrix of the gradients at a Linear's outputs, an error `E` in its weight costs

    trace(G @ E @ H @ Eᵀ)

So GPTQ's step works down the rows with `G`, as it does along them with `H`. This is the rounding
of YAQA (Tseng et al., 2025), with the rows in a few stages and `G` in diagonal blocks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from embpack.quantizers.hessian import cholesky_
from embpack.quantizers.survey import CHUNK_VALUES

# Given some rows' ids, on the CPU, and float32 values, it codes them and returns what they lost.
Encode = Callable[[Tensor, Tensor], Tensor]

_STAGES, _LEAST_ROWS = 8, 64  # a stage with fewer rows would be all overhead
_LEAST_CHUNK_ROWS = 1024
# `G` comes from few samples. Its off-diagonal counts for less, and its mean diagonal adds a floor.
_TRUST, _FLOOR = 0.8, 0.1


def round_rows(weight: Tensor, gram: Tensor | None, encode: Encode, device: torch.device) -> None:
    """Hands every row to `encode` once. Without `gram`, it is as it stands in `weight`."""

    def rows_at(ids: Tensor) -> Tensor:
        return weight.detach().index_select(0, ids.to(weight.device)).to(device, torch.float32)

    rows, width = weight.shape
    if gram is None or rows < 2 * _LEAST_ROWS:
        for ids in torch.arange(rows).split(max(_LEAST_CHUNK_ROWS, CHUNK_VALUES // width)):
            encode(ids, rows_at(ids))
        return
    blocks, size, _ = gram.shape
    order, root = _factor(gram.to(device, torch.float32))
    order = order.cpu() + size * torch.arange(blocks)[:, None]
    errors = root.new_zeros(blocks, size, width)
    for places in _stages(rows, size):
        span = slice(start := int(places[0]), start + len(places))
        own, before = root[:, span, span], root[:, span, :start]
        moves = torch.linalg.solve_triangular(own, before, upper=False) @ errors[:, :start]
        is_real = order[:, span] < rows  # the last block may be padded
        ids, moves = order[:, span][is_real], moves[is_real.to(device)]
        errors[:, span][is_real.to(device)] = encode(ids, rows_at(ids) + moves) - moves


def unmoved_rows(gram: Tensor | None, rows: int) -> Tensor:
    """The ids of those that make up for no other row."""
    if gram is None or rows < 2 * _LEAST_ROWS:
        return torch.arange(rows)
    blocks, size, _ = gram.shape
    order = gram.float().diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True).flip(1)
    ids = (order[:, _stages(rows, size)[0]] + size * torch.arange(blocks)[:, None]).flatten()
    return ids[ids < rows]


def _stages(rows: int, size: int) -> tuple[Tensor, ...]:
    return torch.arange(size).tensor_split(min(_STAGES, rows // _LEAST_ROWS, size))


def _factor(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's rows, the costliest first, and a lower `root` with `G == root.mT @ root`."""
    diagonal = gram.diagonal(dim1=1, dim2=2)
    backward = diagonal.argsort(dim=1, stable=True)
    gram = gram.take_along_dim(backward[:, None], 2).take_along_dim(backward[:, :, None], 1)
    gram *= _TRUST / (mean := diagonal.mean().clamp(min=1e-37))
    gram.diagonal(dim1=1, dim2=2).copy_(diagonal.gather(1, backward) / mean + _FLOOR)
    return backward.flip(1), cholesky_(gram.contiguous()).mT.flip(1, 2)
