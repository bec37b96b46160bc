import random

import pytest
import torch

from embpack.formats import GRIDS, SCALE_DTYPES, TIER_BITS, AdaptiveFormat, Format, Transform
from embpack.formats.packing import Parts, pack_rows
from embpack.tables import AdaptiveTable, PackedTable

WIDTHS = [1, 3, 8, 16, 32, 50, 64, 96, 128, 172, 256, 576, 1100]
VERSION_2 = [
    {"codes": "trellis", "lean": True, "has_mean": False},
    {"codes": "trellis", "lean": True},
    {"codes": "trellis"},
    {"lean": True, "has_mean": False},
]


def random_rows(rows, fmt):
    """Bytes made without a quantizer, so that every code and both signs of scale occur."""
    shape = (rows, fmt.groups)
    parts = Parts(
        torch.randint(fmt.max_code + 1, (rows, fmt.width), dtype=torch.uint8),
        torch.randn(shape) / fmt.max_code,
        torch.randn(shape) if fmt.grid == "offset" else None,
        torch.randint(fmt.max_code + 1, shape) if fmt.grid == "zero_point" else None,
    )
    return pack_rows(parts, fmt)


def random_packed(pick, rows, **fixed):
    fields = {
        "bits": pick.choice([1, 2, 2, 3, 4, 4, 4, 5, 6, 8, 8]),
        "group_size": pick.choice(["row", "row", "row", 7, 8, 16, 32, 32, 48, 64, 512]),
        "grid": pick.choice(GRIDS),
        "scale_dtype": pick.choice(list(SCALE_DTYPES.values())),
        "width": pick.choice(WIDTHS),
    }
    fmt = Format(**fields | fixed)
    return PackedTable(random_rows(rows, fmt), fmt)


def random_adaptive(pick, rows, width=None, **fields):
    width = width or pick.choice(WIDTHS)
    scale_dtype = pick.choice(list(SCALE_DTYPES.values()))
    row_bits = torch.tensor(pick.choices(pick.sample(TIER_BITS, pick.randint(1, 8)), k=rows))
    transform = Transform(torch.randn(width), torch.randn(width), torch.randn(width).sign())
    fmt = AdaptiveFormat(width=width, tier_rows=(0,) * 8, scale_dtype=scale_dtype, **fields)
    if fmt.lean:
        transform = transform.lean()._replace(mean=transform.mean * fmt.has_mean)
    packed = {
        bits: random_rows(int((row_bits == bits).sum()), fmt.tier_format(bits))
        for bits in TIER_BITS[1:]
    }
    return AdaptiveTable.from_tiers(fmt, transform, row_bits, packed)


@pytest.fixture
def make_packed():
    return lambda rows, **fixed: random_packed(random.Random(0), rows, **fixed)


@pytest.fixture
def make_adaptive():
    return lambda rows, width, seed=0, **fields: random_adaptive(
        random.Random(seed), rows, width, **fields
    )


@pytest.fixture(scope="session")
def assorted_tables():
    """Tables of every kind, each with its float values as the reference decodes them."""
    from embpack.kernels import reference

    pick = random.Random(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tables = [random_packed(pick, pick.choice([1, 5, 37, 70])) for _ in range(150)]
        tables += [random_adaptive(pick, pick.choice([1, 5, 37, 70])) for _ in range(40)]
        tables += [
            random_adaptive(pick, pick.choice([1, 5, 37, 70]), **fields) for fields in VERSION_2 * 7
        ]
    return [
        (t, reference.lookup(t.data, t.spec, torch.arange(t.rows), None, torch.float32))
        for t in tables
    ]


@pytest.fixture(params=["packed", "adaptive"])
def table(request, make_packed, make_adaptive):
    if request.param == "adaptive":
        return make_adaptive(10, 50)
    return make_packed(10, bits=4, group_size="row", scale_dtype=torch.float16, width=64)


@pytest.fixture
def two_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)


@pytest.fixture
def assert_near():
    """Every entry within `tolerance` of the expected result's largest."""

    def check(actual, expected, tolerance=1e-5, about=""):
        largest = float(expected.abs().max()) if expected.numel() else 0.0
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance * largest, msg=lambda m: f"{about}\n{m}"
        )

    return check
