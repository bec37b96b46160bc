"""The layout of one packed row, and the formats that match llama.cpp's types."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch

from embpack.errors import InputError

GgmlGrid = Literal[
    "nonlinear", "nested", "nested_offset", "nested_nonlinear", "codebook", "codebook_even"
]

GGML_GRIDS: tuple[GgmlGrid, ...] = get_args(GgmlGrid)
BLOCK = 256  # a K-quant's super-block: its groups' scales are multiples of one stored scale
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL
VECTOR = 8  # on a codebook grid, so many columns are coded together

EvenGrid = Literal["offset", "zero_point", "symmetric", "centered"]
Grid = Literal[EvenGrid, GgmlGrid]
GroupSize = int | Literal["row"]

GRIDS: tuple[Grid, ...] = get_args(EvenGrid)  # those that take any bits and groups
CODE_BITS = (1, 2, 3, 4, 5, 6, 8)
SCALE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
MAX_WIDTH = 2**20


class Coding(NamedTuple):
    bits: int
    group_size: int
    grid: str


class Codebook(NamedTuple):
    """The shape of one of llama.cpp's codebooks. `codebooks.py` has their entries."""

    columns: int  # of an entry
    index_bits: int
    magnitudes: tuple[float, ...]


class GgmlType(NamedTuple):
    name: str
    multiplier_bits: int = 0  # where a block of columns shares a scale
    codebook: Codebook | None = None


