import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import embpack
from embpack import export
from embpack.nn import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear, activations

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")


def run(path, *inputs):
    session = ort.InferenceSession(path)
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(out) for out in session.run(None, feeds)]


class Uses(nn.Module):
    """Each table as a lookup alone, or tied to a head. One export serves many formats."""

    def __init__(self, tables, tied):
        super().__init__()
        self.lookups = nn.ModuleList(map(QuantizedEmbedding, tables))
        self.heads = nn.ModuleList(QuantizedLinear(t) if tied else nn.Identity() for t in tables)

    def forward(self, ids):
        rows = [lookup(ids) for lookup in self.lookups]
        return *rows, *(head(x.tanh()) for head, x in zip(self.heads, rows, strict=True))


def many_tables():
    layouts = itertools.cycle([(96, 32), (50, "row"), (172, 48), (3, "row"), (600, 512)])
    dtypes = itertools.cycle([torch.float16, torch.bfloat16, torch.float32, torch.float16])
    grids = ["symmetric", "zero_point", "offset", "centered"]
    return [
        embpack.quantize(
            torch.randn(37, width), bits=bits, group_size=group, grid=grid, scale_dtype=dtype
        )
        for (grid, bits), (width, group), dtype in zip(
            itertools.product(grids, [2, 4, 8]), layouts, dtypes, strict=False
        )
    ]


@pytest.mark.parametrize("tied", [False, True])
def test_packed_tables_keep_their_values(tmp_path, tied):
    tables = many_tables()
    path = export(Uses(tables, tied), torch.tensor([[1]]), tmp_path / "tables.onnx")
    onnx.checker.check_model(path)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    # Some releases misread a tied table's zero points in that operator, without an error.
    gathered = [table for table in tables if not (tied and table.format.grid == "zero_point")]
    assert operators.count("GatherBlockQuantized") == len(gathered)
    assert operators.count("MatMulNBits") == len(tables) * tied
    for ids in (torch.arange(36).view(2, 18) + 1, torch.tensor([[0]])):
        outputs = run(path, ids)
        for table, rows, scores in zip(tables, outputs, outputs[len(tables) :], strict=False):
            weight = table.dequantize()
            torch.testing.assert_close(rows, weight[ids], atol=1e-6, rtol=1e-5)
            if tied:
                expected = F.linear(weight[ids].tanh(), weight)
                torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "most"), [({"bits": 4}, 1.02), ({"budget": 4.25, "target": "onnx"}, 1.1)]
)
def test_a_tied_table_is_stored_once_and_packed(tmp_path, settings, most):
    weight = torch.randn(3000, 192) * torch.logspace(-4, 0, 3000)[:, None]
    weight[5] = 0
    table = embpack.quantize(weight, **settings)
    if "budget" in settings:
        assert {2, 4, 8} <= set(table.format.tiers)
    path = export(Uses([table], True), torch.tensor([1, 2]), tmp_path / "tied.onnx")
    assert path.stat().st_size < most * table.nbytes
    ids, decoded = torch.arange(5, 3000, 7), table.dequantize()
    rows, scores = run(path, ids)
    torch.testing.assert_close(rows, decoded[ids])
    torch.testing.assert_close(scores, F.linear(rows.tanh(), decoded), atol=1e-4, rtol=1e-4)
    assert not rows[0].any()
    assert not scores[:, 5].any()


class Bags(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.sum = QuantizedEmbeddingBag(table, mode="sum")
        self.mean = QuantizedEmbeddingBag(table, mode="mean", padding_idx=1)
        self.max = QuantizedEmbeddingBag(table, mode="max", include_last_offset=True)
        self.row_map = nn.Buffer(torch.tensor([3, -1, 0, 2] * 5, dtype=torch.int32))

    def forward(self, ids, bounds, weights, grid):
        table = self.sum.table
        return (
            self.sum(ids, bounds[:-1], weights),
            self.mean(ids, bounds[:-1]),
            self.max(ids, bounds),
            self.mean(grid),
            table.bag(ids, bounds[:-1], row_map=self.row_map),
            embpack.kernels.many_bags(
                [table.data] * 2,
                [table.spec] * 2,
                ["sum", "mean"],
                ids,
                bounds,
                weights,
                torch.float32,
            ),
        )


def test_bags_match_for_any_ids_and_offsets(tmp_path):
    model = Bags(embpack.quantize(torch.randn(20, 24), bits=4, group_size="row"))

    def inputs(*bounds):
        ids = torch.randint(20, (bounds[-1],)).index_fill(0, torch.arange(bounds[-1])[::3], 1)
        return ids, torch.tensor(bounds), torch.rand(len(ids)), torch.randint(4, (len(bounds), 3))

    path = export(model, inputs(0, 2, 5, 6, 9), tmp_path / "bags.onnx")
    for case in (inputs(0, 1, 1, 7, 20, 31, 31), inputs(0, 0, 1), inputs(0, 0, 0)):
        torch.testing.assert_close(run(path, *case), list(model(*case)))


def test_activation_quantizers_are_reproduced(tmp_path):
    quantizers = [
        activations.StaticQuantizer(scale=0.3, zero_point=3, low=0, high=7),
        activations.DynamicQuantizer(low=-8, high=7),
        activations.ChannelQuantizer(scales=[0.2, 0.5] * 8, zero_points=[2, 4] * 8, low=0, high=7),
    ]
    model = nn.Sequential()
    for quantizer in quantizers:
        table = embpack.quantize(torch.randn(16, 16) / 3)
        model.append(QuantizedLinear(table, bias=torch.randn(16)))
        activations.attach(model[-1], "act_in", quantizer)
    x = torch.randn(5, 16)
    path = export(model, x[:2], tmp_path / "rounded.onnx")
    torch.testing.assert_close(run(path, x)[0], model(x), atol=1e-3, rtol=1e-3)


def test_large_tensors_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr("embpack.targets.onnx.nodes.MOST_INLINE_BYTES", 1000)
    table = embpack.quantize(torch.randn(2000, 64))
    export(QuantizedEmbedding(table), torch.tensor([1, 2]), tmp_path / "a" / "big.onnx")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert {file.suffix for file in moved.iterdir()} == {".onnx", ".data", ".embpack"}
    assert (moved / "big.onnx").stat().st_size < table.nbytes / 10
    ids = torch.tensor([1999, 0, 7])
    torch.testing.assert_close(run(moved / "big.onnx", ids)[0], table.lookup(ids))


class SkipsTheFirstOfMany(QuantizedEmbedding):
    def forward(self, ids):
        return super().forward(ids if ids.shape[0] == 1 else ids[1:])


def test_a_size_that_the_model_branches_on_is_fixed_not_wrong(tmp_path):
    model = SkipsTheFirstOfMany(embpack.quantize(torch.randn(9, 32)))
    path = export(model, torch.tensor([[1, 2]]), tmp_path / "one.onnx")
    ids = torch.arange(6).view(1, 6)
    torch.testing.assert_close(run(path, ids)[0], model(ids))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(path, ids.view(2, 3))
