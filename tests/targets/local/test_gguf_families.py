"""Mixtures, hybrids, encoders and rerankers in llama.cpp. `make families` runs every case."""

import copy
import os

import pytest
import torch
import transformers
from tokenizers import decoders, processors

import embpack
from embpack.cli import main
from embpack.integrations.transformers.experts import split_experts
from embpack.targets import open_exported, refusal_of, run_export
from embpack.targets.checks import agreement_db
from embpack.targets.gguf import runtime

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("llama_cpp", "few_samples")

EVERY = bool(os.environ.get("EMBPACK_EVERY_TARGET"))
TEXT = "the little dog saw 12 big red balls, and ran to the park"
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35 = {"head_dim": 32, "layer_types": [LINEAR, FULL], "linear_num_key_heads": 2}
QWEN35 |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
GRANITE |= {"residual_multiplier": 0.5, "tie_word_embeddings": True}
GRANITE4 = GRANITE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64}
GRANITE4 |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
WINDOWED = {"head_dim": 32, "sliding_window": 8, "layer_types": [SLIDING, FULL]}
GEMMA3N = WINDOWED | {"vocab_size_per_layer_input": 384, "num_kv_shared_layers": 0}
GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 2, "pad_token_id": None}
GEMMA4 = WINDOWED | {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 32}
GEMMA4 |= {"global_head_dim": 64, "final_logit_softcapping": 30.0}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
# By model type, and then what else sets the case apart.
DECODERS = {
    "qwen3_5_moe_text": QWEN35 | ROUTED | {"shared_expert_intermediate_size": 64},
    "gemma4_text shared": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True},
    "gemma3n_text": GEMMA3N,
    "granitemoehybrid": GRANITE4 | {"num_local_experts": 4},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", FULL], "block_multiple_of": 32, "intermediate_size": 130},
    "qwen3_5_text": QWEN35 | {"linear_num_value_heads": 2, "tie_word_embeddings": True},
    "qwen3_moe": ROUTED | {"head_dim": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "gemma3n_text shared": GEMMA3N
    | {"num_hidden_layers": 22, "layer_types": [SLIDING, FULL] * 11, "num_kv_shared_layers": 2}
    | {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 12, "initializer_range": 0.02},
    "gemma4_text mixture": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 4},
    "granitemoehybrid dense": GRANITE4 | DENSE,
    "granitemoehybrid plain": GRANITE4
    | DENSE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "olmo2": {},
}
MODERNBERT = {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}


def cases(names, quick):
    return list(names)[: None if EVERY else quick]


def only_in_full(test):
    return test if EVERY else None


def decoder(tiny, case, **changes):
    model = tiny(case.split()[0], **DECODERS[case] | changes)
    for name, value in model.state_dict().items():
        if name.endswith("layer_scalar"):
            value.fill_(0.8)
        if case.startswith("gemma") and "q_norm" in name:  # they learn attention's scale here
            value *= len(value) ** -0.5
    return model


def tokenizer_for(tokenizers, case):
    return tokenizers["pieces" if case.startswith("gemma") else "bytes"]


def export(model, tokenizer, folder):
    exported = run_export(model, None, folder / "m.gguf", target="gguf", tokenizer=tokenizer)
    assert {check.status for check in exported.checks} == {"passed"}
    return exported


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def logits_db(model, path):
    """Of the middle token, since rounding sends a few to other experts."""
    ids = torch.randint(6, 400, (40,))
    pairs = zip(model(ids[None]).logits[0], runtime.LlamaCpp(path, 64).logits(ids), strict=True)
    return sorted(agreement_db(*pair) for pair in pairs)[20]


@pytest.mark.parametrize("case", cases(DECODERS, 6))
def test_a_float_file_gives_the_models_logits(tmp_path, tiny, tokenizers, case):
    model, options = decoder(tiny, case), {"tokenizer": tokenizer_for(tokenizers, case)}
    path = embpack.export(model, None, tmp_path / "m.gguf", check=EVERY, **options)
    assert logits_db(model, path) > 35


