"""The `weight` observer: the settings, statistics and fitted codes of one matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError
from embpack.formats import Format, GroupSize
from embpack.model import calibration
from embpack.nn import module_kind
from embpack.ptq.fitted import FittedWeight
from embpack.ptq.grids import divide_rows, fit_observed
from embpack.ptq.observers import OBSERVERS, Observer
from embpack.ptq.specs import Spec
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.settings import METHODS
from embpack.quantizers.survey import survey
from embpack.tables import PackedTable, Table

_TABLE = "weight"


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

    def __init__(
        self, modules: Sequence[nn.Module], spec: Spec, settings: Settings, transposed: bool
    ) -> None:
        """`transposed` says how the first of the modules that share the weight stores it."""
        self.modules = tuple(modules)
        self.spec = spec
        self.settings = settings
        self._transposed = transposed
        self.column_scales: Tensor | None = None
        self.row_scales: Tensor | None = None
        kinds = set(map(module_kind, modules))
        self.multiplied, self.looked_up = "linear" in kinds, kinds != {"linear"}
        self.samples = 0  # inputs that it was seen to multiply
        self._squares: Tensor = torch.zeros(())
        # A body weight's whole moment is built only when its turn comes, to bound the memory.
        whole = settings.wants_adaptive or (self.looked_up and self.wants_inputs)
        self._usage = calibration.Observer({_TABLE: modules}) if whole else None
        self._fitted: FittedWeight | None = None

    @property
    def matrix(self) -> Tensor:
        """The float weight as `[rows, width]`, even while the module shows a simulated one."""
        parameter: Any = self.modules[0]._parameters["weight"]
        return parameter.detach().T if self._transposed else parameter.detach()

    @property
    def is_fitted(self) -> bool:
        return self._fitted is not None

    @property
    def wants_inputs(self) -> bool:
        """Whether its fit gains from knowing what it multiplies."""
        calibrated = self.spec.observer == "calibrated" and self.spec.granularity != "tensor"
        return self.multiplied and calibrated

    def observe(self, module: nn.Module, x: Tensor, output: Tensor) -> None:
        """Take in one call of one of its modules."""
        multiplies = module_kind(module) == "linear"
        if self.is_fitted or (multiplies and x.shape[-1] != self.matrix.shape[1]):
            return
        if self._usage is not None:
            self._usage.see_call(_TABLE, module, (x.detach(),), {}, None)
            if multiplies and self.settings.wants_adaptive:
                self._usage.see_output(module, (), output.detach())
        if multiplies and self.wants_inputs:
            rows = x.detach().reshape(-1, x.shape[-1])
            self._squares = self._squares + rows.float().square().sum(0)
            self.samples += len(rows)

    def statistics(self) -> Statistics:
        """What calibration kept: of a body weight's input moment, the diagonal alone."""
        if self._usage is not None:
            return self._usage.statistics()[_TABLE]
        moment = (self._squares / self.samples).double().diag() if self.samples else None
        return Statistics(moment=moment)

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
            raise InputError("codes are fitted on entering quantized mode, which has not happened")
        self._fitted.move_to(self.matrix.device)
        return self._fitted

    def _rows(self, ids: Tensor) -> Tensor:
        rows = self.matrix.index_select(0, ids).float()
        if self.column_scales is not None:
            rows *= self.column_scales.to(rows.device)
        if self.row_scales is not None:
            rows /= self.row_scales.to(rows.device)[ids, None]
        return rows
