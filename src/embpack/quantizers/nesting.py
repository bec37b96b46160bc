"""On a nested grid, a group's scale and offset are whole multiples of its block's."""

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.ggml import BLOCK
from embpack.formats.packing import Parts


class Nesting:
    """Some rows' block units, from the `[groups, rows]` scales and offsets they must reach.

    On any other grid it leaves scales and origins (offsets or zero points) as they are.
    """

    def __init__(self, scales: Tensor, origins: Tensor, fmt: Format) -> None:
        self._format, self._groups = fmt, BLOCK // fmt.group_width
        self._least = -fmt.multiplier_zero
        self._most = self._least + (1 << fmt.multiplier_bits) - 1
        nested = [scales, origins][: 1 + fmt.has_offsets] if fmt.multiplier_bits else []
        self._units = [self._unit(each) for each in nested]

    def _unit(self, values: Tensor) -> Tensor:
        blocks, dtype = values.unflatten(0, (-1, self._groups)), self._format.scale_dtype
        peaks = blocks.take_along_dim(blocks.abs().argmax(1, keepdim=True), dim=1).squeeze(1)
        units = peaks / (self._least or self._most)  # the peak takes the longer side
        # Among the subnormal numbers, rounding down would cut off much of the range.
        half_step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps / 2
        units = (units + units.sign() * half_step).to(dtype).float()
        return units.repeat_interleave(self._groups, dim=0)

    def _multipliers(self, values: Tensor, units: Tensor) -> Tensor:
        return (values / units).nan_to_num(0, 0, 0).round().clamp(self._least, self._most)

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
        """From `[width, rows]` codes, and `[groups, rows]` scales and origins that were snapped."""
        grid, codes = self._format.grid, codes.T.contiguous()
        if not self._units:
            offsets, zero_points = (
                origins.T if grid == g else None for g in ("offset", "zero_point")
            )
            return Parts(codes, scales.T, offsets, zero_points)
        multipliers = torch.cat(list(map(self._multipliers, (scales, origins), self._units)))
        parts = Parts(codes, *(units[:: self._groups].T for units in self._units))
        return parts._replace(multipliers=(multipliers.T - self._least).to(torch.uint8))
