"""The Triton programs: lookup, one table's bags, a collection's bags, and `x @ table.T`.

A `table` is its data, its facts and its row count. `asked` is the ids, their count, their weights,
the padding id, the row map and its length. A bad id or offset is asserted on, and never followed.
For a product with an adaptive table, the tokens pass through `prepare` first.
"""

import triton
import triton.language as tl

from embpack.kernels import reference
from embpack.kernels.triton.decoding import columns_of, decode, locate, project, read, restore

HALF_LIMIT = tl.constexpr(reference.HALF_LIMIT)
VALUE_REACH, SUM_REACH = tl.constexpr(reference.VALUE_REACH), tl.constexpr(reference.SUM_REACH)
# Both NVIDIA's and AMD's GPUs have the first. The interpreter does not know it.
PRECISION = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")
_COUNTS = ["rows", "count", "padding", "mapped", "bags", "offset_count"]


@triton.jit
def _follow(
    table: tl.tuple, asked: tl.tuple, at: tl.tensor, end: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    """The located rows of `ids[at]`, and which of those ids count as members of a bag."""
    data, facts, rows = table
    ids, padding, row_map, mapped = asked[0], asked[3], asked[4], asked[5]
    numbers = tl.load(ids + at, at < end, 0).to(tl.int64)
    members = (at < end) & ((numbers != padding) | (numbers < 0))
    live = members & (numbers >= 0) & (numbers < (rows if row_map is None else mapped))
    tl.device_assert(live == members, "an id is out of range for the table")
    if row_map is not None:
        numbers = tl.load(row_map + numbers, live, -1).to(tl.int64)
        live = (numbers >= 0) & (numbers < rows)
        tl.device_assert(live | (numbers == -1), "a row_map entry is out of range for the table")
    return locate(data, facts, numbers, live, layout), members


@triton.jit
def _pool_octets(
    table: tl.tuple,
    asked: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    layout: tl.constexpr,
    mode: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Some octets of a bag's sum or maximum; its members; the sum of its stored rows' weights."""
    pooled = tl.full((tile.octets, 8), -float("inf") if mode == "max" else 0, tl.float32)
    members, stored = tl.zeros((tile.rows,), tl.float32), tl.zeros((tile.rows,), tl.float32)
    while start < end:
        at = start + tl.arange(0, tile.rows)
        rows, counted = _follow(table, asked, at, end, layout)
        weights = rows[2].to(tl.float32)
        if asked[2] is not None and mode == "sum":
            weights *= tl.load(asked[2] + at, counted, 0).to(tl.float32)
        values = decode(rows, table[1], first, tile.octets, layout)
        if mode == "max":
            values = tl.where(counted[:, None, None], values, -float("inf"))
            pooled = tl.maximum(pooled, tl.max(values, 0))
        else:
            pooled += tl.sum(values * (weights * rows[3])[:, None, None], 0)
        members += counted.to(tl.float32)
        stored += weights
        start += tile.rows
    return pooled, tl.sum(members), tl.sum(stored)


@triton.jit
def _restored_sum(
    table: tl.tuple,
    asked: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scratch: tl.tensor,
    layout: tl.constexpr,
    mode: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """An adaptive bag's sum, and its members. The transform is linear, so it comes once, last."""
    members, stored = 0.0, 0.0
    for first in range(0, layout.octets, tile.octets):
        sums, members, stored = _pool_octets(table, asked, start, end, first, layout, mode, tile)
        columns = columns_of(first, tile.octets)
        tl.store(scratch + columns, sums, columns < layout.width)
    return restore(table[0], table[1], scratch, stored, layout), members


@triton.jit
def _saturated(values: tl.tensor, out: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    if out.dtype.element_ty == tl.float16:
        near = tl.abs(values) < HALF_LIMIT * (SUM_REACH if mode == "sum" else VALUE_REACH)
        values = tl.where(near, tl.minimum(tl.maximum(values, -HALF_LIMIT), HALF_LIMIT), values)
    return values


@triton.jit
def _finished(
    pooled: tl.tensor, members: tl.tensor, out: tl.tensor, mode: tl.constexpr
) -> tl.tensor:
    pooled = tl.where(members > 0, pooled / members if mode == "mean" else pooled, 0.0)
    return _saturated(pooled, out, mode)


@triton.jit
def _pool(
    table: tl.tuple,
    asked: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    layout: tl.constexpr,
    mode: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Writes one bag. A packed table's columns are shared out along the grid's second axis."""
    if layout.adaptive:
        if mode == "max":
            pooled, members = tl.full((layout.span,), -float("inf"), tl.float32), 0.0
            while start < end:
                row, one = _restored_sum(table, asked, start, start + 1, scratch, layout, "", tile)
                pooled = tl.where(one > 0, tl.maximum(pooled, row), pooled)
                members += one
                start += 1
        else:
            pooled, members = _restored_sum(table, asked, start, end, scratch, layout, mode, tile)
        columns = tl.arange(0, layout.span)
        tl.store(out + columns, _finished(pooled, members, out, mode), columns < layout.width)
    else:
        first = tl.program_id(1) * tile.octets
        while first < layout.octets:
            pooled, members, _ = _pool_octets(table, asked, start, end, first, layout, mode, tile)
            columns = columns_of(first, tile.octets)
            tl.store(out + columns, _finished(pooled, members, out, mode), columns < layout.width)
            first += tl.num_programs(1) * tile.octets


@triton.jit
def _bounds(
    offsets: tl.tensor, offset_count: tl.tensor, bag: tl.tensor, count: tl.tensor
) -> tl.tuple:
    start = tl.load(offsets + bag).to(tl.int64)
    end = tl.load(offsets + bag + 1, bag + 1 < offset_count, 0).to(tl.int64)
    end = tl.where(bag + 1 < offset_count, end, count)
    valid = (start >= 0) & (start <= end) & (end <= count) & ((bag > 0) | (start == 0))
    valid &= (bag + 1 < tl.num_programs(0)) | (end == count)
    tl.device_assert(valid, "offsets must rise from 0 to the number of ids")
    return start, tl.where(valid, end, start)


@triton.jit(do_not_specialize=_COUNTS)
def lookup(
    data: tl.tensor,
    facts: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    row_map: tl.tensor,
    mapped: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    table, asked = (data, facts, rows), (ids, count, None, -1, row_map, mapped)
    start = tl.program_id(0).to(tl.int64) * tile.rows
    if layout.adaptive:
        row = start * layout.width
        _pool(table, asked, start, start + 1, out + row, scratch + row, layout, "", tile)
    else:
        at, first = start + tl.arange(0, tile.rows), tl.program_id(1) * tile.octets
        located, present = _follow(table, asked, at, count, layout)
        values = _saturated(decode(located, facts, first, tile.octets, layout), out, "")
        columns = columns_of(first, tile.octets)[None, :, :]
        mask = present[:, None, None] & (columns < layout.width)
        tl.store(out + at[:, None, None] * layout.width + columns, values, mask)


@triton.jit(do_not_specialize=_COUNTS)
def bag(
    data: tl.tensor,
    facts: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    padding: tl.tensor,
    row_map: tl.tensor,
    mapped: tl.tensor,
    offsets: tl.tensor,
    offset_count: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    layout: tl.constexpr,
    mode: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    table, asked = (data, facts, rows), (ids, count, weights, padding, row_map, mapped)
    number = tl.program_id(0).to(tl.int64)
    start, end = _bounds(offsets, offset_count, number, count)
    row = number * layout.width
    _pool(table, asked, start, end, out + row, scratch + row, layout, mode, tile)


@triton.jit(do_not_specialize=_COUNTS)
def many_bags(
    features: tl.tensor,
    bags: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    total_width: tl.constexpr,
    kinds: tl.constexpr,
) -> None:
    """A feature has `bags` bags, and five numbers: its kind, its table, and its first column."""
    number = tl.program_id(0).to(tl.int64)
    feature = features + 5 * (tl.program_id(0) // bags)
    kind = tl.load(feature)
    data = tl.load(feature + 1).to(tl.pointer_type(tl.uint8))
    facts = tl.load(feature + 2).to(tl.pointer_type(tl.int64))
    table, asked = (data, facts, tl.load(feature + 3)), (ids, count, weights, -1, None, 0)
    at = (tl.program_id(0) % bags).to(tl.int64) * total_width + tl.load(feature + 4)
    start, end = _bounds(offsets, tl.num_programs(0) + 1, number, count)
    for each in tl.static_range(len(kinds)):
        if kind == each:
            _pool(
                table, asked, start, end, out + at, scratch + at,
                kinds[each][0], kinds[each][1], kinds[each][2],
            )  # fmt: skip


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
    """On tensor cores, in the tokens' type. float32 takes six products, to keep its precision."""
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
            sums = tl.dot(tl.trans(inputs), tl.trans(values), sums, input_precision=PRECISION)
        else:
            sums = tl.dot(values, inputs, sums, input_precision=PRECISION)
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
