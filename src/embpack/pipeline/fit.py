"""`fit`: picks every weight's codes, and leaves the model as it is.

Tables come first, so that the layers learn to undo their errors. The samples then run again, and
each Linear is fitted when they reach it: scales, drift correction, GPTQ.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from embpack import progress, quantizers
from embpack.errors import naming
from embpack.formats import AdaptiveFormat
from embpack.integrations.transformers.blocks import Fold
from embpack.nn import module_kind
from embpack.pipeline.allocate import Allocation, Allotment
from embpack.pipeline.awq import (
    InputGrid,
    Scales,
    choose_scales,
    exactly_foldable,
    with_rows_divided,
)
from embpack.pipeline.drift import LayerInputs, Rows
from embpack.pipeline.heldout import HeldOut
from embpack.pipeline.measure import Measurement, placed
from embpack.pipeline.plan import Plan
from embpack.pipeline.replay import Arrival, Stop, replay
from embpack.pipeline.weights import PlannedWeight
from embpack.quantizers import Statistics
from embpack.quantizers.adaptive import fit_tiers
from embpack.quantizers.allocation import BudgetError
from embpack.quantizers.dispatch import round_like
from embpack.quantizers.observers import fit_observed
from embpack.quantizers.survey import survey
from embpack.quantizers.yaqa import unmoved_rows
from embpack.storage.work import release_freed_memory
from embpack.tables import Table
from embpack.tasks.base import Task
from embpack.tasks.running import running

FITTING = "Fitting"
# From this width on, a weight's error is too small to be worth undoing in later layers.
_NEGLIGIBLE_BITS = 8
# With fewer tokens for each column of the widest input, drift correction does more harm than good.
_DRIFT_TOKENS = 3
# In a small or narrow table the transform, the map and the scales eat the default budget.
_LEAST_CODE_BITS = 2.5


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The weights that are fitted so far, by name.

    Attributes:
        scales: The activation-aware scales of the weights that have any.
        divisors: By module, what its float parameters are to be divided by to make up for those.
        rounded: The weights that round to nearest served better on held-out inputs.
    """

    tables: dict[str, Table] = field(default_factory=dict)
    scales: dict[str, Scales] = field(default_factory=dict)
    divisors: dict[str, Tensor] = field(default_factory=dict)
    rounded: frozenset[str] = frozenset()

    def scales_of(self, weight: PlannedWeight) -> Scales:
        return self.scales.get(weight.name, Scales())

    def __or__(self, more: "Fit") -> "Fit":
        return Fit(**{name: own | vars(more)[name] for name, own in vars(self).items()})


# Is given what one more weight adds to a fit, and returns the same, which it may keep elsewhere.
Checkpoint = Callable[[Fit], Fit]


def fit(
    task: Task,
    plan: Plan,
    allocation: Allocation,
    measured: Measurement,
    *,
    start: Fit | None = None,
    checkpoint: Checkpoint = lambda part: part,
) -> Fit:
    """The parts that `checkpoint` was given, up to any one, may together `start` a later call."""
    fitter = _Fitter(task, plan, allocation, measured, start or Fit(), checkpoint)
    progress.skip(FITTING, len(fitter.fit.tables), len(plan.weights) or 1)
    has_layers = any(weight.is_sequential for weight in plan.weights)
    replays = has_layers and bool(measured.samples) and not plan.request.fast
    with placed(task, plan, runs=replays), torch.no_grad():
        for weight in plan.weights:
            if not weight.is_sequential:
                fitter.fit_alone(weight)
        if replays:
            fitter.fit_in_sequence()
        for weight in plan.weights:  # those that no sample reached
            fitter.fit_alone(weight)
    return _finished(fitter.fit, plan, checkpoint)


@torch.inference_mode(False)  # or no gradient would pass these tables later
def _finished(fit: Fit, plan: Plan, checkpoint: Checkpoint) -> Fit:
    """A Linear's rows take the next one's scales only now, since that rounds their own again.

    Until then a table never changes, so a fit that is resumed sees the same activations.
    """
    for weight in plan.weights:
        name, own = weight.name, fit.scales_of(weight)
        if (rows := fit.divisors.get(weight.names[0])) is not None and own.rows is None:
            table = with_rows_divided(fit.tables[name], rows)
            fit |= checkpoint(Fit(tables={name: table}, scales={name: own._replace(rows=rows)}))
    return replace(fit, tables={w.name: _beside(fit.tables[w.name], w) for w in plan.weights})


def corrects_drift(plan: Plan, tokens: int) -> bool:
    widest = max((weight.shape[1] for weight in plan.weights if weight.is_sequential), default=0)
    return tokens >= _DRIFT_TOKENS * widest


def _beside(table: Table, weight: PlannedWeight) -> Table:
    return table.to(weight.matrix.device, weight.matrix.dtype)


