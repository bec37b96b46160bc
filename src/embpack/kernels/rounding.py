"""GPTQ's inner loop in PyTorch, which is how it runs on a GPU. csrc/gptq.h is the CPU's.

The target of column `j` is its value plus `lower[j, i]` times the error of each column `i < j`.
Its loss is `pivots[j]` times its squared distance from that target.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from embpack.formats.adaptive import TRELLIS_LEVELS
from embpack.formats.packed import VECTOR

_STATES, _DEPTH = 8, 27  # of the trellis; and the columns for which a path may still change


class Ldl(NamedTuple):
    """`hessian == lower.T @ diag(pivots) @ lower`. A part that is left out is the identity."""

    lower: Tensor | None = None
    pivots: Tensor | None = None


class Levels(NamedTuple):
    """What the codes may stand for, in units of the scale. By default, even levels around zero."""

    bits: int
    levels: Tensor | None = None  # ascending, one for each code; or a codebook's magnitudes
    codebook: Tensor | None = None  # `[entries, columns]` of indices into those
    even_signs: bool = False  # of every VECTOR columns, an even number are negative
    trellis: bool = False


class Candidates(NamedTuple):
    """`[candidates, rows]` each. A value is `level * scale + offset`."""

    scales: Tensor
    offsets: Tensor


class Rounded(NamedTuple):
    codes: Tensor  # uint8
    values: Tensor  # what they stand for
    best: Tensor  # uint8: each row's candidate of least loss


def round_with_feedback(
    values: Tensor, grid: Levels, ldl: Ldl, candidates: Candidates | None
) -> Rounded:
    """Rounds float32 `[rows, width]`. Without candidates, they are in units of their scale."""
    (rows, width), device = values.shape, values.device
    lower = values.new_zeros(width, width) if ldl.lower is None else ldl.lower
    pivots = values.new_ones(width) if ldl.pivots is None else ldl.pivots
    if grid.trellis:
        return _viterbi(values, grid.bits, lower, pivots)
    scales, offsets = candidates or (values.new_ones(1, rows), values.new_zeros(1, rows))
    scales, offsets = scales[..., None], offsets[..., None]
    inverses = (1 / scales).nan_to_num(0, 0, 0)
    errors = values.repeat(len(scales), 1, 1)  # the values, until they are rounded
    codes = torch.empty_like(errors, dtype=torch.uint8)
    losses, step = values.new_zeros(len(scales), rows), 1 if grid.codebook is None else VECTOR
    for start in range(0, width, step):
        span = slice(start, start + step)
        wanted = values[:, span] + errors[..., :start] @ lower[span, :start].T
        codes[..., span], levels = _nearest((wanted - offsets) * inverses, grid, pivots[span])
        rounded = levels * scales + offsets
        losses += (wanted - rounded).square() @ pivots[span]
        errors[..., span] -= rounded
    at = losses.argmin(0), torch.arange(rows, device=device)
    return Rounded(codes[at], values - errors[at], at[0].to(torch.uint8))


def _nearest(positions: Tensor, grid: Levels, costs: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and their levels."""
    if grid.levels is None:
        middle = ((1 << grid.bits) - 1) / 2
        codes = (positions + middle).round().clamp(0, 2 * middle)
        return codes, codes - middle
    if grid.codebook is None:
        codes = torch.bucketize(positions, (grid.levels[1:] + grid.levels[:-1]) / 2)
        return codes, grid.levels[codes]
    negative = positions < 0
    if grid.even_signs:
        cheapest = (positions.abs() * costs).argmin(-1, keepdim=True)
        flips = torch.arange(VECTOR, device=costs.device) == cheapest
        negative ^= flips & (negative.sum(-1, keepdim=True) % 2 == 1)
    signs, entries = 1 - 2 * negative.float(), grid.levels[grid.codebook.long()]
    pulls = (positions * signs * costs).unflatten(-1, (-1, entries.shape[1]))
    losses = costs.view(pulls.shape[-2:]) @ entries.square().T - 2 * pulls @ entries.T
    magnitudes = grid.codebook[losses.argmin(-1)].flatten(-2)
    return magnitudes + VECTOR * negative, grid.levels[magnitudes.long()] * signs


def _viterbi(values: Tensor, bits: int, lower: Tensor, pivots: Tensor) -> Rounded:
    """Each surviving path feeds back its own errors, until a column is settled along the best."""
    (rows, width), device = values.shape, values.device
    # A branch is a state and then a step. It leads to the state that is its low three bits.
    branches = torch.arange(2 * _STATES, device=device)
    quarters = (branches ^ branches >> 2 ^ branches >> 3) % 2 * 2 + (branches >> 1) % 2
    levels = torch.tensor(TRELLIS_LEVELS[bits], device=device).float().view(-1, 4).T[quarters]
    costs, each_row = values.new_full((rows, _STATES), torch.inf), torch.arange(rows, device=device)
    costs[:, 0] = 0
    settled = values.new_zeros(2, rows, width)  # the errors, and the codes
    recent = values.new_zeros(2, rows, _STATES, 0)  # the same for each path's last columns
    for column in range(width):
        start = column - recent.shape[3]
        shared = values[:, column] + settled[0, :, :start] @ lower[column, :start]
        wanted = (shared[:, None] + recent[0] @ lower[column, start:column])[:, branches >> 1]
        misses, places = (wanted[..., None] - levels).abs().min(2)
        totals = costs[:, branches >> 1] + misses.square() * pivots[column]
        costs, upper = totals.view(rows, 2, _STATES).min(1)
        taken = upper * _STATES + branches[:_STATES]
        places = places.gather(1, taken)
        own = values[:, column, None] - levels[taken, places], places + (taken % 2 << bits - 1)
        parents = recent[:, each_row[:, None], taken >> 1]
        recent = torch.cat([parents, torch.stack([own[0], own[1].float()])[..., None]], dim=3)
        best = recent[:, each_row, costs.argmin(1)]
        settled[..., start : column + 1] = best
        if recent.shape[3] > _DEPTH:
            costs = costs.where(recent[1, :, :, 0] == best[1, :, :1], torch.inf)
            recent = recent[..., 1:]
        costs = costs - costs.amin(1, keepdim=True)
    codes = settled[1].to(torch.uint8)
    return Rounded(codes, (values - settled[0]).round(), torch.zeros_like(codes[:, 0]))
