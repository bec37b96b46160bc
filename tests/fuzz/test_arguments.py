"""Hostile arguments, straight into the native core, past every check that Python makes."""

from collections import Counter

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from embpack import kernels
from embpack.errors import InputError, OutOfRangeError
from embpack.formats import CODES, GRIDS, SCALE_DTYPES, TIER_BITS, AdaptiveFormat, Format
from embpack.formats.transform import Transform
from embpack.kernels import _core, cpu

EXTREMES = [-(2**63), -(2**31), -2, -1, 0, 1, 2**31 - 1, 2**32, 2**62, 2**63 - 1]
DTYPES = [torch.uint8, torch.int32, torch.int64, torch.float64, *SCALE_DTYPES.values()]


def noise(count):
    return torch.randint(256, (count,), dtype=torch.uint8)


def noisy_table(pick):
    """A format, and bytes of the right size that hold anything, at any alignment."""
    width, rows = pick.choice([1, 2, 7, 16, 33, 64, 130, 300]), pick.choice([0, 1, 2, 17, 40])
    common = {"width": width, "scale_dtype": pick.choice(list(SCALE_DTYPES.values()))}
    if pick.random() < 0.6:
        group_size = pick.choice(["row", "row", 1, 5, 8, 16, 32, 64])
        bits, grid = pick.choice(TIER_BITS[1:]), pick.choice(GRIDS)
        fmt = Format(bits=bits, group_size=group_size, grid=grid, **common)
        data = noise(rows * fmt.row_bytes)
    else:
        tiers = torch.randint(len(TIER_BITS), (rows,))
        lean, transform = pick.random() < 0.5, Transform(*torch.randn(3, width)).lean()
        if lean and pick.random() < 0.5:
            common["has_mean"], transform = False, transform._replace(mean=torch.zeros(width))
        common |= {"codes": pick.choice(CODES), "lean": lean}
        fmt = AdaptiveFormat(tier_rows=tuple(tiers.bincount(minlength=8).tolist()), **common)
        packed = {b: noise(n * fmt.tier_format(b).row_bytes) for b, n in fmt.tiers.items() if b}
        data = fmt.assemble(transform, tiers, packed)
        for _ in range(pick.choice([0, 0, 1, 20])):
            data[pick.randrange(fmt.sections["map"].stop)] = pick.randrange(256)
    shift = pick.randrange(4)
    return fmt, rows, torch.cat([noise(shift), data])[shift:]


def lent(pick, tensor):
    """The tensor, or now and then one of another size, type, stride or content."""
    harm = pick.randrange(40)
    if tensor is None:
        return None
    if harm == 0:
        tensor = tensor[:-1].clone()
    elif harm == 1:
        tensor = torch.cat([tensor, tensor])
    elif harm == 2:
        tensor = tensor.to(pick.choice(DTYPES))
    elif harm == 3:
        tensor = tensor[:1].clone().expand(len(tensor))
    elif harm < 10 and tensor.dtype == torch.int64 and len(tensor):
        tensor = tensor.clone()
        tensor[pick.randrange(len(tensor))] = pick.choice([*EXTREMES, len(tensor) + 1, 40])
    return to_dlpack(tensor)


