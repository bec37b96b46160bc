"""The passes over a table that come before its tiers are chosen. Each takes any chunk of rows."""

import numpy as np
import torch
from torch import Tensor

from embpack.formats import Transform
from embpack.quantizers.survey import row_chunks

# Counts are noisy and use drifts, so a row that was never seen still gets this share of the mean.
IMPORTANCE_FLOOR = 0.05
# A row whose energy is this far from the typical one is in other units, not more or less needed.
_ODD_ENERGY = 1e6
_MOST_GAIN = 16.0

_ROWS, _STORED, _IMPORTANCE, _ENERGY, _LOG_ENERGY, _COLUMNS = range(6)


def summarize(rows: Tensor, importance: Tensor | None = None) -> Tensor:
    """A short float64 vector. The sum of the chunks' vectors is the table's summary."""
    # numpy adds in one order, where torch's sums depend on the number of threads.
    values = rows.float().contiguous().numpy()
    energy = np.einsum("ij,ij->i", values, values, dtype=np.float64)
    energy = energy[energy > 0]
    used = 0.0 if importance is None else importance.double().numpy().sum()
    totals = [len(rows), len(energy), used, energy.sum(), np.log(energy).sum()]
    return torch.from_numpy(np.concatenate([totals, values.sum(0, dtype=np.float64)]))


def make_transform(summary: Tensor, seed: int) -> Transform:
    """Centre and rotate."""
    stored = max(float(summary[_STORED]), 1.0)
    mean = summary[_COLUMNS:] / stored
    # A mean that is hardly more than chance saves nothing, and would drown the smallest rows.
    if mean.square().sum() < min(max(0.01, 4 / stored), 0.5) * summary[_ENERGY] / stored:
        mean = torch.zeros_like(mean)
    signs = torch.randint(2, (2, len(mean)), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return Transform(mean.float(), signs[0].float(), signs[1].float())


def balance_columns(transform: Transform, weight: Tensor) -> Transform:
    """Give every column the same spread, so that none takes the levels that the others need."""
    spread = torch.zeros(weight.shape[1], dtype=torch.float64)
    for _, rows in row_chunks(weight):
        centred = (rows[rows.any(dim=1)] - transform.mean).double()
        spread += torch.nn.functional.normalize(centred, dim=1, eps=1e-300).square_().sum(0)
    if not spread.any():
        return transform
    gain = (spread / spread.mean()).sqrt().clamp(1 / _MOST_GAIN, _MOST_GAIN)
    return transform._replace(gain=transform.gain * gain.float())


def coded_energy(rows: Tensor, transform: Transform) -> Tensor:
    """The squared length of each coded row, in float64. The rotation does not change it."""
    centred = (rows - transform.mean).div_(transform.gain)
    return torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square()


def row_demands(
    rows: Tensor, transform: Transform, summary: Tensor, importance: Tensor | None = None
) -> Tensor:
    """What each row's relative error costs: about 1 on average, and 0 for a row of zeros alone."""
    typical = (summary[_LOG_ENERGY] / summary[_STORED].clamp(min=1)).exp()
    demands = coded_energy(rows, transform) / typical
    demands[(demands < 1 / _ODD_ENERGY) | (demands > _ODD_ENERGY)] = 1
    if importance is not None and summary[_IMPORTANCE] > 0:
        demands *= importance.double() / summary[_IMPORTANCE] * summary[_ROWS] + IMPORTANCE_FLOOR
    return demands * rows.any(dim=1)
