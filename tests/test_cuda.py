"""What users do on a GPU, against the same on the CPU. kernels/test_triton.py has the kernels."""

import copy
import subprocess
import sys

import pytest
import torch

import embpack
from embpack.tasks import running

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SETTINGS = [{}, {"budget": 4.25}, {"budget": 3, "codes": "trellis"}, {"grid": "nonlinear"}]


def assert_near(found, expected, tolerance=1e-3):
    found, expected = found.detach().float().cpu(), expected.detach().float().cpu()
    assert (found - expected).norm() <= tolerance * expected.norm()


def language_model():
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=512, num_attention_heads=4, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("settings", [{}, {"recipe": "w4"}, {"size": "4.5bpw", "fast": True}])
def test_a_model_is_quantized_run_and_saved(settings, tmp_path):
    model, ids = language_model().to(GPU), torch.randint(3, 512, (4, 20), device=GPU)
    floats = model(ids).logits
    embpack.quantize_model(model, calibration=[ids], **settings)
    logits = model(ids).logits
    assert_near(logits, floats, 0.4)
    assert model.generate(ids[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 23)
    embpack.save(model, tmp_path / "model")
    with embpack.kernels.exact_activations():
        assert_near(logits, embpack.load(tmp_path / "model")(ids.cpu()).logits)
    with torch.autocast(GPU, torch.bfloat16):
        cast = model(ids).logits
    assert cast.dtype == torch.bfloat16
    assert_near(cast, logits, 0.05)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", [False, True])
def test_a_size_is_fitted_as_on_the_cpu(whole, dtype, given, monkeypatch):
    monkeypatch.setattr(running, "_DEVICE_SHARE", float(whole))
    monkeypatch.setattr(running, "MOST_WIDENED", 0)
    source, ids = language_model().to(dtype), torch.randint(3, 512, (16, 64))
    calibration = [torch.randint(3, 512, (32, 64))] if given else None
    errors, places = [], set()

    def note_places(layer, inputs):
        places.add((inputs[0].is_cuda, layer.weight.is_cuda))

    for device in None, GPU:
        model = copy.deepcopy(source)
        hook = model.model.layers[0].mlp.down_proj.register_forward_pre_hook(note_places)
        report = embpack.quantize_model(
            model, size="4.5bpw", calibration=calibration, device=device
        )
        hook.remove()
        assert 0.99 * report.size.limit < report.size.used <= report.size.limit
        assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
        errors.append((model(ids).logits - source(ids).logits).float().norm().item())
    assert (True, whole) in places
    assert errors[1] == pytest.approx(errors[0], rel=0.1)
    logits = model(ids).logits
    assert_near(model.to(GPU)(ids.to(GPU)).logits, logits, 0.03)
    assert model.generate(ids[:2].to(GPU), min_new_tokens=3, max_new_tokens=3).shape == (2, 67)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_table_is_made_trained_through_and_updated(settings):
    weight, x = torch.randn(3000, 96), torch.randn(5, 96)
    table, twin = (embpack.quantize(w, **settings) for w in (weight.to(GPU), weight))
    assert torch.equal(table.data.cpu(), twin.data)
    gradients = []
    for each in table, twin:
        inputs = x.to(each.device, copy=True).requires_grad_()
        each.linear(inputs).square().sum().backward()
        gradients.append(inputs.grad)
        embpack.update(each, [4], 3 * inputs[:1])
        assert each.topk(inputs[0], 1, metric="l2")[1] == 4
    assert_near(*gradients)


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_a_search_in_several_runs(settings, monkeypatch):
    monkeypatch.setattr(embpack.kernels.search, "_SCORES_AT_ONCE", 16 * 8192)
    table, x = embpack.quantize(torch.randn(20_000, 96), **settings), torch.randn(16, 96)
    allowed = torch.rand(20_000) < 0.5
    expected = (x @ table.dequantize().T).masked_fill(~allowed, -torch.inf).topk(10).values
    assert_near(table.to(GPU).topk(x.to(GPU), 10, allowed=allowed.to(GPU))[0], expected, 1e-5)


def test_compiled_into_a_cuda_graph():
    model = torch.nn.Sequential(torch.nn.Embedding(512, 96), torch.nn.Linear(96, 512))
    model[1].weight = model[0].weight
    embpack.quantize_model(model, budget=5, method="search")
    compiled = torch.compile(copy.deepcopy(model).to(GPU), fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for ids in torch.randint(512, (4, 3)):
            assert_near(compiled(ids.to(GPU)), model(ids))


def test_rows_beyond_four_gigabytes():
    pattern = embpack.quantize(torch.randn(1024, 96)).to(GPU)
    table = embpack.PackedTable(pattern.data.repeat(80_000, 1), pattern.format)
    last, x = torch.arange(1024, device=GPU) + table.rows - 1024, torch.randn(1, 96, device=GPU)
    assert table.nbytes > 2**32
    assert_near(table.lookup(last.int()), pattern.dequantize())
    assert_near(table.bag(last[:, None]), pattern.dequantize())
    assert_near(table.linear(x)[:, last], pattern.linear(x))


def test_a_bad_id_is_asserted_on():
    script = """
import torch, embpack
embpack.quantize(torch.randn(10, 32)).to("cuda").lookup(torch.tensor([10]).cuda()).cpu()
"""
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert failed.returncode
    assert "an id is out of range" in failed.stderr
