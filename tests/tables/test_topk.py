"""`table.topk` against `torch.topk` over the decoded table."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import embpack
from embpack import kernels
from embpack.kernels import cpu, search

METRICS = ["dot", "cosine", "l2"]
SETTINGS = [
    {},
    {"bits": 2, "group_size": "row"},
    {"bits": 5, "group_size": 7},
    {"budget": 3.5},
    {"budget": 3.5, "codes": "trellis"},
]


def all_scores(table, x, metric):
    """In float64, and greater where better."""
    values, x = table.dequantize().double(), x.double()
    if metric == "l2":
        return -torch.cdist(x, values, compute_mode="donot_use_mm_for_euclid_dist")
    if metric == "cosine":
        values, x = F.normalize(values), F.normalize(x)
    return x @ values.T


def assert_best(table, x, k, metric="dot", allowed=None, mask=None):
    """The same scores as sorting gives, and ids that have them. Ties may go either way."""
    scores, ids = table.topk(x, k, metric=metric, allowed=allowed)
    every = all_scores(table, x, metric)
    tolerance = 2e-6 * float(every.abs().max())
    if mask is not None:
        every = every.masked_fill(~mask, -math.inf)
    expected = every.topk(k).values
    signed = -scores if metric == "l2" else scores
    torch.testing.assert_close(signed.double(), expected, rtol=0, atol=tolerance)
    found = every.gather(1, ids.clamp(min=0)).masked_fill(ids == -1, -math.inf)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert torch.equal(ids == -1, expected == -math.inf)
    assert all(len(row[row >= 0].unique()) == (row >= 0).sum() for row in ids)


@pytest.fixture(scope="module")
def tables():
    """Over two blocks of an adaptive table's map, with rows of unlike lengths."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(17_001, 40, generator=generator) + 0.3
    weight *= torch.rand(17_001, 1, generator=generator) + 0.5
    return [embpack.quantize(weight, **settings) for settings in SETTINGS]


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(search, "_QUERIES_AT_ONCE", 6)


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("precision", [None, 16, "exact"])
def test_agrees_with_sorting(tables, metric, precision):
    with kernels.use_activations(precision):
        for table in tables:
            assert_best(table, torch.randn(10, 40), 10, metric)


@pytest.mark.parametrize("width", [1, 50, 64, 130, 512, 2048, 2052])
@pytest.mark.parametrize(("bits", "interleave"), [(2, False), (2, True), (4, True)])
@pytest.mark.parametrize("grid", ["offset", "zero_point", "centered"])
def test_the_first_scan_by_lookups_is_near_the_true_scores(width, bits, interleave, grid):
    """A wrong one would hide behind the second, more precise scan."""
    for rows, queries in (31, 1), (70, 2), (97, 6):
        table = embpack.quantize(torch.randn(rows, width), bits=bits, group_size="row", grid=grid)
        x = torch.randn(queries, width)
        scores, ids = cpu.scan(table.data, table.spec, x, rows, 8, "dot", None, None, interleave)
        expected = (x @ table.dequantize().T).gather(1, ids.clamp(min=0))[ids >= 0]
        assert len(expected) == rows * queries
        assert (scores[ids >= 0] - expected).norm() < 0.1 * expected.norm()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("rows", "width", "bits"), [(33, 50, 2), (20_000, 64, 2), (9000, 96, 4)])
def test_an_interleaved_copy_finds_the_same_rows_and_follows_its_table(rows, width, bits):
    with torch.inference_mode():
        table = embpack.quantize(torch.randn(rows, width), bits=bits, group_size="row")
    for x in torch.randn(1, width), torch.randn(6, width):
        torch.testing.assert_close(table.topk(x, 3, interleave=True)[0], table.topk(x, 3)[0])
        embpack.update(table, [rows - len(x)], x[:1] * 9)
        assert table.topk(x[0], 1, interleave=True)[1] == rows - len(x)
    has_avx2 = kernels.instruction_set().startswith(("avx", "amx"))
    assert (cpu.interleaved.known(table.data, table.spec) is not None) == has_avx2


@pytest.mark.usefixtures("instruction_set", "short_runs")
def test_every_instruction_set(tables):
    for table in tables[1], tables[4]:
        assert_best(table, torch.randn(9, 40), 3)


@pytest.mark.usefixtures("short_runs")
def test_random_restrictions(tables):
    pick = random.Random(0)
    for _ in range(30):
        table, x = pick.choice(tables), torch.randn(pick.choice([1, 7]), 40)
        form, share = (
            pick.choice(["ids", "list", "mask", "masks"]),
            pick.choice([0, 3e-4, 0.02, 0.6]),
        )
        mask = torch.rand((len(x), table.rows) if form == "masks" else table.rows) < share
        ids = mask.nonzero()[:, 0].flip(0).repeat(2)
        allowed = {"ids": ids.int(), "list": ids.tolist()}.get(form, mask)
        assert_best(table, x, pick.choice([1, 10, 300]), pick.choice(METRICS), allowed, mask)


