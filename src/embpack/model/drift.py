"""A Linear's calibration inputs, and the weight that best undoes the errors made before it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from embpack.errors import InputError
from embpack.model.heldout import HeldOut, held_rows
from embpack.model.placing import rough_products

# A transformer's first token is hundreds of times larger than the rest. Capped at these multiples
# of the median, it is still kept well but no longer outweighs them all.
_INPUT_CAP, _DRIFT_CAP = 2.0, 3.0
_RIDGE = 0.03  # of the unit diagonal
# A channel that was quiet on these inputs may not be on others, so it counts as this share of the
# mean power. Without it the fit leans on such channels with huge weights, as after Whisper's GELUs.
_QUIET = 0.1
# A backward pass gives a few tokens nearly all the weight, by chance as much as by need.
_TEMPERING, _MOST_COUNTED = 0.75, 16.0
_TINY = 1e-30
_CHUNK_ROWS, _LEAST_PANEL = 1024, 192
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
            weights = (weights / weights.mean()).to(norms.device) ** _TEMPERING
            self._factors = weights.sqrt()[:, None]
            bulk = weights.clamp(max=_MOST_COUNTED)
            self._tokens *= float(bulk.mean().square() / bulk.square().mean())
        self._fitting = self._factors * ~self._held[:, None]
        width = seen[slice(0, 1)].shape[1]
        upper, step = norms.new_zeros(width, width), max(_LEAST_PANEL, -(-width // 6))
        for span in _spans(0, count):
            rows = seen[span].mul_(self._fitting[span])
            for at in range(0, width, step):  # the moment is symmetric
                upper[at : at + step, at:].addmm_(rows[:, at : at + step].T, rows[:, at:])
        self._moment = upper.triu_().add_(upper.triu(1).T).div_(self._count)
        self._input_correction: Tensor | None = None

    @property
    def moment(self) -> Tensor:
        """The mean of `x x^T`, drawn towards its diagonal as far as the tokens are few."""
        doubt, power = (
            len(self._moment) / (len(self._moment) + 2 * self._tokens),
            self._moment.diag(),
        )
        moment = self._moment * (1 - doubt)
        moment.diagonal().copy_(power + doubt**2 * _QUIET * power.mean())
        return moment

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
        is_few = self._count < max(2, len(self._moment) / 4)
        if not len(self._exact) or is_few or weight.numel() > _MOST_CORRECTED:
            return weight
        ours, spans = weight.to(self._moment), list(_spans(0, len(self._seen)))
        drifts = (self._exact[span].sub_(self._seen[span]) for span in spans)
        if stream is None and 2 * len(ours) > ours.shape[1]:
            if self._input_correction is None:
                self._input_correction = self._predict(torch.cat(list(drifts)))
            return ours.addmm(ours, self._input_correction.T).to(weight.device)
        errors = torch.cat([drift @ ours.T for drift in drifts])
        if stream is not None:
            for span in spans:
                errors[span] += stream[1][span].sub_(stream[0][span])
        return (ours + self._predict(errors).T).to(weight.device)

    def _predict(self, errors: Tensor) -> Tensor:
        """Coefficients `[inputs, outputs]` that predict `errors` from the inputs.

        Plain least squares would mostly learn noise, and add it at every layer. So each whitened
        direction counts only as far as the two halves of the tokens agree on it.
        """
        errors *= self._fitting
        errors *= _caps(errors.norm(dim=1), _DRIFT_CAP)
        middle, halves = len(errors) // 2, errors.new_zeros(2, len(self._moment), errors.shape[1])
        for half, ends in zip(halves, ((0, middle), (middle, len(errors))), strict=True):
            for span in _spans(*ends):
                rows = self._seen[span].mul_(self._fitting[span])
                half.addmm_(rows.T, errors[span], alpha=2 / self._count)
        spread = (self._moment.diag() + _QUIET * self._moment.diag().mean()).sqrt()
        spread = spread.where(spread > 0, 1)[:, None]
        moment = (self._moment / spread).div_(spread.T)
        moment.diagonal().add_(_RIDGE)
        lower = torch.linalg.cholesky(moment)
        del moment
        first, second = (solve_triangular(lower, half / spread, upper=False) for half in halves)
        mean, precision = (first + second) / 2, 1 / (errors.square().mean(0) + _TINY)
        trust = ((first * second) @ precision / (mean.square() @ precision + _TINY)).clamp(0, 1)
        return solve_triangular(lower.T, mean * trust[:, None], upper=True) / spread
