"""The clipping search: each group tries a few grids, and keeps the one with the least error.

A grid is a scale and an origin, which is an offset or a zero point. Round to nearest and GPTQ
both search this way, and differ only in how a candidate is rounded and priced.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.codebooks import entries_of
from embpack.formats.packed import BLOCK, LEVELS
from embpack.formats.packing import Parts
from embpack.kernels.backends import round_with_feedback
from embpack.kernels.rounding import Candidates, Ldl, Levels

# The least share of a group's range that is worth trying as the grid's range, by code width.
_LEAST_RANGE = {1: 0.3, 2: 0.5, 3: 0.7, 4: 0.85, 5: 0.92, 6: 0.96, 8: 0.99}
_WIDE_GROUP = 128
_CANDIDATES, _WIDE_CANDIDATES, _OFFSET_CANDIDATES = 16, 8, 32
_CODEBOOK_SHARES = (1.17, 0.92, 1.0, 1.08, 1.27)  # the first leaves a block's peak some headroom
_CODEBOOK_COVER = 0.85  # of a group's peak, which the largest magnitude must reach
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken


def by_group(rows: Tensor, fmt: Format) -> Tensor:
    """Each group as a row of its own: `[groups * rows, group width]`, the first groups first."""
    return rows.unflatten(1, (fmt.groups, -1)).transpose(0, 1).flatten(0, 1)


class RoundedGroup(NamedTuple):
    """One group of each row, on its best grid."""

    codes: Tensor
    scales: Tensor
    origins: Tensor
    values: Tensor  # what the codes stand for


class GridSearch:
    """For the groups of one format. Without `search`, the one candidate covers a group's range."""

    def __init__(
        self, fmt: Format, device: torch.device, *, search: bool = True, signed_scales: bool = True
    ) -> None:
        self._format, self._signed_scales = fmt, signed_scales
        shares, shifts = _range_shares(fmt)
        self._shares, self._shifts = (
            each[: None if search else 1, None].to(device) for each in (shares, shifts)
        )
        self._levels = Levels(fmt.bits)
        if book := fmt.codebook:
            magnitudes, entries = (
                torch.tensor(book.magnitudes, device="cpu").float(),
                entries_of(fmt),
            )
            self._spread = float(magnitudes[entries.long()].square().mean().sqrt())
            even = fmt.grid == "codebook_even"
            self._levels = Levels(fmt.bits, magnitudes.to(device), entries.to(device), even)
        elif fmt.is_nonlinear:
            self._levels = Levels(fmt.bits, torch.tensor(LEVELS, device=device).float())
            # Either end of the levels may suit the peak better.
            self._ends = shares.new_tensor([LEVELS[-(k % 2)] for k in range(len(self._shares))])
            self._ends = self._ends[:, None].to(device)

    def nesting(self, rows: Tensor) -> "Nesting":
        fmt = self._format
        if not fmt.multiplier_bits:
            return Nesting(fmt, ())
        whole = self._grids(rows.reshape(-1, fmt.group_width), slice(1))[: 1 + fmt.has_offsets]
        return Nesting(fmt, tuple(each.reshape(len(rows), -1).T for each in whole))

    def round(
        self, values: Tensor, nesting: "Nesting", groups: int | slice, ldl: Ldl | None = None
    ) -> RoundedGroup:
        """Rounds `[rows, group width]` on every candidate: to the nearest, or by GPTQ."""
        fmt = self._format
        scales, origins = nesting.snap(groups, *self._grids(values, slice(None)))
        middle = 0 if fmt.levels else fmt.max_code / 2
        centres = origins + scales * middle if fmt.has_offsets else (middle - origins) * scales
        codes, rounded, best = round_with_feedback(
            values, self._levels, ldl, Candidates(scales, centres)
        )
        scale, origin = (each.gather(0, best.long()[None])[0] for each in (scales, origins))
        return RoundedGroup(codes, scale, origin, rounded)

    def _grids(self, values: Tensor, which: slice) -> tuple[Tensor, Tensor]:
        """`[candidates, rows]` scales and origins, as they are stored."""
        fmt, shares, low, high = self._format, self._shares[which], values.amin(1), values.amax(1)
        if fmt.has_offsets:
            if fmt.multiplier_bits:  # a block's offsets share a sign
                low = low.clamp(max=0)
            span = (high - low) * shares
            offsets = low + (high - low) * ((1 - shares) / 2 + self._shifts[which])
            return self._stored(span / fmt.max_code), self._stored(offsets)
        zero = torch.full_like(low, fmt.implied_zero_point)
        if fmt.grid == "zero_point":
            low, high = low.clamp(max=0), high.clamp(min=0)
            scales = (high - low) / fmt.max_code
            zero = (-low / scales).nan_to_num(posinf=0).round().clamp(0, fmt.max_code)
        elif fmt.codebook:  # its entries have about one length
            spread = torch.linalg.vector_norm(values, dim=1) / values.shape[1] ** 0.5
            covering = high.maximum(-low) * (_CODEBOOK_COVER / fmt.codebook.magnitudes[-1])
            scales = covering.maximum(spread / self._spread)
        elif fmt.is_nonlinear:
            scales = torch.where(high > -low, high, low) / self._ends[which]
        elif fmt.grid in ("symmetric", "nested") and self._signed_scales:
            scales = torch.where(high > -low, high, low) / -zero  # the peak takes the longer side
        else:
            scales = torch.maximum(-low / zero, high / (fmt.max_code - zero).clamp(min=0.5))
        return self._stored(scales * shares), zero.expand(len(shares), -1)

    def _stored(self, values: Tensor) -> Tensor:
        """A nested grid rounds them in its own way."""
        fmt = self._format
        return values if fmt.multiplier_bits else values.to(fmt.scale_dtype).float()


