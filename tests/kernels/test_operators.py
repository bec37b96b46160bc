"""The operators under opcheck, autograd, the compiler and the exporter."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

ops = torch.ops.embpack
IDS, OFFSETS = tensor([1, 9, 0, 4, 4]), tensor([0, 2, 2])


class Uses(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.register_buffer("data", table.data)

    def forward(self, ids):
        table = self.table.with_data(self.data)
        return table.linear(table.lookup(ids).sum(1) + table.bag(ids, padding_idx=0))


def test_opcheck(table):
    data, spec, f32 = table.data, table.spec, torch.float32
    weights = torch.rand(5, requires_grad=True)
    x, bias = torch.randn(2, 3, table.width, requires_grad=True), torch.randn(10).requires_grad_()
    for op, args in [
        (ops.lookup, (data, spec, IDS, None, torch.bfloat16)),
        (ops.bag, (data, spec, IDS, OFFSETS, "sum", weights, 4, False, None, f32)),
        (ops.bag, (data, spec, IDS, OFFSETS, "max", None, -1, False, torch.arange(10), f32)),
        (
            ops.many_bags,
            ([data] * 2, f"{spec} {spec}", "sum max", IDS, tensor([0, 1, 5]), None, f32),
        ),
        (ops.linear, (data, spec, x, bias)),
        (ops.linear_backward, (data, spec, torch.randn(2, 10, requires_grad=True))),
    ]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_shape_functions_check_types_and_shapes(table):
    meta = table.to("meta")
    assert meta.lookup(IDS.to("meta")).shape == (5, table.width)
    with pytest.raises(TypeError, match="ids must be"):
        meta.lookup(IDS.float().to("meta"))
    with pytest.raises(ValueError, match="width"):
        meta.linear(torch.empty(2, 3, device="meta"))
    with pytest.raises(ValueError, match="uint8"):
        ops.lookup(meta.data.float(), meta.spec, IDS.to("meta"), None, torch.float32)


def test_gradients_are_the_float_operators(table, assert_near):
    def gradients(linear, bag):
        torch.manual_seed(1)
        inputs = [
            torch.randn(*shape).requires_grad_() for shape in [(2, 3, table.width), (10,), (5,)]
        ]
        pooled = bag(IDS, OFFSETS, mode="sum", per_sample_weights=inputs[2], padding_idx=9)
        return torch.autograd.grad(
            linear(*inputs[:2]).square().sum() + pooled.square().sum(), inputs
        )

    values = table.dequantize()
    expected = gradients(
        lambda x, bias: F.linear(x, values, bias),
        lambda ids, *args, **options: F.embedding_bag(ids, values, *args, **options),
    )
    for actual, wanted in zip(gradients(table.linear, table.bag), expected, strict=True):
        assert_near(actual, wanted, 2e-4)


def test_compiles_to_one_graph(table, assert_near):
    torch.compiler.reset()
    module = Uses(table)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for shape in (2, 3), (7, 4):
        ids = torch.randint(10, shape)
        assert_near(compiled(ids), module(ids))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_as_one_node_each_with_any_number_of_tokens(table, strict):
    module, dynamic = Uses(table), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        module, (torch.randint(10, (2, 3)),), dynamic_shapes=[(dynamic, dynamic)], strict=strict
    )
    ours = [str(node.target) for node in program.graph.nodes if "embpack" in str(node.target)]
    assert ours == ["embpack.lookup.default", "embpack.bag.default", "embpack.linear.default"]
    ids = torch.randint(10, (5, 7))
    assert torch.equal(program.module()(ids), module(ids))