@pytest.mark.parametrize("metric", METRICS)
def test_pruned_rows_are_never_returned(metric):
    used = torch.arange(900) % 3 > 0
    table = embpack.quantize(torch.rand(900, 32), budget=6, importance=used.float(), prune=True)
    x = -torch.rand(2, 32)  # a row of zeros would beat all others
    assert_best(table, x, 700, metric, mask=used)
    assert table.topk(x[0], 2, metric=metric, allowed=[3, 4])[1].tolist() == [4, -1]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("trouble", ["outlier column", "far from the origin", "duplicates"])
def test_vectors_that_rounding_would_confuse(metric, trouble):
    weight, x = torch.randn(4000, 64), torch.randn(20, 64)
    if trouble == "outlier column":
        weight[:, 5], x[:, 5] = 0, 300
    elif trouble == "duplicates":
        weight = weight[:40].repeat(100, 1)
    else:
        weight, x = weight + 100, x + 100
    assert_best(
        embpack.quantize(weight, bits=8, grid="offset" if "far" in trouble else None), x, 10, metric
    )


def test_shapes_and_types(tables):
    table = tables[0].to(torch.bfloat16)
    for shape, k in [((40,), 3), ((2, 3, 40), 1), ((0, 40), 4), ((2, 40), 0)]:
        scores, ids = table.topk(torch.randn(shape).half().requires_grad_(), k)
        assert scores.shape == ids.shape == (*shape[:-1], k)
        assert (scores.dtype, ids.dtype) == (torch.float32, torch.int64)
    small = embpack.quantize(torch.randn(5, 40))
    with torch.autocast("cpu"):
        assert_best(small, torch.randn(2, 40), 5)


@pytest.mark.parametrize("made_under", [torch.no_grad, torch.inference_mode])
def test_updated_rows_are_found_by_their_new_lengths(made_under):
    with made_under():
        table = embpack.quantize(torch.randn(3000, 32) * 50)
    view, x = embpack.PackedTable(table.data[1000:], table.format), torch.randn(1, 32)
    for each in table, view:
        assert_best(each, x, 1, "cosine")
    embpack.update(table, [1007], x)
    assert [int(each.topk(x, 1, metric="cosine")[1]) for each in (table, view)] == [1007, 7]


def test_bytes_written_in_place_are_measured_again():
    table, x = embpack.quantize(torch.randn(3000, 32) * 50), torch.randn(1, 32)
    table.topk(x, 1, metric="l2")
    table.data[7] = embpack.quantize(x).data[0]
    assert table.topk(x, 1, metric="l2")[1] == 7


def test_a_mapped_table(tables, tmp_path):
    embpack.save({"packed": tables[0], "adaptive": tables[3]}, tmp_path / "tables.safetensors")
    for table in embpack.load(tmp_path / "tables.safetensors").values():
        assert_best(table, torch.randn(2, 40), 5, "l2")


def test_memory_does_not_grow_with_rows_and_queries():
    def largest_allocation(thousands, queries):
        table = embpack.quantize(torch.randn(1000 * thousands, 8), bits=8, group_size="row")
        with profile(profile_memory=True) as run:
            table.topk(torch.randn(queries, 8), 40)
        return max(event.self_cpu_memory_usage for event in run.events())

    assert largest_allocation(50, 130) == largest_allocation(20, 128) < 20_000 * 128 * 4


def test_one_node_when_compiled(tables):
    table, x = tables[3], torch.randn(3, 40)
    compiled = torch.compile(
        lambda x: table.topk(x * 2, 4, metric="l2"), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(x), table.topk(x * 2, 4, metric="l2"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 17_002}, ValueError, "17001 rows, got 17002"),
        ({"k": -1}, ValueError, "from 0"),
        ({"k": 2.0}, TypeError, "whole number"),
        ({"metric": "L2"}, ValueError, "dot, cosine, l2"),
        ({"x": [0.0] * 40}, TypeError, "must be a tensor"),
        ({"x": torch.ones(2, 39)}, ValueError, "width 40"),
        ({"x": torch.ones(40).long()}, TypeError, "float32"),
        ({"x": torch.tensor([[0.0] * 40, [math.nan] * 40])}, ValueError, "query 1 holds NaN"),
        ({"allowed": [17_001]}, IndexError, "allowed id 17001"),
        ({"allowed": torch.arange(-1, 9000)}, IndexError, "allowed id -1"),
        ({"allowed": torch.ones(17_001)}, TypeError, "bool or int64"),
        ({"allowed": torch.ones(9).bool()}, ValueError, r"shape \[17001\]"),
        ({"allowed": torch.ones(2, 2).long()}, ValueError, "1-D ids"),
        ({"allowed": {1, 2}}, TypeError, "got set"),
    ],
)
def test_bad_input_is_named(tables, change, error, message):
    with pytest.raises(error, match=message):
        tables[0].topk(**{"x": torch.ones(2, 40), "k": 3} | change)
