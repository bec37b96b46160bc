"""The work folder, several sizes from one measurement, and the dry run."""

import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import embpack
from embpack import progress
from embpack.errors import CheckFailedError
from embpack.evaluation import twin
from embpack.pipeline import fisher, fit, measure, needs
from embpack.storage.work import Store
from embpack.tasks import running
from embpack.tasks.base import Sampling

SMALL = ("--size", "70kB", "--group-size", "32")
KILLED = """
import os, sys
from embpack.cli import main
from embpack.pipeline import fit, measure
from embpack.tasks.base import Sampling

measure.FOR_LAYERS, encode, calls = Sampling(count=8, length=32), fit._encode, []
fit._encode = lambda *given: os.kill(os.getpid(), 9) if len(calls) == 4 else (
    calls.append(1) or encode(*given)
)
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def fitted(monkeypatch, tmp_path):
    """The names of the weights that are rounded. It stops after `stop` of them."""

    class Fitted(list):
        stop = None

    def encode(weight, *others, plain=fit._encode):
        if len(names) == names.stop:
            raise KeyboardInterrupt
        names.append(weight.name)
        return plain(weight, *others)

    names = Fitted()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "FOR_LAYERS", Sampling(count=8, length=32))
    monkeypatch.setattr(fit, "_encode", encode)
    return names


@pytest.fixture
def quantize(cli, folders):
    return lambda *flags, model=folders / "lm": cli("quantize", model, "--work", "work", *flags)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def kept(pattern="*.pt"):
    return sorted(Path("work").rglob(pattern))


def test_a_killed_run_goes_on_to_the_same_weights(quantize, cli, folders, fitted):
    command = ["quantize", folders / "lm", "--work", "work", *SMALL, "-o", "out"]
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    status, _, notes = cli(*command)
    assert (status, len(fitted)) == (0, 4)
    assert "Going on after 4 of 8 weights" in notes
    assert cli(*command[:3], "fresh", *SMALL, "-o", "whole")[0] == 0
    assert weights("out") == weights("whole")
    (measurement,) = kept()
    assert measurement.name.startswith("measurement")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (measurement, measurement.parent)] == [
        0o600,
        0o700,
    ]


def test_damaged_work_and_all_after_it_is_done_again(quantize, fitted):
    assert quantize(*SMALL, "-o", "whole")[0] == 0
    fitted[:], fitted.stop = [], 6
    assert quantize(*SMALL, "-o", "out")[0] == 130
    for file in (*kept("3.*.pt"), *kept("measurement.*.pt")):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    fitted[:], fitted.stop = [], None
    status, _, notes = quantize(*SMALL, "-o", "out")
    assert (status, len(fitted), "earlier measurement" in notes) == (0, 5, False)
    assert weights("out") == weights("whole")


def test_work_is_used_only_for_the_same_weights_and_settings(quantize, folders, fitted, text_file):
    def reuses(*flags, **where):
        fitted[:], fitted.stop = [], 1
        status, _, notes = quantize(*flags, "-o", "out", **where)
        assert status == 130
        return "earlier measurement" in notes, "Going on" in notes

    tuned = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(folders / "lm", "lm"))
    given = (*SMALL, "--calibration", text_file)
    assert reuses(*given, model="lm") == (False, False)
    assert reuses(*given, model="lm") == (True, True)
    assert reuses("--size", "64kB", "--target", "mlx", *given[-2:], model="lm") == (True, False)
    assert reuses("--size", "90kB", "--target", "gguf", *given[-2:], model="lm") == (True, False)
    assert reuses(*given, "--seed", "1", model="lm") == (False, False)
    text_file.write_text(text_file.read_text().upper())
    assert reuses(*given, model="lm") == (False, False)
    tuned.model.norm.weight.data = tuned.model.norm.weight.data + (torch.arange(64) == 63)
    tuned.save_pretrained("tuned")
    shutil.copy("tuned/model.safetensors", "lm/new")
    Path("lm/new").replace("lm/model.safetensors")
    assert reuses(*given, model="lm") == (False, False)


def test_the_same_command_goes_on_after_a_failed_export(quantize, fitted, monkeypatch):
    pytest.importorskip("mlx_lm")
    flags = "--size", "70kB", "--target", "mlx", "--export", "mlx", "-o", "out", "--no-check"

    def fail(*_, **__):
        raise CheckFailedError("planted")

    with monkeypatch.context() as patch:
        patch.setattr("embpack.api.delivery.export_with_record", fail)
        assert quantize(*flags)[0] == 1
    assert (quantize(*flags)[0], len(fitted)) == (0, 8)
    status, _, error = quantize(*flags)  # which is finished now
    assert (status, "already exists" in error) == (2, True)


def test_a_loaded_model_leaves_no_work_unless_a_folder_is_named(
    llama, tokenizer, fitted, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "work")
    fitted.stop = 3
    with pytest.raises(KeyboardInterrupt):
        embpack.ship(llama, "out", size="70kB", tokenizer=tokenizer)
    assert (Path("work").exists(), kept()) == (True, [])
    fitted.clear()
    with pytest.raises(KeyboardInterrupt):
        embpack.quantize_model(model := twin(llama), size="70kB", work="work")
    fitted.stop = None
    embpack.quantize_model(model, size="70kB", work="work")
    assert len(fitted) == 8


def test_a_store_loads_no_code():
    class Planted:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    (store := Store(Path("work"), ())).put("value", Planted())
    assert (store.get("value"), Path("ran").exists()) == (None, False)


def test_several_sizes_share_one_measurement_and_are_compared(quantize):
    sizes = "--size", "70kB", "--size", "5bpw"
    status, output, notes = quantize(*sizes, "-o", "out-{size}", "--report", "page.html")
    assert (status, notes.count("earlier measurement"), len(kept())) == (0, 1, 1)
    assert quantize(*sizes[2:], "-o", "alone")[0] == 0
    assert weights("out-5bpw") == weights("alone") != weights("out-70kB")
    small, large = output.splitlines()[-2:]
    assert (small[:4], large[:4]) == ("5bpw", "70kB")
    assert small.count("#") > large.count("#") > 0
    assert Path("page.html").read_text().count("<circle") == 2
    shares = [
        int(line.split()[-4].strip("%")) for line in notes.splitlines() if line.endswith("job")
    ]
    assert shares == sorted(shares)
    assert shares[0] < 20 < 90 < shares[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 70kB --size 60kB -o out", "a path of their own, such as out-{size}"),
        ("--size 70kB --size 70kB -o out{size}", "each once"),
        ("--size 70kB --size 1kB -o out{size}", "too small"),
        ("--size 70kB -o .", "the work folder"),
        ("--size 70kB -o out --revision v1", "is for a model on the hub"),
    ],
)
def test_what_cannot_work_is_refused_before_any_size_is_fitted(quantize, fitted, flags, message):
    status, _, error = quantize(*flags.split())
    assert (status, fitted) == (2, [])
    assert message in error


@pytest.mark.parametrize("lack", ["memory", "disk"])
def test_too_little_room_is_refused_at_the_start(quantize, monkeypatch, lack):
    usage = shutil.disk_usage(".")._replace(free=9)
    patch = (needs, "free_memory", lambda _: 9), (shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(*patch[lack == "disk"])
    status, _, error = quantize(*SMALL, "-o", "out")
    assert (status, kept()) == (2, [])
    assert f"of {lack} " in error


def test_a_dry_run_writes_nothing(quantize, fitted):
    status, output, _ = quantize("--size", "70kB", "--size", "60kB", "-o", "{size}", "--dry-run")
    assert (status, fitted, list(Path().iterdir())) == (0, [], [])
    assert "60kB: 8 matrices of 69,632 weights, in 60.0 kB" in output
    assert all(f"{need}: about" in output for need in ("Time", "Memory", "Disk"))


def test_the_time_left_leaves_out_what_was_skipped(monkeypatch):
    clock, lines = iter([0, 0, 600]), []
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock, 660))
    tasks = [("a", 50), ("b", 40), ("c", 20)]
    with progress.listening(progress.Lines(lines.append)), progress.job(tasks):
        progress.skip("b", 2, 4)
        progress.advance("b", 3, 4)
    assert lines == ["b: 25% of the job, about 3 min left"]


def test_activations_that_wait_on_disk_give_the_same_weights(llama, monkeypatch):
    models = twin(llama), twin(llama)
    embpack.quantize_model(models[0], size="70kB")
    monkeypatch.setattr(fisher, "SPILLED_WEIGHTS", 0)
    monkeypatch.setattr("embpack.storage.work._LEAST_SPILLED", 99)
    embpack.quantize_model(models[1], size="70kB")
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_large_model_is_never_copied_to_float32(llama, tokenizer, monkeypatch):
    """But it is searched, written and checked in float32 all the same."""
    pytest.importorskip("gguf")
    model, ids = twin(llama).bfloat16(), torch.arange(20)[None]
    exact = twin(model).float()(ids).logits
    monkeypatch.setattr(running, "MOST_WIDENED", 0)
    torch.testing.assert_close(running.widened_as_it_runs(model)(ids).logits, exact)

    def no_matrix(module, plain=torch.nn.Module.float):
        assert not any(p.dim() == 2 and p.itemsize < 4 for p in module.parameters())
        return plain(module)

    monkeypatch.setattr(torch.nn.Module, "float", no_matrix)
    settings = {"tokenizer": tokenizer, "fast": True, "max_kl": 0.05}
    shipped = embpack.ship(model, "part.gguf", skip="*.mlp.*", **settings)
    assert shipped.search.chosen.unseen_loss < 0.05
    assert embpack.ship(model, "recipe", recipe="16a8w", **settings).model.dtype == torch.float32
