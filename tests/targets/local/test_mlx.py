import json

import numpy as np
import pytest
import torch
import transformers

import embpack
from embpack.nn import module_kind
from embpack.nn.swap import packed_tables
from embpack.targets import open_exported, overhead, refusal_of, run_export
from embpack.targets.checks import agreement_db
from embpack.targets.mlx.tables import unread_weights

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    """MLX would build its small functions with g++."""
    monkeypatch.setattr(mx, "enable_compile", lambda: None)
    mx.disable_compile()


ROTATION = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES = {
    "llama": {"rope_parameters": ROTATION, "tie_word_embeddings": True},
    "qwen2": {"rope_parameters": {"rope_theta": 50.0}},
    "gemma3_text": {
        "head_dim": 32,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4_text": {
        "head_dim": 32,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 400,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "head_dim": 32,
        "laurel_rank": 32,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 400,
    },
    "qwen3_5_text": DELTA,
    "phi3": {},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 64,
        "num_local_experts": 0,
    },
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 256},
}


def export(model, tokenizer, folder):
    return run_export(model, None, folder / "mlx", target="mlx", tokenizer=tokenizer)


def agreement(model, folder, tokens=20):
    """In float32, where only another function would differ."""
    loaded, ids = mlx_lm.load(str(folder))[0], torch.randint(400, (1, tokens))
    loaded.set_dtype(mx.float32)
    found = loaded(mx.array(ids.numpy()), cache=mlx_lm.models.cache.make_prompt_cache(loaded))
    return agreement_db(model.float()(ids).logits, torch.tensor(np.array(found)))


def packed_bytes(folder):
    arrays = mx.load(str(folder / "model.safetensors"))
    modules = [name.removesuffix("scales") for name in arrays if name.endswith(".scales")]
    return sum(arrays[m + key].nbytes for m in modules for key in ("weight", "scales", "biases"))


@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_lm_gives_the_packed_models_logits(tmp_path, tiny, tokenizers, family):
    model = tiny(family, **FAMILIES[family]).bfloat16()
    matrices = (name for name, m in model.named_modules() if module_kind(m) and "coefs" not in name)
    exported = export(tiny.pack(model, *matrices, target="mlx"), tokenizers["bytes"], tmp_path)
    assert {check.status for check in exported.checks} == {"passed"}
    assert agreement(model, exported.path) > (30 if family == "qwen3_5_text" else 40)
    zeros = sum(x.numel() * 3 // 8 for x in unread_weights(model).values() if x.dim() > 1)
    held = sum(table.nbytes for table in packed_tables(model).values())
    assert packed_bytes(exported.path) == held + zeros


def test_each_module_keeps_its_own_width_and_exact_values(tmp_path, tiny, tokenizers):
    model = tiny("llama", hidden_size=128, intermediate_size=128)
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    widths = {
        n: (bits, (32, 64, 128)[bits % 3])
        for n, bits in zip(names, (2, 3, 4, 5, 6, 8), strict=False)
    }
    for name, (bits, size) in widths.items():
        tiny.pack(model, name, bits=bits, group_size=size, target="mlx")
    exported = export(model, tokenizers["bytes"], tmp_path)
    loaded, tokenizer = mlx_lm.load(str(exported.path))
    settings = json.loads((exported.path / "config.json").read_text())["quantization"]
    for name, (bits, size) in widths.items():
        module = dict(loaded.named_modules())[name]
        floats = (module[key].astype(mx.float32) for key in ("scales", "biases"))
        found = mx.dequantize(module.weight, *floats, module.group_size, module.bits)
        assert settings[name] == {"bits": bits, "group_size": size}
        torch.testing.assert_close(
            torch.tensor(np.array(found)), model.get_submodule(name).table.dequantize()
        )
    runner, ids = open_exported(exported.path).runner, torch.randint(400, (9,))
    assert (
        agreement_db(
            model(ids[None]).logits[0], torch.cat([runner.feed(ids[:8]), runner.feed(ids[8:])])
        )
        > 24
    )
    steps = list(mlx_lm.stream_generate(loaded, tokenizer, "the dog", max_tokens=1))
    logits = model(torch.tensor([tokenizer.encode("the dog")])).logits[0, -1]
    assert steps[0].token in logits.topk(2).indices


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_size_bounds_the_file_of_a_fitted_model(tmp_path, tiny, tokenizers, family):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16}
    model = tiny(family, **experts) if family == "gpt_oss" else tiny(family, num_hidden_layers=1)
    size = sum(parameter.numel() for parameter in model.parameters()) * 6 // 8
    size += overhead(model, "mlx", tokenizer=tokenizers["bytes"])
    embpack.quantize_model(
        model, size=f"{size / 1e6}MB", target="mlx", tokenizer=tokenizers["bytes"], fast=True
    )
    exported = export(model, tokenizers["bytes"], tmp_path)
    assert 0.9 * size < (exported.path / "model.safetensors").stat().st_size <= size
    assert agreement(model, exported.path) > 35


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_a_folder_is_right_up_to_the_context_that_it_states(tmp_path, tiny, tokenizers, family):
    model = tiny.pack(tiny(family, sliding_window=48).bfloat16(), target="mlx")
    exported = export(model, tokenizers["bytes"], tmp_path)
    stated = json.loads((exported.path / "config.json").read_text())["max_position_embeddings"]
    assert stated == open_exported(exported.path).runner.max_seq_len == 48
    assert "at most 48 tokens" in exported.notes[0]
    assert agreement(model, exported.path, stated) > 40 > agreement(model, exported.path, 160)


