"""How a runtime says which formats it takes. Each target has its own, under `embpack.targets`."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import nn

from embpack.formats import AnyFormat
from embpack.formats.adaptive import AdaptiveFormat
from embpack.formats.packed import GRIDS, SCALE_DTYPES, Format, Grid, GroupSize

# How a matrix is used: only looked up, looked up and multiplied, as an untied head, or in a layer.
Role = Literal["lookup", "tied", "head", "layer"]
ROLES: tuple[Role, ...] = get_args(Role)
GROUP_SIZES: tuple[GroupSize, ...] = (32, "row", 16)  # the defaults, the preferred first


@dataclass(frozen=True)
class Candidate:
    """A packed format that a size may give a matrix, if the target takes it at that width."""

    bits: int
    group_size: GroupSize
    grid: Grid = "symmetric"
    roles: tuple[Role, ...] = ROLES


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One family of packed formats."""

    bits: tuple[int, ...]
    grids: tuple[str, ...] = GRIDS
    scale_dtypes: tuple[torch.dtype, ...] = tuple(SCALE_DTYPES.values())
    per_row: bool = True
    group_sizes: Container[int] = ()
    ragged: bool = False
    whole_bytes: bool = True  # the codes of a row must fill whole bytes

    def allows(self, fmt: Format) -> bool:
        grouping = (self.per_row and fmt.groups == 1) or (
            fmt.group_size != "row"
            and fmt.group_size in self.group_sizes
            and (self.ragged or fmt.width % fmt.group_size == 0)
        )
        return (
            grouping
            and fmt.bits in self.bits
            and fmt.grid in self.grids
            and fmt.scale_dtype in self.scale_dtypes
            and not (self.whole_bytes and fmt.width * fmt.bits % 8)
        )


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a target's file holds of one model, where that is not simply all of its weights."""

    overhead: int  # at most, the bytes of all but `matrices`
    matrices: Mapping[nn.Module, int]  # those that may be packed, with their bytes as floats
    narrowed: Mapping[nn.Module, tuple[Candidate, ...]]  # the only formats that these may take
    weights: int
    has_tied_twice: bool


def _own_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    return fmt.bytes_for(rows)


@dataclass(frozen=True, kw_only=True)
class TargetFormats:
    """All that the quantizers and the pipeline know of a runtime."""

    name: str
    summary: str  # what it takes, in words, for messages
    rules: tuple[Rule, ...]
    tiers: tuple[int, ...] = ()  # the adaptive tiers that it takes, if any
    signed_scales: bool = True
    group_sizes: tuple[GroupSize, ...] = GROUP_SIZES
    bfloat16_offsets: bool = False  # elsewhere they are too coarse to be a default
    # What a size for the whole model needs to know.
    candidates: tuple[Candidate, ...]
    adaptive_roles: tuple[Role, ...] = ()  # these get an adaptive table, and no candidate
    usual_bits: float = 4.75  # a weight, for "auto"
    encoder_candidate: Candidate | None = None  # what "auto" gives every layer of an encoder
    # How many of a Linear's input columns the runtime rounds to 8 bits with one scale, if it does.
    input_block: Callable[[Format], int] | None = None
    table_bytes: Callable[[AnyFormat, int, Role], int] = _own_bytes  # in its file
    packs_positions: bool = False  # a size also reaches tables that are not of tokens
    stacks_experts: bool = False  # a layer's experts are one tensor there, with one format
    halves: tuple[torch.dtype, ...] = ()  # its file keeps a float matrix in these if exact

    def __str__(self) -> str:
        return self.name

    def takes(self, fmt: AnyFormat) -> bool:
        if isinstance(fmt, AdaptiveFormat):
            return fmt.codes == "even" and bool(self.tiers) and set(fmt.tiers) <= {0, *self.tiers}
        return any(rule.allows(fmt) for rule in self.rules)


_HALF = (torch.float16,)
FBGEMM_RULE = Rule(bits=(2, 4, 8), grids=("offset",), scale_dtypes=_HALF)
# PyTorch's fused rows.
FUSED_RULES = (
    Rule(bits=(8,), grids=("offset",), scale_dtypes=(torch.float32,)),
    Rule(bits=(4, 2), grids=("offset",), scale_dtypes=_HALF),
)
