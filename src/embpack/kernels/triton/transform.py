"""On the device: an adaptive table's transform of one row, by one program.

The two windows overlap and have different sizes, so the row passes through `scratch` between them.
"""

import triton
import triton.language as tl

from embpack.kernels.triton import layout as layouts
from embpack.kernels.triton.decoding import load_integer

TRANSFORM_FACT = tl.constexpr(layouts.TRANSFORM_FACT)


@triton.jit
def _floats(at: tl.tensor, columns: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    bits = load_integer(at + 4 * columns, columns < layout.width, 4, layout.alignment)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _vectors(
    data: tl.tensor, facts: tl.tensor, columns: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    """The mean, the gain and the signs of these columns."""
    at = data + tl.load(facts + TRANSFORM_FACT)
    mean = tl.zeros(columns.shape, tl.float32)
    if layout.has_mean:
        mean = _floats(at, columns, layout)
        at += 4 * layout.width
    if layout.lean:
        both = load_integer(at + 2 * columns, columns < layout.width, 2, layout.alignment)
        gain = (both >> 1 << 17).to(tl.float32, bitcast=True)
        signs = tl.where((both & 1) == 1, -1.0, 1.0)
    else:
        gain = _floats(at, columns, layout)
        signs = _floats(at + 4 * layout.width, columns, layout)
    return mean, gain, signs


@triton.jit
def _butterflies(row: tl.tensor, size: tl.constexpr, stride: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(row, (size // (2 * stride), 2, stride))
    second = tl.arange(0, 2)[None, :, None] == 1
    sums = tl.sum(pairs, 1, keep_dims=True)
    return tl.reshape(tl.where(second, sums - 2 * pairs, sums), (size,))


@triton.jit
def _mix(window: tl.tensor, size: tl.constexpr, before: tl.tensor, after: tl.tensor) -> None:
    """The orthonormal Walsh-Hadamard transform in place, between two factors."""
    tl.debug_barrier()
    row = tl.load(window + tl.arange(0, size)) * before
    for stage in tl.static_range(20):
        if 1 << stage < size:
            row = _butterflies(row, size, 1 << stage)
    tl.debug_barrier()
    tl.store(window + tl.arange(0, size), row * size**-0.5 * after)
    tl.debug_barrier()


@triton.jit
def _trailing_signs(data: tl.tensor, facts: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    columns = layout.width - layout.trailing + tl.arange(0, layout.trailing)
    return _vectors(data, facts, columns, layout)[2]


@triton.jit
def restore(
    data: tl.tensor, facts: tl.tensor, scratch: tl.tensor, means: tl.tensor, layout: tl.constexpr
) -> tl.tensor:
    """float32 [span]: the row that the coded one in `scratch` stands for, with `means` means."""
    columns, rest = tl.arange(0, layout.span), layout.width - layout.trailing
    mean, gain, signs = _vectors(data, facts, columns, layout)
    _mix(scratch, layout.leading, 1.0, 1.0)
    if layout.trailing:
        _mix(scratch + rest, layout.trailing, _trailing_signs(data, facts, layout), 1.0)
    row = tl.load(scratch + columns, columns < layout.width, 0)
    tl.debug_barrier()
    return row * tl.where(columns < rest, gain * signs, gain) + means * mean


@triton.jit
def project(
    data: tl.tensor, facts: tl.tensor, scratch: tl.tensor, x: tl.tensor, layout: tl.constexpr
) -> tl.tensor:
    """Writes to `scratch` what coded rows multiply in place of `x`. Returns `x @ mean`."""
    columns, rest = tl.arange(0, layout.span), layout.width - layout.trailing
    mean, gain, signs = _vectors(data, facts, columns, layout)
    scaled = x * tl.where(columns < rest, gain * signs, gain)
    tl.store(scratch + columns, scaled, columns < layout.width)
    if layout.trailing:
        _mix(scratch + rest, layout.trailing, 1.0, _trailing_signs(data, facts, layout))
    _mix(scratch, layout.leading, 1.0, 1.0)
    return tl.sum(x * mean)
