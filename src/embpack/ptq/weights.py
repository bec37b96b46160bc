"""The `weight` observer: the settings, statistics and fitted codes of one matrix."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from embpack.formats import Format, GroupSize
from embpack.ptq.fitted import FittedWeight
from embpack.ptq.grids import divide_rows, fit_observed
from embpack.ptq.observers import OBSERVERS, Observer
from embpack.ptq.specs import Spec
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.settings import METHODS
from embpack.quantizers.survey import survey
from embpack.tables import PackedTable, Table


def settings_for(spec: Spec, base: Settings) -> Settings:
    """The quantizer's settings for a weight's spec. `base` has those that a spec cannot say."""
    spec.require("granularity", "tensor", "channel", int)
    spec.require("observer", *dict.fromkeys([*METHODS, *OBSERVERS]), Observer)
    group_size: GroupSize = spec.granularity if isinstance(spec.granularity, int) else "row"
    grid = None if spec.symmetric is None else "symmetric" if spec.symmetric else "zero_point"
    return replace(base, bits=spec.bits, group_size=group_size, grid=base.grid or grid)  # type: ignore[arg-type]


class WeightObserver:
    """Tied modules share one. What it has learned and fitted outlives every change of mode.

    The table stands for `weight * column_scales / row_scales[:, None]`. Those scales stay out of
    the float model until `convert` folds them into the neighbouring modules.
    """

    def __init__(self, module: nn.Module, spec: Spec, settings: Settings, transposed: bool) -> None:
        self.module = module
        self.transposed = transposed
        self.spec = spec
        self.settings = settings
        self.column_scales: Tensor | None = None
        self.row_scales: Tensor | None = None
        self.users = 1  # how many modules share it
        self.multiplied = False  # a Linear uses it
        self.looked_up = False  # an Embedding or an EmbeddingBag uses it
        self.samples = 0
        self._products: Tensor = torch.zeros((), dtype=torch.float64)
        self._fitted: FittedWeight | None = None

    @property
    def matrix(self) -> Tensor:
        """The float weight as `[rows, width]`, even while the module shows a simulated one."""
        parameter: Any = self.module._parameters["weight"]
        return parameter.detach().T if self.transposed else parameter.detach()

    @property
    def is_fitted(self) -> bool:
        return self._fitted is not None

    @property
    def wants_inputs(self) -> bool:
        """Whether its fit gains from knowing what it multiplies."""
        calibrated = self.spec.observer == "calibrated" and self.spec.granularity != "tensor"
        return self.multiplied and calibrated

    def observe_input(self, x: Tensor) -> None:
        """A tied table keeps its inputs' whole second moment; a body weight only the diagonal."""
        if self.wants_inputs and not self.is_fitted and x.shape[-1] == self.matrix.shape[1]:
            rows = x.detach().reshape(-1, x.shape[-1])
            if self.looked_up:
                products = rows.double().T @ rows.double()
            else:
                products = rows.float().square().sum(0)
            self._products = self._products + products
            self.samples += len(rows)

    def moment(self) -> Tensor | None:
        """The mean of `x x^T` as far as calibration kept it."""
        if not self.samples:
            return None
        mean = (self._products / self.samples).double()
        return mean if self.looked_up else mean.diag()

    def fit(self, statistics: Statistics, goal: Tensor | None = None) -> None:
        """Pick the codes: for `goal` if given, a corrected weight, else for the weight itself."""
        goal = self.matrix if goal is None else goal
        goal = goal if self.column_scales is None else goal * self.column_scales
        goal = goal if self.row_scales is None else goal / self.row_scales[:, None]
        if self.settings.wants_adaptive or self._quantizer_serves():
            method = self.spec.observer if self.spec.observer in ("minmax", "search") else None
            table: Table = fit(goal, replace(self.settings, method=method), statistics)  # type: ignore[arg-type]
        else:
            fmt = self.settings.packed_format(goal.shape[1], survey(goal))
            table = fit_observed(goal, self.spec, fmt)
        self._fitted = FittedWeight(table.to(self.matrix.dtype), self._rows)

    def _quantizer_serves(self) -> bool:
        return self.spec.observer in METHODS and self.spec.granularity != "tensor"

    @property
    def format(self) -> Format | None:
        """The layout that a packed table will have, but for its scale type; None if adaptive."""
        adaptive = self.settings.wants_adaptive
        return None if adaptive else self.settings.packed_format(self.matrix.shape[1])

    def divide_rows(self, scales: Tensor) -> None:
        """Take over the scales that the next Linear puts on its columns."""
        table = None if self._fitted is None else self.current_table()
        self.row_scales = scales
        if isinstance(table, PackedTable):
            self._fitted = FittedWeight(divide_rows(table, scales), self._rows)

    def fitted_table(self) -> Table:
        """The table as last brought up to date."""
        return self._require_fitted().table

    def current_table(self, ids: Tensor | None = None) -> Table:
        """The table for the weight as it is now: in all rows, or at least in those of `ids`."""
        fitted = self._require_fitted()
        if ids is not None:
            ids = ids.unique().long()
            ids = ids[(ids >= 0) & (ids < fitted.table.rows)]  # the kernels refuse the others
        return fitted.follow(self._rows, ids)

    def _require_fitted(self) -> FittedWeight:
        if self._fitted is None:
            raise ValueError("codes are fitted on entering quantized mode, which has not happened")
        self._fitted.move_to(self.matrix.device)
        return self._fitted

    def _rows(self, ids: Tensor) -> Tensor:
        rows = self.matrix.index_select(0, ids).float()
        if self.column_scales is not None:
            rows *= self.column_scales.to(rows.device)
        if self.row_scales is not None:
            rows /= self.row_scales.to(rows.device)[ids, None]
        return rows
