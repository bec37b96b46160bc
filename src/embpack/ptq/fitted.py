"""A fitted table that follows its float weight through fine-tuning."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import TIER_BITS, AdaptiveFormat, Format
from embpack.formats.packing import pack_bits, unpack_bits, unpack_rows
from embpack.formats.trellis import LEVELS
from embpack.kernels import cpu
from embpack.ptq.grids import nearest_codes
from embpack.quantizers.survey import CHUNK_VALUES
from embpack.tables import Table

# Given ids, the float32 rows that the table stands for, as they are now.
Rows = Callable[[Tensor], Tensor]


def _fingerprints(rows: Tensor) -> Tensor:
    """An exact sum for each row, which tells that it moved without a float copy being kept."""
    # Quadratic weights, so that changes in different columns do not cancel.
    columns = torch.arange(rows.shape[1], device=rows.device)
    return (rows.view(torch.int32) * ((columns * columns * 2654435761) % 2**31 | 1)).sum(1)


class FittedWeight:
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
                units = (coded / parts.scales.float()).nan_to_num_().cpu()
                path, _ = cpu.round_with_feedback(units, fmt, None, None, trellis=True)
                yield fmt, section, slots, path.to(coded.device)
            else:
                yield fmt, section, slots, nearest_codes(coded, parts, fmt)

    def _is_trellis(self, tier: Format) -> bool:
        fmt = self.table.format
        return isinstance(fmt, AdaptiveFormat) and fmt.codes == "trellis" and tier.bits in LEVELS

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
