"""The packed formats among which a size chooses for each matrix, by runtime."""

from dataclasses import dataclass
from typing import Literal, get_args

from embpack.formats.packed import Grid, GroupSize

# How a matrix is used: only looked up, looked up and multiplied, as an untied head, or in a layer.
Role = Literal["lookup", "tied", "head", "layer"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Rung:
    """It is left out for a matrix whose width the target does not take in this format."""

    bits: int
    group_size: GroupSize
    grid: Grid = "symmetric"
    roles: tuple[Role, ...] = ROLES


_LOOKUP: tuple[Role, ...] = ("lookup",)

# For a size with a group size or a grid, and no target.
OWN_RUNGS = tuple(Rung(bits, 32) for bits in (2, 3, 4, 5, 6, 8))
ONNX_RUNGS = (Rung(4, 32), Rung(4, 64), Rung(4, 128), Rung(8, "row"), Rung(8, 32))
# XNNPACK multiplies 4 bits in groups of a multiple of 32, and 8 bits per row.
EXECUTORCH_RUNGS = (Rung(4, 32), Rung(4, 64), Rung(4, 128), Rung(4, "row"), Rung(8, "row"))
QNN_RUNGS = (
    *(Rung(4, size) for size in (32, 16, 64, 128)),
    Rung(8, "row"),
    Rung(2, 32, "zero_point", roles=_LOOKUP),
)
CIRCLE_RUNGS = (Rung(4, "row", "zero_point"), Rung(8, "row", "zero_point"))
GGUF_RUNGS = (
    *(Rung(4, 32, "nonlinear"), Rung(5, 32), Rung(5, 32, "offset"), Rung(8, 32)),
    *(Rung(2, 16, "nested_offset"), Rung(3, 16, "nested"), Rung(4, 32, "nested_nonlinear")),
    *(Rung(4, 32, "nested_offset"), Rung(5, 32, "nested_offset"), Rung(6, 16, "nested")),
)
MLX_RUNGS = tuple(
    Rung(bits, size, "offset") for bits in (4, 2, 3, 5, 6, 8) for size in (64, 32, 128)
)
FUSED_RUNGS = tuple(Rung(bits, "row", "offset", roles=_LOOKUP) for bits in (4, 8, 2))
