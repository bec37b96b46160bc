"""Files and folders that are sound, and not what a command takes: each is named for what it is."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import embpack
from embpack.cli import main
from embpack.sources.opening import open_tokenizer

COMMANDS = {
    "inspect": [],
    "quantize": ["-o", "out"],
    "eval": [],
    "export": ["--target", "onnx", "-o", "out.onnx"],
}
SOURCES = ["users.pt", "users.pth", "users.bin", "users.npy", "sharded", "mixed.safetensors"]
USERS = torch.arange(200 * 32.0).view(200, 32).sin()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    onnx, gguf = pytest.importorskip("onnx"), pytest.importorskip("gguf")
    root, state = tmp_path_factory.mktemp("files"), {"users.weight": USERS, "bias": torch.ones(3)}
    for name in SOURCES[:3]:
        torch.save(state, root / name)
    torch.save(state, root / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Embedding(200, 32), root / "whole.pt")
    np.save(root / "users.npy", USERS)
    np.savez(root / "users.npz", USERS)
    dcp.save(state, checkpoint_id=root / "sharded", no_dist=True)
    scales = torch.ones(99, 99).to(torch.float8_e8m0fnu)
    save_file(state | {"scales": scales}, root / "mixed.safetensors")
    onnx.save(onnx.helper.make_model(onnx.GraphProto()), root / "model.onnx")
    for folder in "lora", "ggufs":
        (root / folder).mkdir()
    writer = gguf.GGUFWriter(root / "ggufs" / "model.gguf", "llama")
    writer.write_header_to_file()
    writer.close()
    shutil.copy(root / "ggufs" / "model.gguf", root / "ggml.bin")
    (root / "lora" / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    (root / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    return root


@pytest.fixture
def run(files, capsys, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.mark.parametrize("source", SOURCES)
def test_float_tables_are_listed_and_quantized_from_any_source(run, source):
    (listed,) = json.loads(run("inspect", source, "--json")[1])["tables"]
    assert (listed["rows"], listed["width"], listed["description"]) == (200, 32, "float32")
    assert run("quantize", source, "-o", "out")[0] == 0
    tables = embpack.load("out")
    table = tables["users.weight"] if isinstance(tables, dict) else tables
    assert torch.equal(table.data, embpack.quantize(USERS).data)
    with pytest.raises(ValueError, match=r"quantize it first|not saved by embpack"):
        embpack.load(source)


@pytest.mark.parametrize(
    ("name", "what", "commands"),
    [
        ("ggufs/model.gguf", "is a GGUF model", ["quantize", "export"]),
        ("model.onnx", "is an ONNX model", ["quantize", "export"]),
        ("ggml.bin", "is a GGUF model", COMMANDS),
        ("ggufs", "model.gguf is a GGUF model", COMMANDS),
        ("users.npz", "is a NumPy archive", COMMANDS),
        ("users.npy", "is a NumPy array", ["eval", "export"]),
        ("users.pt", "is a PyTorch checkpoint", ["eval", "export"]),
        ("old.pt", "the format before 1.6", COMMANDS),
        ("whole.pt", "state_dict() alone", ["inspect", "quantize"]),
        ("pointer.safetensors", "git lfs pull", COMMANDS),
        ("lora", "is a peft adapter for some/base", COMMANDS),
        ("some/model", "not in the cache, and HF_HUB_OFFLINE", COMMANDS),
    ],
)
def test_each_command_names_what_it_was_given(run, name, what, commands):
    for command in commands:
        status, _, complaint = run(command, name, *COMMANDS[command])
        assert (status, what in complaint, "damaged" in complaint) == (2, True, False), complaint
    assert not list(Path().glob("out*"))


def test_a_tokenizer_json_serves_as_a_tokenizer(files, tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(file := tmp_path / "tokenizer.json"))
    assert open_tokenizer(file).encode("b a c") == [2, 1, 0]
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "?"}')
    assert open_tokenizer(file).pad_token_id == 0
    with pytest.raises(ValueError, match=r"adapter_config\.json as a tokenizer\.json"):
        open_tokenizer(files / "lora" / "adapter_config.json")
    with pytest.raises(ValueError, match="it is a GGUF model"):
        open_tokenizer(files / "ggufs" / "model.gguf")
