"""How much of the work one program takes."""

from dataclasses import dataclass, replace
from functools import lru_cache

from triton import next_power_of_2

from embpack.kernels.triton.layout import Constants, Layout

_ROWS_THAT_FILL = 16384  # a shorter table needs smaller tiles to occupy the GPU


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


def _dividing_octets(layout: Layout, most: int) -> int:
    """The longest step along a row that leaves at most an eighth of the threads idle."""
    octets = most
    while octets > 8 and -layout.octets % octets * 8 > layout.octets:
        octets //= 2
    return octets


@lru_cache(maxsize=1024)
def for_product(layout: Layout, rows: int, tokens: int, itemsize: int) -> Tile:
    tall = rows >= _ROWS_THAT_FILL
    if tokens == 1:
        warps = 1 if tall else 4
        octets = _dividing_octets(layout, 32 * warps)
        return Tile(
            (4 if layout.adaptive or not tall else 8) * 32 * warps // octets, octets, 1, warps
        )
    tokens = max(next_power_of_2(tokens), 16)
    if itemsize > 2:  # within the 100 KB of shared memory that smaller GPUs have
        return Tile(64, 4, min(tokens, 64), 4, 2)
    return Tile(128 if tall and not layout.adaptive else 64, 8, min(tokens, 128), 4, 3)
