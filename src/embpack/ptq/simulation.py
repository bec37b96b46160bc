"""Quantization-aware training: a fitted table that follows its float weight.

The forward pass runs on the codes. The gradient goes to the float weight as if nothing had been
rounded, which is the straight-through estimator (Bengio et al., 2013).
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError
from embpack.formats import TIER_BITS, AdaptiveFormat, Format
from embpack.formats.adaptive import TRELLIS_LEVELS
from embpack.formats.packing import pack_bits, unpack_bits, unpack_rows
from embpack.kernels.backends import round_with_feedback
from embpack.kernels.rounding import Levels
from embpack.pipeline.awq import Scales
from embpack.pipeline.weights import PlannedWeight
from embpack.quantizers.rtn import nearest_codes
from embpack.quantizers.survey import CHUNK_VALUES
from embpack.tables import Table

# Given ids, the float32 rows that the table stands for, as they are now.
Rows = Callable[[Tensor], Tensor]


def _fingerprints(rows: Tensor) -> Tensor:
    """An exact sum for each row, which tells that it moved without a float copy being kept."""
    # Quadratic weights, so that changes in different columns do not cancel.
    columns = torch.arange(rows.shape[1], device=rows.device)
    return (rows.view(torch.int32) * ((columns * columns * 2654435761) % 2**31 | 1)).sum(1)


class _TrackedCodes:
    """A weight keeps its fitted code while it stays nearest to the grid point that it was nearest
    to at the fit. Once it leaves, it is rounded to the nearest. Scales and tiers never change.

    The fitted code is often not the nearest, since it makes up for other columns' errors; so
    rounding every weight afresh would lose the calibration at the first step of training.
    """

    def __init__(self, table: Table, rows: Rows) -> None:
        self.table = table
        self._fitted = table.data
        self._nearest = table.data.clone()
        self._fingerprints = torch.empty(table.rows, dtype=torch.int64, device=table.device)
        for ids in self._chunks(None):
            values = rows(ids)
            self._fingerprints[ids] = _fingerprints(values)
            for fmt, section, slots, codes in self._round(ids, values):
                _write_codes(self._nearest[section], fmt, slots, codes)

    def follow(self, rows: Rows, ids: Tensor | None = None) -> Table:
        """The table, brought up to date in the rows `ids`, which are distinct, or in all."""
        for chunk in self._chunks(ids):
            values = rows(chunk)
            fingerprints = _fingerprints(values)
            moved = fingerprints != self._fingerprints[chunk]
            if moved.any():
                self._recode(chunk[moved], values[moved])
                self._fingerprints[chunk] = fingerprints
        return self.table

    def move_to(self, device: torch.device) -> None:
        if device != self.table.device:
            self.table, self._fitted = self.table.to(device), self._fitted.to(device)
            self._nearest = self._nearest.to(device)
            self._fingerprints = self._fingerprints.to(device)

    def _chunks(self, ids: Tensor | None) -> tuple[Tensor, ...]:
        ids = torch.arange(self.table.rows, device=self.table.device) if ids is None else ids
        return ids.split(max(1, CHUNK_VALUES // 16 // self.table.width))

    def _recode(self, ids: Tensor, values: Tensor) -> None:
        if not (finite := values.isfinite().all(1)).all():
            raise InputError(f"row {int(ids[~finite][0])} of the weight holds NaN or infinity")
        if self.table.data is self._fitted:
            self.table = self.table.with_data(self._fitted.clone())
        for fmt, section, slots, codes in self._round(ids, values):
            stayed = codes == _read_codes(self._nearest[section], fmt, slots)
            if self._is_trellis(fmt):  # a code means nothing apart from its row's path
                stayed = stayed.all(1, keepdim=True)
            codes = torch.where(stayed, _read_codes(self._fitted[section], fmt, slots), codes)
            # Through `.data`, since an earlier call's backward pass may still want the table.
            _write_codes(self.table.data.data[section], fmt, slots, codes)

    def _round(self, ids: Tensor, values: Tensor) -> Iterator[tuple[Format, slice, Tensor, Tensor]]:
        """For each tier of the rows: its format and bytes, their slots, and the nearest codes."""
        for fmt, section, slots, coded in self._tiers(ids, values):
            parts = unpack_rows(self._fitted[section].view(-1, fmt.row_bytes)[slots], fmt)
            if self._is_trellis(fmt):
                units = (coded / parts.scales.float()).nan_to_num_()
                path = round_with_feedback(units, Levels(fmt.bits, trellis=True)).codes
                yield fmt, section, slots, path
            else:
                yield fmt, section, slots, nearest_codes(coded, parts, fmt)

    def _is_trellis(self, tier: Format) -> bool:
        fmt = self.table.format
        return (
            isinstance(fmt, AdaptiveFormat)
            and fmt.codes == "trellis"
            and tier.bits in TRELLIS_LEVELS
        )

    def _tiers(self, ids: Tensor, values: Tensor) -> Iterator[tuple[Format, slice, Tensor, Tensor]]:
        fmt = self.table.format
        if not isinstance(fmt, AdaptiveFormat):
            yield fmt, slice(None), ids, values
            return
        tiers, slots = fmt.locate(self._fitted, ids)
        row_bits = tiers.new_tensor(TIER_BITS)[tiers]
        coded = fmt.read_transform(self._fitted).code(values)
        for bits in filter(None, row_bits.unique().tolist()):
            chosen = row_bits == bits
            yield fmt.tier_format(bits), fmt.sections[bits], slots[chosen], coded[chosen]


def _read_codes(data: Tensor, fmt: Format, slots: Tensor) -> Tensor:
    return unpack_bits(data.view(-1, fmt.row_bytes)[slots, : fmt.code_bytes], fmt.bits, fmt.width)


def _write_codes(data: Tensor, fmt: Format, slots: Tensor, codes: Tensor) -> None:
    data.view(-1, fmt.row_bytes)[slots, : fmt.code_bytes] = pack_bits(codes, fmt.bits)


class WeightObserver:
    """A prepared model's weight. Tied modules share one, and it outlives every change of mode."""

    def __init__(self, weight: PlannedWeight) -> None:
        self._weight, self.scales = weight, Scales()
        self._codes: _TrackedCodes | None = None

    @property
    def is_fitted(self) -> bool:
        return self._codes is not None

    def track(self, table: Table, scales: Scales) -> None:
        self.scales = scales
        self._codes = _TrackedCodes(table, self._rows)

    def current_table(self, ids: Tensor | None = None) -> Table:
        """The table for the weight as it is now: in all rows, or at least in those of `ids`."""
        if self._codes is None:
            raise InputError("codes are fitted on entering quantized mode, which has not happened")
        matrix = self._weight.matrix
        if ids is not None:
            ids = ids.unique().long()
            ids = ids[(ids >= 0) & (ids < len(matrix))]  # the kernels refuse the others
        self._codes.move_to(matrix.device)
        return self._codes.follow(self._rows, ids).to(matrix.dtype)

    def _rows(self, ids: Tensor) -> Tensor:
        return self.scales.applied(self._weight.matrix.index_select(0, ids).float(), ids)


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
        columns, rows = self._observer.scales
        unscaled = x.detach() if columns is None else x.detach() * columns.to(x)
        zeros = functional.linear(unscaled, _gradient_only(self._matrix)).to(y.dtype)
        return y + (zeros if rows is None else zeros / rows.to(y))
