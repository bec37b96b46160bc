"""Drift correction: a Linear is fitted to undo the errors of the quantized layers before it.

With `X` the float model's inputs and `Y` the quantized model's, the weight to round is not `W` but

    argmin over V of |Y Vᵀ - X Wᵀ|²  =  W + W (X - Y)ᵀ Y (Yᵀ Y)⁻¹

This is the asymmetric calibration of GPTAQ (Li et al., 2025), solved before the rounding.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from embpack.errors import InputError
from embpack.pipeline.fisher import TEMPERING
from embpack.pipeline.heldout import HeldOut, held_rows
from embpack.quantizers.hessian import Hessian, cholesky_, shrinkage_for
from embpack.tasks.running import rough_products

# A transformer's first token is hundreds of times larger than the rest. Capped at these multiples
# of the median, it is still kept well but no longer outweighs them all.
_INPUT_CAP, _DRIFT_CAP = 2.0, 3.0
_RIDGE = 0.03  # of the unit diagonal
# A channel that was quiet on these inputs may not be on others, so it counts as this share of the
# mean energy. Without it the fit gives such channels huge weights, as after Whisper's GELUs.
_QUIET = 0.1
# Where the effective number of tokens is counted, none has more than this times the mean weight.
_MOST_COUNTED = 16.0
_TINY = 1e-30
_CHUNK_ROWS = 1024
_MOST_CORRECTED = 1 << 27  # weights; a large vocabulary's head would need gigabytes


class Rows:
    """Tensors that read as one float32 matrix, which is never made whole."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._pieces = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
        self._starts = [0, *accumulate(map(len, self._pieces))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> Tensor:
        first, last = (bisect_right(self._starts, end) for end in (span.start, span.stop - 1))
        pieces = zip(self._pieces[first - 1 : last], self._starts[first - 1 :], strict=False)
        return torch.cat([x[max(span.start - at, 0) : span.stop - at] for x, at in pieces]).float()


def _spans(start: int, stop: int) -> Iterator[slice]:
    return (slice(at, min(at + _CHUNK_ROWS, stop)) for at in range(start, stop, _CHUNK_ROWS))


def _caps(norms: Tensor, multiple: float) -> Tensor:
    """Factors of at most 1 that bring each row's norm within a multiple of the median."""
    return (multiple * norms[norms > 0].median() / norms).nan_to_num(1.0).clamp(max=1)[:, None]


class LayerInputs:
    """`seen` comes through the quantized layers before this one, `exact` through the float ones.

    Linears that share an input share one of these. `weights` say how much each input matters.
    A few inputs take no part in the fit, and judge it instead.
    """

    @rough_products()
    def __init__(self, seen: Rows, exact: Rows, weights: Tensor | None = None) -> None:
        self._seen, self._exact, count = seen, exact, len(seen)
        norms = torch.cat([seen[span].norm(dim=1) for span in _spans(0, count)])
        if not norms.isfinite().all():
            raise InputError("its calibration inputs hold NaN or infinity")
        self._held = held_rows(count).to(norms.device)
        self._count = self._tokens = count - float(self._held.sum())
        self._factors = _caps(norms, _INPUT_CAP)
        if weights is not None and weights.any():
            weights = (weights / weights.mean()).to(norms.device) ** TEMPERING
            self._factors = weights.sqrt()[:, None]
            bulk = weights.clamp(max=_MOST_COUNTED)
            self._tokens *= float(bulk.mean().square() / bulk.square().mean())
        self._fitting = self._factors * ~self._held[:, None]
        sums = Hessian(seen[slice(0, 1)].shape[1], device=norms.device)
        for span in _spans(0, count):
            sums.add(seen[span].mul_(self._fitting[span]))
        self._hessian = sums.blocks()[0].div_(self._count)
        self._input_correction: Tensor | None = None

    @property
    def hessian(self) -> Tensor:
        """A copy, shrunk towards its diagonal."""
        diagonal, shrinkage = self._hessian.diag(), shrinkage_for(len(self._hessian), self._tokens)
        hessian = self._hessian * (1 - shrinkage)
        hessian.diagonal().copy_(diagonal + shrinkage**2 * _QUIET * diagonal.mean())
        return hessian

    def held_out(self, stream: tuple[Rows, Rows] | None) -> HeldOut:
        def picked(rows: Rows) -> Tensor:
            pieces = (rows[span][self._held[span]] for span in _spans(0, len(rows)))
            return torch.cat(list(pieces)) * self._factors[self._held]

        seen = picked(self._seen)
        drift = picked(self._exact) - seen if len(self._exact) else None
        return HeldOut(
            seen, drift, None if stream is None else picked(stream[1]) - picked(stream[0])
        )

    @rough_products()
    def corrected(self, weight: Tensor, stream: tuple[Rows, Rows] | None) -> Tensor:
        """The weight that maps `seen` closest to the float layer's output.

        `stream` is the residual stream that the output will join, as seen and exact. The layer
        then also tries to cancel its error so far.
        """
        is_few = self._count < max(2, len(self._hessian) / 4)
        if not len(self._exact) or is_few or weight.numel() > _MOST_CORRECTED:
            return weight
        ours, spans = weight.to(self._hessian), list(_spans(0, len(self._seen)))
        drifts = (self._exact[span].sub_(self._seen[span]) for span in spans)
        if stream is None and 2 * len(ours) > ours.shape[1]:
            if self._input_correction is None:
                self._input_correction = self._predict(torch.cat(list(drifts)))
            return ours.addmm(ours, self._input_correction.T)
        errors = torch.cat([drift @ ours.T for drift in drifts])
        if stream is not None:
            for span in spans:
                errors[span] += stream[1][span].sub_(stream[0][span])
        return ours + self._predict(errors).T

    def _predict(self, errors: Tensor) -> Tensor:
        """Coefficients `[inputs, outputs]` that predict `errors` from the inputs.

        Plain least squares would mostly learn noise, and add it at every layer. So each whitened
        direction counts only as far as the two halves of the tokens agree on it.
        """
        errors *= self._fitting
        errors *= _caps(errors.norm(dim=1), _DRIFT_CAP)
        middle, halves = len(errors) // 2, errors.new_zeros(2, len(self._hessian), errors.shape[1])
        for half, ends in zip(halves, ((0, middle), (middle, len(errors))), strict=True):
            for span in _spans(*ends):
                rows = self._seen[span].mul_(self._fitting[span])
                half.addmm_(rows.T, errors[span], alpha=2 / self._count)
        spread = (self._hessian.diag() + _QUIET * self._hessian.diag().mean()).sqrt()
        spread = spread.where(spread > 0, 1)[:, None]
        hessian = (self._hessian / spread).div_(spread.T)
        hessian.diagonal().add_(_RIDGE)
        lower = cholesky_(hessian)
        first, second = (solve_triangular(lower, half, upper=False) for half in halves.div_(spread))
        del halves
        precision = 1 / (errors.square().mean(0) + _TINY)
        agreement, mean = (first * second) @ precision, first.add_(second).div_(2)
        trust = (agreement / (mean.square() @ precision + _TINY)).clamp(0, 1)
        return solve_triangular(lower.T, mean.mul_(trust[:, None]), upper=True).div_(spread)
