"""Picks an adaptive table's codes, once its transform and its rows' widths are chosen.

Rotated rows are nearly Gaussian, so one scale serves a row. Even codes are rounded by GPTQ. For
trellis codes (Marcellin and Fischer, 1990), Viterbi's search finds the path `q` with the least

    (w - q) @ H @ (w - q)

and every surviving path feeds back its own errors. QTIP (Tseng et al., 2024) is the same idea.
"""

from typing import Any

import torch
from torch import Tensor

from embpack.formats import TIER_BITS, AdaptiveFormat, Codes, Format, Transform
from embpack.formats.adaptive import TRELLIS_LEVELS
from embpack.formats.packing import Parts, pack_rows
from embpack.kernels.backends import round_with_feedback
from embpack.kernels.rounding import Ldl, Levels
from embpack.quantizers.gptq import ldl_of
from embpack.quantizers.hessian import cholesky_
from embpack.quantizers.rtn import encode_rows
from embpack.quantizers.survey import without_autocast
from embpack.quantizers.yaqa import round_rows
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


def adaptive_format(transform: Transform, scale_dtype: torch.dtype, codes: Codes) -> AdaptiveFormat:
    """The format of a new table with this transform, but with no rows yet."""
    return AdaptiveFormat(
        width=len(transform.gain),
        tier_rows=(0,) * len(TIER_BITS),
        scale_dtype=scale_dtype,
        codes=codes,
        lean=True,
        has_mean=bool(transform.mean.any()),
    )


class TierCoder:
    """Rounds the rows of any matrix that has this transform and this Hessian.

    The Hessian is positive definite, in the matrix's own columns, and is overwritten. The work is
    done on its device. Without one, every column counts alike and there is no error feedback.
    A new table's transform must be a lean one.
    """

    def __init__(
        self,
        transform: Transform,
        hessian: Tensor | None = None,
        *,
        codes: Codes = "even",
        search: bool = True,
    ) -> None:
        self.transform, self._codes, self._search = transform, codes, search
        self._hessian = self._ldl = self._order = None
        self.pivots = torch.ones(len(transform.gain))  # what each coded column's error costs
        self._added_variance, self._placed = 0.0, transform
        if hessian is None:
            return
        self._placed = Transform(*(each.to(hessian.device) for each in transform))
        hessian = hessian.diag() if hessian.dim() == 1 else hessian
        for side in (hessian, hessian.T):  # into the coded columns, in place
            for rows in side.split(_PROJECTED):
                rows.copy_(self._placed.project(rows))
        if codes == "even":  # costliest first; a trellis path must run in the stored order
            self._order = hessian.diagonal().argsort(descending=True, stable=True)
            hessian = hessian[self._order[:, None], self._order]
        lower, self.pivots = ldl_of(cholesky_(hessian.flip(0, 1)).T.flip(0, 1))  # type: ignore[assignment]
        self._hessian = hessian.div_(self.pivots.mean()).float()
        self._ldl = Ldl(lower, self.pivots / self.pivots.mean())
        self._added_variance = _added_variance(*self._ldl)

    @without_autocast()
    def table(
        self,
        weight: Tensor,
        row_bits: Tensor,
        *,
        scale_dtype: torch.dtype = torch.float16,
        gram: Tensor | None = None,
    ) -> AdaptiveTable:
        """The table, on the CPU, in which each finite row has `row_bits` bits a code."""
        like = adaptive_format(self.transform, scale_dtype, self._codes)
        packed, slots = {}, torch.empty(len(row_bits), dtype=torch.long)
        for bits in filter(None, row_bits.unique().tolist()):
            count = int((chosen := row_bits == bits).sum())
            packed[bits] = torch.empty(count, like.tier_format(bits).row_bytes, dtype=torch.uint8)
            slots[chosen] = torch.arange(count)

        def encode(ids: Tensor, rows: Tensor) -> Tensor:
            errors = torch.zeros_like(rows)
            for bits in packed.keys() & row_bits[ids].unique().tolist():
                chosen = (row_bits[ids] == bits).nonzero()[:, 0]
                coded = self._placed.code(rows[chosen.to(rows.device)])
                data = self.encode(coded, like.tier_format(bits))
                packed[bits][slots[ids[chosen]]] = data.cpu()
                if gram is not None:
                    lost = coded - like.decode_tier(data, bits)
                    errors[chosen.to(rows.device)] = self._placed.restore(lost)
            return errors

        round_rows(weight, gram, encode, self._placed.gain.device)
        return AdaptiveTable.from_tiers(like, self.transform, row_bits, packed)

    def encode(self, coded: Tensor, fmt: Format) -> Tensor:
        """The packed bytes of coded rows, in a tier's format."""
        trellis = self._codes == "trellis" and fmt.bits in TRELLIS_LEVELS
        if self._hessian is None and not trellis:
            return encode_rows(coded, fmt, search=self._search, signed_scales=False)
        steps = self._steps(coded, fmt, trellis)
        values = coded / steps.where(steps > 0, 1)[:, None]
        if self._order is not None:
            values = values.index_select(1, self._order)
        codes, levels, _ = round_with_feedback(values, Levels(fmt.bits, trellis=trellis), self._ldl)
        if self._order is not None:
            codes = codes.index_select(1, self._order.argsort())
        return pack_rows(Parts(codes, (steps * self._refit(values, levels))[:, None]), fmt)

    def _steps(self, coded: Tensor, fmt: Format, trellis: bool) -> Tensor:
        dtype = torch.float64 if coded.is_cpu else None
        length = torch.linalg.vector_norm(coded, dim=1, dtype=dtype).float()
        spread, bits = length / fmt.width**0.5, fmt.bits
        covering = coded.abs().amax(1) / (
            TRELLIS_LEVELS[bits][-1] if trellis else fmt.implied_zero_point
        )
        least = covering * _LEAST_COVER.get(bits, 0.0)
        if not trellis:
            return (spread * (ROW_SCALE["even"][bits] * _EVEN_SPREAD)).clamp(least, covering * 1.02)
        widening = (1 + self._added_variance * ROW_ERROR["trellis"][bits]) ** 0.5
        return (spread * (ROW_SCALE["trellis"][bits] * widening)).clamp(min=least)

    def _refit(self, values: Tensor, levels: Tensor) -> Tensor:
        """A factor for each row's scale. Without a Hessian it is the least-squares one.

        Least squares shrinks a row, which lowers its logit just where its token is likely. Those
        inputs point along `hessian @ row`, so with a Hessian the error is made to vanish on them.
        """
        along = levels if self._hessian is None else values @ self._hessian
        factors = (along * values).sum(1) / (along * levels).sum(1)
        return factors.nan_to_num(1.0).clamp(0.5, 2.0)


def _added_variance(lower: Any, pivots: Any) -> float:
    """The variance that feedback adds to a column's value, for each unit of rounding error."""
    misses = torch.randn(len(lower), _PROBES, generator=torch.Generator().manual_seed(0)).to(lower)
    added = torch.linalg.solve_triangular(lower, misses, upper=False) - misses
    return float(added.square().mean(1) @ (pivots / pivots.sum()))
