import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import embpack
from embpack.nn import QuantizedEmbedding, QuantizedLinear
from embpack.tables import Table

IDS = torch.tensor([[1, 5, 9], [0, 199, 4]])
X = torch.linspace(-1, 1, 3 * 64).view(3, 64)

ON_THE_TABLE = {
    "embedding": lambda w: F.embedding(IDS, w, 0),
    "keywords": lambda w: F.embedding(input=IDS, weight=w),
    "bag": lambda w: F.embedding_bag(IDS.flatten(), w, torch.tensor([0, 2]), mode="max"),
    "linear": lambda w: F.linear(X, w, torch.ones(200)),
    "linear keywords": lambda w: F.linear(X, weight=w, bias=None),
    "matmul": lambda w: X @ w.T + torch.matmul(X, w.t()) + X.mm(w.transpose(0, 1)),
    "cast": lambda w: F.linear(X.double(), w.to(torch.float64)),
    "float": lambda w: F.linear(X, w.float()),
    "ids": lambda w: w[IDS] + w.data[-IDS],
    "rows": lambda w: w[3] + w[-1] + w[2:8:2].sum(0) + w[[4, 5]].sum(0),
    "columns": lambda w: w[:5, 1:3] + w[IDS, 2].sum(),
    "index_select": lambda w: w.index_select(0, IDS[0]) + torch.index_select(w, 0, IDS[1]),
    "like": lambda w: w.new_ones(2) * w.size(1) * len(w) * w.numel() * w.element_size(),
}
DECODED = {
    "reduce": lambda w: w.norm(dim=1) + w.mean(),
    "arithmetic": lambda w: (2 * w - 1) / 3 + w**2 - w,
    "function": lambda w: torch.cat([F.normalize(w), w]),
    "product": lambda w: w @ X.T,
    "mask": lambda w: w[torch.arange(200) < 5],
    "pairs": lambda w: w[IDS[0], IDS[0]],
}


@pytest.fixture
def module():
    return QuantizedEmbedding(embpack.quantize(torch.randn(200, 64)))


@pytest.mark.parametrize("use", ON_THE_TABLE)
def test_common_uses_never_decode_the_table(module, use, monkeypatch):
    expected = ON_THE_TABLE[use](module.table.dequantize())
    monkeypatch.delattr(Table, "dequantize")
    torch.testing.assert_close(ON_THE_TABLE[use](module.weight), expected, atol=5e-3, rtol=1e-4)


def test_type_shape_and_device_need_no_decoding(module, monkeypatch):
    monkeypatch.delattr(Table, "dequantize")
    weight = module.bfloat16().weight
    assert (weight.dtype, weight.shape, weight.device) == (torch.bfloat16, (200, 64), X.device)
    assert (weight.requires_grad, weight.grad, weight.is_cuda) == (False, None, False)
    assert weight.is_floating_point()
    assert X.type_as(weight).dtype == X.to(weight).dtype == torch.bfloat16
    assert not hasattr(weight, "quant_state")


@pytest.mark.parametrize("use", DECODED)
def test_other_reads_see_the_decoded_values(module, use):
    assert torch.equal(DECODED[use](module.weight), DECODED[use](module.table.dequantize()))


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.weight.data.normal_(),
        lambda m: m.weight.__setitem__(0, 1.0),
        lambda m: m.weight.data.__iadd__(1),
        lambda m: nn.init.normal_(m.weight),
        lambda m: nn.init.zeros_(m.weight),
        lambda m: torch.add(torch.ones(200, 64), 1, out=m.weight),
        lambda m: setattr(m.weight, "data", torch.zeros(200, 64)),
        lambda m: setattr(m, "weight", nn.Parameter(torch.zeros(200, 64))),
        lambda m: m.weight.requires_grad_(True),
        lambda m: m.reset_parameters(),
    ],
)
def test_writes_are_refused_and_not_lost(module, write):
    with pytest.raises(TypeError, match="read-only"):
        write(module)


def test_freezing_and_tying_again_change_nothing(module):
    head = QuantizedLinear(module.table)
    head.weight = module.weight
    module.weight.requires_grad = False
    module.weight.requires_grad_(False)
    assert head.weight.data_ptr() == module.weight.data_ptr()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(3.0).to(self.weight.dtype) + self.weight[ids]


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.bag = Scaled(200, 64), nn.EmbeddingBag(200, 64)
        self.head = nn.Linear(64, 200)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + (self.bag(ids) + F.embedding_bag(ids, self.bag.weight))[:, None]
        return self.head(x) + F.linear(x, self.embed.weight) + x @ self.embed.weight.T


@pytest.fixture(scope="module")
def models():
    model = ReadsWeights()
    oracle = copy.deepcopy(model)
    embpack.quantize_model(model)
    for name in ("embed", "bag"):
        getattr(oracle, name).weight.data = getattr(model, name).table.dequantize()
    return model, oracle


def exported(model, strict):
    shapes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    program = torch.export.export(model, (IDS,), dynamic_shapes=shapes, strict=strict)
    used = [str(node.target) for node in program.graph.nodes if "embpack" in str(node.target)]
    assert sorted(name.split(".")[1] for name in used) == [
        *["bag"] * 2,
        *["linear"] * 3,
        *["lookup"] * 2,
    ]
    return program.module()


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: exported(model, strict=False),
        lambda model: exported(model, strict=True),
    ],
    ids=["eager", "pickled", "compiled", "exported", "exported strictly"],
)
def test_subclasses_and_parents_keep_their_behaviour(models, form):
    model, oracle = models
    other_length = torch.randint(200, (4, 7))
    torch.testing.assert_close(form(model)(other_length), oracle(other_length), atol=0.1, rtol=1e-3)
