"""One weight on its way to a table: its settings, what calibration saw of it, and its codes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embpack.errors import InputError
from embpack.formats import AdaptiveFormat, Format, dtype_name
from embpack.formats.packing import pack_rows, unpack_rows
from embpack.model.finding import SharedWeight
from embpack.model.heldout import HeldOut, Holder
from embpack.model.intercept import Call, Forward
from embpack.model.report import QuantizedEntry
from embpack.model.usage import Usage
from embpack.nn import PackedWeight
from embpack.nn.activations import map_input
from embpack.nn.conversion import is_transposed_linear
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.allocation import BudgetError
from embpack.quantizers.api import round_like
from embpack.quantizers.statistics import blend
from embpack.tables import PackedTable, Table
from embpack.torch_internals import own_parameters

# In a small or narrow table the transform, the map and the scales eat the default budget.
LEAST_CODE_BITS = 2.5

Rounding = Callable[[Tensor], Tensor]


class InputGrid(NamedTuple):
    """The integer grid that all channels of a Linear's input share."""

    bits: int
    peaks: Tensor | None  # each channel's; None if each token is scaled at run time


class WeightFit:
    """Tied modules share one.

    The table stands for `weight * column_scales / row_scales[:, None]`. Those scales stay out of
    the float model until the swap folds them into the neighbouring modules.

    Attributes:
        fallback: Settings for a table too small for a budget that nobody asked for.
        importance: The user's counts, which take the place of calibration's.
        is_table: Whether its rows stand for tokens or ids, unlike a layer's.
        in_turn: Whether it is fitted as the calls are run again, behind the layers before it.
        moment: What its errors cost by a backward pass, which takes the place of calibration's.
        token_weights: By the `id` of a recorded call: that call, and how much each input matters.
        encoder: Picks the codes, where a size has settled more than the settings can say.
    """

    takes_row_scales = True

    def __init__(
        self,
        shared: SharedWeight,
        settings: Settings,
        *,
        fallback: Settings | None = None,
        is_table: bool = True,
        in_turn: bool = False,
    ) -> None:
        self.name, self.names = shared.name, shared.names
        self.modules = tuple(dict.fromkeys(shared.modules))
        self.multiplied, self.looked_up = "linear" in shared.kinds, shared.is_looked_up
        self.shape, self._float_bytes = shared.weight.shape, shared.weight.nbytes
        self.settings, self.fallback, self.is_table = settings, fallback, is_table
        self.in_turn = in_turn and self.wants_inputs and not self.looked_up
        self.importance: Tensor | None = None
        self.column_scales: Tensor | None = None
        self.row_scales: Tensor | None = None
        self.table: Table | None = None
        self.holder, self.lost_to_rounding = Holder(), False
        self.moment: Tensor | None = None
        self.token_weights: dict[int, tuple[Call, Tensor]] = {}
        self.encoder: Callable[[Tensor, Statistics], Table] | None = None
        self.usage, self.given = self._new_usage(), self._new_usage()

    @property
    def matrix(self) -> Tensor:
        """The float weight as `[rows, width]`, even while the module shows its table."""
        return float_parameter(self.modules[0]).detach()

    @property
    def is_fitted(self) -> bool:
        return self.table is not None

    @property
    def awaits_turn(self) -> bool:
        return self.in_turn and not self.is_fitted

    @property
    def wants_inputs(self) -> bool:
        """Whether its fit gains from knowing what it multiplies."""
        return self.multiplied and self.settings.method in (None, "calibrated")

    @property
    def wants_calibration(self) -> bool:
        return self.wants_inputs or self.settings.wants_adaptive

    @property
    def format(self) -> Format | None:
        """The layout that a packed table will have, but for its scale type; None if adaptive."""
        adaptive = self.settings.wants_adaptive
        return None if adaptive else self.settings.packed_format(self.shape[1])

    def input_grid(self) -> InputGrid | None:
        """None while its input stays float."""
        return None

    def _new_usage(self) -> Usage:
        return Usage(self.shape[0], whole_moment=not self.in_turn)

    def set_aside_as_given(self) -> None:
        """What it saw so far was the user's data, which counts for half however much follows."""
        self.given, self.usage = self.usage, self._new_usage()

    def statistics(
        self,
        prior: Callable[[nn.Module, Statistics], Statistics] | None = None,
        moment: Tensor | None = None,
    ) -> Statistics:
        """What calibration saw, but for a `moment` that is known better."""
        moment = self.moment if moment is None else moment
        own, given = (u.statistics(with_moment=moment is None) for u in (self.usage, self.given))
        own = replace(own, looked_up=self.looked_up)
        if prior is not None and self.settings.wants_adaptive:
            own = prior(self.modules[0], own)
        both = blend(own, given)
        both = both if moment is None else replace(both, moment=moment)
        return both if self.importance is None else replace(both, importance=self.importance)

    def fit(
        self, statistics: Statistics, goal: Tensor | None = None, held: HeldOut | None = None
    ) -> None:
        """Pick the codes: for `goal` if given, a corrected weight, else for the weight itself.

        If plain rounding does better on the `held` inputs, that is kept instead.
        """
        goal = self.matrix if goal is None else goal
        table = self._encode(self._in_table_units(goal), statistics).to(self.matrix.dtype)
        is_guarded = self.multiplied and self.settings.method is None
        self.lost_to_rounding = is_guarded and held is not None and self._loses(table, held)
        self._keep(self._rounded_like(table, slice(None)) if self.lost_to_rounding else table)

    def _loses(self, table: Table, held: HeldOut) -> bool:
        if not len(held.seen):  # too few inputs to tell
            return True
        span = held.judged_rows(table.rows)
        ours = table.lookup(
            torch.arange(table.rows, device=table.device)[span], dtype=torch.float32
        )
        plain = self._rounded_like(table, span).dequantize(torch.float32)
        errors = [
            held.error(span, self.matrix[span], self._in_float_units(rows, span))
            for rows in (ours, plain)
        ]
        return not errors[0] <= errors[1]

    def _rounded_like(self, table: Table, span: slice) -> Table:
        rows = self._in_table_units(self.matrix[span], span)
        return round_like(table, rows, span, signed_scales=self.settings.signed_scales)

    def _in_table_units(self, rows: Tensor, span: slice = slice(None)) -> Tensor:
        rows = rows if self.column_scales is None else rows * self.column_scales
        return rows if self.row_scales is None else rows / self.row_scales[span, None]

    def _in_float_units(self, rows: Tensor, span: slice = slice(None)) -> Tensor:
        rows = rows if self.column_scales is None else rows / self.column_scales
        return rows if self.row_scales is None else rows * self.row_scales[span, None]

    def dequantized(self) -> Tensor:
        """What the fitted table stands for, as the float model would hold it."""
        assert self.table is not None
        return self._in_float_units(self.table.dequantize(torch.float32)).to(self.matrix.dtype)

    def forget_fit(self) -> None:
        self.table = self.column_scales = self.row_scales = None

    def move_home(self) -> None:
        """Follow the float weight, back from the device and the type that it was fitted in."""
        device = self.matrix.device
        self.table = self.table and self.table.to(device, self.matrix.dtype)
        self.column_scales, self.row_scales = (
            None if each is None else each.to(device)
            for each in (self.column_scales, self.row_scales)
        )

    def _encode(self, goal: Tensor, statistics: Statistics) -> Table:
        if self.encoder is not None:
            return self.encoder(goal, statistics)
        if self.fallback is None:
            return fit(goal, self.settings, statistics)
        try:
            table = fit(goal, self.settings, statistics)
            if self.settings.tiers or _code_bits(table) >= LEAST_CODE_BITS:
                return table
        except BudgetError:
            pass
        return fit(goal, self.fallback, statistics)

    def _keep(self, table: Table) -> None:
        self.table = table

    def current_table(self) -> Table:
        if self.table is None:
            raise InputError("codes are fitted on entering quantized mode, which has not happened")
        return self.table

    def divide_rows(self, scales: Tensor) -> None:
        """Take over the scales that the next Linear puts on its columns. The codes stay."""
        table = self.current_table() if self.is_fitted else None
        self.row_scales = scales
        if isinstance(table, PackedTable):
            parts = unpack_rows(table.data, table.format)
            parts = parts._replace(scales=parts.scales.float() / scales[:, None])
            if parts.offsets is not None:
                parts = parts._replace(offsets=parts.offsets.float() / scales[:, None])
            self._keep(table.with_data(pack_rows(parts, table.format)))

    def run(
        self,
        call: Call,
        forward: Forward,
        table: Table,
        round_input: Rounding | None = None,
        round_output: Rounding | None = None,
    ) -> Tensor:
        """One of its modules on `table`, as after the swap, but in the float model's units."""
        module, args, kwargs = call
        columns, rows = self.column_scales, self.row_scales
        if columns is not None:
            args, kwargs = map_input(lambda x: x / columns.to(x), args, kwargs)
        if round_input is not None:
            args, kwargs = map_input(round_input, args, kwargs)
        bias = getattr(module, "bias", None)
        with showing(module, table, None if bias is None or rows is None else bias / rows.to(bias)):
            output = forward(*args, **kwargs)
        output = output if round_output is None else round_output(output)
        return output if rows is None else output * rows.to(output)

    def entry(self) -> QuantizedEntry:
        table, settings, notes = self.current_table(), self.settings, []
        if self.fallback is not None and isinstance(table, PackedTable):
            notes = [f"too small for the default budget of {settings.budget}, so packed instead"]
            settings = self.fallback
        return QuantizedEntry(
            names=self.names,
            shape=(table.rows, table.width),
            format=table.format,
            bytes_before=self._float_bytes,
            bytes_after=table.nbytes,
            notes=(*notes, *_scale_notes(table, settings)),
            lost_to_rounding=self.lost_to_rounding,
        )