@only_in_full
@pytest.mark.parametrize("case", DECODERS)
def test_a_size_is_kept_and_used(tmp_path, tiny, tokenizers, case):
    model = decoder(tiny, case).bfloat16()
    model.save_pretrained(source := tmp_path / "float")
    tokenizer_for(tokenizers, case).save_pretrained(source)
    size, path = 9 * model.num_parameters() // 10 + 20_000, tmp_path / "m.gguf"
    flags = ["--size", f"{size}B", "--export", str(path), "--fast", "--max-kl", "20"]
    assert main(["quantize", str(source), *flags]) == 0
    assert 0.95 * size < path.stat().st_size <= size
    assert not {"F16", "BF16", "F32"} & {v for k, v in types(path).items() if "_exps.w" in k}


@pytest.mark.parametrize("case", cases(["qwen3_5_text", "gemma4_text shared"], 1))
def test_a_size_spends_nothing_on_media_encoders(tmp_path, tiny, tokenizers, case):
    vision = {"hidden_size": 64, "intermediate_size": 512, "patch_size": 4}
    parts = {"text_config": decoder(tiny, case).config, "image_token_id": 4, "video_token_id": 5}
    if case.startswith("qwen"):
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        config = transformers.Qwen3_5Config(vision_config=vision, **parts)
    else:
        vision |= {"num_hidden_layers": 1, "position_embedding_size": 16}
        config = transformers.Gemma4Config(vision_config=vision, audio_token_id=3, **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    (tower,) = (m for n, m in model.model.named_children() if n in ("visual", "vision_tower"))
    tower.register_forward_pre_hook(lambda *_: pytest.fail("the image encoder ran"))
    options = {"size": "8bpw", "fast": True, "tokenizer": tokenizer_for(tokenizers, case)}
    shipped = embpack.ship(model, tmp_path / "m.gguf", max_kl=20, **options)
    weights = sum(tensor.n_elements for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors)
    assert 0.95 * weights < shipped.exported.size <= weights
    assert not [entry for entry in shipped.report.tables if "vis" in entry.names[0]]


@only_in_full
def test_a_trimmed_per_layer_table_converts(tmp_path, tiny, tokenizers):
    model, path = decoder(tiny, "gemma4_text shared"), tmp_path / "m.gguf"
    options = {"trim_scripts": "Latin", "trim_keep": 300, "tokenizer": tokenizers["pieces"]}
    shipped = embpack.ship(model, path, fast=True, max_kl=20, size="7bpw", **options)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    table = stored["per_layer_token_embd.weight"]
    assert len(table.data) == len(shipped.tokenizer) < 400
    assert table.n_bytes < 1.1 * table.n_elements


def test_experts_of_two_types_are_refused(tmp_path, tiny, tokenizers):
    split_experts(model := decoder(tiny, "mixtral"))
    tiny.pack(model, "model.layers.0.mlp.experts.down_proj.3", bits=8, target="gguf")
    with pytest.raises(ValueError, match=r"experts\.down_proj: llama\.cpp stacks these in one"):
        export(model, tokenizers["bytes"], tmp_path)


def framed(tokenizers, pair):
    tokenizer = tokenizers.byte_level()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<b> $A <e>", pair, [("<b>", 1), ("<e>", 2)]
    )
    return tokenizer


@pytest.mark.parametrize(("family", "changes"), [("modernbert", MODERNBERT), ("nomic_bert", {})])
def test_an_encoder_gives_its_mean_vector(tmp_path, tiny, tokenizers, family, changes):
    tokenizer = framed(tokenizers, "<b> $A <e> $B <e>") if changes else tokenizers["words"]
    model, ids = tiny(family, **changes), tokenizer(TEXT, return_tensors="pt")["input_ids"]
    path = embpack.export(model, None, tmp_path / "m.gguf", tokenizer=tokenizer, check=EVERY)
    assert agreement_db(model(ids)[0].mean(1), open_exported(path).runner.embed([TEXT])) > 45


