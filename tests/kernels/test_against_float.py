"""Each path against PyTorch's float operators on the decoded table."""

import pytest
import torch
import torch.nn.functional as F

import embpack
from embpack import kernels
from embpack.kernels import compiler  # noqa: F401 - it defines the operators
from embpack.tables import AdaptiveTable

MANY_LINEARS = torch.ops.embpack.many_linears
pytestmark = pytest.mark.usefixtures("instruction_set")


def random_bags(rows, sizes=(3, 0, 1, 70, 5, 0)):
    offsets = torch.tensor([0, *sizes]).cumsum(0)
    return torch.randint(rows, (int(offsets[-1]),)), offsets[:-1]


def reach(table, values, x):
    """An error is measured against what the products could reach, not against their sum."""
    lengths = values.norm(dim=1)
    if isinstance(table, AdaptiveTable):  # the codes hold a row less the mean, which can cancel it
        lengths = lengths.maximum((values - table.transform.mean).norm(dim=1))
    return x.norm(dim=1, keepdim=True) * lengths + 0.01


def test_lookup(assorted_tables, assert_near):
    for table, values in assorted_tables:
        ids = torch.cat([torch.randint(table.rows, (5,)), torch.tensor([table.rows - 1])]).view(
            2, 3
        )
        assert_near(table.lookup(ids), F.embedding(ids, values), 2e-6, table)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bag(assorted_tables, assert_near, mode):
    for index, (table, values) in enumerate(assorted_tables):
        ids, offsets = random_bags(table.rows)
        options = {"mode": mode, "padding_idx": 0 if index % 3 == 0 else None}
        if mode == "sum" and index % 2:
            options["per_sample_weights"] = torch.randn(len(ids))
        expected = F.embedding_bag(ids, values, offsets, **options)
        assert_near(table.bag(ids, offsets, **options), expected, 2e-5, table)


@pytest.mark.parametrize("tokens", [1, 3, 5, 18, 130])
def test_linear(assorted_tables, assert_near, tokens):
    for index, (table, values) in enumerate(assorted_tables):
        x, bias = torch.randn(tokens, table.width), torch.randn(table.rows) if index % 2 else None
        error = (table.linear(x, bias) - F.linear(x, values, bias)).abs() / reach(table, values, x)
        assert error.max() < 1e-4, table


def test_a_trellis_path_runs_through_a_long_row(make_adaptive):
    """Sums are flushed every few thousand columns, and a path must not start anew there."""
    table, x = make_adaptive(40, 9000, codes="trellis"), torch.randn(1, 9000)
    values = table.dequantize()
    assert ((table.linear(x) - F.linear(x, values)).abs() / reach(table, values, x)).max() < 1e-5


@pytest.mark.parametrize("tokens", [2, 6, 65])
def test_linear_with_8_bit_activations(assorted_tables, tokens):
    for table, values in assorted_tables:
        x = torch.randn(tokens, table.width)
        with kernels.use_activations(8):
            error = (table.linear(x) - F.linear(x, values)).abs() / reach(table, values, x)
        assert error.max() < 0.02 / max(table.width / 16, 1) ** 0.5, table


@pytest.mark.parametrize("tokens", [1, 9])
def test_8_bit_activations_have_a_scale_for_each_group(make_packed, tokens):
    table = make_packed(64, bits=4, group_size=32, width=768)
    x = torch.randn(tokens, 768)
    x[:, 32:64] = torch.eye(32)[7] * 460
    small = F.linear(x.clamp(max=5), table.dequantize()).norm()
    with kernels.use_activations(8):
        assert (table.linear(x) - F.linear(x, table.dequantize())).norm() < 0.03 * small


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_best_rows_of_a_head_are_exact_with_8_bit_activations(
    make_packed, make_adaptive, assert_near, tokens
):
    for table in make_packed(8203, bits=4, group_size=8, width=20), make_adaptive(8203, 20, 5):
        x, bias = torch.randn(tokens, 20), torch.randn(table.rows)
        bias[-1] = 1000
        best = F.linear(x, table.dequantize(), bias).topk(48)  # near the 64th the order may differ
        with kernels.use_activations(8):
            found = table.linear(x, bias).gather(1, best.indices)
        assert_near(found[:, 1:], best.values[:, 1:], 1e-4)
        torch.testing.assert_close(found[:, 0], best.values[:, 0], rtol=1e-6, atol=1e-3)


