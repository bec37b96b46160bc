"""`into`: the files here are arranged as llama.cpp's converter arranges each family."""

import copy
import subprocess
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

import embpack
from embpack import export
from embpack.errors import CheckFailedError
from embpack.nn import QuantizedEmbedding
from embpack.targets import run_export
from embpack.targets.gguf.runtime import find_program
from embpack.targets.gguf.vocabulary import vocabulary_keys

gguf = pytest.importorskip("gguf")

TABLE, HEAD = "token_embd.weight", "output.weight"


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def write(path, architecture, named, **keys):
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in keys.items():
            if value is not None:
                getattr(writer, f"add_{key}")(value)
        for name, tensor in named.items():
            writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def converted(path, model, tokenizer):
    """A GPT-2 or a GPT-NeoX that llama.cpp runs."""
    is_gpt2 = model.config.model_type == "gpt2"
    architecture = gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.GPTNEOX
    names, named = gguf.get_tensor_name_map(architecture, 2), {}
    for name, value in model.named_parameters():
        if is_gpt2 and ".c_" in name:
            value = value.t()
        if "query_key_value" in name:
            value = value.unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)
        named[names.get_name(name, (".weight", ".bias"))] = value
    keys = {"context_length": 256, "embedding_length": 64, "block_count": 2, "head_count": 4}
    keys |= {"feed_forward_length": 256 if is_gpt2 else 96, "layer_norm_eps": 1e-5, "file_type": 0}
    keys |= {} if is_gpt2 else {"rope_dimension_count": 4, "parallel_residual": True}
    keys |= vocabulary_keys(tokenizer, model)
    return write(path, gguf.MODEL_ARCH_NAMES[architecture], named, **keys)


def run(program, *arguments):
    subprocess.run([find_program(program), *map(str, arguments)], check=True, capture_output=True)


def into(model, source, **options):
    path = source.with_name("new.gguf")
    return run_export(model, None, path, target="gguf", into=source, force=True, **options)


@pytest.mark.usefixtures("few_samples")
def test_a_size_leaves_room_for_the_converters_metadata(tmp_path, tiny, tokenizers):
    model, tokenizer = tiny("gpt_neox"), tokenizers["bytes"]
    source = converted(tmp_path / "float.gguf", model, tokenizer)
    embpack.quantize_model(model, size=100_000, target="gguf", fast=True, tokenizer=tokenizer)
    assert 90_000 < into(model, source, all_tensors=True, check=False).size <= 100_000
    with pytest.raises(CheckFailedError, match="of at most 80,000"):
        into(model, source, all_tensors=True, size_limit=80_000)


def converted_mixture(path, model, tokenizer):
    """An OLMoE, whose file has a gate apart from its up projection, and float16 matrices."""
    names, named = gguf.get_tensor_name_map(gguf.MODEL_ARCH.OLMOE, 2), {}
    for name, value in model.named_parameters():
        value = value.half() if value.dim() > 1 and ".gate." not in name else value
        parts = {name: value}
        if "gate_up" in name:
            halves = zip(("gate", "up"), value.chunk(2, 1), strict=True)
            parts = {name.replace("gate_up", part): half for part, half in halves}
        for own, part in parts.items():
            named[names.get_name(own.removesuffix(".weight")) + ".weight"] = part
    keys = {"context_length": 256, "embedding_length": 64, "block_count": 2, "head_count": 4}
    keys |= {"feed_forward_length": 96, "layer_norm_rms_eps": 1e-5, "file_type": 1}
    keys |= {"expert_count": 4, "expert_used_count": 2}
    return write(path, "olmoe", named, **keys | vocabulary_keys(tokenizer, model))


