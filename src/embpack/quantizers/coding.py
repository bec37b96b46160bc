"""Picks an adaptive table's codes, once its transform and its rows' widths are chosen."""

import torch
from torch import Tensor

from embpack.formats import TIER_BITS, AdaptiveFormat, Codes, Format, Transform
from embpack.formats.packing import Parts, pack_rows
from embpack.formats.trellis import LEVELS
from embpack.kernels import cpu
from embpack.quantizers.ranges import encode_rows
from embpack.quantizers.rounding import factor_metric
from embpack.quantizers.survey import CHUNK_VALUES, without_autocast
from embpack.tables import AdaptiveTable

# For a unit Gaussian, by code width: the best scale, and the squared error that is left.
ROW_SCALE = {
    "even": {1: 1.596, 2: 0.9957, 3: 0.586, 4: 0.3352, 5: 0.1881, 6: 0.1041, 8: 0.0308},
    "trellis": {1: 0.00963, 2: 0.01503, 3: 0.02046, 4: 0.02426, 5: 0.02937, 6: 0.03067},
}
ROW_ERROR = {
    "even": {1: 0.3634, 2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.0035, 6: 0.00104, 8: 8.8e-5},
    "trellis": {1: 0.303, 2: 0.0854, 3: 0.0233, 4: 0.00614, 5: 0.0016, 6: 0.00042, 8: 8.8e-5},
}
# Error feedback spreads the values a little, so even levels lie further apart than a Gaussian's.
_EVEN_SPREAD = 1.08
# Rotation makes rows nearly Gaussian, but a wide tier must not clip the exceptions.
_LEAST_COVER = {5: 0.8, 6: 0.9, 8: 1.0}
_PROBES, _PROJECTED = 64, 256


class Coder:
    """Rounds the rows of any matrix that has this transform and this use.

    A row's error `e` costs `e @ metric @ e`, for a positive definite `metric` in the matrix's own
    columns. Without one every column counts alike, and there is no error feedback.
    """

    def __init__(
        self,
        transform: Transform,
        metric: Tensor | None = None,
        *,
        codes: Codes = "even",
        lean: bool = False,
        search: bool = True,
    ) -> None:
        self.transform = transform.lean() if lean else transform
        self._codes, self._lean, self._search = codes, lean, search
        self._metric = self._carry = self._order = None
        self.pivots = torch.ones(len(transform.gain))  # what each coded column's error costs
        self._echo = 0.0
        if metric is None:
            return
        for _ in range(2):
            metric = torch.cat(
                [self.transform.project(rows) for rows in metric.T.split(_PROJECTED)]
            )
        if codes == "even":  # a path runs in the stored order
            self._order = metric.diagonal().argsort(descending=True, stable=True)
            metric = metric[self._order][:, self._order]
        upper, pivots = factor_metric(metric)
        self._metric = metric.div_(pivots.mean()).float()
        self._carry, self.pivots = upper.T.float().contiguous(), pivots.float()
        self._echo = _echo(self._carry, self.pivots)

    @without_autocast()
    def table(
        self, weight: Tensor, row_bits: Tensor, *, scale_dtype: torch.dtype = torch.float16
    ) -> AdaptiveTable:
        """The table, on the CPU, in which each finite row has `row_bits` bits a code."""
        width = weight.shape[1]
        like = AdaptiveFormat(
            width=width,
            tier_rows=(0,) * len(TIER_BITS),
            scale_dtype=scale_dtype,
            codes=self._codes,
            lean=self._lean,
            has_mean=not self._lean or bool(self.transform.mean.any()),
        )
        packed, step = {}, max(1, CHUNK_VALUES // width)
        for bits in filter(None, row_bits.unique().tolist()):
            ids, fmt = (row_bits == bits).nonzero()[:, 0], like.tier_format(bits)
            packed[bits] = torch.empty(len(ids), fmt.row_bytes, dtype=torch.uint8)
            for chosen, out in zip(ids.split(step), packed[bits].split(step), strict=True):
                rows = weight.detach()[chosen.to(weight.device)].to("cpu", torch.float32)
                out.copy_(self.encode(self.transform.code(rows.contiguous()), fmt))
        return AdaptiveTable.from_tiers(like, self.transform, row_bits, packed)

    def encode(self, coded: Tensor, fmt: Format) -> Tensor:
        """The packed bytes of coded rows, in a tier's format."""
        trellis = self._codes == "trellis" and fmt.bits in LEVELS
        if self._metric is None and not trellis:
            return encode_rows(coded, fmt, search=self._search, signed_scales=False)
        steps = self._steps(coded, fmt, trellis)
        values = coded / steps.where(steps > 0, 1)[:, None]
        if self._order is not None:
            values = values[:, self._order]
        costs = None if self._carry is None else self.pivots / self.pivots.mean()
        codes, levels = cpu.round_with_feedback(values, fmt, self._carry, costs, trellis=trellis)
        if self._order is not None:
            codes = codes[:, self._order.argsort()]
        return pack_rows(Parts(codes, (steps * self._refit(values, levels))[:, None]), fmt)

    def _steps(self, coded: Tensor, fmt: Format, trellis: bool) -> Tensor:
        length = torch.linalg.vector_norm(coded, dim=1, dtype=torch.float64).float()
        spread, bits = length / fmt.width**0.5, fmt.bits
        covering = coded.abs().amax(1) / (LEVELS[bits][-1] if trellis else fmt.implied_zero_point)
        least = covering * _LEAST_COVER.get(bits, 0.0)
        if not trellis:
            return (spread * (ROW_SCALE["even"][bits] * _EVEN_SPREAD)).clamp(least, covering * 1.02)
        widening = (1 + self._echo * ROW_ERROR["trellis"][bits]) ** 0.5
        return (spread * (ROW_SCALE["trellis"][bits] * widening)).clamp(min=least)

    def _refit(self, values: Tensor, levels: Tensor) -> Tensor:
        """A factor for each row's scale: the one with the least error, unless the rows multiply.

        That one shrinks a row, which lowers its logit just where its token is likely. Those inputs
        lean towards `metric @ row`, so the error is made to vanish on them instead.
        """
        along = levels if self._metric is None else values @ self._metric
        factors = (along * values).sum(1) / (along * levels).sum(1)
        return factors.nan_to_num(1.0).clamp(0.5, 2.0)


def _echo(carry: Tensor, pivots: Tensor) -> float:
    """The variance that feedback adds to a column's value, for each unit of rounding error."""
    misses = torch.randn(len(carry), _PROBES, generator=torch.Generator().manual_seed(0))
    added = torch.linalg.solve_triangular(carry, misses, upper=False) - misses
    return float(added.square().mean(1) @ (pivots / pivots.sum()))