class _Fitter:
    """`fit` is replaced by a longer one after each weight."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        allocation: Allocation,
        measured: Measurement,
        start: Fit,
        checkpoint: Checkpoint,
    ) -> None:
        self._model, self._plan, self._structure = task.model, plan, task.structure()
        self._allocation, self._measured = allocation, measured
        self.fit, self._checkpoint = start, checkpoint
        self._names = {module: name for name, module in task.model.named_modules()}
        self._weights = {module: weight for weight in plan.weights for module in weight.modules}
        folds = self._structure.folds
        self._folds = {module: fold for fold in folds for module in fold.consumers}
        # The model may run in float32, but these are the types that will be saved.
        self._saved_types: dict[Fold, Any] = {fold: fold.producer.weight.dtype for fold in folds}
        self._decoded: tuple[PlannedWeight, Tensor] | None = None

    def is_pending(self, weight: PlannedWeight) -> bool:
        return weight.is_sequential and weight.name not in self.fit.tables

    def stand_in(self, weight: PlannedWeight, x: Any) -> Table | Tensor | None:
        if (table := self.fit.tables.get(weight.name)) is None or weight.is_looked_up:
            return table and _beside(table, weight)
        # All the samples pass through one Linear before the next, so each is decoded about once.
        if self._decoded is None or self._decoded[0] is not weight:
            decoded = self.fit.scales_of(weight).undone(table.dequantize(torch.float32))
            self._decoded = weight, decoded.to(weight.matrix.dtype).to(x.device)
        return self._decoded[1]

    def fit_alone(self, weight: PlannedWeight) -> None:
        """On what `measure` saw of it."""
        if weight.name in self.fit.tables:
            return
        if weight.is_table:
            progress.note(f"Fitting {weight.name} ({weight.shape[0]:,} x {weight.shape[1]:,})")
        held, seen = self._measured.weights[weight.name].held_out, self._measured.statistics(weight)
        if (hessian := seen.hessian) is not None:
            device = self._plan.request.device or hessian.device
            dtype = hessian.dtype if device.type == "cpu" else torch.float32
            seen = replace(seen, hessian=hessian.to(dtype, copy=True).to(device))
        with naming(weight.name):
            self._fit(weight, seen, weight.matrix, None if held is None else HeldOut(held))

    def fit_in_sequence(self) -> None:
        widths = (each.settings.bits or 0 for each in self._allocation.values())
        corrects = corrects_drift(self._plan, sum(each.tokens for each in self._measured.samples))
        stops = replay(
            *(self._plan.weights, self._structure.streams, self._measured.samples, self),
            device=self._plan.request.device,
            with_exact=corrects and min(widths, default=0) < _NEGLIGIBLE_BITS,
        )
        sources: list[Tensor] = []
        inputs = None
        with running(self._model), closing(stops):
            for stop in stops:
                weight, seen, exact = stop
                progress.skip(FITTING, len(self.fit.tables), len(self._plan.weights))
                if seen[0].x.shape[-1] != weight.shape[1] or not any(
                    map(Tensor.numel, _inputs(seen))
                ):
                    self.fit_alone(weight)
                    continue
                with naming(weight.name), torch.autocast(weight.matrix.device.type, enabled=False):
                    # q, k and v are given the very same tensors, and share one Hessian.
                    if inputs is None or [id(each.x) for each in seen] != list(map(id, sources)):
                        inputs, sources = None, [each.x for each in seen]  # frees the old first
                        inputs = LayerInputs(
                            Rows(_inputs(seen)), Rows(_inputs(exact)), _token_weights(stop)
                        )
                    stream = _stream(stop)
                    goal = inputs.corrected(weight.matrix, stream)
                    statistics = replace(self._measured.statistics(weight), hessian=inputs.hessian)
                    self._fit(weight, statistics, goal, inputs.held_out(stream))
                    del statistics, goal  # or they would last into the next weight's turn

    def _fit(
        self, weight: PlannedWeight, statistics: Statistics, goal: Tensor, held: HeldOut | None
    ) -> None:
        """Round `goal`: the weight, or its correction for drift. The Hessian is overwritten."""
        part, allotted, hessian = Fit(), self._allocation[weight.name], statistics.hessian
        if hessian is not None and (fold := self._open_fold(weight)):
            part = self._scales(fold, hessian)
        scales = part.scales.get(weight.name) or self.fit.scales_of(weight)
        if hessian is not None and scales.columns is not None:
            columns = scales.columns.to(hessian.device)
            hessian.div_(columns).div_(columns if hessian.dim() == 1 else columns[:, None])
        table = _encode(weight, allotted, scales.applied(goal), statistics).to("cpu")
        is_guarded = weight.is_multiplied and allotted.settings.method is None
        if (
            is_guarded
            and held is not None
            and _loses_to_rtn(weight, table, scales, held, statistics.gram)
        ):
            table = _rtn_like(weight, table, scales, slice(None))
            part = replace(part, rounded=frozenset({weight.name}))
        self.fit |= self._checkpoint(replace(part, tables={weight.name: table}))
        self._decoded = None
        release_freed_memory(weight.shape.numel())
        progress.advance(FITTING, len(self.fit.tables), len(self._plan.weights))

    def _open_fold(self, weight: PlannedWeight) -> Fold | None:
        """The fold before this weight, if it has no scales yet and all its ends can take them."""

        def packed(module: torch.nn.Module) -> PlannedWeight | None:
            own = self._weights.get(module)
            is_own = own and len(own.modules) == 1
            return own if own and is_own and not own.settings.wants_adaptive else None

        fold = self._folds.get(weight.modules[0])
        if fold is None or self._names[fold.producer] in self.fit.divisors:
            return None
        if not all(each and self.is_pending(each) for each in map(packed, fold.consumers)):
            return None
        if module_kind(fold.producer) is None:  # a norm
            return fold
        producer = packed(fold.producer)
        has_one_scale = producer and producer.observer and producer.observer.granularity == "tensor"
        return fold if producer and not has_one_scale else None

    def _scales(self, fold: Fold, hessian: Tensor) -> Fit:
        consumers = [self._weights[module] for module in fold.consumers]
        matrices = [
            (each.matrix, self._allocation[each.name].settings.packed_format(each.shape[1]))
            for each in consumers
        ]
        chosen = choose_scales(fold, matrices, hessian, self._input_grid(consumers[0]))
        if module_kind(fold.producer) is None:
            chosen = exactly_foldable(chosen, fold, self._saved_types[fold])
        scales = {each.name: Scales(fold.for_columns(chosen)) for each in consumers}
        return Fit(scales=scales, divisors={self._names[fold.producer]: chosen})

    def _input_grid(self, weight: PlannedWeight) -> InputGrid | None:
        """None where its input stays float, or has a scale for each channel."""
        name = self._names[weight.modules[0]]
        spec = self._plan.activations.get(name, {}).get("act_in")
        if spec is None or spec.granularity == "channel":
            return None
        if not spec.is_static:
            return InputGrid(spec.bits, None)
        seen = self._measured.ranges.get((name, "act_in"))
        return None if seen is None else InputGrid(spec.bits, torch.stack(seen).abs().amax(0))


def _encode(
    weight: PlannedWeight, allotted: Allotment, goal: Tensor, statistics: Statistics
) -> Table:
    settings = allotted.settings
    if allotted.transform is not None and allotted.row_bits is not None:
        # A Fisher-weighted Hessian counts the lookups too, so they need no damping of their own.
        statistics = replace(statistics, looked_up=False)
        return fit_tiers(goal, settings, statistics, allotted.transform, allotted.row_bits)
    if weight.observer is not None:
        fmt = settings.packed_format(goal.shape[1], survey(goal))
        return fit_observed(goal, weight.observer.new_observer, fmt)
    if weight.fallback is None:
        return quantizers.fit(goal, settings, statistics)
    try:
        table = quantizers.fit(goal, settings, statistics)
        if settings.tiers or settings.codes != "even" or _code_bits(table) >= _LEAST_CODE_BITS:
            return table
    except BudgetError:
        pass
    return quantizers.fit(goal, weight.fallback, statistics)


def _code_bits(table: Table) -> float:
    fmt = table.format
    tiers = fmt.tiers if isinstance(fmt, AdaptiveFormat) else {fmt.bits: table.rows}
    stored = {bits: rows for bits, rows in tiers.items() if bits}
    return sum(bits * rows for bits, rows in stored.items()) / max(sum(stored.values()), 1)


def _rtn_like(weight: PlannedWeight, table: Table, scales: Scales, span: slice | Tensor) -> Table:
    rows = scales.applied(weight.matrix[span], span)
    return round_like(table, rows, span, signed_scales=weight.settings.signed_scales)


def _loses_to_rtn(
    weight: PlannedWeight, table: Table, scales: Scales, held: HeldOut, gram: Tensor | None
) -> bool:
    """Judged on rows that make up for no others, since that raises a row's own error."""
    if not len(held.seen):  # too few inputs to tell
        return True
    span = held.judged_rows(unmoved_rows(gram, table.rows))
    ours = table.lookup(span, dtype=torch.float32)
    plain = _rtn_like(weight, table, scales, span).dequantize(torch.float32)
    errors = [held.error(span, weight.matrix[span], scales.undone(x)) for x in (ours, plain)]
    return not errors[0] <= errors[1]


def _inputs(arrivals: list[Arrival]) -> list[Tensor]:
    return [arrival.padding.drop(arrival.x) for arrival in arrivals]


def _token_weights(stop: Stop) -> Tensor | None:
    """How much each input matters, if a backward pass has said so."""
    known = ((each.sample.token_weights or {}).get(stop.weight.name) for each in stop.seen)
    weights = [each for each in known if each is not None]
    counts = [x.shape[:-1].numel() for x in _inputs(stop.seen)]
    return torch.cat(weights) if list(map(len, weights)) == counts else None


def _stream(stop: Stop) -> tuple[Rows, Rows] | None:
    """The residual stream that the output will join, as seen and exact."""
    exact, seen = (
        [each.padding.drop(each.stream) for each in arrivals if each.stream is not None]
        for arrivals in (stop.exact, stop.seen)
    )
    return (Rows(seen), Rows(exact)) if len(exact) == len(stop.seen) else None
