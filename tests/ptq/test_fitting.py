import copy

import pytest
import torch
from torch import nn

import embpack
from embpack import ptq
from embpack.integrations.llama2c import load_checkpoint
from embpack.integrations.transformers.blocks import Structure
from embpack.pipeline import awq
from embpack.pipeline.drift import LayerInputs, Rows
from embpack.ptq.session import session_of
from embpack.tasks import task_of
from embpack.tasks.sampling import sample_ids


def quantized(model, recipe, batches, **options):
    model = embpack.prepare(copy.deepcopy(model), recipe, **options)
    for batch in batches:
        model(batch)
    return embpack.convert(model)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "gemma", "phi3"])
@torch.no_grad()
def test_folded_scales_keep_the_function(make_lm, ids, sqnr, kind):
    reference = make_lm(kind)
    model = embpack.prepare(copy.deepcopy(reference), "16a8w")
    model(ids)
    ptq.set_mode(model, "quantized")
    simulated = model(ids).logits
    chosen = {w.module: w.scales_at("act_in") for w in ptq.wrappers_of(model).values()}
    logits = embpack.convert(model)(ids).logits
    assert sqnr(logits, simulated) > 55
    assert sqnr(logits, reference(ids).logits) > 25
    recovered, _ = awq.folded_scales(*(task_of(m).structure().folds for m in (model, reference)))
    assert len(recovered) == {"gpt2": 6, "phi3": 8}.get(kind, 14)
    for module, scales in recovered.items():
        assert scales.max() / scales.min() > 1.05
        torch.testing.assert_close(scales, chosen[module], rtol=0.01, atol=0)


@torch.no_grad()
def test_each_stage_of_the_fit_helps_on_new_text(data_dir, monkeypatch):
    model = load_checkpoint(data_dir / "llama2c/stories260K.bin")
    # Knowing the blocks gains a few percent, which the luck of one draw can hide.
    draws = [sample_ids(model, count=96, length=48, seed=seed) for seed in range(4)]

    def divergence(**options):
        total = 0
        for known, new in (samples.split(48) for samples in draws):
            exact = model(new).logits.log_softmax(-1)
            fitted = quantized(model, "w4", [known], bits=8, **options)
            total += (exact.exp() * (exact - fitted(new).logits.log_softmax(-1))).sum()
        return total

    whole, plain = divergence(), divergence(overrides={"*_proj.weight": {"observer": "search"}})
    monkeypatch.setattr("embpack.tasks.base.structure_of", lambda model: Structure())
    assert whole < divergence() < 0.65 * plain


def test_only_a_channel_that_stands_out_gets_a_scale():
    energy = torch.rand(64) + 0.5
    energy[7] = 1e4
    scales = awq.balancing_scales(energy, torch.ones(64))
    assert scales[7] > 6
    assert (scales[energy < 2] - 1).abs().max() < 0.04


def test_skipping_one_consumer_turns_its_fold_off(make_lm, ids, sqnr):
    model = make_lm()
    fitted = quantized(model, "w8", [ids], overrides={"*.k_proj": None, "*.up_proj": None})
    assert sqnr(fitted(ids).logits, model(ids).logits) > 30


def test_folding_leaves_shared_memory_alone(make_lm, ids):
    model = embpack.prepare(make_lm(), "w4")
    gain = model.model.layers[0].input_layernorm.weight
    before = gain.detach().clone()
    model(ids)
    assert not torch.equal(embpack.convert(model).model.layers[0].input_layernorm.weight, before)
    assert torch.equal(gain, before)


def test_drift_is_undone_where_it_is_predictable_and_not_where_it_is_noise():
    exact, weight = torch.randn(2000, 48), torch.randn(8, 48)
    shrunk = LayerInputs(Rows([0.8 * exact]), Rows([exact])).corrected(weight, None)
    torch.testing.assert_close(shrunk, weight / 0.8, rtol=0.03, atol=0.02)
    noise = torch.randn(2000, 8)
    stream = Rows([0 * noise]), Rows([noise])
    change = LayerInputs(Rows([exact]), Rows([exact])).corrected(weight, stream) - weight
    assert change.norm() < 0.6 * torch.linalg.lstsq(exact, noise).solution.norm()


def test_the_fit_replays_a_bounded_sample(make_net):
    model = embpack.prepare(make_net(), "w4", fit_tokens=100)
    for _ in range(30):
        model(torch.randint(96, (2, 10)))
    replayed = []
    model.register_forward_pre_hook(lambda _, args: replayed.append(args[0].numel()))
    embpack.convert(model)
    assert sum(replayed) == 100


def test_calibrating_by_generate_records_whole_sequences(make_lm, ids):
    model = embpack.prepare(make_lm(), "16a4w")
    text = model.generate(ids[:2, :4].clamp(min=3), max_new_tokens=9, min_new_tokens=9)
    (sample,) = session_of(model).meter.result().samples
    assert torch.equal(sample.call.kwargs["input_ids"], text[:, :-1])
    assert embpack.convert(model).generate(text, max_new_tokens=2, min_new_tokens=2).shape[1] == 15


def test_the_same_data_gives_the_same_bytes(make_lm, ids):
    model = make_lm()
    first, second = (quantized(model, "16a4w", ids.split(2)).state_dict() for _ in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)


def test_branches_repeats_and_calls_that_cannot_be_replayed(sqnr):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.paths = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
            self.norm = nn.BatchNorm1d(32)

        def forward(self, x, path):
            layer = self.paths[len(path)]
            return self.norm(layer(layer(x)))

    model, x = Branching(), torch.randn(200, 32)
    paths = [[], [0], [object(), object()]]
    exact = [model(x, path) for path in paths]
    embpack.prepare(model, "16a4w")
    for path in paths:
        model(x, path)
    embpack.convert(model)
    assert model.training
    assert model.norm.num_batches_tracked == 6
    assert all(sqnr(model(x, path), y) > 17 for path, y in zip(paths, exact, strict=True))


def test_an_interrupted_fit_can_go_on(make_lm, ids, sqnr):
    model = make_lm()
    exact = embpack.prepare(model, "16a8w")(ids).logits

    def interrupt(done, total):
        if done == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embpack.convert(model, progress=interrupt)
    assert torch.equal(model(ids).logits, exact)
    assert sqnr(embpack.convert(model)(ids).logits, exact) > 30


@pytest.mark.parametrize("x", [torch.zeros(4, 32), torch.ones(1, 32), torch.full((3, 32), 1e12)])
def test_degenerate_calibration_gives_finite_results(x):
    model = quantized(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), "16a4w", [x])
    assert model(x).isfinite().all()
