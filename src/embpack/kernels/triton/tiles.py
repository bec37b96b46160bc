"""How much of the work one program takes. The sizes were tuned on an H100."""

from dataclasses import dataclass, replace
from functools import lru_cache

from triton import next_power_of_2

from embpack.kernels.triton.layout import Constants, Layout


@dataclass(frozen=True)
class Tile(Constants):
    rows: int  # of the table, or ids of a bag, at a time
    octets: int  # at least 4, unless they are the whole row
    tokens: int = 1
    warps: int = 1
    stages: int = 1
    rows_last: bool = False  # whether the rows are the second operand of the tensor cores


def transform_warps(layout: Layout) -> int:
    return min(max(layout.span // 256, 1), 16)


@lru_cache(maxsize=1024)
def for_lookup(layout: Layout) -> Tile:
    if layout.adaptive:
        return replace(for_bags(layout, 1), rows=1)
    octets = min(next_power_of_2(layout.octets), 32)
    return Tile(128 // octets, octets, warps=4)


@lru_cache(maxsize=1024)
def for_bags(layout: Layout, mean_size: int) -> Tile:
    warps = transform_warps(layout)
    octets = min(next_power_of_2(layout.octets), 32 * warps)
    rows = 32 * warps // octets
    return Tile(rows if mean_size <= rows else 4 * rows, octets, warps=warps)


@lru_cache(maxsize=1024)
def for_product(layout: Layout, rows: int, tokens: int, itemsize: int) -> Tile:
    if tokens == 1:
        return Tile(8, 32)
    return Tile(64, 8, min(max(next_power_of_2(tokens), 16), 128), 4, 3)