def test_embedding_gemma_keeps_its_dense_layers(tmp_path, tiny, tokenizers):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    both_ways = WINDOWED | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32}
    tiny("gemma3_text", **both_ways).base_model.save_pretrained(tmp_path / "model")
    (tokenizer := copy.deepcopy(tokenizers["pieces"])).pad_token = "<unk>"
    tokenizer.save_pretrained(tmp_path / "model")
    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    steps = [modules.Transformer(str(tmp_path / "model")), modules.Pooling(64, "mean")]
    steps += [modules.Dense(64, 96, **plain), modules.Dense(96, 64, **plain), modules.Normalize()]
    model = library.SentenceTransformer(modules=steps)
    found = open_exported(export(model, None, tmp_path).path).runner.embed([TEXT])
    expected = model.encode([TEXT], convert_to_tensor=True)
    assert agreement_db(expected, torch.nn.functional.normalize(found)) > 45
    model[2].activation_function = torch.nn.Tanh()
    assert "Pooling, Dense, Dense" in refusal_of(model, "gguf")


@pytest.mark.parametrize("family", cases(["bert", "xlm-roberta", "modernbert"], 1))
def test_a_reranker_gives_its_scores(tmp_path, tiny, tokenizers, family):
    changes = MODERNBERT | {"classifier_pooling": "mean"} if family == "modernbert" else {}
    config = tiny(family, num_labels=1, type_vocab_size=1, **changes).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = {"xlm-roberta": tokenizers["unigram"], "bert": tokenizers["words"]}.get(family)
    tokenizer = tokenizer or framed(tokenizers, "<b> $A <e> $B <e>")
    exported = export(model, tokenizer, tmp_path)
    ids = tokenizer("the dog", TEXT, return_tensors="pt")["input_ids"]
    found = open_exported(exported.path).runner.answer("the dog", TEXT)
    assert float(found[0]) == pytest.approx(float(model(ids).logits.detach()), abs=0.01)
    assert "--reranking" in exported.loading_lines[0]
    model.config.type_vocab_size = 2
    assert ("token types" in str(refusal_of(model, "gguf", tokenizer=tokenizer))) == (
        family == "bert"
    )
    model.config.num_labels = 3
    assert "one score" in refusal_of(model, "gguf", tokenizer=tokenizer)


@pytest.mark.parametrize("tied", [True, False])
def test_a_reranker_that_answers_yes_or_no(tmp_path, tiny, tokenizers, tied):
    library = pytest.importorskip("sentence_transformers")
    tiny("qwen3", tie_word_embeddings=tied).save_pretrained(tmp_path / "model")
    (tokenizer := copy.deepcopy(tokenizers["bytes"])).pad_token = "<e>"
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<e>{% endfor %}Relevant?"
    tokenizer.chat_template, tokenizer.backend_tokenizer.decoder = turns, decoders.ByteLevel()
    tokenizer.save_pretrained(tmp_path / "model")
    modules = library.cross_encoder.modules
    network = modules.Transformer(str(tmp_path / "model"), transformer_task="text-generation")
    model = library.CrossEncoder(modules=[network, modules.LogitScore(40, 17)])
    shipped = embpack.ship(model, tmp_path / "m.gguf", size="9bpw", fast=True)
    assert all(check.status == "passed" for check in shipped.exported.checks)
    expected = model.predict([("the dog", TEXT)], activation_fn=torch.nn.Identity())
    found = open_exported(shipped.exported.path).runner.answer("the dog", TEXT)
    assert float(found[0]) == pytest.approx(float(expected[0]), abs=0.1)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=True"),
        ("gemma3n_text", {"laurel_rank": 8}, "laurel_rank=64"),
        ("olmo2", {"tie_word_embeddings": True}, "not tied"),
        ("qwen3_5_text", {"layer_types": [FULL, LINEAR]}, "even intervals"),
    ],
)
def test_what_llama_cpp_has_built_in_is_refused(tiny, tokenizers, case, changes, message):
    model = decoder(tiny, case, **changes)
    assert message in refusal_of(model, "gguf", tokenizer=tokenizers["bytes"])