@pytest.mark.usefixtures("few_samples")
def test_one_command_fits_a_mixture_into_its_float_file(tmp_path, tiny, tokenizers, llama_cpp):
    shape, tokenizer = {"num_experts": 4, "num_experts_per_tok": 2}, tokenizers["bytes"]
    model, other = (tiny("olmoe", num_key_value_heads=4, **shape) for _ in range(2))
    source, path = converted_mixture(tmp_path / "f.gguf", model, tokenizer), tmp_path / "m.gguf"
    options = {"into": source, "size": "200kB", "fast": True, "tokenizer": tokenizer, "max_kl": 20}
    with pytest.raises(ValueError, match="not a file of this model"):
        embpack.ship(other, path, dry_run=True, **options)
    shipped = embpack.ship(model, path, skip="*.0.self_attn.q_proj", **options)
    assert 0.99 * 200_000 < path.stat().st_size <= 200_000
    assert {check.status for check in shipped.exported.checks} == {"passed"}
    stored, expert = tensors(path), shipped.model.model.layers[1].mlp.experts.gate_up_proj[3]
    assert torch.equal(
        values(stored["blk.1.ffn_up_exps.weight"])[3], expert.table.dequantize()[96:]
    )
    assert stored["blk.0.attn_q.weight"].tensor_type.name == "F16"


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_merged_adapter_needs_its_own_file(tmp_path, tiny, tokenizers, llama_cpp, kind):
    model, source = tiny("gpt2"), tmp_path / "base.gguf"
    run(
        "llama-quantize",
        converted(tmp_path / "f.gguf", model, tokenizers["bytes"]),
        source,
        kind,
        1,
    )
    tiny.pack(model, "transformer.wte", "lm_head")
    assert into(model, source, check=False).path.is_file()
    model.transformer.h[1].attn.c_attn.weight += 0.005 * torch.randn(64, 1) * torch.randn(1, 192)
    with pytest.raises(ValueError, match=r"not a file of this model: its blk\.1\.attn_qkv"):
        into(model, source, check=False)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma3_text"])
def test_all_tensors_gives_the_fitted_model(tmp_path, tiny, tokenizers, llama_cpp, family):
    gemma = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
    gemma["layer_types"] = ["sliding_attention", "full_attention"]
    model = tiny(family, **gemma if family == "gemma3_text" else {})
    tokenizer = tokenizers["pieces" if family == "gemma3_text" else "bytes"]
    floats = tmp_path / "float.gguf"
    if family in ("llama", "gemma3_text"):
        export(model, None, floats, target="gguf", tokenizer=tokenizer, check=False)
    else:
        converted(floats, model, tokenizer)
    run("llama-quantize", floats, tmp_path / "theirs.gguf", "Q4_0", 1)
    embpack.prepare(model, "w4", target="gguf")
    model(torch.randint(400, (4, 48)))
    embpack.ptq.convert(model)
    exported = into(model, tmp_path / "theirs.gguf", all_tensors=True)
    (check,) = exported.checks
    assert check.status == "passed"
    assert float(check.finding.split()[0]) > 30
    old, new = tensors(floats), tensors(exported.path)
    assert not torch.equal(*(values(each["blk.0.attn_norm.weight"]) for each in (old, new)))
    (only_table,) = into(model, tmp_path / "theirs.gguf").checks
    assert float(only_table.finding.split()[0]) < 25
    assert only_table.status == "passed"


@pytest.mark.parametrize("names", [[TABLE], [TABLE, HEAD]])
def test_alone_it_replaces_only_the_table(tmp_path, tiny, names):
    model = tiny("gpt2")
    named = dict.fromkeys(names, model.lm_head.weight[:398].half())
    named = {"first": torch.arange(5.0), **named, "last": torch.eye(3, 32)}
    source = write(tmp_path / "old.gguf", "gpt2", named, token_list=["a", "é"], custom_alignment=64)
    before, path = source.read_bytes(), into(tiny.pack(model), source).path
    old, new = tensors(source), tensors(path)
    assert (list(new), metadata(path), source.read_bytes()) == (list(old), metadata(source), before)
    for name in names:
        assert torch.equal(values(new[name]), model.lm_head.table.dequantize()[:398])
    for name in ("first", "last"):
        assert np.array_equal(new[name].data, old[name].data)
        assert new[name].data_offset % 64 == 0


