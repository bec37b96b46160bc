"""The ARM paths, cross-compiled and run under qemu, against PyTorch's float operators."""

import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from embpack.formats import GRIDS, TIER_BITS, Format
from embpack.formats.packing import as_bytes
from embpack.kernels.arguments import MODES
from embpack.kernels.backends import round_with_feedback
from embpack.kernels.rounding import Ldl, Levels
from embpack.quantizers.rtn import encode_rows

TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64", "cmake", "make")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")

ROOT = Path(__file__).parents[2]
# In the order of the enums in csrc/table.h and tests/native/driver.cpp.
TYPES = [None, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]
LOOKUP, BAG, LINEAR, ENCODE, ROUND_WITH_FEEDBACK = range(5)


@pytest.fixture(scope="module")
def driver():
    subprocess.run(["make", "--jobs=2", "arm"], cwd=ROOT, check=True)
    return ROOT / "build" / "aarch64" / "driver"


def encoded(value):
    if isinstance(value, int):
        return struct.pack("<q", value)
    if value is None:
        return struct.pack("<qq", 0, 0)
    header = struct.pack("<qq", TYPES.index(value.dtype), value.numel())
    return header + as_bytes(value.flatten()).numpy().tobytes()


def described(fmt):
    common = fmt.width, TYPES.index(fmt.scale_dtype)
    if isinstance(fmt, Format):
        return 0, *common, fmt.bits, fmt.group_width, GRIDS.index(fmt.grid)
    return 1, *common, *fmt.tier_rows, fmt.codes == "trellis", fmt.lean, fmt.has_mean


def calls_on(table, values, index):
    """Each call's operation, arguments, expected result and tolerance."""
    ids, offsets = torch.randint(table.rows, (75,)), torch.tensor([0, 3, 3, 4])
    dtype, tolerance = [(torch.float32, 2e-6), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)][
        index % 3
    ]
    yield LOOKUP, (table.data, ids[:5].int()), values[ids[:5]].to(dtype), tolerance
    for mode in MODES:
        weights = torch.randn(75) if mode == "sum" else None
        pooled = F.embedding_bag(ids, values, offsets, mode=mode, per_sample_weights=weights)
        yield BAG, (table.data, MODES.index(mode), ids, offsets, weights, -1), pooled, 2e-5
    packed = isinstance(table.format, Format)
    if not packed or table.format.groups == 1 or table.format.group_width % 8 == 0:
        for tokens in 2, 7:
            x, bias = torch.randn(tokens, table.width), torch.randn(table.rows)
            expected = F.linear(x, values, bias)
            yield LINEAR, (table.data, x, bias, False, 0), expected, 3e-4
            # With 8 bits; and with every row rescored, which leaves no trace of them.
            steps = x.abs().max() / 127 * values.norm(dim=1).max()  # a few results may all cancel
            tolerance = max(5e-2, float(2 * steps / expected.abs().max()))
            yield LINEAR, (table.data, x, bias, True, 0), expected, tolerance
            yield LINEAR, (table.data, x, bias, True, 70), expected, 3e-4
    if packed:
        weight, search = torch.randn(5, table.width), index % 2
        yield (
            ENCODE,
            (weight, torch.zeros(5), search),
            encode_rows(weight, table.format, search=bool(search)),
            0,
        )
    else:
        tier = 1 + index % 7
        fmt = table.format.tier_format(TIER_BITS[tier])
        trellis = table.format.codes == "trellis" and fmt.bits < 8
        rows, costs = torch.randn(5, table.width) * 30, torch.rand(table.width)
        lower = torch.randn(table.width, table.width) / table.width
        codes = round_with_feedback(
            rows, Levels(fmt.bits, trellis=trellis), Ldl(lower, costs)
        ).codes
        yield ROUND_WITH_FEEDBACK, (tier, rows, lower, costs), codes, 0


@pytest.mark.parametrize("path", ["neondot", "neon", "portable"])
def test_every_kernel(driver, assorted_tables, assert_near, path):
    calls = [
        (table, *call)
        for index, (table, values) in enumerate(assorted_tables)
        for call in calls_on(table, values, index)
    ]
    request = b"".join(
        encoded(value)
        for table, operation, arguments, expected, _ in calls
        for value in (operation, *described(table.format), torch.zeros_like(expected), *arguments)
    )
    reply = subprocess.check_output(["qemu-aarch64", "-cpu", "max", driver, path], input=request)
    outputs = torch.frombuffer(bytearray(reply), dtype=torch.uint8)
    outputs = outputs.split([expected.nbytes for *_, expected, _ in calls])
    for (table, operation, _, expected, tolerance), output in zip(calls, outputs, strict=True):
        actual = output.clone().view(expected.dtype).view(expected.shape)
        assert_near(actual, expected, tolerance, f"operation {operation} on {table}")


@pytest.mark.parametrize(("cpu", "best"), [("cortex-a53", "neon"), ("neoverse-n1", "neondot")])
def test_dot_products_are_used_only_where_present(driver, cpu, best):
    listed = subprocess.check_output(["qemu-aarch64", "-cpu", cpu, driver, "--list"], text=True)
    assert listed.split()[0] == best
