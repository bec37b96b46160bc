import copy
import pickle

import pytest
import torch
from torch import nn

import embpack
from embpack import kernels
from embpack.nn import QuantizedModule

torchrec = pytest.importorskip("torchrec")

from torchrec.distributed.planner import ParameterConstraints  # noqa: E402
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder  # noqa: E402
from torchrec.inference.modules import shard_quant_model  # noqa: E402
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection  # noqa: E402
from torchrec.modules.fp_embedding_modules import (  # noqa: E402
    FeatureProcessedEmbeddingBagCollection,
)

KEYS = ["liked", "unused", "country", "user", "item"]
TOLERANCE = {"atol": 1e-5, "rtol": 1e-5}


def bag_collection(*, weighted=False, small=True, kind=torchrec.EmbeddingBagCollection):
    """A table with two features, a feature with two tables, and a table that stays float."""
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [
        ("goods", 300, 64, ["item", "liked"], pooling),
        ("countries", 10 if small else 600, 8, ["country"], torchrec.PoolingType.SUM),
        ("users", 400, 16, ["user", "item"], torchrec.PoolingType.SUM),
    ]
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name, num_embeddings=rows, embedding_dim=width, feature_names=names, pooling=mode
        )
        for name, rows, width, names, mode in tables
    ]
    return kind(configs, is_weighted=weighted)


def sequence_collection():
    configs = [
        torchrec.EmbeddingConfig(
            name=name, num_embeddings=rows, embedding_dim=32, feature_names=own
        )
        for name, rows, own in [("goods", 300, ["item", "liked"]), ("countries", 10, ["country"])]
    ]
    return torchrec.EmbeddingCollection(configs, need_indices=True)


def jagged(keys=KEYS, batch=6):
    lengths = torch.randint(4, (len(keys) * batch,), dtype=torch.int32)
    ids = torch.randint(10, (int(lengths.sum()),))
    return torchrec.KeyedJaggedTensor(keys, ids, weights=torch.rand(len(ids)), lengths=lengths)


def quantize_with_twin(model, **settings):
    """Quantizes the model, and returns TorchRec's float modules with the decoded tables."""
    twin = copy.deepcopy(model)
    embpack.quantize_model(model, **settings)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedModule):
            twin.get_submodule(name).weight.data = module.table.dequantize()
    return twin


def assert_same_keyed(actual, expected):
    torch.testing.assert_close(actual.to_dict(), expected.to_dict(), **TOLERANCE)


def assert_same_sequences(actual, expected):
    assert set(actual) == set(expected)
    for key, feature in expected.items():
        torch.testing.assert_close(actual[key].values(), feature.values(), **TOLERANCE)
        assert torch.equal(actual[key].lengths(), feature.lengths())
        assert torch.equal(actual[key].weights(), feature.weights())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("small", [False, True])
def test_bags_keep_their_inputs_and_outputs_and_run_in_one_call(weighted, small, monkeypatch):
    model, features, calls = bag_collection(weighted=weighted, small=small), jagged(), []
    twin = quantize_with_twin(model)
    many_bags = kernels.many_bags
    monkeypatch.setattr(kernels, "many_bags", lambda *a: calls.append(len(a[0])) or many_bags(*a))

    result, expected = model(features), twin(features)

    assert result.keys() == expected.keys()
    assert_same_keyed(result, expected)
    assert calls == [4 if small else 5]
    assert isinstance(model, torchrec.EmbeddingBagCollection)


def test_adaptive_tables_hooks_and_features_of_different_batch_sizes():
    model, seen = bag_collection(), []
    twin = quantize_with_twin(model, budget=7.0)
    features = jagged()
    assert_same_keyed(model(features), twin(features))

    inverse = torch.tensor([[0, 1, 1], [0, 0, 0], [2, 1, 0], [0, 0, 0], [1, 0, 1]])
    varied = torchrec.KeyedJaggedTensor(
        KEYS,
        torch.arange(9),
        lengths=torch.ones(9, dtype=torch.int32),
        stride_per_key_per_rank=[[2], [1], [3], [1], [2]],
        inverse_indices=(KEYS, inverse),
    )
    assert_same_keyed(model(varied), twin(varied))

    model.embedding_bags["users"].register_forward_hook(lambda *_: seen.append(1))
    assert_same_keyed(model(features), twin(features))
    assert len(seen) == 2


def test_sequence_features_keep_their_jagged_outputs():
    model, features = sequence_collection(), jagged()
    twin = quantize_with_twin(model, bits=4)
    assert isinstance(model.embeddings["goods"], QuantizedModule)
    assert_same_sequences(model(features), twin(features))


