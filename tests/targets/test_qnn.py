"""Every session here has CPU fallback disabled, so what passes ran on the HTP simulator."""

import pytest
import torch
import zoo
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import embpack
from embpack.integrations.llama2c import load_checkpoint, load_tokenizer
from embpack.nn import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear, activations
from embpack.sources.opening import open_model
from embpack.targets import open_exported, run_export
from embpack.targets.qnn import runtime
from embpack.targets.qnn.interfaces import StepRunner
from embpack.tasks.encoder import EncoderRunner
from embpack.tasks.sampling import sample_ids

pytest.importorskip("onnxruntime_qnn")


def decibels(expected, found):
    return float(20 * (expected.norm() / (expected - torch.as_tensor(found)).norm()).log10())


def on_htp(path, soc="SM8650", **inputs):
    session = runtime.htp_session(runtime.context_path(path), soc)
    return session.run(None, {name: value.numpy() for name, value in inputs.items()})


class Tied(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.lookup = QuantizedEmbedding(table)
        self.head = QuantizedLinear(table, bias=torch.randn(table.rows))

    def forward(self, ids):
        rows = self.lookup(ids)
        return rows, self.head(rows)


@pytest.mark.parametrize(
    ("bits", "width", "group_size", "grid", "soc"),
    [
        (4, 64, 32, "symmetric", "SM8650"),
        (4, 172, 48, "zero_point", "SM8650"),
        (4, 51, "row", "symmetric", "SM8650"),
        (2, 64, 16, "symmetric", "SM8750"),
        (2, 50, "row", "zero_point", "SM8650"),
        (8, 64, "row", "symmetric", "SM8750"),
        (8, 40, 32, "zero_point", "SM8650"),
    ],
)
def test_a_tied_table_keeps_its_values(tmp_path, bits, width, group_size, grid, soc):
    weight = torch.randn(60, width)
    weight[7], weight[8, :8] = 0, weight[8].max()  # a scale of zero, and the byte 255
    model = Tied(embpack.quantize(weight, bits=bits, group_size=group_size, grid=grid))
    first, second = torch.arange(60).view(2, 2, 15)
    path = embpack.export(
        model, second, tmp_path / "tied.onnx", target="qnn", soc=soc, calibration=[first]
    )
    with torch.no_grad():
        rows, scores = map(decibels, model(first), on_htp(path, soc, ids=first))
    assert rows > 70
    assert scores > 50


@pytest.mark.parametrize(("bits", "most_bytes"), [(4, 0.6), (2, 0.35)])
def test_the_context_binary_holds_the_table_packed(tmp_path, bits, most_bytes):
    table = embpack.quantize(torch.randn(8192, 256), bits=bits, group_size=32)
    ids = torch.tensor([8191, 0, 77])
    path = embpack.export(table, ids, tmp_path / "table.onnx", target="qnn")
    for file in (path, tmp_path / "table_ctx_qnn.bin"):
        assert file.stat().st_size < most_bytes * table.shape.numel()
    assert decibels(table.lookup(ids), on_htp(path, ids=ids)[0]) > 70


@pytest.mark.parametrize(("kind", "bits"), [("mistral", 4), ("gpt2", 8)])
def test_a_language_model_steps_through_its_cache(random_model, tmp_path, kind, bits):
    model = random_model(kind, body_bits=bits)
    path = embpack.export(model, None, tmp_path / "model.onnx", target="qnn", max_seq_len=12)
    runner, ids = open_exported(path).runner, torch.randint(96, (12,))
    runner.feed(ids.flip(0)[:5])
    runner.reset()
    on_cpu = StepRunner.in_session(runtime.cpu_session(path)).feed(ids)
    assert decibels(model(ids[None]).logits[0], on_cpu) > 40
    assert decibels(on_cpu, runner.feed(ids)) > 40
    with pytest.raises(ValueError, match="13 tokens do not fit"):
        runner.feed(ids[:1])


def test_stories260k_tells_its_story_at_16a4w(data_dir, tmp_path):
    model = load_checkpoint(data_dir / "llama2c" / "stories260K.bin")
    tokenizer = load_tokenizer(data_dir / "llama2c" / "tok512.bin")
    samples = sample_ids(model, tokenizer, count=16, length=48, seed=0)
    embpack.prepare(model, "16a4w", bits=4)
    with torch.no_grad():
        model(samples)
    embpack.convert(model)
    path = embpack.export(model, None, tmp_path / "story.onnx", target="qnn", max_seq_len=16)
    runner, ids = open_exported(path).runner, tokenizer("Once upon")["input_ids"]
    logits = runner.feed(torch.tensor(ids))
    while len(ids) < 12:
        ids.append(int(logits[-1].argmax()))
        logits = torch.cat([logits, runner.feed(torch.tensor(ids[-1:]))])
    assert "Once upon a time, there was a little" in tokenizer.decode(ids)
    assert (
        decibels(StepRunner.in_session(runtime.cpu_session(path)).feed(torch.tensor(ids)), logits)
        > 35
    )


def sink_model():
    """As in trained models, one MLP gives a few tokens huge activations: here, the ids 0 and 1."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = LlamaConfig(**shape, num_hidden_layers=2, initializer_range=0.2, bos_token_id=1)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    table, layer = model.model.embed_tokens.weight, model.model.layers[0]
    table[:, 0], layer.self_attn.o_proj.weight[0] = 0, 0
    table[:2, 0] = 6
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight[0] = 10 * torch.eye(32)[0]
    layer.mlp.down_proj.weight[:, 0] *= 10
    model.lm_head.weight[:2] = 0  # so that calibration seldom samples them
    return model


def test_a_huge_token_anywhere_is_right_and_leaves_the_others_their_precision(tmp_path):
    model = sink_model()
    embpack.quantize_model(model, recipe="w8", overrides={"*": {"method": "minmax"}})
    path = embpack.export(
        model, None, tmp_path / "m.onnx", target="qnn", max_seq_len=8, check=False
    )
    ids = torch.tensor([1, 9, 30, 1, 17, 0, 52, 8])
    output = model(ids[None], output_hidden_states=True)
    peaks = output.hidden_states[1][0].abs().amax(1)
    assert peaks[ids < 2].min() > 500 * peaks[ids >= 2].max()
    found = open_exported(path).runner.feed(ids)
    assert min(map(decibels, output.logits[0], found)) > 45


def test_an_encoder_pools_only_its_tokens(random_model, word_tokenizer, tmp_path):
    model, texts = random_model("bert", body_bits=8), ["w3 w4", "w5 w6 w7 w8 w9 w10 w11 w12"]
    path = embpack.export(
        model, None, tmp_path / "bert.onnx", target="qnn", tokenizer=word_tokenizer, max_seq_len=8
    )
    expected = EncoderRunner(model, word_tokenizer).embed(texts)
    assert decibels(expected, open_exported(path).runner.embed(texts)) > 35


@pytest.mark.parametrize(("recipe", "length"), [(None, 128), ("16a8w", 24)])
def test_a_static_model_gives_its_vectors(recipe, length, tmp_path):
    model = open_model(zoo.save("static", tmp_path / "float")).model
    embpack.quantize_model(model, target="qnn", recipe=recipe)
    path = embpack.export(model, None, tmp_path / "static.onnx", target="qnn", max_seq_len=length)
    texts = ["a", "the old bridge", "the " * (length // 3)]
    expected = model.encode(texts, convert_to_tensor=True)
    assert min(map(decibels, expected, open_exported(path).runner.embed(texts))) > 35


class UnitRows(QuantizedEmbedding):
    def forward(self, ids):
        return nn.functional.normalize(super().forward(ids), dim=-1)


def test_vectors_are_normalized_as_a_sentence_model_s_are(tmp_path):
    weight = torch.randn(60, 64) * torch.linspace(0.2, 1, 60)[:, None]
    model, ids = UnitRows(embpack.quantize(weight, bits=8, target="qnn")), torch.arange(60)[None]
    exported = run_export(model, ids, tmp_path / "unit.onnx", target="qnn")
    assert decibels(model(ids), on_htp(exported.path, ids=ids)[0]) > 45
    assert exported.size == sum(file.stat().st_size for file in tmp_path.glob("unit_ctx*"))


def test_a_size_bounds_the_context_binary(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=512, num_hidden_layers=1))
    options = {"target": "qnn", "size": "1.6MB", "fast": True, "max_seq_len": 8}
    shipped = embpack.ship(model, tmp_path / "m.onnx", **options)
    size = sum(file.stat().st_size for file in tmp_path.glob("m_ctx*"))
    assert 1_200_000 < size <= 1_600_000
    assert str(shipped.checks[-1]) == f"size: {size:,} bytes, of at most 1,600,000"


def test_a_recipe_s_own_grids_are_kept(tmp_path):
    model, x = QuantizedLinear(embpack.quantize(torch.randn(32, 32))), torch.randn(4, 32)
    for place, scale in (("act_in", 2e-4), ("act_out", 1e-4)):  # the second clips
        grid = activations.StaticQuantizer(scale=scale, zero_point=30000, low=0, high=65535)
        activations.attach(model, place, grid)
    path = embpack.export(model, x, tmp_path / "linear.onnx", target="qnn")
    assert decibels(model(x), on_htp(path, input_1=x)[0]) > 50


def test_small_results_survive_negative_scales_on_a_wide_grid(tmp_path):
    table = embpack.quantize(torch.randn(64, 64), bits=8, group_size="row", grid="symmetric")
    assert (table.parts().scales < 0).any()
    model, x = QuantizedLinear(table), torch.randn(4, 64)
    x[0] *= 1000  # as a first token does, which leaves the others a few steps
    path = embpack.export(model, x, tmp_path / "linear.onnx", target="qnn")
    (on_cpu,) = runtime.cpu_session(path).run(None, {"input_1": x.numpy()})
    assert decibels(torch.tensor(on_cpu[1:]), on_htp(path, input_1=x)[0][1:]) > 20


class Scaled(QuantizedEmbedding):
    def forward(self, ids):
        rows = super().forward(ids)
        return rows * 0.125, rows * 3.0


def test_constants_with_equal_codes_keep_their_own_scales(tmp_path):
    model, ids = Scaled(embpack.quantize(torch.randn(9, 32))), torch.arange(9)
    path = embpack.export(model, ids, tmp_path / "scaled.onnx", target="qnn")
    assert min(map(decibels, model(ids), on_htp(path, ids=ids))) > 60


def test_refusals_name_the_remedy(random_model, tmp_path):
    def export(model, inputs=None, **options):
        embpack.export(model, inputs, tmp_path / "model.onnx", target="qnn", **options)

    table = embpack.quantize(torch.randn(32, 32))
    dynamic = QuantizedLinear(table)
    activations.attach(dynamic, "act_in", activations.DynamicQuantizer(low=-128, high=127))
    with pytest.raises(ValueError, match=r"q_proj.weight is float: .*recipe=.16a4w"):
        export(random_model("mistral"))
    with pytest.raises(ValueError, match=r"static 16-bit activations.*recipe=.16a4w"):
        export(dynamic, torch.randn(2, 32))
    with pytest.raises(ValueError, match=r"no form for embpack.bag"):
        export(QuantizedEmbeddingBag(table), torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match="SM8650 or SM8750"):
        export(table, soc="SM1")
    with pytest.raises(ValueError, match="40 positions"):
        export(random_model("mistral"), max_seq_len=41)
    with pytest.raises(ValueError, match=r"shapes \[\[3\]\], got \[\[4\]\]"):
        export(table, calibration=[torch.arange(4)])
    assert not list(tmp_path.iterdir())
