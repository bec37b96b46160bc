"""An argument of the wrong type is refused by name, with an error of ours."""

import pytest
import torch

import embpack
from embpack.errors import Error
from embpack.nn import QuantizedEmbedding

WEIGHT, IDS = torch.ones(130, 32), torch.tensor([[1, 2]])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tiers", lambda table: embpack.quantize(WEIGHT, budget=7, tiers=4)),
        ("target", lambda table: embpack.quantize(WEIGHT, target=["onnx"])),
        ("row_map", lambda table: table.lookup(IDS, row_map=[0, 1, 2])),
        ("per_sample_weights", lambda table: table.bag(IDS, per_sample_weights=[[1, 2]])),
        ("padding_idx", lambda table: table.bag(IDS, padding_idx=2.5)),
        ("padding_idx", lambda table: QuantizedEmbedding(table, padding_idx="0")),
        ("bias", lambda table: table.linear(WEIGHT, [0.0] * 130)),
        ("ids", lambda table: embpack.update(table, None, WEIGHT)),
        ("rows", lambda table: embpack.from_fused([1], bits=4)),
        ("mode", lambda table: embpack.TableCollection({"a": table}, mode=None)),
        ("only", lambda table: embpack.quantize_model(torch.nn.Embedding(130, 32), only=0)),
        ("bitz", lambda table: embpack.quantize_file("a.npy", "b", bitz=4)),
        ("prepared model", embpack.convert),
    ],
)
def test_the_argument_is_named(name, call):
    with pytest.raises(Error, match=name):
        call(embpack.quantize(WEIGHT))
