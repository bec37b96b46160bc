"""`embpack quantize --export`."""

import json
import re

import pytest
import zoo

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


def test_a_width_keeps_to_the_table_and_the_model_may_be_saved_too(cli, folders, tmp_path):
    flags = ["--target", "onnx", "--bits", 8, "--no-check", "-o", tmp_path / "saved"]
    status, out, _ = cli("quantize", folders / "encoder", *flags, "--export", tmp_path / "m.onnx")
    assert status == 0
    assert "auto chose" not in out
    assert "the quantized model, in PyTorch" in out
    assert (tmp_path / "saved/model.safetensors").exists()


def test_a_portable_file_keeps_to_its_size_with_a_tied_table_in_it_twice(cli, tokenizer, tmp_path):
    model = zoo.transformers_model("llama", vocab_size=8192, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "tied")
    tokenizer.save_pretrained(tmp_path / "tied")
    flags = ["--target", "onnx", "--size", "750kB", "--fast", "--portable"]
    status, out, err = cli("quantize", tmp_path / "tied", *flags, "--export", tmp_path / "web")
    assert status == 0, err
    assert 600_000 < (tmp_path / "web/onnx/model.onnx").stat().st_size <= 750_000
    assert "Checked: size" in out
    for command in (["inspect"], ["quantize", "-o", tmp_path / "again"]):
        status, _, err = cli(*command, tmp_path / "web")
        assert (status, "web is an export" in err) == (2, True)


def test_a_file_past_its_size_is_not_written(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("embpack.exporters.overhead", lambda *_, **__: 0)
    flags = ["--target", "onnx", "--fast", "--export", tmp_path / "model.onnx"]
    status, _, err = cli("quantize", folders / "encoder", *flags)
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "larger than planned" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--output DIR"),
        ("--export m.onnx", "needs --target"),
        ("-o out --portable", "--portable is for --export"),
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
