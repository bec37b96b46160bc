"""Ids, offsets and sizes that have broken other libraries, on every path."""

import mmap

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from embpack import kernels
from embpack.formats import Format
from embpack.tables import PackedTable

pytestmark = pytest.mark.usefixtures("instruction_set")

MODES = ["sum", "mean", "max"]
NO_IDS = torch.zeros(0, dtype=torch.long)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("bad", [-1, 10, "min", "max"])
def test_an_id_out_of_range_is_named_with_the_row_count(table, bad, dtype):
    bad = getattr(torch.iinfo(dtype), bad) if isinstance(bad, str) else bad
    ids = tensor([[0, bad, 1]], dtype=dtype)
    for call in table.lookup, table.bag, lambda ids: table.bag(ids, mode="max", padding_idx=2):
        with pytest.raises(IndexError, match=f"id {bad} is out of range .* 10 rows"):
            call(ids)


def test_strided_and_mixed_index_types(table):
    ids = torch.randint(10, (6, 8))
    assert torch.equal(table.lookup(ids.T), table.lookup(ids.T.contiguous()))
    assert torch.equal(table.bag(ids[:, ::2]), table.bag(ids[:, ::2].contiguous()))
    flat, offsets = ids[:, 0], tensor([0, 9, 2, 9, 5])[::2]
    expected = table.bag(flat.contiguous(), offsets.contiguous())
    assert torch.equal(table.bag(flat.int(), offsets), expected)
    assert torch.equal(table.bag(flat, offsets.int()), expected)


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_pool(table, mode):
    width = table.width
    assert table.lookup(NO_IDS.view(2, 0)).shape == (2, 0, width)
    assert table.linear(torch.zeros(0, width)).shape == (0, 10)
    assert table.bag(NO_IDS, NO_IDS, mode=mode).shape == (0, width)
    assert table.bag(tensor([1]), NO_IDS, mode=mode).shape == (0, width)
    assert torch.equal(table.bag(NO_IDS, tensor([0, 0]), mode=mode), torch.zeros(2, width))
    assert not table.bag(tensor([1, 2]), tensor([0, 1, 1]), mode=mode)[1].any()
    assert not table.bag(tensor([[3, 3]]), mode=mode, padding_idx=3).any()


@pytest.mark.parametrize(
    ("offsets", "include_last", "message"),
    [
        ([0, 3, 2], False, r"offsets\[2\] is 2, but offsets must not decrease"),
        ([0, -1], False, r"offsets\[1\] is -1"),
        ([1, 2], False, r"offsets\[0\] is 1, but the first offset must be 0"),
        ([0, 6], False, r"offsets\[1\] is 6, but there are only 5 ids"),
        ([0, 3], True, "the last offset must be the number of ids, 5"),
        ([0], True, "the last offset must be the number of ids, 5"),
    ],
)
def test_bad_offsets_are_named(table, offsets, include_last, message):
    with pytest.raises(ValueError, match=message):
        table.bag(torch.arange(5), tensor(offsets), include_last_offset=include_last)


@pytest.mark.parametrize("include_last", [False, True])
def test_two_dimensional_ids_are_one_bag_a_row(table, assert_near, include_last):
    ids, weights = torch.randint(10, (2, 4)), torch.rand(2, 4)
    options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": include_last}
    expected = F.embedding_bag(ids, table.dequantize(), mode="sum", per_sample_weights=weights)
    assert_near(table.bag(ids, **options), expected)


@pytest.mark.parametrize("padding_idx", [1, -9])
def test_padding_does_not_count_towards_the_default_mean(table, assert_near, padding_idx):
    rows = table.dequantize()
    assert_near(table.bag(tensor([[0, 1, 2]]), padding_idx=padding_idx)[0], (rows[0] + rows[2]) / 2)


