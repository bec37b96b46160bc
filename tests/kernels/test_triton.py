"""The CUDA backend: on a GPU where there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

import embpack
from embpack.formats import TIER_BITS
from embpack.kernels import backends, calls, reference, search, triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Masked lanes may compute anything, and the interpreter computes them in NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _on_the_device(monkeypatch):
    monkeypatch.setattr(backends, "_cpu_backend", triton)
    # The interpreter patches all of Triton's language again at every call of a helper, which takes
    # most of its time. Once for each module is enough.
    patched = set()

    def call(helper, *args, **kwargs):
        if helper.fn.__module__ not in patched:
            patched.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    builder = interpreter.interpreter_builder
    checking = replace(builder.options, debug=True, sanitize_overflow=False)  # as a GPU launches
    monkeypatch.setattr(builder, "options", checking)


@pytest.fixture(params=range(16 if DEVICE == "cuda" else 1))
def some_tables(request, assorted_tables):
    """A GPU takes many tables, in shares. The interpreter takes a few narrow ones."""
    if DEVICE == "cuda":
        chosen = assorted_tables[2 * request.param :: 33]
    else:
        chosen = [pair for pair in assorted_tables if pair[0].width <= 172][::11]
    return [(table.to(DEVICE), values.to(DEVICE)) for table, values in chosen]


def indices(values):
    return torch.tensor(values, device=DEVICE)


def test_lookup(some_tables, assert_near):
    for table, values in some_tables:
        ids = torch.randint(table.rows, (2, 3), device=DEVICE).T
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


@pytest.mark.parametrize("codes", ["even", "trellis"])
def test_every_tier_in_one_table(make_adaptive, assert_near, codes):
    tables = (make_adaptive(40, 44, seed, codes=codes, lean=True) for seed in range(100))
    table = next(table for table in tables if len(table.format.tiers) == len(TIER_BITS))
    values = reference.lookup(table.data, table.spec, torch.arange(40), None, torch.float32)
    table, values, x = table.to(DEVICE), values.to(DEVICE), torch.randn(3, 44, device=DEVICE)
    assert_near(table.bag(indices([range(40)]), mode="sum")[0], values.sum(0), 2e-5)
    for tokens in x[:1], x:
        assert_near(table.linear(tokens), F.linear(tokens, values), 2e-5)


# The interpreter has no product of bfloat16.
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + (DEVICE == "cuda")])
@pytest.mark.parametrize("tokens", [1, 5, 130][: 2 + (DEVICE == "cuda")])
def test_linear_in_half_precision(table, assert_near, dtype, tokens):
    values = reference.lookup(table.data, table.spec, torch.arange(10), None, torch.float32)
    x = torch.randn(tokens, table.width).to(dtype)
    out = table.to(DEVICE).linear(x.to(DEVICE))
    assert out.dtype == dtype
    assert_near(out.float().cpu(), F.linear(x.float(), values), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("settings", [{}, {"budget": 5}])
def test_the_limit_of_float16_and_negated_views(settings):
    table = embpack.quantize((torch.randn(99, 32).sign() * 65504).half(), **settings)
    ids, x = torch.tensor([[1], [2]]), torch.randn(1, 32, dtype=torch.cfloat).conj().imag
    expected = reference.lookup(table.data, table.spec, ids[:, 0], None, torch.float16)
    product, table = reference.linear(table.data, table.spec, x, None), table.to(DEVICE)
    for found in table.lookup(ids.to(DEVICE))[:, 0], table.bag(ids.to(DEVICE)):
        torch.testing.assert_close(found.cpu(), expected)
    negated = torch._neg_view((-x).to(DEVICE))
    torch.testing.assert_close(table.linear(negated).cpu(), product, rtol=1e-4, atol=5)


def test_a_collection_of_unlike_tables(make_packed, make_adaptive, assert_near):
    tables = [make_packed(9, bits=5, width=20), make_adaptive(9, 12), make_packed(9, width=8)]
    modes = {"a": "sum", "b": "mean", "c": "max"}
    ids, offsets = torch.randint(9, (12,)), torch.tensor([0, 3, 3, 5, 8, 11, 12])
    datas, specs = [table.data for table in tables], [table.spec for table in tables]
    expected = reference.many_bags(datas, specs, [*modes.values()], ids, offsets, None, torch.float)
    collection = embpack.TableCollection(dict(zip(modes, tables, strict=True)), mode=modes)
    assert_near(collection.to(DEVICE).bag(ids.to(DEVICE), offsets.to(DEVICE)).cpu(), expected)


def test_topk(table, monkeypatch):
    monkeypatch.setattr(search, "_SPARE_CANDIDATES", 1)
    values = reference.lookup(table.data, table.spec, torch.arange(10), None, torch.float32)
    x = torch.randn(1, table.width)
    expected = torch.cdist(x, values).masked_fill(~values.any(1), torch.inf).topk(3, largest=False)
    scores, ids = table.to(DEVICE).topk(x.to(DEVICE), 3, metric="l2")
    torch.testing.assert_close((scores.cpu(), ids.cpu()), tuple(expected))


class Launches(TorchDispatchMode):
    """Lists Triton's launches, which it skips, and each operator of torch that computes."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        monkeypatch.setattr(triton, "_launch", lambda one, *_, **__: self.names.append(one))
        monkeypatch.setattr(calls, "_unobserved", lambda *_: True)  # look inside our operators

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("fields", [None, {}, {"codes": "trellis", "lean": True}])
def test_the_number_of_launches(monkeypatch, make_packed, make_adaptive, fields):
    packed = make_packed(50, bits=5, group_size=7, width=96).to(DEVICE)
    table = packed if fields is None else make_adaptive(50, 96, **fields).to(DEVICE)
    collection = embpack.TableCollection({"a": table, "b": packed}, mode={"a": "max", "b": "sum"})
    ids, offsets, weights = indices([1, 2, 0]), indices([0, 1, 3]), torch.ones(3, device=DEVICE)
    x, bias = torch.ones(512, 96, device=DEVICE).half(), torch.ones(50, device=DEVICE)
    product = 1 if fields is None else 2
    for launches, call in [
        (1, lambda: table.lookup(ids, row_map=ids)),
        (1, lambda: table.bag(ids, offsets, mode="sum", per_sample_weights=weights)),
        (1, lambda: table.bag(ids, offsets, mode="max", padding_idx=2)),
        (2, lambda: table.bag(ids[None])),
        (1, lambda: collection.bag(ids, offsets)),
        (product, lambda: table.linear(x[0], bias)),
        (product, lambda: table.linear(x, bias)),
    ]:
        counter = Launches(monkeypatch)
        call()  # the first call also sends the table's facts
        counter.names.clear()
        with counter:
            call()
        assert len(counter.names) == launches, counter.names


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
        with pytest.raises(InterpreterError, match="id is out of range"):
            call(indices([[0, bad]]))
    with pytest.raises(InterpreterError, match="offsets must rise"):
        table.bag(indices([0, 1]), indices([0, bad]))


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
    names = {"lookup", "bag", "many_bags", "prepare", "multiply", "multiply:tensor-cores"}
    assert set(printed.split()) == {*names, "multiply:matrix-cores"}