def test_position_weights_still_train_and_are_handed_over():
    keys = ["item", "liked", "country", "user"]
    model = FeatureProcessedEmbeddingBagCollection(
        bag_collection(weighted=True), PositionWeightedModuleCollection(dict.fromkeys(keys, 4))
    )
    twin, features = quantize_with_twin(model, target="fbgemm"), jagged(keys)
    for each in (model, twin):
        each(features).values().square().sum().backward()
    gradients = [[p.grad for p in each.split()[0].parameters()] for each in (model, twin)]
    torch.testing.assert_close(*gradients, **TOLERANCE)
    with torch.no_grad():
        assert_same_keyed(embpack.to_torchrec(model)(features), twin(features))


def test_a_converted_model_is_saved_loaded_and_pickled(tmp_path):
    model, features = nn.Sequential(bag_collection()), jagged()
    embpack.quantize_model(model)
    embpack.save(model, tmp_path / "model")
    loaded = embpack.load(tmp_path / "model", into=nn.Sequential(bag_collection()))
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert type(other[0]) is type(model[0])
        assert torch.equal(other(features).values(), model(features).values())


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_torchrec_quantized_modules_give_our_results(bits, weighted):
    model = nn.ModuleDict(
        {"bags": bag_collection(weighted=weighted), "rows": sequence_collection()}
    )
    embpack.quantize_model(model, bits=bits, target="fbgemm")
    features = jagged()
    ours = model["bags"](features), model["rows"](features)

    assert embpack.to_torchrec(model) is model

    assert type(model["bags"]) is torchrec.quant.EmbeddingBagCollection
    assert_same_keyed(model["bags"](features), ours[0])
    assert_same_sequences(model["rows"](features), ours[1])


def test_a_refused_hand_over_names_the_table_and_changes_nothing():
    model = nn.ModuleDict({"good": bag_collection(), "bad": bag_collection()})
    with pytest.raises(ValueError, match="quantize_model"):
        embpack.to_torchrec(model)
    embpack.quantize_model(model["good"], target="fbgemm")
    embpack.quantize_model(model["bad"], bits=3)
    before = dict(model)
    with pytest.raises(ValueError, match=r'table goods of bad .* target="fbgemm"'):
        embpack.to_torchrec(model)
    assert dict(model) == before


def test_a_subclass_keeps_its_forward():
    class Doubled(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            return 2 * super().forward(features).values()

    model, features = bag_collection(kind=Doubled), jagged()
    twin = quantize_with_twin(model, target="fbgemm")
    torch.testing.assert_close(model(features), twin(features), **TOLERANCE)
    with pytest.raises(ValueError, match="its own forward"):
        embpack.to_torchrec(model)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_fbgemm_gives_our_results_on_our_codes(mode):
    tables = {
        f"{width} wide": embpack.quantize(torch.randn(50, width), bits=bits, target="fbgemm")
        for bits, width in [(4, 64), (8, 12), (2, 32), (4, 6)]
    }
    collection = embpack.TableCollection(tables | {"again": tables["12 wide"]}, mode=mode)
    features = jagged([*tables, "again"])
    ids, offsets = features.values(), features.offsets().long()
    weights = features.weights() if mode == "sum" else None

    module = embpack.to_fbgemm(collection)

    expected = collection.bag(ids, offsets, per_sample_weights=weights)
    torch.testing.assert_close(module(ids, offsets, weights), expected, **TOLERANCE)
    assert len(module.embedding_specs) == len(tables)


def test_fbgemm_refuses_what_it_cannot_run():
    table = embpack.quantize(torch.randn(50, 64), target="fbgemm")
    with pytest.raises(ValueError, match="by sum or by mean"):
        embpack.to_fbgemm(embpack.TableCollection({"a": table}, mode="max"))
    grouped = embpack.quantize(torch.randn(50, 64))
    with pytest.raises(ValueError, match=r'b has width 64 .* target="fbgemm"'):
        embpack.to_fbgemm(embpack.TableCollection({"a": table, "b": grouped}, mode="sum"))


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_torchrec_shards_what_was_handed_over(sharding, monkeypatch):
    # Without this, TorchRec puts its shards on CUDA whatever the plan says.
    monkeypatch.setattr("torchrec.distributed.global_settings.PROPOGATE_DEVICE", True)
    config = torchrec.EmbeddingBagConfig(name="user", num_embeddings=400, embedding_dim=64)
    model = nn.Sequential(torchrec.EmbeddingBagCollection([config]))
    embpack.quantize_model(model, target="fbgemm")
    features = torchrec.KeyedJaggedTensor(
        ["user"], torch.tensor([0, 399, 7, 250]), lengths=torch.tensor([2, 0, 2])
    )
    ours = model(features)
    embpack.to_torchrec(model, quant_state_dict_split_scale_bias=True)
    state = model.state_dict()

    sharded, plan = shard_quant_model(
        model,
        world_size=2,
        compute_device="cpu",
        sharding_device="cpu",
        sharders=[QuantEmbeddingBagCollectionSharder()],
        constraints={"user": ParameterConstraints(sharding_types=[sharding])},
    )
    sharded.load_state_dict(state)

    assert plan.plan["0"]["user"].sharding_type == sharding
    assert_same_keyed(sharded(features), ours)
