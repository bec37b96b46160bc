"""A Linear's calibration inputs, and the weight that best undoes the errors made before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embpack.errors import InputError

# A transformer's first token is hundreds of times larger than the rest. Capped at these multiples
# of the median, it is still kept well but no longer outweighs them all.
_INPUT_CAP, _DRIFT_CAP = 2.0, 3.0
_RIDGE = 0.03  # of the unit diagonal
_TINY = 1e-30


def as_rows(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]).float()


def _caps(rows: Tensor, multiple: float) -> Tensor:
    """Factors of at most 1 that bring each row's norm within a multiple of the median."""
    norms = rows.norm(dim=1, keepdim=True)
    return (multiple * norms[norms > 0].median() / norms).nan_to_num(1.0).clamp(max=1)


class LayerInputs:
    """`seen` comes through the quantized layers before this one, `exact` through the float ones.

    Linears that share an input share one of these.
    """

    def __init__(
        self, seen: Sequence[Tensor], exact: Sequence[Tensor], weights: Tensor | None = None
    ) -> None:
        self._rows = as_rows(seen)
        self._drift = as_rows(exact).sub_(self._rows) if exact else None
        self._input_correction: Tensor | None = None
        self._token_weights, self._tokens = _caps(self._rows, _INPUT_CAP), float(len(self._rows))
        if weights is not None and weights.any():
            weights = weights.to(self._rows.device) / weights.mean()
            self._token_weights = weights.sqrt()[:, None]
            self._tokens /= float(weights.square().mean())
        self._rows *= self._token_weights
        self._moment = self._rows.T @ self._rows / len(self._rows)
        if not self._moment.isfinite().all():
            raise InputError("its calibration inputs hold NaN or infinity")

    @property
    def moment(self) -> Tensor:
        """The mean of `x x^T`, drawn towards its diagonal as far as the tokens are few."""
        tokens, width = self._tokens, self._rows.shape[1]
        moment = self._moment.double()
        return moment.lerp(moment.diag().diag(), width / (width + 2 * tokens))

    def corrected(self, weight: Tensor, stream_drift: Tensor | None) -> Tensor:
        """The weight that maps `seen` closest to the float layer's output.

        `stream_drift` is the error so far of the residual stream that the output will join, which
        the layer then also tries to cancel.
        """
        weight = weight.float()
        if self._drift is None or len(self._rows) < 2:
            return weight
        if stream_drift is None:
            if self._input_correction is None:
                self._input_correction = self._predict(self._drift)
            return weight + weight @ self._input_correction.T
        return weight + self._predict(stream_drift.addmm(self._drift, weight.T)).T

    def _predict(self, errors: Tensor) -> Tensor:
        """Coefficients `[inputs, outputs]` that predict `errors` from the inputs.

        Plain least squares would mostly learn noise, and add it at every layer. So each principal
        direction counts only as far as the two halves of the tokens agree on it.
        """
        errors = errors * self._token_weights
        errors *= _caps(errors, _DRIFT_CAP)
        spread = self._moment.diag().sqrt()
        spread = spread.where(spread > 0, 1)
        energies, directions = torch.linalg.eigh(self._moment / spread / spread[:, None])
        directions = directions / spread[:, None]
        first, second = (
            directions.T @ (x.T @ e) / len(x)
            for x, e in zip(self._rows.chunk(2), errors.chunk(2), strict=True)
        )
        mean, precision = (first + second) / 2, 1 / (errors.square().mean(0) + _TINY)
        trust = ((first * second) @ precision / (mean.square() @ precision + _TINY)).clamp(0, 1)
        return directions @ (mean * (trust / (energies.clamp(min=0) + _RIDGE))[:, None])
