"""Trellis codes (Marcellin and Fischer, 1990): `k` bits a column pick among `2**(k + 1)` levels.

A code's top bit is its step along a path. The path's last four steps say which quarter of the
levels the column may use, and the code's other bits pick one of those. csrc/trellis.h agrees.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# fmt: off
# Lloyd's iteration on a Gaussian, rounded to bytes.
_POSITIVE_LEVELS = {
    1: (36, 125),
    2: (13, 40, 71, 124),
    3: (5, 15, 26, 37, 50, 65, 87, 121),
    4: (2, 6, 11, 15, 20, 25, 30, 35, 41, 47, 54, 62, 72, 84, 101, 126),
    5: (*range(1, 24, 2), 26, 28, 30, 32, 35, 37, 40, 43, 46, 49, 52, 56, 60, 65, 70, 76, 83, 92,
        103, 122),
    6: (*range(1, 34), 35, 36, 37, 38, 40, 41, 42, 44, 45, 47, 48, 50, 52, 53, 55, 57, 59, 61, 63,
        66, 68, 71, 74, 77, 81, 85, 90, 96, 103, 112, 127),
}
# fmt: on
# Rising, by code width. A byte cannot hold 512 levels, so 8-bit codes are always even.
LEVELS = {bits: (*(-v for v in half[::-1]), *half) for bits, half in _POSITIVE_LEVELS.items()}


def trellis_levels(codes: Tensor, bits: int) -> Tensor:
    """The float32 level of each of `[rows, width]` codes."""
    path = pad(codes >> (bits - 1), (3, 0))
    quarter = 2 * (path[:, 3:] ^ path[:, 1:-2] ^ path[:, :-3]) + path[:, 2:-1]
    index = 4 * (codes & ((1 << bits - 1) - 1)) + quarter
    return torch.tensor(LEVELS[bits], dtype=torch.float32, device=codes.device)[index.int()]
