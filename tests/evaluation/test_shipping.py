"""`ship`, and `embpack quantize --export`."""

import copy
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers
import zoo

import embpack
from embpack.nn.swap import packed_tables

pytest.importorskip("onnxruntime")


def test_one_command_ships_a_whole_model_and_measures_it_in_its_runtime(cli, folders, tmp_path):
    file = tmp_path / "model.onnx"
    status, out, err = cli("quantize", folders / "encoder", "--target", "onnx", "--export", file)
    assert status == 0, err
    assert "auto chose" in out
    assert re.search("in its runtime.*cosine to float.*To ship.*To load it", out, re.DOTALL)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.embpack"]
    again = json.loads(cli("eval", file, "--json")[1])["similarity"]["cosine"]
    assert f"{again:.5f}" in out


@pytest.mark.parametrize("flag", ["--export", "-o"])
def test_a_suffix_implies_its_target(cli, folders, tmp_path, flag):
    status, out, err = cli("quantize", folders / "lm", "--fast", flag, tmp_path / "m.gguf")
    assert status == 0, err
    assert "for the gguf file" in out


@pytest.mark.parametrize(("grid", "generates"), [("symmetric", True), ("nonlinear", False)])
def test_no_text_is_generated_from_types_without_a_kernel(folders, tmp_path, grid, generates):
    shipped = embpack.ship(folders / "lm", tmp_path / "m", size=None, group_size=32, grid=grid)
    assert shipped.quality["sqnr"]["kl"] > 0
    assert ("prompt" in shipped.quality) == generates


def test_one_call_ships_a_model_and_leaves_it_float(folders, tmp_path):
    model = transformers.AutoModel.from_pretrained(folders / "encoder")
    before = copy.deepcopy(model.state_dict())
    shipped = embpack.ship(model, tmp_path / "m.onnx", fast=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {check.status for check in shipped.checks} == {"passed"}
    assert shipped.in_runtime
    assert (
        shipped.exported.size == (tmp_path / "m.onnx").stat().st_size <= shipped.report.size.limit
    )
    again = embpack.evaluate(tmp_path / "m.onnx")["similarity"]["cosine"]
    assert shipped.quality["similarity"]["cosine"] == pytest.approx(again)
    assert f"{again:.5f}" in repr(shipped)


def test_without_a_target_the_path_is_a_folder_for_pytorch(folders, tmp_path):
    shipped = embpack.ship(folders / "lm", tmp_path / "out", size="30%", fast=True)
    assert (shipped.exported, shipped.checks, shipped.in_runtime) == (None, [], False)
    assert shipped.quality["sqnr"]["kl"] > 0
    assert (
        packed_tables(embpack.load(tmp_path / "out")).keys() == packed_tables(shipped.model).keys()
    )


def test_the_tables_alone_end_with_the_command_for_the_whole_model(cli, folders, tmp_path):
    out = cli("quantize", folders / "encoder", "-o", tmp_path / "my tables")[1]
    _, *command = shlex.split(out.splitlines()[-1])
    status, out, _ = cli(*command, "--fast")
    assert (status, "auto chose" in out, "For the whole model" in out) == (0, True, False)


def test_an_exports_width_is_every_matrixs_and_the_model_may_be_saved_too(cli, folders, tmp_path):
    flags = ["--target", "onnx", "--bits", 8, "--fast", "--no-check", "-o", tmp_path / "saved"]
    status, out, _ = cli("quantize", folders / "encoder", *flags, "--export", tmp_path / "m.onnx")
    assert status == 0
    saved = embpack.load(tmp_path / "saved")
    assert saved.get_input_embeddings().table.format.bits == 8
    assert saved.encoder.layer[0].output.dense.table.format.bits == 8
    assert "the quantized model, in PyTorch" in out
    assert (tmp_path / "saved/model.safetensors").exists()


def test_a_portable_file_keeps_to_its_size_with_a_tied_table_in_it_twice(cli, tokenizer, tmp_path):
    model = zoo.transformers_model("llama", vocab_size=8192, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "tied")
    tokenizer.save_pretrained(tmp_path / "tied")
    flags = ["--target", "onnx", "--size", "750kB", "--fast", "--portable"]
    status, out, err = cli("quantize", tmp_path / "tied", *flags, "--export", tmp_path / "web")
    assert status == 0, err
    assert 590_000 < (tmp_path / "web/onnx/model.onnx").stat().st_size <= 750_000
    assert "Checked: size" in out
    assert "model.embed_tokens" in cli("inspect", tmp_path / "web")[1]
    status, _, err = cli("quantize", "-o", tmp_path / "again", tmp_path / "web")
    assert (status, "web is an export" in err) == (2, True)


def test_a_file_past_its_size_is_not_written(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("embpack.targets.overhead", lambda *_, **__: 0)
    flags = ["--target", "onnx", "--fast", "--export", tmp_path / "model.onnx"]
    status, _, err = cli("quantize", folders / "encoder", *flags)
    assert (status, list(tmp_path.iterdir())) == (1, [tmp_path / "model.onnx.fit"])
    assert "larger than planned" in err
    _, *again = shlex.split(re.search("To export it: (.*)", err)[1])
    assert cli(*again)[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--output DIR"),
        ("--export web", "needs --target"),
        ("-o out --portable", "--portable is for an export"),
        ("--target gguf --export m.onnx", "writes a .gguf file"),
        ("--target gguf --export m.gguf --portable", "does not apply"),
        ("--target onnx --export m.onnx --task token-classification", "token-classification"),
    ],
)
def test_what_cannot_ship_is_refused_before_the_work(
    cli, folders, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("quantize", folders / "encoder", *flags.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in err
    assert "Calibrating" not in err


def test_a_recipe_keeps_its_widths_unless_a_size_is_given(folders, tmp_path):
    plain = embpack.ship(folders / "lm", tmp_path / "plain", recipe="w4", fast=True).report
    assert (plain.size, {entry.format.bits for entry in plain.tables}) == (None, {4})
    sized = embpack.ship(folders / "lm", tmp_path / "sized", recipe="w4", size="auto", fast=True)
    assert sized.report.size is not None


@pytest.mark.parametrize(("target", "name"), [("onnx", "web"), ("mlx", "mlx"), ("gguf", "m.gguf")])
def test_an_export_holds_no_local_path(cli, folders, tmp_path, target, name):
    pytest.importorskip({"onnx": "onnxruntime", "mlx": "mlx_lm"}.get(target, target))
    source = folders / ("encoder" if target == "onnx" else "lm")
    embpack.quantize_model(model := embpack.load(source), bits=8, target=target)
    path = embpack.export(model, None, tmp_path / name, target=target, check=False)
    private = [str(folders.parent), sys.prefix, str(Path(embpack.__file__).parent)]
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert not [text for text in private if text.encode() in file.read_bytes()], file
    if target == "onnx":
        assert f"Reference: {source}" in cli("eval", path, "--limit", 1)[1]
        record = path / "export.json"  # as on another machine, whose cache lacks this digest
        record.write_text(re.sub("[0-9a-f]{32}", "0" * 32, record.read_text()))
        assert "--reference" in cli("eval", path)[2]
