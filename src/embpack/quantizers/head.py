"""Codes the tiers of an adaptive table that also multiplies, as a head does."""

import torch
from torch import Tensor

from embpack.formats import Format, Transform
from embpack.formats.packing import Parts, pack_rows
from embpack.quantizers.allocation import GAUSSIAN_STEP
from embpack.quantizers.rounding import Feedback, round_columns
from embpack.quantizers.survey import row_chunks

# Error feedback spreads the values a little, so the levels lie further apart than a Gaussian's.
_SPREAD = 1.08
# Rotation makes rows nearly Gaussian, but a wide tier must not clip the exceptions.
_LEAST_COVER = {5: 0.8, 6: 0.9, 8: 1.0}
_MOST_GAIN = 16.0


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


class HeadCoder:
    """Rounds coded rows so that their products with the observed inputs change least."""

    def __init__(self, metric: Tensor, transform: Transform) -> None:
        restore = transform.restore(torch.eye(len(metric), dtype=torch.float32)).double()
        metric = restore @ metric @ restore.T
        self._order = metric.diagonal().argsort(descending=True, stable=True)
        metric = metric[self._order][:, self._order]
        self._metric = metric.float()
        self._carry = Feedback.from_metric(metric).carry

    def encode(self, coded: Tensor, fmt: Format) -> Tensor:
        """The packed bytes of coded rows, in a tier's format."""
        steps = self._steps(coded, fmt)
        columns = (coded / steps.where(steps > 0, 1)[:, None]).T[self._order].contiguous()
        centre = fmt.implied_zero_point
        codes = round_columns(columns + centre, self._carry, fmt.max_code)
        scales = steps * self._unshrink(columns, codes - centre)
        codes = codes.to(torch.uint8)[self._order.argsort()].T.contiguous()
        return pack_rows(Parts(codes, scales[:, None]), fmt)

    @staticmethod
    def _steps(coded: Tensor, fmt: Format) -> Tensor:
        length = torch.linalg.vector_norm(coded, dim=1, dtype=torch.float64).float()
        gaussian = length * (GAUSSIAN_STEP[fmt.bits] * _SPREAD / fmt.width**0.5)
        covering = coded.abs().amax(1) / fmt.implied_zero_point
        return gaussian.clamp(covering * _LEAST_COVER.get(fmt.bits, 0.0), covering * 1.02)

    def _unshrink(self, columns: Tensor, levels: Tensor) -> Tensor:
        """The factor that makes each row's error vanish on the inputs that the row responds to.

        The least-squares scale shrinks a row, which lowers its logit just where its token is
        likely. Those inputs lean towards `metric @ row`.
        """
        likely = self._metric @ columns
        factors = (likely * columns).sum(0) / (likely * levels).sum(0)
        return factors.nan_to_num(1.0).clamp(0.5, 2.0)
