import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import embpack
from embpack.nn import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear
from embpack.nn.swap import packed_tables

SETTINGS = {"packed": {"bits": 4}, "adaptive": {"budget": 4.0}}


@pytest.fixture(params=SETTINGS)
def table(request):
    return embpack.quantize(torch.randn(300, 64), **SETTINGS[request.param])


@pytest.fixture
def ids():
    return torch.randint(300, (3, 5))


def tied_pair(table):
    return nn.Sequential(QuantizedEmbedding(table), QuantizedLinear(table, bias=torch.randn(300)))


def is_tied(pair):
    return list(packed_tables(pair)) == [("0", "1")] and len(list(pair.buffers())) == 1


def test_modules_match_the_float_operators(table, ids):
    weight, pair = table.dequantize(), tied_pair(table)
    expected = F.linear(F.embedding(ids, weight), weight, pair[1].bias)
    torch.testing.assert_close(pair(ids), expected, atol=2e-2, rtol=1e-3)
    assert isinstance(pair[0], nn.Embedding)
    assert isinstance(pair[1], nn.Linear)
    assert (pair[0].num_embeddings, pair[1].in_features) == (300, 64)
    assert "bits a weight" in repr(pair)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_bag_matches_the_float_module(table, mode, last):
    options = {"mode": mode, "include_last_offset": last, "padding_idx": -1}
    oracle = nn.EmbeddingBag.from_pretrained(table.dequantize(), **options)
    bag = QuantizedEmbeddingBag(table, **options)
    ids, offsets = torch.tensor([0, 299, 2, 7, 9]), torch.tensor([0, 3, 3, 5])
    torch.testing.assert_close(bag(ids, offsets), oracle(ids, offsets))
    torch.testing.assert_close(bag(ids[:4].view(2, 2)), oracle(ids[:4].view(2, 2)))


@pytest.mark.parametrize("bad", [-1, 300])
def test_an_id_out_of_range_is_named(table, bad):
    with pytest.raises(IndexError, match=rf"{bad}\b.*300"):
        QuantizedEmbedding(table)(torch.tensor([1, bad]))


def test_constructors_refuse_bad_arguments(table):
    with pytest.raises(TypeError, match="expected a table"):
        QuantizedEmbedding(torch.randn(3, 4))
    with pytest.raises(ValueError, match="padding_idx 300"):
        QuantizedEmbedding(table, padding_idx=300)
    with pytest.raises(ValueError, match="mode"):
        QuantizedEmbeddingBag(table, mode="median")
    with pytest.raises(ValueError, match="bias"):
        QuantizedLinear(table, bias=torch.zeros(3))


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda m: m.half(), torch.float16),
        (lambda m: m.to(torch.bfloat16), torch.bfloat16),
        (lambda m: m.double(), torch.float64),
        (lambda m: m.type(torch.float16), torch.float16),
    ],
)
def test_casting_changes_the_results_type_and_no_byte(table, ids, cast, dtype):
    pair = tied_pair(table)
    before = pair[0](ids)
    assert cast(pair)(ids).dtype == pair[0].weight.dtype == dtype
    assert is_tied(pair)
    assert torch.equal(pair.float()[0](ids), before)
    assert table.dtype == torch.float32


def test_a_tied_pair_stays_one_tensor_when_moved(table):
    pair = tied_pair(table).to("meta")
    assert is_tied(pair)
    assert pair[1].weight.device.type == "meta"
    assert is_tied(pair.to_empty(device="cpu"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_tied_within_itself_and_not_to_the_original(table, ids, clone):
    pair = tied_pair(table)
    other = clone(pair)
    assert torch.equal(other(ids), pair(ids))
    assert is_tied(other.to("meta"))
    assert pair[0].weight.device.type == "cpu"


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("settings", [{"budget": 2.5}, {"bits": 8, "group_size": "row"}])
def test_a_state_dict_loads_strictly_into_another_format(table, ids, settings, assign):
    source = tied_pair(table)
    own = embpack.quantize(torch.randn(300, 64), **settings)
    own_bytes, target = own.data.clone(), tied_pair(own)
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    target.load_state_dict(state, strict=True, assign=assign)
    assert torch.equal(target(ids), source(ids))
    assert is_tied(target)
    assert torch.equal(own.data, own_bytes)
    assert (target[0].weight.data_ptr() == state["1.weight"].data_ptr()) == assign


def test_a_state_dict_that_does_not_fit_is_refused(table, ids):
    module = QuantizedEmbedding(table)
    before, state = module(ids), module.state_dict()
    refused = {
        "load float weights before": nn.Embedding(300, 64).state_dict(),
        "uint8": state | {"weight": state["weight"].flatten()[:-1]},
        r"is \[300, 64\]": QuantizedEmbedding(embpack.quantize(torch.randn(9, 64))).state_dict(),
        "not a table format": state | {"weight_format": state["weight_format"][:-1]},
        "Missing key.*weight": {},
    }
    for message, other in refused.items():
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(other)
    assert torch.equal(module(ids), before)


def test_a_float_module_never_takes_codes_for_values():
    table = embpack.quantize(torch.randn(20, 8), bits=4, group_size="row")
    assert table.data.shape == table.shape
    module = QuantizedEmbedding(table)
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Embedding(20, 8).load_state_dict(module.state_dict(), strict=False)
    module.load_state_dict(module.state_dict())
    assert torch.equal(module.table.data, table.data)


def test_assigning_a_table_serves_the_tied_modules(table):
    pair, other = tied_pair(table), embpack.quantize(torch.randn(300, 64), bits=8)
    pair[0].table = other
    assert pair[1].table.data is other.data
    assert pair[1].table.format == other.format


def test_the_gradient_reaches_the_input_and_the_bias(table):
    head, x = QuantizedLinear(table, bias=torch.zeros(300)), torch.randn(4, 64, requires_grad=True)
    head(x).sum().backward()
    torch.testing.assert_close(x.grad, table.dequantize().sum(0).expand(4, -1), atol=1e-3, rtol=0)
    assert torch.equal(head.bias.grad, torch.full((300,), 4.0))