def calls(pick):
    fmt, rows, data = noisy_table(pick)
    native, width, threads = cpu._native(fmt.spec), fmt.width, pick.choice([-1, 0, 1, 2])
    count, bags, tokens = (
        pick.choice([0, 1, 9, 150]),
        pick.randrange(5),
        pick.choice([*range(10), 130]),
    )
    ids = torch.randint(max(rows, 1), (count,), dtype=pick.choice(DTYPES[1:3]))
    row_map = pick.choice([None, torch.randint(-1, rows, (rows,))])
    offsets = torch.randint(count + 1, (2 * bags + 1,)).sort().values
    offsets[0], offsets[-1] = 0, count
    modes = [pick.choice(list(_core.Mode)) for _ in range(2)]

    def lend(*tensors):
        return [lent(pick, tensor) for tensor in tensors]

    def out(size):
        return torch.empty(size, dtype=pick.choice(list(SCALE_DTYPES.values())))

    def floats(size, optional=False):
        return (
            None if optional and pick.random() < 0.5 else noise(4 * size + 4).view(torch.float)[1:]
        )

    yield _core.lookup, (native, *lend(data, ids, row_map, out(count * width)), threads)
    yield _core.read_only, (native, *lend(data, pick.choice([ids, None])), threads)
    tables, narrow = pick.choice([1, 1, 1, 3, 0, 9]), pick.random() < 0.5
    products = [_core.Product(native, narrow, pick.choice([-1, 0, 1, 64]))] * tables
    inputs = lend(floats(tokens * width), floats(rows, True), out(tables * tokens * rows))
    yield _core.linear, (products, tuple(lend(*[data] * tables)), *inputs, threads)
    found = torch.empty(tokens * max(threads, 1) * pick.choice([1, 3, 200]))
    mask = pick.choice([None, noise(rows), noise(tokens * rows)])
    table, x, *rest = lend(data, floats(tokens * width), floats(rows), mask, found, found.long())
    claimed, metric = pick.choice([rows] * 9 + [rows + 1]), pick.choice(list(_core.Metric))
    copy = noise(_core.interleave(native, to_dlpack(data), None))
    yield _core.interleave, (native, *lend(data, copy))
    copy = lent(pick, pick.choice([None, copy]))
    yield _core.scan, (native, table, claimed, x, metric, *rest, copy, narrow, threads)
    tiers = getattr(fmt, "tiers", {}) if getattr(fmt, "codes", "") == "trellis" else {}
    added = sum(n * (width - fmt.tier_format(bits).code_bytes) for bits, n in tiers.items() if bits)
    yield _core.unpack, (native, *lend(data, noise(data.numel() + added)), threads)
    head, group, places = pick.choice([16, 48, 48, 7]), pick.randrange(1, 4), count + 1
    queries, cache = floats(2 * group * head), floats(2 * places * head)
    inputs = lend(queries, cache, cache, noise(pick.randrange(4) * places), out(len(queries)))
    sizes = [pick.choice(EXTREMES) if pick.random() < 0.1 else n for n in (group, places, head)]
    yield _core.attend, (*inputs, *sizes, 0.1, threads)
    inputs = lend(ids, offsets, floats(count, True))
    options = pick.choice([-1, -1, *EXTREMES]), pick.random() < 0.9
    last = lend(row_map, out(2 * bags * width))
    yield (
        _core.bags,
        ([native] * 2, tuple(lend(data, data)), modes, *inputs, *options, *last, threads),
    )
    yield _core.peaks, (*lend(floats(rows * width), torch.empty(rows)), threads)
    inputs = lend(
        floats(rows * width), noise(rows * width), floats(width**2, True), floats(width, True)
    )
    bits, trellis = pick.randrange(10), pick.random() < 0.5
    vector, tried = pick.choice((0, 0, 0, 4, 8, -1)), rows * pick.choice((0, 1, 3))
    levels = floats({4: 8, 8: 3}.get(vector, 1 << bits)) if vector or pick.random() < 0.4 else None
    candidates = (floats(tried), floats(tried), noise(rows)) if tried else (None,) * 3
    codebook = noise(8 * pick.choice((1, 200, 1025))) if vector else None
    inputs = (*inputs, *lend(levels, *candidates, codebook), vector, pick.random() < 0.5)
    yield _core.round_with_feedback, (bits, width, trellis, *inputs, threads)
    search, signed = pick.random() < 0.5, pick.random() < 0.5
    yield (
        _core.encode,
        (native, *lend(floats(rows * width), data, torch.empty(rows)), search, signed, threads),
    )


@pytest.mark.parametrize("path", kernels.available_instruction_sets()[:-1])
def test_every_call_is_served_or_refused(trials, path):
    outcomes = Counter()
    with kernels.use_instruction_set(path):
        for function, arguments in (call for pick in trials * 5 for call in calls(pick)):
            try:
                function(*arguments)
                outcomes[function.__name__, "served"] += 1
            except (InputError, OutOfRangeError):
                outcomes[function.__name__, "refused"] += 1
    assert len(outcomes) == 22, outcomes


@pytest.mark.parametrize("value", [-(2**31), -1, 0, 2**31 - 1])
def test_absurd_formats_are_refused(value):
    grid, half = _core.Grid.offset, _core.ScaleType.float16
    for bits, group, width in (value, 8, 8), (4, value, 8), (4, 1, value):
        with pytest.raises(ValueError, match="unsupported"):
            _core.Format.packed(bits, group, grid, half, width)
    with pytest.raises(ValueError, match="unsupported"):
        _core.Format.adaptive(8, [value << 31 or 2**37] * 8, half, False, False, True)