_IQ2 = (2, 6.25, 10.75)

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
    Coding(2, 32, "codebook_even"): GgmlType("IQ2_XXS", 4, Codebook(8, 8, _IQ2)),
    Coding(2, 16, "codebook_even"): GgmlType("IQ2_XS", 4, Codebook(8, 9, _IQ2)),
    Coding(2, 16, "codebook"): GgmlType("IQ2_S", 4, Codebook(8, 10, _IQ2)),
    Coding(3, 32, "codebook_even"): GgmlType("IQ3_XXS", 4, Codebook(4, 8, (*range(2, 27, 4), 31))),
    Coding(3, 32, "codebook"): GgmlType("IQ3_S", 4, Codebook(4, 9, tuple(range(2, 31, 4)))),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_count(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Format:
    """A row is its codes, lowest bits first, then a scale for each group, then their offsets.

    A value is `code * scale + offset`. The grid says where the offset comes from:

    - `offset`: stored, in the scales' type
    - `zero_point`: `-z * scale`, with `z` stored in one byte
    - `symmetric`: `-2**(bits - 1) * scale`
    - `centered`: `-(2**bits - 1) / 2 * scale`

    On the `nonlinear` grid a code picks one of 16 uneven levels. On the grids `nested`,
    `nested_offset` and `nested_nonlinear`, 256 columns share a stored scale (and offset), and each
    group has a small whole multiplier for it, which follows the offsets.

    The grids `codebook` and `codebook_even` have such multipliers too. There 4 or 8 columns take
    their magnitudes from one entry of a codebook, and each has a sign. On `codebook_even`, an even
    number of every 8 are negative, which saves a bit.
    """

    bits: int
    group_size: GroupSize
    grid: Grid
    scale_dtype: torch.dtype
    width: int

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in CODE_BITS:
            raise InputError(f"bits must be one of {CODE_BITS}, got {self.bits!r}")
        if self.group_size != "row":
            check_count('group_size, unless "row",', self.group_size, 1, MAX_WIDTH)
        if self.grid not in (known := (*GRIDS, *GGML_GRIDS)):
            raise InputError(f"grid must be one of {', '.join(known)}, got {self.grid!r}")
        if self.scale_dtype not in SCALE_DTYPES.values():
            names = ", ".join(SCALE_DTYPES)
            raise InputError(f"scale_dtype must be one of {names}, got {self.scale_dtype!r}")
        check_count("width", self.width, 1, MAX_WIDTH)
        if self.grid in GGML_GRIDS:
            self._check_ggml()

    def _check_ggml(self) -> None:
        if self.layout not in GGML_TYPES:
            own = (each for each in GGML_TYPES if each.grid == self.grid)
            listed = " or ".join(f"{bits} bits in groups of {size}" for bits, size, _ in own)
            raise InputError(f"the {self.grid} grid has {listed}")
        if self.width % (unit := BLOCK if self.multiplier_bits else int(self.group_size)):
            raise InputError(
                f"the {self.grid} grid needs a width that divides by {unit}, got {self.width}"
            )

    @property
    def layout(self) -> Coding:
        return Coding(self.bits, 0 if self.group_size == "row" else self.group_size, self.grid)

    @property
    def multiplier_bits(self) -> int:
        """Of each group's multipliers; 0 unless the grid is nested."""
        return GGML_TYPES[self.layout].multiplier_bits if self.grid in GGML_GRIDS else 0

    @property
    def has_offsets(self) -> bool:
        return self.grid in ("offset", "nested_offset")

    @property
    def is_nonlinear(self) -> bool:
        return self.grid in ("nonlinear", "nested_nonlinear")

    @property
    def codebook(self) -> Codebook | None:
        return GGML_TYPES[self.layout].codebook if self.grid in GGML_GRIDS else None

    @property
    def sign_bits(self) -> int:
        """On a codebook grid, those that are stored of each VECTOR columns."""
        return VECTOR - (self.grid == "codebook_even")

    @property
    def levels(self) -> tuple[float, ...] | None:
        """By code, if they are uneven. A codebook's code is a magnitude's, plus 8 if negative."""
        if self.codebook is None:
            return LEVELS if self.is_nonlinear else None
        positive = (self.codebook.magnitudes + (0,) * VECTOR)[:VECTOR]
        return (*positive, *(-level for level in positive))

    @property
    def multiplier_zero(self) -> float:
        """The stored multiplier that means zero. Beside an offset or signs, none is negative."""
        if self.codebook:
            return -0.5
        return 0 if self.has_offsets else (1 << self.multiplier_bits) // 2

    @property
    def group_width(self) -> int:
        """Columns in every group but the last, which may be shorter."""
        return self.width if self.group_size == "row" else min(self.group_size, self.width)

    @property
    def groups(self) -> int:
        return -(-self.width // self.group_width)

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def implied_zero_point(self) -> float:
        """The code that means zero on the `symmetric`, `nested` and `centered` grids, else 0."""
        middle = (self.max_code + 1) / 2
        implied = {"symmetric": middle, "nested": middle, "centered": self.max_code / 2}
        return implied.get(self.grid, 0.0)

    @property
    def code_bytes(self) -> int:
        if book := self.codebook:
            indices, signs = self.width // book.columns, self.width // VECTOR
            return (indices * book.index_bits + signs * self.sign_bits) // 8
        return (self.width * self.bits + 7) // 8

    @property
    def scale_bytes(self) -> int:
        count = self.width // BLOCK if self.multiplier_bits else self.groups
        return count * self.scale_dtype.itemsize

    @property
    def row_bytes(self) -> int:
        scales = self.scale_bytes + self.groups * self.multiplier_bits // 8
        offsets = scales if self.has_offsets else self.groups if self.grid == "zero_point" else 0
        return self.code_bytes + scales + offsets

    @property
    def version(self) -> int:
        """The first version of the stored format that has this one."""
        return 3 if self.codebook else 2 if self.grid in GGML_GRIDS else 1

    @property
    def spec(self) -> str:
        """This format as JSON text: how files and operators carry it."""
        fields = vars(self) | {"scale_dtype": dtype_name(self.scale_dtype)}
        return json.dumps({"kind": "packed", **fields}, separators=(",", ":"))

    def bytes_for(self, rows: int) -> int:
        return rows * self.row_bytes

    def rows_of(self, data: torch.Tensor) -> int:
        """The number of rows in `data`, whose type and shape must fit this format."""
        if data.dtype != torch.uint8 or data.dim() != 2 or data.shape[1] != self.row_bytes:
            raise InputError(
                f"a table of width {self.width} at {self} is uint8 [rows, {self.row_bytes}], "
                f"got {dtype_name(data.dtype)} {list(data.shape)}"
            )
        return data.shape[0]

    def __str__(self) -> str:
        groups = "per row" if self.group_size == "row" else f"groups of {self.group_size}"
        return f"{self.bits} bits, {groups}, {self.grid}, {dtype_name(self.scale_dtype)} scales"
