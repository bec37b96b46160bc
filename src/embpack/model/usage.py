"""Running sums of how one weight is used."""

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.quantizers import Statistics
from embpack.quantizers.statistics import blend
from embpack.quantizers.survey import CHUNK_VALUES


def predicted_shares(logits: Tensor) -> Tensor:
    """Each class's probability, summed over the positions."""
    classes = logits.shape[-1]
    total = torch.zeros(classes, dtype=torch.float64)
    for chunk in logits.detach().reshape(-1, classes).split(max(1, CHUNK_VALUES // classes)):
        total += chunk.softmax(1, dtype=torch.float32).sum(0).cpu()
    if not total.isfinite().all():
        raise InputError("the model gave NaN or infinity during calibration")
    return total


class Usage:
    """The inputs that a weight multiplies, the ids looked up in it, and what its model predicts."""

    def __init__(self, rows: int, *, whole_moment: bool) -> None:
        """Without `whole_moment` it keeps the diagonal, since a whole model's would not fit."""
        self._rows, self._whole_moment = rows, whole_moment
        self.inputs = 0
        self.lookup_share = 0.5  # of the importance; the rest is the predictions'
        self.counted: Tensor | None = None  # in a text of which only a sample was run
        self._products: Tensor | None = None
        self._lookups: Tensor | None = None
        self._predicted: Tensor | None = None

    def add_inputs(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, x.shape[-1])
        if self._whole_moment:
            x = x.to("cpu", torch.float64)
            self._products = _sum(self._products, x.T @ x)
        else:
            self._products = _sum(self._products, x.float().square().sum(0).cpu())
        self.inputs += len(x)

    def add_ids(self, ids: Tensor) -> None:
        ids = ids.flatten().long().cpu()
        ids = ids[(ids >= 0) & (ids < self._rows)]  # a subclass may give other values a meaning
        if self._lookups is None:
            with torch.inference_mode(False):  # later calls may come from outside that mode
                self._lookups = torch.zeros(self._rows, dtype=torch.long)
        self._lookups.index_add_(0, ids, torch.ones_like(ids))

    def add_predicted(self, shares: Tensor) -> None:
        self._predicted = _sum(self._predicted, shares)

    def statistics(self, *, with_moment: bool = True) -> Statistics:
        moment = None
        if with_moment and self._products is not None and self.inputs:
            mean = (self._products / self.inputs).double()
            moment = mean if self._whole_moment else mean.diag()
        predicted = Statistics(moment=moment, importance=self._predicted)
        seen = blend(predicted, Statistics(importance=self._lookups), self.lookup_share)
        return seen if self.counted is None else blend(seen, Statistics(importance=self.counted))


def _sum(total: Tensor | None, more: Tensor) -> Tensor:
    return more if total is None else total + more
