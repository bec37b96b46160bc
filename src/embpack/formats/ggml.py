"""The grids that exist for llama.cpp's sake, and the formats that its types stand for."""

from typing import Literal, NamedTuple, get_args

GgmlGrid = Literal["nonlinear", "nested", "nested_offset", "nested_nonlinear"]

GGML_GRIDS: tuple[GgmlGrid, ...] = get_args(GgmlGrid)
BLOCK = 256  # columns whose groups' scales are whole multiples of one stored scale
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Coding(NamedTuple):
    bits: int
    group_size: int
    grid: str


class GgmlType(NamedTuple):
    name: str
    multiplier_bits: int = 0  # on a nested grid


GGML_TYPES = {
    Coding(4, 32, "symmetric"): GgmlType("Q4_0"),
    Coding(5, 32, "symmetric"): GgmlType("Q5_0"),
    Coding(8, 32, "symmetric"): GgmlType("Q8_0"),
    Coding(4, 32, "offset"): GgmlType("Q4_1"),
    Coding(5, 32, "offset"): GgmlType("Q5_1"),
    Coding(4, 32, "nonlinear"): GgmlType("IQ4_NL"),
    Coding(2, 16, "nested_offset"): GgmlType("Q2_K", 4),
    Coding(3, 16, "nested"): GgmlType("Q3_K", 6),
    Coding(4, 32, "nested_offset"): GgmlType("Q4_K", 6),
    Coding(5, 32, "nested_offset"): GgmlType("Q5_K", 6),
    Coding(6, 16, "nested"): GgmlType("Q6_K", 8),
    Coding(4, 32, "nested_nonlinear"): GgmlType("IQ4_XS", 6),
}
