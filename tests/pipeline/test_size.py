"""`size=`: one budget of bytes for a whole model."""

import copy
import pickle
import re
from functools import reduce
from operator import or_

import pytest
import torch
import transformers
from torch import nn

import embpack
from embpack.api.models import make_request
from embpack.cli import main
from embpack.errors import InputError
from embpack.formats import AdaptiveFormat
from embpack.nn.swap import packed_tables
from embpack.pipeline.allocate import allocate
from embpack.pipeline.fit import fit
from embpack.pipeline.measure import measure
from embpack.pipeline.plan import plan
from embpack.quantizers.allocation import RateDistortionCurve, allocate_bytes
from embpack.sizes import Size, in_words
from embpack.targets import formats_of
from embpack.tasks import task_of
from embpack.tasks.running import CastingMatmul
from embpack.tasks.sampling import sample_ids


class Towers(nn.Module):
    """The output hardly depends on `quiet`."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(400, 64)
        self.loud, self.quiet, self.unused = (nn.Linear(64, 128) for _ in range(3))

    def forward(self, ids):
        rows = self.items(ids)
        return self.loud(rows) + self.quiet(rows) / 16


IDS = torch.randint(100, (4, 8, 32), generator=torch.Generator().manual_seed(0))


def llama(dtype=torch.float32, width=64):
    config = transformers.LlamaConfig(
        vocab_size=320,
        hidden_size=width,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=10,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def saved_bytes(model, folder):
    embpack.save(model, folder, force=True)
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def bits(report):
    return {entry.names[0]: entry.bits_per_weight for entry in report.tables}


@torch.no_grad()
def kl(model, reference):
    ids = sample_ids(reference, count=32, length=8, seed=99)
    ours, theirs = (m(ids).logits.float().log_softmax(-1) for m in (model, reference))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("76MB", 76_000_000),
        ("1.5 gb", 1_500_000_000),
        ("2MiB", 2**21),
        (999, 999),
        ("4.5bpw", 900),
        ("50%", 1600),
    ],
)
def test_a_size_is_read_in_bytes(text, expected):
    assert Size.parse(text).in_bytes(1600, 3200) == expected


@pytest.mark.parametrize("text", ["76", "MB", "-1MB", "nanMB", "1e9", 4.5, True])
def test_a_size_that_is_none_is_refused(text):
    with pytest.raises((ValueError, TypeError), match="76MB"):
        embpack.quantize_model(Towers(), size=text)


def test_sizes_in_words_round_the_safe_way():
    for nbytes in torch.randint(1, 10**6, (50,)).tolist():
        for exact in (nbytes, nbytes**2):
            down, up = (Size.parse(in_words(exact, up=up)).nbytes for up in (False, True))
            assert 0.998 * exact <= down <= exact <= up <= 1.002 * exact


def test_curves_come_close_to_the_best_of_all_picks():
    for _ in range(10):
        demands = torch.rand(6).double() ** 4
        sizes, errors = [2, 3, 4, 6], [1.0, 0.25, 0.06, 0.004]
        curves = [
            RateDistortionCurve(d[None], torch.ones(1, dtype=torch.long), sizes, errors)
            for d in demands
        ]
        spare = int(torch.randint(20, ()))
        picks = torch.tensor([sum(steps) for steps in allocate_bytes(curves, spare)])
        every = torch.cartesian_prod(*[torch.arange(4)] * 6)
        every = every[torch.tensor(sizes)[every].sum(1) <= 12 + spare]
        costs = torch.tensor(errors).double()
        assert torch.tensor(sizes)[picks].sum() <= 12 + spare
        assert costs[picks] @ demands <= 1.2 * (costs[every] @ demands).min()


@pytest.mark.parametrize(
    ("size", "dtype", "settings"),
    [
        (45_000, torch.float32, {}),
        (70_000, torch.bfloat16, {"fast": True}),
        (60_000, torch.float32, {"skip": "*.k_proj"}),
    ],
)
def test_the_saved_weights_fill_the_size(size, dtype, settings, tmp_path):
    model = llama(dtype)
    report = embpack.quantize_model(model, size=size, **settings)
    assert 0.98 * size <= saved_bytes(model, tmp_path) <= report.size.used <= size
    codes = {table.format.codes for table in packed_tables(model).values()}
    assert codes == {settings.get("codes", "trellis")}
    assert kl(embpack.load(tmp_path), model) < 1e-4


def test_it_beats_a_recipe_of_the_same_size(tmp_path):
    reference, uniform, sized = (llama(width=128) for _ in range(3))
    embpack.quantize_model(uniform, recipe="w4")
    report = embpack.quantize_model(sized, size=saved_bytes(uniform, tmp_path))
    assert kl(sized, reference) < 0.8 * kl(uniform, reference)
    assert re.search(r"model.layers.\*.mlp.up_proj x 2: .* bits a weight", str(report))


def test_bits_go_where_the_output_depends_on_them():
    model = Towers()
    reference = copy.deepcopy(model)
    found = bits(embpack.quantize_model(model, size="5bpw", calibration=IDS.unbind()))
    assert found["loud"] > found["quiet"] + 3
    assert found["quiet"] < found["unused"] <= found["loud"]
    widths = model.items.table.locate()[0].float()
    assert widths[:100].mean() > widths[100:].mean() + 1
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (model(IDS) - reference(IDS)).norm() < 0.06 * reference(IDS).norm()


def test_too_small_a_size_names_the_least_before_the_model_runs(tmp_path):
    model, ran = Towers(), []
    hook = model.register_forward_hook(lambda *_: ran.append(True))
    with pytest.raises(InputError, match="least that works") as refusal:
        embpack.quantize_model(model, size="2kB", calibration=IDS.unbind())
    assert not ran
    hook.remove()
    least = re.search(r"([\d.]+kB)\W+ ?\(", str(refusal.value))[1]
    embpack.quantize_model(model, size=least, calibration=IDS.unbind())
    assert saved_bytes(model, tmp_path) <= Size.parse(least).nbytes


def test_widths_that_were_given_are_kept_and_paid_for(tmp_path):
    model, overrides = Towers(), {"quiet": {"bits": 8}, "unused": None, "loud": {"group_size": 16}}
    with torch.inference_mode():
        embpack.quantize_model(model, size="64kB", calibration=IDS.unbind(), overrides=overrides)
    assert model.quiet.table.format.bits == 8
    assert model.loud.table.format.group_size == 16
    assert type(model.unused) is nn.Linear
    assert isinstance(model.items.table.format, AdaptiveFormat)
    assert 0.99 * 64_000 <= saved_bytes(model, tmp_path) <= 64_000


def test_a_recipe_takes_a_size(tmp_path):
    model = llama()
    report = embpack.quantize_model(model, size="80kB", recipe="16a4w")
    assert report.activations
    assert 0.94 * 80_000 <= saved_bytes(model, tmp_path) <= 80_000
    formats = [table.format for table in packed_tables(model).values()]
    assert all(map(formats_of("qnn").takes, formats))
    assert {fmt.bits for fmt in formats} == {4, 8}


def test_a_share_is_of_the_model_as_it_is_stored(tmp_path):
    model = llama(torch.bfloat16)
    half = sum(parameter.nbytes for parameter in model.parameters()) // 2
    embpack.quantize_model(model, size="50%", fast=True)
    assert 0.98 * half <= saved_bytes(model, tmp_path) <= half + 64


def test_a_prepared_model_keeps_to_its_size(tmp_path):
    model = embpack.prepare(llama(), "w4", size="72kB")
    model(torch.randint(320, (24, 10)))
    assert 0.94 * 72_000 <= saved_bytes(embpack.convert(model), tmp_path) <= 72_000


def test_one_measurement_serves_any_size_and_target():
    task = task_of(llama())
    measured = measure(task, plan(task, make_request({"size": "auto"})))
    for settings in ({"size": "45kB"}, {"size": "60kB", "target": "mlx"}):
        planned = plan(task, make_request(settings))
        fresh = measure(task, planned)
        ours, theirs = (fit(task, planned, allocate(planned, m), m) for m in (measured, fresh))
        assert len(ours.tables) == 15
        assert all(torch.equal(t.data, theirs.tables[name].data) for name, t in ours.tables.items())
    assert not packed_tables(task.model)


@pytest.mark.parametrize("done", [1, 3, 9])
def test_a_fit_goes_on_from_any_checkpoint_to_the_same_bytes(done):
    task, checkpoints = task_of(llama()), []
    planned = plan(task, make_request({"size": "60kB", "group_size": 32}))
    measured = measure(task, planned)
    steps = task, planned, allocate(planned, measured), measured
    whole = fit(*steps, checkpoint=lambda part: checkpoints.append(part) or part)
    start = pickle.loads(pickle.dumps(reduce(or_, checkpoints[:done])))
    resumed = fit(*steps, start=start)
    assert (len(start.tables), len(whole.divisors)) == (done, 8)
    assert all(torch.equal(t.data, whole.tables[name].data) for name, t in resumed.tables.items())


def test_catching_up_decodes_each_finished_layer_once(monkeypatch):
    task, parts, decoded = task_of(llama()), [], []
    planned = plan(task, make_request({"size": "60kB"}))
    measured = measure(task, planned)
    steps = task, planned, allocate(planned, measured), measured
    fit(*steps, checkpoint=lambda part: parts.append(part) or part)
    start = reduce(or_, parts[:9])
    kind = type(table := start.tables["model.layers.0.mlp.up_proj"])
    dequantize = kind.dequantize
    monkeypatch.setattr(kind, "dequantize", lambda t, *a: decoded.append(t) or dequantize(t, *a))
    fit(*steps, start=start)
    assert len(measured.samples) > 1
    assert sum(each is table for each in decoded) == 1


def test_a_model_that_cannot_run_backward_is_refused_and_unchanged():
    class Detached(Towers):
        def forward(self, ids):
            return super().forward(ids).detach()

    model = Detached()
    with pytest.raises(InputError, match="run backward"):
        embpack.quantize_model(model, size="auto", calibration=IDS.unbind())
    assert not packed_tables(model)


@pytest.mark.parametrize("target", ["gguf", "mlx", "executorch"])
def test_each_matrix_gets_a_format_of_the_target(target):
    model, reference = llama(), llama()
    report = embpack.quantize_model(model, size="auto", target=target, fast=target != "gguf")
    assert all(formats_of(target).takes(table.format) for table in packed_tables(model).values())
    assert len(report.tables) == 15
    assert "auto chose" in str(report)
    assert kl(model, reference) < 0.05


def test_the_command_finds_the_smallest_model_for_a_quality(tmp_path, capsys):
    reference = llama()
    reference.save_pretrained(source := tmp_path / "float")
    output, page = tmp_path / "out", tmp_path / "page.html"
    flags = ["--size", "auto", "--max-kl", "0.05", "--fast", "--device", "cpu", "--report", page]
    assert main(list(map(str, ["quantize", source, "-o", output, *flags]))) == 0
    assert 0.01 < kl(embpack.load(output), reference) < 0.06
    assert "model.layers.*.mlp.down_proj" in page.read_text()
    assert main(["inspect", str(output)]) == 0
    assert re.search(
        r"bits went\n.*\n.*\nmodel.layers.\*.self_attn.q_proj +2", capsys.readouterr().out
    )


def test_a_large_16_bit_model_keeps_no_float32_copy_for_its_backward_pass():
    layer, x = nn.Linear(64, 32).bfloat16(), torch.randn(5, 64).bfloat16().requires_grad_()
    saved = []
    with CastingMatmul(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        output = layer(x)
    assert not saved
    expected = layer(x)
    torch.testing.assert_close(output, expected, atol=0.02, rtol=0.02)
    ours, theirs = (torch.autograd.grad(each.sum(), x)[0] for each in (output, expected))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", ["tpu", "meta", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(InputError, match="device"):
        embpack.quantize_model(Towers(), device=device)