def test_exact_linear_has_only_float_rounding(make_packed, assert_near):
    table, x = make_packed(40, bits=4, group_size=32, width=576), torch.randn(2, 576)
    with kernels.exact_activations():
        assert_near(table.linear(x), F.linear(x, table.dequantize()), 1e-6)


@pytest.mark.parametrize("tokens", [1, 9])
def test_linear_with_outlier_channels_keeps_the_small_ones(make_packed, tokens):
    table = make_packed(64, bits=8, group_size="row", width=768)
    x = torch.randn(tokens, 768)
    small = F.linear(x, table.dequantize()).norm()
    x[:, 7] = 460
    assert (table.linear(x) - F.linear(x, table.dequantize())).norm() < 0.01 * small


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("group_size", ["row", 4096])
def test_long_rows_of_the_largest_codes_do_not_overflow(
    make_packed, assert_near, tokens, group_size
):
    for bits in 2, 3, 4, 8:
        table = make_packed(3, bits=bits, group_size=group_size, grid="offset", width=9000)
        table.data[:, : 1125 * bits] = 255
        x = torch.ones(tokens, 9000)
        for activations in 8, 16:
            with kernels.use_activations(activations):
                assert_near(table.linear(x), F.linear(x, table.dequantize()), 1e-4)


@pytest.mark.parametrize("tokens", [3, 9, 128])
@pytest.mark.parametrize(("activations", "tolerance"), [(16, 2e-4), (8, 2e-2)])
def test_a_token_that_is_zero_or_not_finite_affects_only_itself(
    table, assert_near, tokens, activations, tolerance
):
    x = torch.randn(tokens, table.width)
    x[0, 3], x[1] = torch.nan, 0
    with kernels.use_activations(activations):
        out, stored = table.linear(x), table.dequantize().any(1)
    assert out[0, stored].isnan().all()
    assert not out[1].any()
    assert_near(out[2:], F.linear(x[2:], table.dequantize()), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_are_the_float32_result_rounded(assorted_tables, dtype):
    for table, _ in assorted_tables[::6]:
        ids, offsets = random_bags(table.rows)
        assert torch.equal(table.lookup(ids, dtype=dtype), table.lookup(ids).to(dtype))
        assert torch.equal(table.to(dtype).bag(ids, offsets), table.bag(ids, offsets).to(dtype))
        for tokens in (1, 6, 128):
            x = torch.randn(tokens, table.width).to(dtype)
            assert torch.equal(table.linear(x), table.linear(x.float()).to(dtype))


@pytest.mark.usefixtures("two_threads")
def test_work_split_over_threads(make_packed, make_adaptive, assert_near):
    for table in make_packed(20_000, bits=4, group_size=32, width=64), make_adaptive(20_000, 40):
        values = table.dequantize()
        ids, offsets = random_bags(table.rows, [20] * 500)
        assert_near(table.lookup(ids), F.embedding(ids, values))
        assert_near(table.bag(ids, offsets), F.embedding_bag(ids, values, offsets))
        for tokens in (2, 7, 150):
            x = torch.randn(tokens, table.width)
            assert_near(table.linear(x), F.linear(x, values), 1e-4)


def test_results_that_outgrow_the_caches(make_packed, assert_near):
    table, x = make_packed(1 << 14, bits=4, group_size=8, width=8), torch.randn(515, 8)
    assert_near(table.linear(x)[::2, ::7], F.linear(x[::2], table.dequantize()[::7]), 1e-4)


def test_a_long_bag_keeps_its_precision(make_packed, assert_near):
    table = make_packed(1000, bits=4, group_size="row", grid="centered", width=64)
    ids = torch.randint(1000, (1, 50_000))
    expected = F.embedding_bag(ids, table.dequantize().double(), mode="sum").float()
    assert_near(table.bag(ids, mode="sum"), expected, 2e-5)


def test_many_bags_equal_their_features_side_by_side(assorted_tables, assert_near):
    features = assorted_tables[::17] + assorted_tables[:1]
    modes = [("sum", "mean", "max")[index % 3] for index in range(len(features))]
    bags = [random_bags(table.rows) for table, _ in features]
    weights = [torch.randn(len(ids)) for ids, _ in bags]
    expected = [
        F.embedding_bag(i, values, o, mode=m, per_sample_weights=w if m == "sum" else None)
        for (_, values), (i, o), m, w in zip(features, bags, modes, weights, strict=True)
    ]
    ids, each = torch.cat([ids for ids, _ in bags]), len(bags[0][0])
    starts = [offsets + index * each for index, (_, offsets) in enumerate(bags)]
    actual = kernels.many_bags(
        [table.data for table, _ in features],
        [table.spec for table, _ in features],
        modes,
        ids,
        torch.cat([*starts, torch.tensor([len(ids)])]),
        torch.cat(weights),
        torch.float32,
    )
    assert_near(actual, torch.cat(expected, dim=1))


@pytest.mark.parametrize("tokens", [1, 3, 9])
def test_tables_that_share_an_input_give_what_each_does_alone(make_packed, make_adaptive, tokens):
    layout = {"bits": 4, "group_size": 32, "width": 96}
    tables = [make_packed(37, **layout), make_packed(5, **layout), make_adaptive(70, 96)]
    tables += [make_packed(3000, bits=2, group_size="row", width=96), make_packed(1, **layout)]
    x, specs = torch.randn(tokens, 96), " ".join(table.spec for table in tables)
    for activations in 8, 16, "exact":
        with kernels.use_activations(activations):
            found = MANY_LINEARS(x, [table.data for table in tables], specs, "", False)
            assert torch.equal(found, torch.cat([table.linear(x).flatten() for table in tables]))


@pytest.mark.parametrize("tokens", [1, 4])
def test_unpacked_trellis_codes_are_the_same_table(assorted_tables, tokens):
    tables = [each for each in assorted_tables if getattr(each[0].format, "codes", "") == "trellis"]
    assert tables
    for table, values in tables:
        x = torch.randn(tokens, table.width)
        found = MANY_LINEARS(x, [table.data], table.spec, "", True).view(tokens, -1)
        assert ((found - F.linear(x, values)).abs() / reach(table, values, x)).max() < 1e-4, table


def test_an_unpacked_copy_follows_its_table():
    table, x = embpack.quantize(torch.randn(200, 64), codes="trellis"), torch.randn(1, 64)
    MANY_LINEARS(x, [table.data], table.spec, "", True)
    embpack.update(table, torch.tensor([3]), torch.ones(1, 64))
    found = MANY_LINEARS(x, [table.data], table.spec, "", True)
    torch.testing.assert_close(found, table.linear(x)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("places", "width", "masks"), [(1, 16, 1), (37, 80, 3), (300, 64, 1)])
def test_one_token_attends_as_in_torch(dtype, places, width, masks):
    queries = torch.randn(3, 6, 1, width).to(dtype)
    keys, values = torch.randn(2, 3, 2, places, width).to(dtype)
    mask = (torch.rand(masks, 1, 1, places) < 0.7) & (torch.arange(places) <= places * 0.8)
    mask[0, ..., 0], mask[2:] = True, False  # a query with nothing to attend to gets zeros
    floats = queries.float(), keys.float(), values.float()
    expected = F.scaled_dot_product_attention(*floats, mask, scale=0.3, enable_gqa=True)
    found = torch.ops.embpack.attend(queries, keys, values, mask, 0.3)
    torch.testing.assert_close(found, expected.to(dtype))
