"""A table as the Triton programs see it, and their launches. Nothing here waits for the device."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from embpack.errors import OutOfRangeError
from embpack.formats import GRIDS, TIER_BITS, AdaptiveFormat, Format, dtype_name, format_from_spec
from embpack.formats.transform import hadamard_windows
from embpack.kernels import reference
from embpack.kernels.triton import programs

_OCTETS = 16  # of a row, in one program's block
_IDS, _ROWS, _ORDERED = 16, 32, 1024  # in a block of ids, of a product, and of its results


def _layout(fmt: Format, rows: Tensor) -> programs.Layout:
    fields = programs.Layout(
        bits=fmt.bits,
        max_code=fmt.max_code,
        width=fmt.width,
        group=fmt.group_width,
        grid=fmt.grid,
        zero=fmt.implied_zero_point,
        scale_type=dtype_name(fmt.scale_dtype),
        scale_size=fmt.scale_dtype.itemsize,
        code_bytes=fmt.code_bytes,
        offsets_at=fmt.code_bytes + fmt.scale_bytes,
        row_bytes=fmt.row_bytes,
        alignment=math.gcd(4, rows.data_ptr(), fmt.row_bytes, fmt.code_bytes),
    )
    return programs.Layout(*map(tl.constexpr, fields))


def _mix(rows: Tensor, start: int, size: int) -> None:
    if size > 1:
        stages = size.bit_length() - 1
        programs.hadamard[(len(rows),)](rows, rows.shape[1], start, stages, size**-0.5)


class DeviceTable:
    def __init__(self, data: Tensor, spec: str):
        self.data, self.format = data.contiguous(), format_from_spec(spec)
        self.rows, self.width = self.format.rows_of(data), self.format.width
        self.octets = min(_OCTETS, triton.next_power_of_2(triton.cdiv(self.width, 8)))
        self.column_blocks = triton.cdiv(self.width, 8 * self.octets)
        self.entries = self.starts = self.transform = None
        if isinstance(self.format, AdaptiveFormat):
            sections = self.format.sections
            self.entries, self.starts = self.data[sections["map"]], self.data[sections["starts"]]
            self.transform = self.format.read_transform(self.data)

    @property
    def supported(self) -> bool:
        """An octet of codes must lie in one group, and there must be rows to launch on."""
        fmt = self.format
        if isinstance(fmt, AdaptiveFormat):
            return fmt.rows > fmt.tier_rows[0] and fmt.codes == "even"
        whole_octets = fmt.groups == 1 or fmt.group_width % 8 == 0
        return self.rows > 0 and whole_octets and fmt.grid in GRIDS

    def _tiers(self) -> Iterator[tuple[Tensor, programs.Layout, int, int]]:
        """Each tier's rows, their layout, the tier's number and its row count."""
        fmt = self.format
        if isinstance(fmt, Format):
            yield self.data, _layout(fmt, self.data), 0, self.rows
            return
        for bits, rows in fmt.read_tiers(self.data).items():
            yield rows, _layout(fmt.tier_format(bits), rows), TIER_BITS.index(bits), len(rows)

    def _read(self, program: Any, blocks: int, row_map: Tensor | None, *arguments: Any) -> None:
        """Run a program that follows ids, once for each tier."""
        invalid = self.data.new_zeros(1, dtype=torch.int32)
        id_count = self.rows if row_map is None else len(row_map)
        mapping = None if row_map is None else row_map.contiguous()
        index = programs.Index(mapping, id_count, self.rows, self.entries, self.starts, invalid)
        for tier in self._tiers():
            program[blocks, self.column_blocks](*tier, index, *arguments, _IDS, self.octets)
        message = f"an id is out of range for a table of {id_count} rows"
        reference.require(invalid == 0, OutOfRangeError, message, lambda _: message)

    def _floats(self, *shape: int) -> Tensor:
        return self.data.new_zeros(shape, dtype=torch.float32)

    def _restored(self, coded: Tensor, means: Tensor) -> Tensor:
        if self.transform is None:
            return coded
        leading, trailing = hadamard_windows(self.width)
        _mix(coded, 0, leading)
        _mix(coded.mul_(self.transform.signs), self.width - trailing, trailing)
        return coded.mul_(self.transform.gain).addcmul_(means[:, None], self.transform.mean)

    def lookup(self, ids: Tensor, row_map: Tensor | None) -> Tensor:
        """float32 rows, for contiguous 1-D ids."""
        count = len(ids)
        out, stored = self._floats(count, self.width), self._floats(count)
        self._read(programs.lookup, triton.cdiv(count, _IDS), row_map, ids, count, out, stored)
        return self._restored(out, stored)

    def pool(
        self,
        ids: Tensor,
        bounds: Tensor,
        mode: str,
        weights: Tensor | None,
        padding: int,
        row_map: Tensor | None,
    ) -> Tensor:
        """float32 sums or means of the bags `ids[bounds[b] : bounds[b + 1]]`."""
        bags = len(bounds) - 1
        out, (stored, members) = self._floats(bags, self.width), self._floats(2, bags)
        inputs = [None if t is None else t.contiguous() for t in (ids, bounds, weights)]
        arguments = inputs[0], len(ids), *inputs[1:], padding, out, stored, members
        self._read(programs.pool, bags, row_map, *arguments)
        sums = self._restored(out, stored)
        return sums.div_(members.clamp(min=1)[:, None]) if mode == "mean" else sums

    def _multiply(self, x: Tensor, tier_starts: tuple[int, ...]) -> Tensor:
        out = x.new_empty((len(x), self.rows), dtype=torch.float32)
        for rows, layout, tier, count in self._tiers():
            programs.multiply[(triton.cdiv(count, _ROWS) * len(x),)](
                rows, layout, count, x, len(x), out[:, tier_starts[tier] :], self.rows,
                _ROWS, self.octets,
            )  # fmt: skip
        return out

    def multiply(self, x: Tensor) -> Tensor:
        """float32 `x @ table.T`, for a few contiguous tokens."""
        if self.transform is None or isinstance(self.format, Format):
            return self._multiply(x, (0,))
        leading, trailing = hadamard_windows(self.width)
        shifts, projected = (x * self.transform.mean).sum(1), (x * self.transform.gain).float()
        _mix(projected, self.width - trailing, trailing)
        _mix(projected.mul_(self.transform.signs), 0, leading)
        tier_starts = (0, *accumulate(self.format.tier_rows[:-1]))
        by_slot = self._multiply(projected, tier_starts)
        out = torch.empty_like(by_slot)
        programs.put_in_order[triton.cdiv(self.rows, _ORDERED), len(x)](
            by_slot, tier_starts, self.entries, self.starts, self.rows, shifts, out, _ORDERED
        )
        return out
