"""Models that keep a state beside their keys and values. `make families` converts each of them."""

import pytest
import sweep
import torch
from torch import nn
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import embpack
from embpack.nn import QuantizedEmbedding
from embpack.targets.checks import agreement_db
from embpack.tasks.recurrent import linear_attention


@pytest.mark.parametrize("step", ["onnx", "executorch"])
@pytest.mark.parametrize("name", ["lfm2", "granitemoehybrid", "qwen3_5"])
def test_a_hybrid_s_graph_computes_its_own_function(name, step, tmp_path):
    pytest.importorskip(step)
    assert sweep.Row(name, tmp_path, convert=False).cell(step) == (sweep.UNCONVERTED, "")


@pytest.mark.parametrize("tokens", [1, 2, 3, 129])
def test_the_delta_rule_stays_exact_on_keys_that_repeat(tokens):
    q, v, state = (
        torch.randn(2, tokens, 3, 8),
        torch.randn(2, tokens, 3, 4),
        torch.randn(2, 3, 8, 4),
    )
    k = nn.functional.normalize(1 + 0.1 * torch.randn_like(q), dim=-1)
    decay, beta = -0.01 * torch.rand(2, tokens, 3), 1 - 0.1 * torch.rand(2, tokens, 3)
    expected = torch_recurrent_gated_delta_rule(q, k, v, decay, beta, state, True)
    found = linear_attention(q * 8**-0.5, k, v, state, decay, beta)
    assert min(map(agreement_db, expected, found)) > 100


class BothRules(QuantizedEmbedding):
    def forward(self, ids, state):
        x = super().forward(ids).unflatten(2, (2, 16)) / 4
        q, k, v, decay, beta = x[..., :4], x[..., 4:8], x[..., 8:], x[..., 0], x[..., 1].sigmoid()
        return [linear_attention(q, k, v, state, -decay.abs(), each) for each in (None, beta)]


@pytest.mark.parametrize(("portable", "operator"), [(False, "LinearAttention"), (True, "Scan")])
def test_onnx_runs_both_rules_on_any_number_of_tokens(portable, operator, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, state = BothRules(embpack.quantize(torch.randn(9, 32))), torch.randn(2, 2, 4, 8)
    path, free = tmp_path / "m.onnx", ({1: torch.export.Dim.DYNAMIC}, None)
    inputs = torch.zeros(2, 3, dtype=torch.long), state
    embpack.export(model, inputs, path, portable=portable, dynamic_shapes=free)
    assert [node.op_type for node in onnx.load(path).graph.node].count(operator) == 2
    session = runtime.InferenceSession(path)
    for ids in (torch.randint(9, (2, 1)), torch.randint(9, (2, 70))):
        names = (spec.name for spec in session.get_inputs())
        found = session.run(None, dict(zip(names, (ids.numpy(), state.numpy()), strict=True)))
        expected = [x for pair in model(ids, state) for x in pair]
        assert min(map(agreement_db, expected, map(torch.from_numpy, found))) > 80
