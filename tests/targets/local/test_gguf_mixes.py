"""A size such as Q4_K_M, beside llama-quantize itself."""

import os
import re
import subprocess

import numpy as np
import pytest

import embpack
from embpack.sizes import MIXES, Size
from embpack.targets.gguf.mixes import mix_types
from embpack.targets.gguf.runtime import find_program

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("llama_cpp", "few_samples")

TRIED = MIXES if os.environ.get("EMBPACK_EVERY_TARGET") else ("IQ2_M", "IQ3_XS", "Q3_K_M", "Q4_K_M")


def llama_quantize(folder, *arguments):
    """With an importance matrix in llama.cpp's plain layout, of one tensor that no model has."""
    entry = np.array([1, 1], "<i4").tobytes() + b"x" + np.array([1, 1, 1], "<i4").tobytes()
    (matrix := folder / "imatrix.dat").write_bytes(entry)
    command = [find_program("llama-quantize"), "--imatrix", matrix, *arguments, "1"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def test_each_tensor_has_llama_quantizes_type(tmp_path, tiny, tokenizers):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}
    model, path = tiny("llama", num_hidden_layers=8, **sizes), tmp_path / "float.gguf"
    embpack.export(model, None, path, tokenizer=tokenizers["bytes"], check=False)
    shapes = {tensor.name: tensor.shape[::-1].tolist() for tensor in gguf.GGUFReader(path).tensors}
    for mix in TRIED:
        said = llama_quantize(tmp_path, "--dry-run", path, mix)
        theirs = {n: kind.upper() for n, kind in re.findall(r"\] (\S+) .*MiB \((\w+)\)", said)}
        assert mix_types(mix, shapes, blocks=8, groups=4, experts=0) == theirs, mix


def test_a_name_among_several_sizes_is_that_files_size(tmp_path, tiny, tokenizers):
    model, tokenizer = tiny("llama", tie_word_embeddings=True), tokenizers["bytes"]
    floats = embpack.export(model, None, tmp_path / "f.gguf", tokenizer=tokenizer, check=False)
    llama_quantize(tmp_path, floats, tmp_path / "theirs.gguf", "Q4_K_M")
    options = {"size": ["q4_k", "70kB"], "fast": True, "check": False, "tokenizer": tokenizer}
    ours = embpack.ship(model, tmp_path / "m-{size}.gguf", **options)["q4_k"]
    theirs = (tmp_path / "theirs.gguf").stat().st_size
    assert 0.98 * theirs < ours.exported.size <= theirs < ours.report.size.limit < theirs + 4096
    with pytest.raises(ValueError, match=r"knows IQ2_XXS.*not 'IQ1_S'"):
        Size.parse("IQ1_S")
