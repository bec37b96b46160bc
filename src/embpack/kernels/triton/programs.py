"""The Triton programs. Each reads one tier: all of a packed table, or one width of an adaptive one.

Codes are read as octets: eight of them fill `bits` whole bytes at every width.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from embpack.formats import adaptive

PLACE_BITS = tl.constexpr(adaptive.PLACE_BITS)
PLACE_MASK = tl.constexpr(adaptive.BLOCK_ROWS - 1)
TIERS = tl.constexpr(len(adaptive.TIER_BITS))


class Layout(NamedTuple):
    """A tier's format. Every field is a `tl.constexpr`."""

    bits: Any
    max_code: Any
    width: Any
    group: Any
    grid: Any
    zero: Any
    scale_type: Any
    scale_size: Any
    code_bytes: Any
    offsets_at: Any
    row_bytes: Any
    alignment: Any  # 1, 2 or 4 bytes: divides the address of every row and of its scales


class Index(NamedTuple):
    """What leads from an id to a row of one tier."""

    row_map: Any  # or None
    id_count: Any
    rows: Any
    entries: Any  # an adaptive table's map and its blocks' starts, or None
    starts: Any
    invalid: Any  # set to 1 on meeting an id that is out of range


@triton.jit
def _load_integer(
    address: tl.tensor, room: tl.tensor, size: tl.constexpr, alignment: tl.constexpr
) -> tl.tensor:
    """`size` little-endian bytes, or the `room` that is left, in the widest loads possible."""
    unit: tl.constexpr = 4 if (alignment | size) % 4 == 0 else 2 - (alignment | size) % 2
    piece_type: tl.constexpr = tl.uint32 if unit == 4 else tl.uint16 if unit == 2 else tl.uint8
    value = tl.zeros(address.shape, tl.uint64 if size > 4 else tl.uint32)
    for at in tl.static_range(0, size, unit):
        piece = tl.load((address + at).to(tl.pointer_type(piece_type)), at < room, 0)
        value |= piece.to(value.dtype) << 8 * at
    return value


@triton.jit
def _load_float(address: tl.tensor, room: tl.tensor, layout: tl.tuple) -> tl.tensor:
    bits = _load_integer(address, room, layout.scale_size, layout.alignment)
    if layout.scale_type == "float16":
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (bits << 32 - 8 * layout.scale_size).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _decode(
    data: tl.tensor, slots: tl.tensor, live: tl.tensor, octets: tl.tensor, layout: tl.tuple
) -> tl.tensor:
    """float32 [slots, octets, 8]; zeros where a slot is not live."""
    rows = data + slots.to(tl.int64)[:, None] * layout.row_bytes
    present = live[:, None] & (octets[None, :] * 8 < layout.width)
    room = tl.where(present, layout.code_bytes - octets[None, :] * layout.bits, 0)
    words = _load_integer(rows + octets[None, :] * layout.bits, room, layout.bits, layout.alignment)
    shifts = (tl.arange(0, 8) * layout.bits).to(words.dtype)
    codes = (words[:, :, None] >> shifts[None, None, :]).to(tl.uint32) & layout.max_code
    # Under the exponent of 2^23 a code is a float already, and GPUs convert slowly.
    floats = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0

    groups, whole = octets[None, :] * 8 // layout.group, tl.where(present, 4, 0)
    scales = _load_float(rows + layout.code_bytes + groups * layout.scale_size, whole, layout)
    if layout.grid == "zero_point":
        floats -= tl.load(rows + layout.offsets_at + groups, present, 0).to(tl.float32)[:, :, None]
    values = (floats - layout.zero) * scales[:, :, None]
    if layout.grid == "offset":
        offsets = _load_float(rows + layout.offsets_at + groups * layout.scale_size, whole, layout)
        values += offsets[:, :, None]
    return values