def _range_shares(fmt: Format) -> tuple[Tensor, Tensor]:
    """The shares of a group's range to try, and by what share to move an offset grid's middle.

    The first wins ties, and sets the units of a nested grid.
    """
    least, count = _LEAST_RANGE[fmt.bits], 3 if fmt.bits == 8 else _CANDIDATES
    most = 2 - least
    if fmt.group_width >= _WIDE_GROUP + fmt.has_offsets:
        least, most, count = least**2, 1 - (1 - least**2) / count, min(count, _WIDE_CANDIDATES)
    elif fmt.has_offsets and fmt.bits < 8:
        least *= least**0.3 if fmt.group_width == _WIDE_GROUP else 1
        least, most, count = (1 + 3 * least) / 4, 1 + (1 - least) / 6, _OFFSET_CANDIDATES
    elif fmt.is_nonlinear:
        least, most = (1 + 2 * least) / 3, (5 - 2 * least) / 3
    shares = [1.0, *(least + (most - least) * k / (count - 2) for k in range(count - 1))]
    shares = list(_CODEBOOK_SHARES) if fmt.codebook else shares
    # Half a step either way, if there are candidates enough to cover both ends of the range.
    reach = 0.8 / 2**fmt.bits * (count == _OFFSET_CANDIDATES)
    shifts = [((k * _GOLDEN + 0.5) % 1 - 0.5) * reach for k in range(len(shares))]
    return torch.tensor([shares, shifts], dtype=torch.float32, device="cpu").unbind()  # type: ignore[return-value]


class Nesting:
    """The two-level scales of llama.cpp's K-quants, for some rows.

    A block of 256 columns stores one unit, and each group's scale is a whole multiple of it. The
    same goes for offsets. On any other grid, scales and origins are left as they are.
    """

    def __init__(self, fmt: Format, wanted: tuple[Tensor, ...]) -> None:
        """`wanted` are `[groups, rows]` scales, and then any offsets."""
        self._format, self._groups = fmt, BLOCK // fmt.group_width
        self._least = -fmt.multiplier_zero
        self._most = self._least + (1 << fmt.multiplier_bits) - 1
        self._units = list(map(self._unit, wanted))

    def _unit(self, values: Tensor) -> Tensor:
        blocks, dtype = values.unflatten(0, (-1, self._groups)), self._format.scale_dtype
        peaks = blocks.take_along_dim(blocks.abs().argmax(1, keepdim=True), dim=1).squeeze(1)
        units = peaks / (self._least if self._least < 0 else self._most)  # the longer side
        # Among the subnormal numbers, rounding down would cut off much of the range.
        half_step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps / 2
        units = (units + units.sign() * half_step).to(dtype).float()
        return units.repeat_interleave(self._groups, dim=0)

    def _multipliers(self, values: Tensor, units: Tensor) -> Tensor:
        stored = (values / units).nan_to_num_(0, 0, 0).sub_(self._least).round_()
        return stored.add_(self._least).clamp_(self._least, self._most)

    def snap(self, groups: int | slice, scales: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest that these groups can store to each of some candidates."""
        if not self._units:
            return scales, origins
        units = [each[groups].flatten() for each in self._units]
        stored = self._multipliers(scales, units[0]) * units[0]
        if self._format.has_offsets:
            centred = origins + (scales - stored) * (self._format.max_code / 2)
            origins = self._multipliers(centred, units[1]) * units[1]
        return stored, origins

    def parts(self, codes: Tensor, scales: Tensor, origins: Tensor) -> Parts:
        """From `[rows, width]` codes, and `[groups, rows]` scales and origins that were snapped."""
        grid = self._format.grid
        if not self._units:
            offsets, zero_points = (
                origins.T if grid == g else None for g in ("offset", "zero_point")
            )
            return Parts(codes, scales.T, offsets, zero_points)
        multipliers = torch.cat(list(map(self._multipliers, (scales, origins), self._units)))
        parts = Parts(codes, *(units[:: self._groups].T for units in self._units))
        return parts._replace(multipliers=(multipliers.T - self._least).to(torch.uint8))