def test_it_takes_a_bare_table_and_never_replaces_its_input(tmp_path):
    weight = torch.randn(300, 64)
    path, table = write(tmp_path / "m.gguf", "gpt2", {TABLE: weight}), embpack.quantize(weight)
    for bare in (QuantizedEmbedding(table), table):
        with pytest.warns(UserWarning, match="did not run"):
            new = export(bare, None, tmp_path / "new.gguf", into=path, force=True)
        assert torch.equal(values(tensors(new)[TABLE]), table.dequantize())
    with pytest.raises(FileExistsError, match="is an input"):
        export(table, None, path, into=path, force=True)
    assert torch.equal(values(tensors(path)[TABLE]), weight)


def test_a_converters_constant_is_applied_or_refused(tmp_path, tiny):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
    model = tiny("falcon_h1", embedding_multiplier=5.6, lm_head_multiplier=0.04, **mamba)
    named = {TABLE: model.model.embed_tokens.weight * 5.6, HEAD: model.lm_head.weight * 0.04}
    tiny.pack(model, "model.embed_tokens", "lm_head", bits=8)
    new = tensors(into(model, write(tmp_path / "old.gguf", "falcon-h1", named), check=False).path)
    for name, expected in named.items():
        assert (values(new[name]) - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(ValueError, match=r"5\.6 times this model's"):
        into(model, write(tmp_path / "old.gguf", "other", named))


def test_another_models_file_is_refused(tmp_path, tiny, tokenizers):
    model, stranger = tiny("gpt2"), tiny("gpt2")
    tuned = copy.deepcopy(model)
    for parameter in tuned.parameters():
        parameter *= 1 + 0.01 * torch.randn_like(parameter)
    tiny.pack(model)
    for other, name in [(stranger, "output_norm"), (tuned, "output_norm")]:
        source = converted(tmp_path / "other.gguf", other, tokenizers["bytes"])
        for all_tensors in (False, True):
            with pytest.raises(ValueError, match=f"not a file of this model: its {name}"):
                into(model, source, all_tensors=all_tensors)
    with pytest.raises(ValueError, match="not a file of this model: its token_embd"):
        into(model, write(tmp_path / "other.gguf", "gpt2", {TABLE: stranger.lm_head.weight}))


def test_a_split_file_is_refused_with_the_way_to_join_it(tmp_path, tiny, tokenizers, llama_cpp):
    model = tiny("gpt2")
    source = converted(tmp_path / "old.gguf", model, tokenizers["bytes"])
    run("llama-gguf-split", "--split-max-tensors", 16, source, tmp_path / "part")
    first = tmp_path / "part-00001-of-00002.gguf"
    with pytest.raises(ValueError, match=r"one of 2 parts.*llama-gguf-split --merge"):
        into(tiny.pack(model), first)
    run("llama-gguf-split", "--merge", first, tmp_path / "joined.gguf")
    assert into(model, tmp_path / "joined.gguf", all_tensors=True).checks[0].status == "passed"


def test_refusals_name_the_cause_and_leave_nothing(tmp_path, tiny):
    model = tiny("gpt2")
    table = model.lm_head.weight.clone()
    whole = write(tmp_path / "whole.gguf", "gpt2", {TABLE: table})
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-200])
    (tmp_path / "text.gguf").write_text("version 1\n")
    smaller = write(tmp_path / "smaller.gguf", "gpt2", {TABLE: table[:9]})
    tiny.pack(model)
    for given, source, options, message in [
        (model, tmp_path / "cut.gguf", {}, "cut.gguf is not a whole GGUF file"),
        (model, tmp_path / "text.gguf", {}, "text.gguf is not a whole GGUF file"),
        (model, smaller, {}, r"\[9, 64\] in .*smaller.gguf, but this model's is \[400, 64\]"),
        (model, write(tmp_path / "none.gguf", "gpt2", {"x": table}), {}, f"no tensor {TABLE}"),
        (model, whole, {"all_tensors": True}, "no tensor position_embd.weight for transformer.wpe"),
        (nn.Embedding(400, 64), whole, {}, "not quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            into(given, source, **options)
    assert not (tmp_path / "new.gguf").exists()
