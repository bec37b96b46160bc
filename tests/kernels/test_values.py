"""Values and views at the edge of what a tensor can hold, and the types that autocast asks for."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import embpack
from embpack.formats import GRIDS

HALF_LIMIT = torch.finfo(torch.float16).max
SETTINGS = [
    *({"grid": grid} for grid in GRIDS),
    {"bits": 2, "group_size": "row"},
    {"bits": 8, "group_size": "row", "method": "minmax"},
    {"grid": "nonlinear", "scale_dtype": torch.float32},
    {"budget": 2.5},
    {"budget": 4.5, "codes": "trellis"},
]


def negated(values):
    """The same values, in contiguous memory that holds their opposites."""
    view = torch._neg_view(-values)
    assert view.is_neg()
    assert view.is_contiguous()
    return view


def at_the_limit():
    weight = torch.randn(200, 64) * 9000
    weight[:50] = weight[:50].sign() * HALF_LIMIT
    weight[:, 3], weight[::2, 9] = HALF_LIMIT, -HALF_LIMIT
    return weight.half()


@pytest.mark.usefixtures("instruction_set")
def test_float16_at_its_limit_stays_finite():
    weight, ids = at_the_limit(), torch.arange(200)[:, None]
    for settings in SETTINGS:
        table = embpack.quantize(weight, **settings)
        expected = table.dequantize(torch.float32).clamp(-HALF_LIMIT, HALF_LIMIT).half()
        torch.testing.assert_close(table.dequantize(), expected)
        assert (expected.float() - weight).norm() < 0.5 * weight.float().norm()
        for mode in "mean", "max":
            torch.testing.assert_close(
                table.bag(ids.repeat(1, 2), mode=mode), expected, rtol=2e-3, atol=1
            )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("settings", [{}, {"budget": 5}])
def test_a_true_overflow_of_float16_still_shows(settings):
    table, ids = embpack.quantize(at_the_limit(), **settings), torch.tensor([[0, 0]])
    assert table.bag(ids[:, :1], mode="sum").isfinite().all()
    assert table.bag(ids, mode="sum").isinf().all()
    assert (
        embpack.quantize(at_the_limit().float() * 8, **settings)
        .lookup(ids, dtype=torch.half)
        .isinf()
        .all()
    )


def test_the_limit_of_float16_by_other_ways_in(tmp_path):
    weight = at_the_limit()
    np.save(tmp_path / "weight.npy", weight.numpy())
    embpack.quantize_file(tmp_path / "weight.npy", tmp_path / "out")
    streamed = embpack.load(tmp_path / "out")
    updated = embpack.quantize(weight.flip(0))
    embpack.update(updated, torch.arange(200), weight)
    module = embpack.nn.QuantizedEmbedding(embpack.quantize(weight.float())).half()
    for values in streamed.dequantize(torch.half), updated.dequantize(), module(torch.arange(200)):
        assert values.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("settings", [{}, {"budget": 5}])
def test_wider_types_at_their_limit_are_refused(dtype, settings):
    weight = torch.randn(200, 64).to(dtype)
    weight[7, 3] = torch.finfo(dtype).max
    with pytest.raises(ValueError, match=r"as large as|row 7"):
        embpack.quantize(weight, **settings)


@pytest.mark.parametrize("settings", SETTINGS[3:])
def test_a_negated_view_is_packed_as_its_values(settings):
    weight = torch.randn(200, 64) + 1
    table, expected = (embpack.quantize(w, **settings) for w in (negated(weight), weight))
    assert torch.equal(table.data, expected.data)
    embpack.update(table, [1, 2], negated(weight[5:7]))
    embpack.update(expected, [1, 2], weight[5:7])
    assert torch.equal(table.data, expected.data)


def test_negated_operands(table):
    ids, offsets, x = torch.tensor([1, 4, 2]), torch.tensor([0, 1, 3]), torch.randn(3, table.width)
    bias, weights, row_map = torch.randn(10), torch.randn(3), torch.arange(10).flip(0)
    collection = embpack.TableCollection({"only": table}, mode="sum")
    for call in (
        lambda of: table.linear(of(x), of(bias)),
        lambda of: table.lookup(of(ids), row_map=of(row_map)),
        lambda of: table.bag(of(ids), of(offsets), mode="sum", per_sample_weights=of(weights)),
        lambda of: collection.bag(of(ids), of(offsets), per_sample_weights=of(weights)),
        lambda of: table.topk(of(x), 2, allowed=of(ids)),
    ):
        torch.testing.assert_close(call(negated), call(torch.clone), rtol=0, atol=0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bags = nn.Embedding(300, 64), nn.EmbeddingBag(300, 64)
        self.head = nn.Linear(64, 300)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x, weight = self.table(ids), self.table.weight
        return x, self.bags(ids), self.head(x), F.linear(x, weight), x @ weight.T


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("gradients", [False, True])
def test_autocast_gives_the_float_models_types(autocast, dtype, gradients):
    model, ids = Tied().to(dtype), torch.tensor([[1, 2, 3]])
    packed = copy.deepcopy(model)
    embpack.quantize_model(packed, bits=8, method="minmax")
    assert isinstance(packed.head, embpack.nn.QuantizedLinear)
    with torch.autocast("cpu", autocast), torch.set_grad_enabled(gradients):
        for found, expected in zip(packed(ids), model(ids), strict=True):
            assert found.dtype == expected.dtype
            assert (found - expected).norm() < 0.02 * expected.norm()


def test_autocast_changes_no_stored_byte_and_no_gradients_type():
    weight, x = torch.randn(200, 64), torch.randn(2, 64, requires_grad=True)
    for settings in SETTINGS[3:]:
        expected = embpack.quantize(weight, **settings)
        with torch.autocast("cpu"):
            table = embpack.quantize(weight, **settings)
            embpack.update(table, [3], weight[:1])
            table.linear(x).sum().backward()
        embpack.update(expected, [3], weight[:1])
        assert torch.equal(table.data, expected.data), settings
    assert x.grad.dtype == torch.float32


def test_autocast_changes_no_byte_of_a_streamed_file(tmp_path):
    np.save(source := tmp_path / "weight.npy", torch.randn(200, 64).numpy())
    embpack.quantize_file(source, tmp_path / "plain", budget=4)
    with torch.autocast("cpu"):
        embpack.quantize_file(source, tmp_path / "cast", budget=4)
    assert torch.equal(*(embpack.load(tmp_path / name).data for name in ("plain", "cast")))