def float_parameter(module: nn.Module) -> Tensor:
    """A module's own weight as `[rows, width]`, with its gradient, whatever `showing` shows."""
    parameter: Any = own_parameters(module)["weight"]
    return parameter.T if is_transposed_linear(module) else parameter


@contextmanager
def showing(module: nn.Module, table: Table | Tensor, bias: Tensor | None = None) -> Iterator[None]:
    """Let `module.weight` read as the table, as it will after the swap, or as a float matrix."""
    transposed, shown = is_transposed_linear(module), dict[str, Any]()
    if isinstance(table, Table):
        shown["weight"] = PackedWeight(table, transposed)
    else:
        shown["weight"] = table.T if transposed else table
    shown |= {} if bias is None else {"bias": bias}
    attributes = vars(module)  # an entry here hides the Parameter of the same name
    earlier = {name: attributes[name] for name in shown.keys() & attributes.keys()}
    attributes.update(shown)
    try:
        yield
    finally:
        for name in shown:
            del attributes[name]
        attributes.update(earlier)


def _code_bits(table: Table) -> float:
    fmt = table.format
    tiers = fmt.tiers if isinstance(fmt, AdaptiveFormat) else {fmt.bits: table.rows}
    stored = {bits: rows for bits, rows in tiers.items() if bits}
    return sum(bits * rows for bits, rows in stored.items()) / max(sum(stored.values()), 1)


def _scale_notes(table: Table, settings: Settings) -> list[str]:
    usual = torch.float16
    if not settings.wants_adaptive:
        usual = settings.packed_format(table.width).scale_dtype
    if settings.scale_dtype is not None or table.format.scale_dtype == usual:
        return []
    wider = dtype_name(table.format.scale_dtype)
    return [f"{wider} scales, since some rows are too large or too small for {dtype_name(usual)}"]
