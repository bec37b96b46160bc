"""The `weight` observer: a weight of a prepared model, whose codes follow it through training."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from embpack.model.finding import SharedWeight
from embpack.model.weights import InputGrid, WeightFit
from embpack.ptq.fitted import FittedWeight
from embpack.ptq.grids import fit_observed
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.specs import Spec
from embpack.quantizers import Settings, Statistics
from embpack.quantizers.survey import survey
from embpack.tables import Table


class WeightObserver(WeightFit):
    """What it has learned and fitted outlives every change of mode."""

    def __init__(
        self, shared: SharedWeight, settings: Settings, *, is_table: bool, ranges: Spec | None
    ) -> None:
        """With `ranges`, that spec's observer gives the grid, and not one of the quantizers."""
        if ranges is not None:
            settings = replace(settings, method="minmax")
        super().__init__(shared, settings, is_table=is_table, in_turn=True)
        self.takes_row_scales = ranges is None or ranges.granularity != "tensor"
        self.act_in: ActivationObserver | None = None
        self._ranges = ranges
        self._tracked: Any = None

    @property
    def lacks_inputs(self) -> bool:
        return self.wants_inputs and not (self.is_fitted or self.usage.inputs or self.given.inputs)

    def input_grid(self) -> InputGrid | None:
        act_in = self.act_in
        if act_in is None or not act_in.is_ready or act_in.spec.granularity == "channel":
            return None
        if not act_in.is_static:
            return InputGrid(act_in.spec.bits, None)
        return InputGrid(
            act_in.spec.bits, torch.stack(act_in.observer.channel_range()).abs().amax(0)
        )

    def _encode(self, goal: Tensor, statistics: Statistics) -> Table:
        if self._ranges is None:
            return super()._encode(goal, statistics)
        fmt = self.settings.packed_format(goal.shape[1], survey(goal))
        return fit_observed(goal, self._ranges, fmt)

    def _keep(self, table: Table) -> None:
        self.table, self._tracked = table, FittedWeight(table, self._rows)

    def current_table(self, ids: Tensor | None = None) -> Table:
        """The table for the weight as it is now: in all rows, or at least in those of `ids`."""
        rows = super().current_table().rows
        if ids is not None:
            ids = ids.unique().long()
            ids = ids[(ids >= 0) & (ids < rows)]  # the kernels refuse the others
        self._tracked.move_to(self.matrix.device)
        self.table = table = self._tracked.follow(self._rows, ids).to(self.matrix.dtype)
        return table

    def _rows(self, ids: Tensor) -> Tensor:
        rows = self.matrix.index_select(0, ids).float()
        if self.column_scales is not None:
            rows *= self.column_scales.to(rows.device)
        if self.row_scales is not None:
            rows /= self.row_scales.to(rows.device)[ids, None]
        return rows
