"""Each form of lookup and product, in ONNX Runtime, against the decoded table."""

import itertools
from functools import partial

import pytest
import torch

import embpack
from embpack.targets.checks import agreement_db
from embpack.targets.onnx import tables
from embpack.targets.onnx.nodes import Nodes, finish, store_halves
from embpack.targets.onnx.tables import StoredBlocks

ir = pytest.importorskip("onnx_ir")
ort = pytest.importorskip("onnxruntime")

FORMATS = list(itertools.product([2, 4, 8], ["symmetric", "zero_point", "offset", "centered"]))
LAYOUTS = [(96, 32), (50, "row"), (172, 48), (3, "row"), (600, 512)]


def run(build, x):
    """`build` gives the output from a `Nodes` and the input."""
    given = ir.val("x", ir.DataType.from_numpy(x.numpy().dtype), x.shape)
    graph = ir.Graph([given], [], nodes=[], opset_imports={"": 21}, name="test")
    graph.outputs.append(build(Nodes(graph), given))
    finish(model := ir.Model(graph, ir_version=10))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    return torch.tensor(session.run(None, {"x": x.numpy()})[0])


def form_on(form, table, multiplied, nodes, x):
    return form(StoredBlocks(nodes, "table", table, multiplied=multiplied), x)


@pytest.mark.parametrize(("bits", "grid"), FORMATS)
def test_every_form_gives_the_table_s_values(bits, grid):
    for width, group in LAYOUTS:
        table = embpack.quantize(torch.randn(37, width), bits=bits, group_size=group, grid=grid)
        weight, ids, x = table.dequantize(), torch.tensor([36, 0, 5, 5]), torch.randn(2, 3, width)
        for form in (tables.standard_lookup, tables.runtime_lookup):
            for multiplied in (False, True):
                rows = run(partial(form_on, form, table, multiplied), ids)
                torch.testing.assert_close(rows, weight[ids], atol=1e-6, rtol=1e-5)
        for form, multiplied, least_db in (
            (tables.block_product, True, 90),
            (tables.standard_product, True, 30),
            (tables.integer_product, False, 30),
        ):
            found = run(partial(form_on, form, table, multiplied), x)
            assert agreement_db(x @ weight.T, found) > least_db, (form, width)


def test_a_scale_for_each_token_keeps_those_beside_a_huge_one():
    table = embpack.quantize(torch.randn(16, 32), bits=8)
    x = torch.randn(10, 32) * torch.tensor([500, 0, *[1] * 8])[:, None]
    found = run(partial(form_on, tables.integer_product, table, False), x)
    assert not found[1].any()
    assert agreement_db(x[2:] @ table.dequantize().T, found[2:]) > 35


def test_an_integer_product_does_not_saturate():
    """On x86 without VNNI, these would overflow with weights that use all of int8."""
    table = embpack.quantize(torch.rand(8, 64) / 10 + 1, bits=8, group_size="row")
    x = torch.rand(4, 64) / 10 + 1
    found = run(partial(form_on, tables.integer_product, table, False), x)
    assert agreement_db(x @ table.dequantize().T, found) > 40


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_matrix_is_stored_in_16_bits_only_if_exact(dtype):
    weight, x, stored = torch.randn(32, 32).to(dtype).float() * 2, torch.randn(2, 32), []

    def build(nodes, given):
        product = nodes("MatMul", given, nodes.stored("weight", weight))
        store_halves(nodes)
        stored.append(nodes.graph)
        return product

    torch.testing.assert_close(run(build, x), x @ weight)
    assert (
        sum(v.const_value.nbytes for v in stored[0].initializers.values()) == 1024 * dtype.itemsize
    )
