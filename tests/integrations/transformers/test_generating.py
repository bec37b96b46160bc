"""`compile` against the same model's plain `generate`."""

import os
from collections import Counter

import pytest
import torch
import zoo

import embpack
from embpack.kernels import compiler

NAMES = ["qwen2", "qwen3_moe"]
if os.environ.get("EMBPACK_EVERY_TARGET"):
    NAMES += ["llama", "gpt2", "phi3", "gpt_oss", "lfm2", "gemma4_text", "qwen3_5_moe_text"]
IDS = torch.tensor([[1, 1, 7, 9, 30], [5, 6, 7, 8, 9]])


def quantized(name, **settings):
    model = zoo.transformers_model(name)
    embpack.quantize_model(model, fast=True, **settings)
    return model


def logits_of(model, tokens=3):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    counts = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    output = model.generate(IDS, attention_mask=(IDS != 1).long(), **counts, **options)
    return torch.stack(output.logits)


def assert_same_logits(compiled, model, tokens=3):
    expected = logits_of(model, tokens)
    assert (logits_of(compiled, tokens) - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture
def graphs(monkeypatch):
    """The operators of each graph that is compiled. It then runs as it is, without Inductor."""
    found = []

    def as_it_is(module, inputs, **options):
        found.append(Counter(str(node.target) for node in module.graph.nodes))
        return module.forward

    torch.compiler.reset()
    monkeypatch.setattr(compiler, "compile_with_inductor", as_it_is)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_serves_every_call_and_gives_the_same_logits(name, graphs):
    model = quantized(name, recipe="w4")
    compiled = embpack.compile(model)
    for tokens in 3, 4:
        assert_same_logits(compiled, model, tokens)
    (graph,) = graphs
    assert graph["embpack.linear.default"] == 0
    assert model.generation_config.cache_implementation is None
    if name == "qwen2":  # q, k and v; o; gate and up; down; the head
        assert (graph["embpack.many_linears.default"], graph["embpack.attend.default"]) == (5, 1)


def test_a_window_that_fills_takes_one_more_graph(graphs):
    model = quantized("gemma3_text", recipe="w4")
    assert_same_logits(embpack.compile(model), model, tokens=model.config.sliding_window)
    assert len(graphs) == 2


def test_unpacked_trellis_codes_through_inductor():
    torch.compiler.reset()
    model = quantized("llama", size="5.5bpw")
    assert model.lm_head.table.format.codes == "trellis"
    assert_same_logits(embpack.compile(model, max_seq_len=64, unpack=True), model)


def test_an_input_that_changes_between_its_uses_is_not_shared(graphs):
    first, second = (embpack.quantize(torch.randn(8, 32)) for _ in range(2))

    def both(x):
        x = x + 1
        before = first.linear(x)
        x.mul_(2)
        return before, second.linear(x)

    x = torch.randn(1, 32)
    found = torch.compile(both, backend=compiler.CpuBackend(unpack=False))(x)
    torch.testing.assert_close(found, both(x))
    assert graphs[0]["embpack.many_linears.default"] == 2


def test_what_cannot_generate_is_refused():
    for model in zoo.transformers_model("electra"), torch.nn.Linear(2, 2), "a name":
        with pytest.raises(TypeError, match="a transformers model that generates"):
            embpack.compile(model)
    with pytest.raises(ValueError, match="max_seq_len"):
        embpack.compile(zoo.transformers_model("llama"), max_seq_len=0)