@triton.jit
def _tier_and_slot(
    entries: tl.tensor, starts: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> tl.tuple:
    entry = _load_integer(entries + 2 * rows, tl.where(live, 2, 0), 2, 1).to(tl.int64)
    tier = entry >> PLACE_BITS
    start = _load_integer(
        starts + 8 * ((rows >> PLACE_BITS) * TIERS + tier), tl.where(live, 8, 0), 8, 1
    )
    return tier, start.to(tl.int64) + (entry & PLACE_MASK)


@triton.jit
def _locate(
    ids: tl.tensor, asked: tl.tensor, index: tl.tuple, tier: tl.tensor, tier_rows: tl.tensor
) -> tl.tuple:
    """Each id's slot, and whether it has one in this tier. No bad value is followed."""
    slots = ids.to(tl.int64)
    live = asked & (slots >= 0) & (slots < index.id_count)
    bad = asked & ~live
    if index.row_map is not None:
        slots = tl.load(index.row_map + slots, live, -1).to(tl.int64)
        bad |= (slots < -1) | (slots >= index.rows)
        live &= (slots >= 0) & (slots < index.rows)
    if index.entries is not None:
        tiers, slots = _tier_and_slot(index.entries, index.starts, slots, live)
        live &= tiers == tier
        bad |= live & ((slots < 0) | (slots >= tier_rows))
    tl.store(index.invalid + tl.zeros_like(slots), 1, bad)
    return slots, live & ~bad


@triton.jit
def _columns(octets: tl.tensor) -> tl.tensor:
    return octets[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def lookup(
    data: tl.tensor,
    layout: tl.tuple,
    tier: tl.tensor,
    tier_rows: tl.tensor,
    index: tl.tuple,
    ids: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    stored: tl.tensor,
    block: tl.constexpr,
    block_octets: tl.constexpr,
) -> None:
    """Writes the rows that lie in this tier, and marks them in `stored`."""
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    octets = tl.program_id(1) * block_octets + tl.arange(0, block_octets)
    slots, live = _locate(tl.load(ids + at, at < count, 0), at < count, index, tier, tier_rows)
    columns = _columns(octets)[None, :, :]
    mask = live[:, None, None] & (columns < layout.width)
    values = _decode(data, slots, live, octets, layout)
    tl.store(out + at[:, None, None] * layout.width + columns, values, mask)
    tl.store(stored + at, 1.0, live)


@triton.jit
def pool(
    data: tl.tensor,
    layout: tl.tuple,
    tier: tl.tensor,
    tier_rows: tl.tensor,
    index: tl.tuple,
    ids: tl.tensor,
    count: tl.tensor,
    bounds: tl.tensor,
    weights: tl.tensor,
    padding: tl.tensor,
    out: tl.tensor,
    stored: tl.tensor,
    members: tl.tensor,
    block: tl.constexpr,
    block_octets: tl.constexpr,
) -> None:
    """Adds this tier's rows to one bag's sum and their weights to `stored`; counts `members`."""
    bag = tl.program_id(0).to(tl.int64)
    octets = tl.program_id(1) * block_octets + tl.arange(0, block_octets)
    start, end = tl.maximum(tl.load(bounds + bag), 0), tl.minimum(tl.load(bounds + bag + 1), count)
    sums = tl.zeros((block, block_octets, 8), tl.float32)
    weight_sums, counts = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    while start < end:
        at = start + tl.arange(0, block)
        chosen = tl.load(ids + at, at < end, 0)
        asked = (at < end) & ((chosen != padding) | (chosen < 0))
        slots, live = _locate(chosen, asked, index, tier, tier_rows)
        factors = live.to(tl.float32)
        if weights is not None:
            factors = tl.load(weights + at, live, 0).to(tl.float32)
        sums += _decode(data, slots, live, octets, layout) * factors[:, None, None]
        weight_sums += factors
        counts += asked.to(tl.float32)
        start += block
    columns = _columns(octets)
    results, mask = out + bag * layout.width + columns, columns < layout.width
    tl.store(results, tl.load(results, mask, 0) + tl.sum(sums, 0), mask)
    if tl.program_id(1) == 0:
        tl.store(stored + bag, tl.load(stored + bag) + tl.sum(weight_sums))
        tl.store(members + bag, tl.sum(counts))


@triton.jit
def multiply(
    data: tl.tensor,
    layout: tl.tuple,
    rows: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    block: tl.constexpr,
    block_octets: tl.constexpr,
) -> None:
    """One token times a block of rows. Neighbouring programs share the rows, through the cache."""
    token = (tl.program_id(0) % tokens).to(tl.int64)
    slots = (tl.program_id(0) // tokens).to(tl.int64) * block + tl.arange(0, block)
    sums = tl.zeros((block, block_octets), tl.float32)
    for first in range(0, (layout.width + 7) // 8, block_octets):
        octets = first + tl.arange(0, block_octets)
        columns = _columns(octets)
        inputs = tl.load(x + token * layout.width + columns, columns < layout.width, 0)
        values = _decode(data, slots, slots < rows, octets, layout)
        sums += tl.sum(values * inputs.to(tl.float32)[None, :, :], 2)
    tl.store(out + token * out_stride + slots, tl.sum(sums, 1), slots < rows)


@triton.jit
def put_in_order(
    by_slot: tl.tensor,
    tier_starts: tl.tuple,
    entries: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    block: tl.constexpr,
) -> None:
    """From one token's results tier after tier, to its results row after row, with the mean's."""
    token = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tiers, slots = _tier_and_slot(entries, starts, at, at < rows)
    for tier in tl.static_range(1, TIERS):
        slots += tl.where(tiers == tier, tier_starts[tier], 0)
    live = (tiers > 0) & (slots >= 0) & (slots < rows)
    results = tl.load(by_slot + token * rows + slots, live, 0) + tl.load(shifts + token)
    tl.store(out + token * rows + at, tl.where(live, results, 0.0), at < rows)


@triton.jit
def hadamard(
    values: tl.tensor, width: tl.tensor, start: tl.tensor, stages: tl.constexpr, norm: tl.tensor
) -> None:
    """The Walsh-Hadamard transform of `2 ** stages` columns of one row, in place."""
    size: tl.constexpr = 1 << stages
    window = values + tl.program_id(0).to(tl.int64) * width + start + tl.arange(0, size)
    row = tl.load(window)
    for _ in tl.static_range(stages):
        even, odd = tl.split(tl.reshape(row, (size // 2, 2)))
        row = tl.reshape(tl.trans(tl.join(even + odd, even - odd)), (size,))
    tl.store(window, row * norm)