@pytest.mark.parametrize("window", [None, 100])
def test_a_longrope_folder_passes(tmp_path, tiny, tokenizers, window):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
    rotation = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    settings = {"original_max_position_embeddings": 64, "sliding_window": window}
    model = tiny.pack(tiny("phi3", rope_parameters=rotation, **settings).bfloat16(), target="mlx")
    exported = export(model, tokenizers["bytes"], tmp_path)
    assert "88 tokens" in exported.checks[0].what
    assert agreement(model, exported.path, 90) > 40


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_model_with_media_encoders_goes_for_its_text(tmp_path, tiny, tokenizers, family):
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gemma4":
        config = transformers.Gemma4Config(
            text_config=tiny("gemma4_text", **FAMILIES["gemma4_text"]).config,
            vision_config=small
            | {"intermediate_size": 32, "num_key_value_heads": 2, "position_embedding_size": 16},
            audio_config=small | {"output_proj_dims": 32, "subsampling_conv_channels": [8, 8]},
        )
    else:
        experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text = tiny("qwen3_5_moe_text", **DELTA, **experts, shared_expert_intermediate_size=32)
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5MoeConfig(text_config=text.config, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    size = sum(parameter.numel() for parameter in model.get_decoder().parameters()) + 25_000
    options = {"tokenizer": tokenizers["bytes"], "fast": True, "max_kl": 9, "size": size}
    shipped = embpack.ship(model, tmp_path / "mlx", target="mlx", **options)
    assert 0.85 * size < shipped.nbytes <= size
    assert agreement(shipped.model, shipped.exported.path) > 30


def test_a_size_holds_for_many_experts(tmp_path, tiny, tokenizers):
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny("qwen3_moe", num_hidden_layers=1, head_dim=16, **experts)
    size = sum(parameter.numel() for parameter in model.parameters()) * 5 // 8
    size += overhead(model, "mlx", tokenizer=tokenizers["bytes"])
    embpack.quantize_model(model, size=size, target="mlx", tokenizer=tokenizers["bytes"], fast=True)
    exported = export(model, tokenizers["bytes"], tmp_path)
    assert 0.8 * size < exported.size <= size
    assert {check.status for check in exported.checks} == {"passed"}


def test_refusals_name_the_cause(tmp_path, tiny, tokenizers):
    assert "does not know OPTForCausalLM" in refusal_of(
        tiny("opt"), "mlx", tokenizer=tokenizers["bytes"]
    )
    assert "cannot carry BertModel" in refusal_of(
        tiny("bert"), "mlx", tokenizer=tokenizers["words"]
    )
    with pytest.raises(ValueError, match='bits=4, group_size=32, target="mlx"'):
        export(tiny.pack(tiny("llama")), tokenizers["bytes"], tmp_path)
    assert not list(tmp_path.iterdir())