@pytest.mark.parametrize("row_map", [[4, -1, 9, 0, -1, 4], [-1] * 6])
def test_a_pruned_row_reads_as_zeros(table, assert_near, row_map):
    row_map = tensor(row_map, dtype=torch.int32)
    rows = table.dequantize()[row_map.long()] * (row_map >= 0)[:, None]
    ids = tensor([[0, 1, 2], [1, 4, 1], [5, 3, 2]])
    assert_near(table.lookup(ids, row_map=row_map), rows[ids])
    for mode in MODES:
        expected = F.embedding_bag(ids, rows, mode=mode, padding_idx=5)
        assert_near(table.bag(ids, mode=mode, row_map=row_map, padding_idx=5), expected)


@pytest.mark.parametrize(
    ("ids", "message"), [([3], "id 3 .* 3 rows"), ([1], "entry 10 .* 10 rows"), ([2], "entry -2")]
)
def test_a_row_map_is_checked_on_both_sides(table, ids, message):
    for call in table.lookup, table.bag:
        with pytest.raises(IndexError, match=message):
            call(tensor([ids]), row_map=tensor([0, 10, -2]))


def test_wrong_calls_name_their_cause(table):
    ids, offsets = torch.arange(4), tensor([0, 2])
    cases = [
        (TypeError, "ids must be int64 or int32", lambda: table.lookup(ids.float())),
        (TypeError, "ids must be a tensor", lambda: table.lookup([1, 2])),
        (TypeError, "floating-point", lambda: table.lookup(ids, dtype=torch.int8)),
        (ValueError, "without offsets", lambda: table.bag(ids)),
        (ValueError, "2-D ids with offsets", lambda: table.bag(ids.view(2, 2), offsets)),
        (ValueError, "mode must be", lambda: table.bag(ids, offsets, mode="min")),
        (ValueError, "max_norm", lambda: table.bag(ids, offsets, max_norm=1.0)),
        (ValueError, "padding_idx 10", lambda: table.bag(ids, offsets, padding_idx=10)),
        (ValueError, "sum", lambda: table.bag(ids, offsets, per_sample_weights=torch.ones(4))),
        (
            ValueError,
            "ids' shape",
            lambda: table.bag(ids, offsets, mode="sum", per_sample_weights=torch.ones(3)),
        ),
        (ValueError, "width", lambda: table.linear(torch.ones(2, table.width + 1))),
        (ValueError, "bias", lambda: table.linear(torch.ones(table.width), torch.ones(9))),
    ]
    for error, message, call in cases:
        with pytest.raises(error, match=message):
            call()


def test_bytes_that_disagree_with_the_format_are_refused(table):
    with pytest.raises(ValueError, match="uint8"):
        kernels.lookup(table.data[..., :-1], table.spec, tensor([0]), None, torch.float32)


def test_a_damaged_row_map_is_never_followed(make_adaptive):
    table = make_adaptive(10, 50)
    table.data[table.format.sections["map"]] = 255
    with pytest.raises(ValueError, match="row map"):
        table.check()
    for call in table.dequantize, lambda: table.linear(torch.ones(9, 50)):
        with pytest.raises((ValueError, IndexError)):
            call()


def test_the_last_row_of_a_table_past_two_gigabytes(tmp_path, make_packed, assert_near):
    fmt = Format(bits=4, group_size="row", grid="offset", scale_dtype=torch.float16, width=64)
    rows = 2**32 // fmt.row_bytes + 5
    last = make_packed(1, **vars(fmt))
    with (tmp_path / "sparse").open("w+b") as file:
        file.seek((rows - 1) * fmt.row_bytes)
        file.write(last.data.numpy().tobytes())
        file.flush()
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    table = PackedTable(data.view(rows, -1), fmt)
    for dtype in torch.int64, torch.int32:
        ids = tensor([rows - 1, rows - 2], dtype=dtype)
        assert torch.equal(table.lookup(ids)[:1], last.dequantize())
        assert_near(table.bag(ids[None], mode="sum"), last.dequantize())
