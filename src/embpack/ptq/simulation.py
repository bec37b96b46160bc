"""A table that computes on its codes and hands the gradient to the float weight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from embpack.ptq.weights import WeightObserver
from embpack.tables import Table


def _gradient_only(value: Tensor) -> Tensor:
    """Exact zeros with `value`'s gradient."""
    return value - value.detach()


class SimulatedTable(Table):
    """Results come from the kernels that a converted model runs, on the very same codes."""

    def __init__(self, observer: WeightObserver, matrix: Tensor) -> None:
        """`matrix` is the float `[rows, width]` weight, attached to its Parameter."""
        table = observer.current_table(torch.empty(0, device=matrix.device))
        super().__init__(table.data, table.format, dtype=matrix.dtype)
        self._observer = observer
        self._matrix = matrix
        self._learning = matrix.requires_grad and torch.is_grad_enabled()

    def lookup(self, ids: Tensor, **options: Any) -> Tensor:
        rows = self._observer.current_table(ids).lookup(ids, **options)
        if not self._learning:
            return rows
        options.pop("dtype", None)
        return rows + _gradient_only(functional.embedding(ids, self._matrix, **options))

    def bag(self, ids: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
        pooled = self._observer.current_table(ids).bag(ids, offsets, **options)
        if not self._learning:
            return pooled
        if (weights := options.get("per_sample_weights")) is not None:
            options["per_sample_weights"] = weights.detach()
        exact = functional.embedding_bag(ids, self._matrix, offsets, **options)
        return pooled + _gradient_only(exact)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x` and the result are in the converted model's units, with the folded scales."""
        y = self._observer.current_table().linear(x, bias)
        if not self._learning:
            return y
        columns, rows = self._observer.column_scales, self._observer.row_scales
        unscaled = x.detach() if columns is None else x.detach() * columns.to(x)
        zeros = functional.linear(unscaled, _gradient_only(self._matrix)).to(y.dtype)
        return y + (zeros if rows is None else zeros / rows.to(y))
