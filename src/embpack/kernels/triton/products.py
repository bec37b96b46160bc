"""The programs of `x @ table.T`. An adaptive table's tokens pass through `prepare` first."""

import triton
import triton.language as tl

from embpack.kernels.triton.decoding import columns_of, decode, locate, read
from embpack.kernels.triton.transform import project


@triton.jit
def prepare(
    data: tl.tensor,
    facts: tl.tensor,
    x: tl.tensor,
    projected: tl.tensor,
    halves: tl.tensor,
    terms: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Projects one token. Its `terms` are a factor and a shift, for each of its results.

    In `halves` the token is scaled to fit float16, whatever the table's gain.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, layout.span)
    at, inside = token * layout.width, columns < layout.width
    row = tl.load(x + at + columns, inside, 0).to(tl.float32)
    tl.store(terms + 2 * token + 1, project(data, facts, projected + at, row, layout))
    factor = 1.0
    if halves is not None:
        row = tl.load(projected + at + columns, inside, 0)
        factor = tl.maximum(tl.max(tl.abs(row)) / 1024, 1e-30)
        tl.store(halves + at + columns, row / factor, inside)
    tl.store(terms + 2 * token, factor)


@triton.jit
def _one_token(
    rows: tl.tuple, facts: tl.tensor, x: tl.tensor, layout: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((tile.rows, tile.octets, 1), tl.float32)
    for first in range(0, layout.octets, tile.octets):
        columns = columns_of(first, tile.octets)[None, :, :]
        inputs = tl.load(x + columns, columns < layout.width, 0).to(tl.float32)
        if layout.ragged:
            values = decode(rows, facts, first, tile.octets, layout)
            sums += tl.sum(values * inputs, 2, keep_dims=True)
        else:
            levels, scales, offsets = read(rows, facts, first, tile.octets, layout)
            sums += tl.sum(levels * inputs, 2, keep_dims=True) * scales
            if layout.has_offsets:
                sums += tl.sum(inputs, 2, keep_dims=True) * offsets
    return tl.sum(sums, 1)


@triton.jit
def _many_tokens(
    rows: tl.tuple,
    facts: tl.tensor,
    x: tl.tensor,
    present: tl.tensor,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """On tensor cores, in the tokens' type. float32 takes three products, to keep its precision."""
    sums = tl.zeros((tile.rows, tile.tokens), tl.float32)
    if tile.rows_last:
        sums = tl.zeros((tile.tokens, tile.rows), tl.float32)
    for first in range(0, layout.octets, tile.octets):
        columns = (first * 8 + tl.arange(0, tile.octets * 8))[:, None]
        inputs = tl.load(x[None, :] + columns, present[None, :] & (columns < layout.width), 0)
        if inputs.dtype == tl.float64:
            inputs = inputs.to(tl.float32)
        values = decode(rows, facts, first, tile.octets, layout).to(inputs.dtype)
        values = tl.reshape(values, (tile.rows, tile.octets * 8))
        if tile.rows_last:
            sums = tl.dot(tl.trans(inputs), tl.trans(values), sums, input_precision="tf32x3")
        else:
            sums = tl.dot(values, inputs, sums, input_precision="tf32x3")
    if tile.rows_last:
        sums = tl.trans(sums)
    return sums


@triton.jit(do_not_specialize=["first", "tokens"])
def multiply(
    data: tl.tensor,
    facts: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One tile of the result, for `rows` rows from `first` on. Neighbouring tiles share rows."""
    token_tiles = tl.cdiv(tokens, tile.tokens)
    first_token = (tl.program_id(0) % token_tiles).to(tl.int64) * tile.tokens
    first_row = (tl.program_id(0) // token_tiles).to(tl.int64) * tile.rows
    at, numbers = first_token + tl.arange(0, tile.tokens), first_row + tl.arange(0, tile.rows)
    located = locate(data, facts, first + numbers, numbers < rows, layout)
    if tile.tokens == 1:
        sums = _one_token(located, facts, x + first_token * layout.width, layout, tile)
    else:
        sums = _many_tokens(located, facts, x + at * layout.width, at < tokens, layout, tile)
    if layout.adaptive:
        factors = tl.load(terms + 2 * at, at < tokens, 0)[None, :] * located[3][:, None]
        shifts = tl.load(terms + 2 * at + 1, at < tokens, 0)[None, :]
        sums = tl.where(located[2][:, None], sums * factors + shifts, 0.0)
    if bias is not None:
        sums += tl.load(bias + numbers, numbers < rows, 0).to(tl.float32)[:, None]
    mask = (at < tokens)[None, :] & (numbers < rows)[:, None]
    tl.store(out + at[None, :] * rows + numbers[:, None], sums, mask)
