"""The formats that each runtime takes. The quantizer and the exporters read the same lists."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, replace

import torch

from embpack.errors import InputError
from embpack.formats import rungs
from embpack.formats.adaptive import AdaptiveFormat
from embpack.formats.ggml import GGML_TYPES
from embpack.formats.packed import GRIDS, SCALE_DTYPES, Format
from embpack.formats.rungs import Role, Rung
from embpack.formats.spec import AnyFormat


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


def _own_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    return fmt.bytes_for(rows)


def _onnx_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    """An adaptive table's row has an int32 place, and an integer product's a float32 step."""
    return fmt.bytes_for(rows) + 4 * rows * (isinstance(fmt, AdaptiveFormat) or fmt.groups == 1)


def _executorch_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    """XNNPACK keeps its own copy of a tied table, and scales and zero points may be float32."""
    if isinstance(fmt, AdaptiveFormat):
        return (fmt.nbytes + 12 * rows) * (1 + (role == "tied"))
    widened = 4 * rows if fmt.groups == 1 or fmt.grid != "symmetric" else 0
    return (fmt.bytes_for(rows) + widened * fmt.groups) * (1 + (role == "tied"))


def _widened_bytes(fmt: AnyFormat, rows: int, role: Role) -> int:
    """Each group has a float32 scale and a zero point, and a tied table is there twice."""
    assert isinstance(fmt, Format)
    return rows * (fmt.code_bytes + 5 * fmt.groups) * (1 + (role == "tied"))


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    summary: str  # what it takes, in words, for messages
    rules: tuple[Rule, ...]
    tiers: tuple[int, ...] = ()  # the adaptive tiers that it takes, if any
    signed_scales: bool = True
    # What a size for the whole model needs to know.
    rungs: tuple[Rung, ...]
    adaptive_roles: tuple[Role, ...] = ()  # these get an adaptive table, and no rung
    usual_bits: float = 4.75  # a weight, for "auto"
    encoder_rung: Rung | None = None  # what "auto" gives every layer of an encoder
    table_bytes: Callable[[AnyFormat, int, Role], int] = _own_bytes  # in its file
    halves: tuple[torch.dtype, ...] = ()  # its file keeps a float matrix in these if exact

    def takes(self, fmt: AnyFormat) -> bool:
        if isinstance(fmt, AdaptiveFormat):
            return fmt.codes == "even" and bool(self.tiers) and set(fmt.tiers) <= {0, *self.tiers}
        return any(rule.allows(fmt) for rule in self.rules)


_HALF = (torch.float16,)
_BLOCKS = Rule(bits=(2, 4, 8), group_sizes=range(16, 2**24, 16), ragged=True, whole_bytes=False)
_INTEGER_ZERO = ("symmetric", "zero_point")

FUSED_RULES = (
    Rule(bits=(8,), grids=("offset",), scale_dtypes=(torch.float32,)),
    Rule(bits=(4, 2), grids=("offset",), scale_dtypes=_HALF),
)

_TARGETS = (
    Target(
        name="onnx",
        summary="2, 4 or 8 bits, per row or in groups of a multiple of 16; "
        "or adaptive tiers 2, 4 and 8",
        rules=(_BLOCKS,),
        rungs=rungs.ONNX_RUNGS,
        adaptive_roles=("lookup",),
        encoder_rung=Rung(8, "row"),
        table_bytes=_onnx_bytes,
        tiers=(2, 4, 8),
    ),
    Target(
        name="executorch",
        summary="2, 4 or 8 bits, per row or in groups that divide the width; "
        "or adaptive tiers 2, 4 and 8",
        rules=(Rule(bits=(2, 4, 8), group_sizes=range(1, 2**24)),),
        tiers=(2, 4, 8),
        signed_scales=False,
        rungs=rungs.EXECUTORCH_RUNGS,
        adaptive_roles=("lookup",),
        table_bytes=_executorch_bytes,
    ),
    Target(
        name="qnn",
        rungs=rungs.QNN_RUNGS,
        table_bytes=_widened_bytes,
        summary="2, 4 or 8 bits on the symmetric or zero_point grid, per row or in groups of a "
        "multiple of 16",
        rules=(replace(_BLOCKS, grids=_INTEGER_ZERO),),
    ),
    Target(
        name="circle",
        rungs=rungs.CIRCLE_RUNGS,
        table_bytes=_widened_bytes,
        summary="4 or 8 bits per row on the zero_point or symmetric grid",
        rules=(Rule(bits=(4, 8), grids=_INTEGER_ZERO, whole_bytes=False),),
    ),
    Target(
        name="gguf",
        rungs=rungs.GGUF_RUNGS,
        usual_bits=5.35,
        halves=(torch.float16, torch.bfloat16),
        summary="4, 5 or 8 bits in whole groups of 32, or 2 to 6 bits on a nested grid where the "
        "width divides by 256, with float16 scales",
        rules=tuple(
            Rule(
                bits=(bits,), grids=(grid,), scale_dtypes=_HALF, per_row=False, group_sizes=(size,)
            )
            for bits, size, grid in GGML_TYPES
        ),
    ),
    Target(
        name="mlx",
        rungs=rungs.MLX_RUNGS,
        usual_bits=5.0,
        halves=(torch.bfloat16,),
        summary="2 to 6 or 8 bits on the offset grid in whole groups of 32, 64 or 128, with "
        "bfloat16 scales",
        rules=(
            Rule(
                bits=(2, 3, 4, 5, 6, 8),
                grids=("offset",),
                scale_dtypes=(torch.bfloat16,),  # MLX computes in the scales' type
                per_row=False,
                group_sizes=(32, 64, 128),
            ),
        ),
    ),
    Target(
        name="acc",
        rungs=rungs.FUSED_RUNGS,
        summary="8 or 4 bits per row on the offset grid, as PyTorch's fused rows",
        rules=(FUSED_RULES[0], Rule(bits=(4,), grids=("offset",), scale_dtypes=_HALF)),
    ),
    Target(
        name="fbgemm",
        rungs=rungs.FUSED_RUNGS,
        summary="2, 4 or 8 bits per row on the offset grid, with float16 scales",
        rules=(Rule(bits=(2, 4, 8), grids=("offset",), scale_dtypes=_HALF),),
    ),
)
TARGETS = {target.name: target for target in _TARGETS}


def get_target(name: str) -> Target:
    if str(name) not in TARGETS:
        raise InputError(f"target must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]


def targets_taking(tables: Collection[tuple[AnyFormat, torch.Tensor]]) -> list[str]:
    """The targets that take every one of these `(table.format, table.data)`."""
    return [name for name, target in TARGETS.items() if all(target.takes(fmt) for fmt, _ in tables)]
