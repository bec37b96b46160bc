"""Random scalars of a model's output. Their gradients show what an error in a weight costs.

In each, the mean square of the change that an error makes is twice the loss that it causes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from embpack.model.kind import Reading
from embpack.model.padding import Padding
from embpack.quantizers.survey import CHUNK_VALUES


def probe(readings: Sequence[Reading], padding: Padding, generator: torch.Generator) -> Tensor:
    total = torch.zeros(())
    for values, are_logits in readings:
        rows = padding.drop(values).reshape(-1, values.shape[-1] if values.dim() > 1 else 1)
        if rows.numel():
            of_rows = _of_logits if are_logits and rows.shape[1] > 1 else _of_vectors
            total = total + of_rows(rows, generator).cpu()
    return total


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawing a sign for every logit would take as long as the model."""
    rows, width = like.shape
    drawn = torch.randint(2, (2 * width,), generator=generator).mul_(2).sub_(1).to(like)
    starts = torch.randint(width, (rows,), generator=generator)
    return drawn.unfold(0, width, 1)[starts.to(like.device)]


def _of_logits(rows: Tensor, generator: torch.Generator) -> Tensor:
    """For KL, summed over the positions.

    Its gradient has the covariance of cross-entropy's on labels that the model draws itself,
    `diag(p) - p p^T`, with far less noise: every class takes part at every position.
    """
    direction = torch.empty_like(rows)
    step = max(1, CHUNK_VALUES // 16 // rows.shape[1])
    for chunk, out in zip(rows.detach().split(step), direction.split(step), strict=True):
        shares = chunk.softmax(1, dtype=torch.float32)
        noise = shares.sqrt().mul_(_signs(shares, generator))
        out.copy_(noise.addcmul_(shares, noise.sum(1, keepdim=True), value=-1))
    return (rows.flatten() @ direction.flatten()).float()


def _of_vectors(rows: Tensor, generator: torch.Generator) -> Tensor:
    """For half the squared error of each vector, as a share of the mean squared length."""
    rows = rows.float()
    length = rows.detach().square().sum(1).mean().sqrt().clamp(min=1e-20)
    signs = torch.randint(2, rows.shape, generator=generator).mul_(2).sub_(1)
    return (rows * signs.to(rows)).sum() / length
