import random

import pytest
import torch
from torch.nn import functional as F

import embpack

SETTINGS = [
    {"bits": 4, "group_size": "row"},
    {"bits": 8, "group_size": "row"},
    {"bits": 2, "group_size": 16},
    {"bits": 3, "group_size": 32, "grid": "zero_point"},
    {"budget": 5.0},
]


@pytest.fixture(scope="module")
def tables():
    torch.manual_seed(0)
    shapes = [(50, 64), (7, 3), (200, 50), (31, 172), (900, 48)]
    return [embpack.quantize(torch.randn(s), **k) for s, k in zip(shapes, SETTINGS, strict=True)]


def jagged(tables, batch):
    lengths = torch.randint(5, (len(tables), batch))
    ids = [torch.randint(t.rows, (int(n.sum()),)) for t, n in zip(tables, lengths, strict=True)]
    return ids, lengths, F.pad(lengths.flatten().cumsum(0), (1, 0))


@pytest.mark.parametrize("seed", range(6))
def test_mixed_features_equal_torch_in_the_declared_order(tables, seed, instruction_set):
    choose = random.Random(seed)
    chosen = {f"feature {9 - index}": choose.choice(tables) for index in range(7)}
    modes = {name: choose.choice(["sum", "mean", "max"]) for name in sorted(chosen)}
    ids, lengths, offsets = jagged(list(chosen.values()), batch=seed * 3 + 1)
    weights = [torch.randn(len(own)) for own in ids]
    collection = embpack.TableCollection(chosen, mode=modes)

    pooled = collection.bag(
        torch.cat(ids), offsets, per_sample_weights=torch.cat(weights) if seed % 2 else None
    )

    expected = {
        name: F.embedding_bag(
            ids[f],
            table.dequantize(),
            lengths[f].cumsum(0) - lengths[f],
            mode=modes[name],
            per_sample_weights=weights[f] if seed % 2 and modes[name] == "sum" else None,
        )
        for f, (name, table) in enumerate(chosen.items())
    }
    torch.testing.assert_close(pooled, torch.cat(list(expected.values()), 1), atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(collection.split(pooled), expected, atol=2e-5, rtol=1e-5)


def test_an_empty_batch_and_the_result_type(tables):
    collection = embpack.TableCollection(
        {"a": tables[0], "b": tables[1]}, mode="mean", dtype=torch.bfloat16
    )
    pooled = collection.bag(torch.zeros(0, dtype=torch.long), torch.zeros(1, dtype=torch.long))
    assert (pooled.shape, pooled.dtype) == ((0, 67), torch.bfloat16)


def test_each_id_is_checked_against_its_own_table(tables):
    collection = embpack.TableCollection({"large": tables[0], "small": tables[1]}, mode="sum")
    with pytest.raises(IndexError, match=r"7.*7 rows"):
        collection.bag(torch.tensor([7, 7]), torch.tensor([0, 1, 2]))
    with pytest.raises(ValueError, match="2 x batch"):
        collection.bag(torch.tensor([1, 1]), torch.tensor([0, 2]))
    with pytest.raises(TypeError, match="must be tensors"):
        collection.bag([1, 1], [0, 1, 2])


def test_a_wrong_declaration_is_named(tables):
    with pytest.raises(ValueError, match="exactly the features"):
        embpack.TableCollection({"a": tables[0]}, mode={"b": "sum"})
    with pytest.raises(ValueError, match="mode of 'a'"):
        embpack.TableCollection({"a": tables[0]}, mode="average")
    with pytest.raises(TypeError, match="'a' must be a quantized table"):
        embpack.TableCollection({"a": torch.ones(2, 2)}, mode="sum")
    with pytest.raises(ValueError, match="at least one"):
        embpack.TableCollection({}, mode="sum")


def test_moving_keeps_shared_tables_shared(tables):
    moved = embpack.TableCollection({"a": tables[0], "b": tables[0]}, mode="sum").to("meta")
    assert moved.tables[0].data is moved.tables[1].data
    assert moved.tables[0].device.type == "meta"
