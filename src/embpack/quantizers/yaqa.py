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
_FLOOR = 0.1  # of the mean diagonal, which is added to it
_LEAST_TRUST, _MOST_TRUST = 0.3, 0.8  # below the first, the gain is not worth the stages


def trusted(gram: Tensor, half: Tensor) -> Tensor | None:
    """`G`, with the share of its off-diagonal that holds for other texts; None if that is low.

    `half` is the first block's sum over half of the tokens. What is true of any text is what the
    two halves agree on, as in the shrinkage of Ledoit and Wolf (2004). That is most of a query's
    `G`, but in a wide model next to nothing of the residual stream's.
    """
    diagonal = gram.diagonal(dim1=1, dim2=2)
    spread = (diagonal[0] + _FLOOR * diagonal[0].mean() + 1e-37).sqrt()
    whole, half = ((each / spread / spread[:, None]).fill_diagonal_(0) for each in (gram[0], half))
    trust = float(4 * (half * (whole - half)).sum() / whole.square().sum())
    if not trust >= _LEAST_TRUST:
        return None
    return gram.lerp(diagonal.diag_embed(), 1 - min(trust, _MOST_TRUST))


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
    first = _cheapest_first(gram).flip(1)[:, _stages(rows, size)[0]]
    ids = (first + size * torch.arange(blocks)[:, None]).flatten()
    return ids[ids < rows]


def _stages(rows: int, size: int) -> tuple[Tensor, ...]:
    return torch.arange(size).tensor_split(min(_STAGES, rows // _LEAST_ROWS, size))


def _cheapest_first(gram: Tensor) -> Tensor:
    return gram.float().diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)


def _factor(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's rows, the costliest first, and a lower `root` with `G == root.mT @ root`."""
    backward = _cheapest_first(gram)
    gram = gram.take_along_dim(backward[:, None], 2).take_along_dim(backward[:, :, None], 1)
    gram /= gram.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-37)
    gram.diagonal(dim1=1, dim2=2).add_(_FLOOR)
    return backward.flip(1), cholesky_(gram.contiguous()).mT.flip(1, 2)
