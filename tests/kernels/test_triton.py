"""The CUDA backend: on a GPU where there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from embpack.kernels import backends, reference, triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Masked lanes may compute anything, and the interpreter computes them in NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _on_the_device(monkeypatch):
    monkeypatch.setattr(backends, "_cpu_backend", triton)


@pytest.fixture
def some_tables(assorted_tables):
    narrow = [(table, values) for table, values in assorted_tables if table.width <= 172]
    return [(table.to(DEVICE), values.to(DEVICE)) for table, values in narrow[::6]]


def indices(values):
    return torch.tensor(values, device=DEVICE)


def test_lookup(some_tables, assert_near):
    for table, values in some_tables:
        ids = torch.randint(table.rows, (3, 6), device=DEVICE).T
        assert_near(table.lookup(ids), F.embedding(ids, values), 2e-6, table)


def test_bag(some_tables, assert_near):
    for index, (table, values) in enumerate(some_tables):
        ids, offsets = torch.randint(table.rows, (22,), device=DEVICE), indices([0, 3, 3])
        options = {
            "mode": ("sum", "mean", "max")[index % 3],
            "padding_idx": 0 if index % 2 else None,
        }
        if options["mode"] == "sum":
            options["per_sample_weights"] = torch.randn(22, device=DEVICE)
        expected = F.embedding_bag(ids, values, offsets, **options)
        assert_near(table.bag(ids, offsets, **options), expected, 2e-5, table)


def test_linear(some_tables, assert_near):
    for index, (table, values) in enumerate(some_tables):
        x = torch.randn((1, 2, 9)[index % 3], table.width, device=DEVICE)
        bias = torch.randn(table.rows, device=DEVICE)
        assert_near(table.linear(x, bias), F.linear(x, values, bias), 2e-5, table)


def test_pruned_rows_and_many_bags_agree_with_the_reference(table, assert_near):
    table = table.to(DEVICE)
    data, spec, f32 = table.data, table.spec, torch.float32
    ids, row_map, offsets = indices([0, 1, 2, 1]), indices([9, -1, 3]), indices([0, 1, 1, 3, 4])
    for name, args in [
        ("lookup", (data, spec, ids, row_map, f32)),
        ("bag", (data, spec, ids, offsets, "mean", None, 2, True, row_map, f32)),
        ("many_bags", ([data] * 2, [spec] * 2, ["mean", "sum"], ids, offsets, ids * 0.5, f32)),
    ]:
        assert_near(getattr(triton, name)(*args), getattr(reference, name)(*args))


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the CUDA context")
@pytest.mark.parametrize("bad", [-1, 10])
def test_an_id_out_of_range_is_caught(table, bad):
    for call in table.lookup, table.bag:
        with pytest.raises(IndexError, match="10 rows"):
            call(indices([[0, bad]]))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_capture_in_a_cuda_graph(table, assert_near):
    table, ids = table.to(DEVICE), indices([[1, 2]])

    def step():
        return table.linear(table.lookup(ids)[:, 0] + table.bag(ids))

    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    ids += 3
    graph.replay()
    assert_near(out, step())


def test_the_programs_compile_for_a_real_gpu():
    script = Path(__file__).with_name("compile_triton.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert set(printed.split()) == {"lookup", "pool", "multiply", "put_in_order", "hadamard"}
