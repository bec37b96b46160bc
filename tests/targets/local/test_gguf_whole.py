"""Whole files, run in llama.cpp. Each export's own check compares its ids and its logits."""

import re

import pytest
import torch
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers

import embpack
from embpack.api.export import export_with_record
from embpack.errors import CheckFailedError
from embpack.formats.packed import GGML_TYPES
from embpack.targets import open_exported, overhead, refusal_of, run_export
from embpack.targets.checks import agreement_db
from embpack.targets.gguf import families, runtime

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("llama_cpp")

TEXT = "the little dog saw 12 big red balls, and ran to the park"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 2.0, 3.0, 4.0],
    "long_factor": [9.0] * 4,
}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
DECODERS = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": {"head_dim": 32},
    "gemma3_text": GEMMA,
    "gpt2": {"n_inner": 96},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {
        "rope_parameters": LONG,
        "original_max_position_embeddings": 256,
        "max_position_embeddings": 4096,
    },
}


def export(model, tokenizer, folder, **options):
    return run_export(model, None, folder / "m.gguf", target="gguf", tokenizer=tokenizer, **options)


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def passed(exported):
    return [check.status for check in exported.checks] == ["passed", "passed"]


@pytest.mark.parametrize("family", DECODERS)
def test_llama_cpp_gives_the_packed_models_ids_and_logits(tmp_path, tiny, tokenizers, family):
    tokenizer = tokenizers["pieces" if family in ("mistral", "phi3", "gemma3_text") else "bytes"]
    model = tiny(family, **DECODERS[family])
    room = overhead(model, "gguf", tokenizer=tokenizer)
    tiny.pack(model, bits=5, target="gguf")
    exported = export(model, tokenizer, tmp_path)
    file = runtime.LlamaCpp(exported.path, 256)
    assert (ids := file.tokenize(TEXT * 2)) == tokenizer(TEXT * 2)["input_ids"]
    assert agreement_db(model(torch.tensor([ids])).logits[0], file.logits(torch.tensor(ids))) > 30
    assert passed(exported)
    weights = sum(tensor.n_bytes for tensor in gguf.GGUFReader(exported.path).tensors)
    assert 0 <= weights + room - exported.size < 4096


def test_gemma_with_an_image_encoder_gives_its_text_model(tmp_path, tiny, tokenizers):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3_text", **GEMMA).config,
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        initializer_range=0.1,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    exported = export(tiny.pack(model, bits=8, target="gguf"), tokenizers["pieces"], tmp_path)
    assert passed(exported), exported.checks
    assert "only text" in exported.notes[0]


def test_llama_cpp_runs_every_type(tmp_path, tiny, tokenizers):
    model = tiny(
        "llama", hidden_size=256, intermediate_size=256, initializer_range=0.05, num_hidden_layers=3
    )
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name, layout in zip(names, GGML_TYPES, strict=False):
        tiny.pack(model, name, **layout._asdict())
    exported = export(model, tokenizers["bytes"], tmp_path)
    stored = {tensor.tensor_type.name for tensor in gguf.GGUFReader(exported.path).tensors}
    assert stored == {"F32", *(kind.name for kind in GGML_TYPES.values())}
    assert passed(exported)
    runner, ids = open_exported(exported.path).runner, torch.randint(400, (6,))
    logits = torch.cat([runner.feed(step) for step in ids.split(5)])  # in its integer kernels
    assert agreement_db(model(ids[None]).logits[0], logits) > 25


@pytest.mark.usefixtures("few_samples")
def test_a_size_bounds_the_file_of_a_fitted_model(tmp_path, tiny, tokenizers):
    model, tokenizer = tiny("llama", tie_word_embeddings=True), tokenizers["bytes"]
    embpack.quantize_model(model, size="0.08MB", target="gguf", tokenizer=tokenizer, fast=True)
    options = {"target": "gguf", "tokenizer": tokenizer}
    exported = export_with_record(model, None, tmp_path / "m.gguf", **options)
    assert 0.95 * 80_000 < exported.size <= 80_000
    assert [check.status for check in exported.checks] == ["passed"] * 3  # the last is the size
    assert "output.weight" not in [tensor.name for tensor in gguf.GGUFReader(exported.path).tensors]


@pytest.mark.parametrize(("family", "kind"), [("bert", "words"), ("xlm-roberta", "unigram")])
def test_an_encoder_gives_its_mean_vector(tmp_path, tiny, tokenizers, family, kind):
    model = tiny.pack(tiny(family), bits=8, target="gguf")
    exported = export(model, tokenizers[kind], tmp_path)
    ids = tokenizers[kind](TEXT, return_tensors="pt")["input_ids"]
    found = open_exported(exported.path).runner.embed([TEXT])
    assert agreement_db(model(ids)[0].mean(1), found) > 30
    assert passed(exported)


@pytest.mark.parametrize(
    ("family", "kind", "mode"), [("bert", "words", "cls"), ("qwen3", "bytes", "lasttoken")]
)
def test_a_sentence_model_keeps_its_pooling(tmp_path, tiny, tokenizers, family, kind, mode):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    tiny(family).base_model.save_pretrained(tmp_path / "model")
    tokenizers[kind].save_pretrained(tmp_path / "model")
    steps = [
        modules.Transformer(str(tmp_path / "model")),
        modules.Pooling(64, mode),
        modules.Normalize(),
    ]
    model = tiny.pack(library.SentenceTransformer(modules=steps), bits=8, target="gguf")
    assert passed(export(model, None, tmp_path))
    model.truncate_dim = 16
    assert "truncate_dim" in refusal_of(model, "gguf")
    model.append(modules.Dense(64, 8))
    assert "Pooling, Normalize, Dense" in refusal_of(model, "gguf")


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_each_named_way_to_split_text_gives_the_same_ids(tmp_path, tiny, tokenizers, name):
    from embpack.targets.gguf.vocabulary import _SPLITTERS

    (rule,) = next(rules for rules, known in _SPLITTERS.items() if known == name)
    steps = [pre_tokenizers.Split(Regex(rule), "isolated")] * (rule != "ByteLevel")
    tokenizer = tokenizers.byte_level(*steps, use_regex=not steps, size=2000)
    exported = export(tiny("llama", num_hidden_layers=1, vocab_size=2000), tokenizer, tmp_path)
    assert passed(exported)
    assert ("by case" in exported.checks[0].cause) == (name in ("tekken", "gpt-4o"))


def test_a_step_that_the_tokenizers_class_drops_is_written(tmp_path, tiny, tokenizers, monkeypatch):
    published = tokenizers.byte_level(size=2000)  # so that its merges join digits
    published.backend_tokenizer.pre_tokenizer = tokenizers["bytes"].backend_tokenizer.pre_tokenizer
    published.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    model, text = tiny("llama", vocab_size=2048), "Steps:\n\n1. Boil 1234"
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    path = export(model, stock, tmp_path).path
    assert runtime.LlamaCpp(path, 8).tokenize(text) == published.encode(text) != stock.encode(text)
    monkeypatch.setattr("embpack.tasks.as_published", lambda tokenizer: tokenizer)
    with pytest.raises(CheckFailedError, match=r"tokens in llama\.cpp"):
        export(model, stock, tmp_path / "again")


def test_what_llama_cpp_splits_otherwise_is_named_in_the_file(tmp_path, tiny, tokenizers):
    composing = tokenizers.byte_level()
    composing.backend_tokenizer.normalizer = normalizers.NFC()
    for family, tokenizer, named in [
        ("bert", tokenizers["words"], "decomposed accents, Korean, Hindi.* NFD"),
        ("qwen2", composing, "decomposed accents.* NFC"),
        ("mistral", tokenizers["pieces"], "white space, since .* first space"),
    ]:
        exported = export(tiny(family), tokenizer, tmp_path / family)
        assert passed(exported)
        for said in (str(exported.checks[0]), metadata(exported.path)["general.description"]):
            assert re.search(named, said)
            assert "English" not in said


def test_a_llama_cpp_that_cannot_run_it_is_refused_first(tmp_path, tiny, tokenizers, monkeypatch):
    model, asked = tiny("llama"), {"tokenizer": tokenizers["bytes"], "check": True}
    assert refusal_of(model, "gguf", **asked) is None
    newer = families.replace(families.FAMILIES["llama"], architecture="later")
    with monkeypatch.context() as patch:
        patch.setitem(families.FAMILIES, "llama", newer)
        assert "unknown model architecture" in refusal_of(model, "gguf", **asked)
    (library := tmp_path / "libllama.so").write_text("damaged")
    monkeypatch.setattr(runtime, "find_library", lambda: library)
    monkeypatch.setattr("embpack.api.job.run_pipeline", lambda *_: pytest.fail("it was fitted"))
    with pytest.raises(ValueError, match=r"libllama\.so cannot run a llama model.*OSError"):
        embpack.ship(model, tmp_path / "m.gguf", **asked)
    assert export(model, tokenizers["bytes"], tmp_path, check=False).path.is_file()


@pytest.mark.usefixtures("few_samples")
def test_a_size_reaches_the_position_table(tmp_path, tiny, tokenizers):
    model, tokenizer = tiny("gpt2"), tokenizers["bytes"]
    embpack.quantize_model(model, size="auto", target="gguf", tokenizer=tokenizer, fast=True)
    exported = export(model, tokenizer, tmp_path)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(exported.path).tensors}
    assert stored["position_embd.weight"].n_bytes < 1.1 * 256 * 64
    assert passed(exported)


@pytest.mark.parametrize("where", ["config", "generation_config"])
def test_llama_cpp_stops_at_the_models_end_tokens(tmp_path, tiny, tokenizers, where):
    model, tokenizer = tiny("llama"), tokenizers.byte_level()
    tokenizer.eos_token = model.generation_config.eos_token_id = None
    assert "eos_token_id" in refusal_of(
        tiny("llama", eos_token_id=None), "gguf", tokenizer=tokenizer
    )
    getattr(model, where).eos_token_id = [2, 1]
    path = export(model, tokenizer, tmp_path, check=False).path
    assert runtime.LlamaCpp(path, 256).ends == [1, 2]
    getattr(model, where).eos_token_id = [0, 1, 2, 3]
    assert "three tokens" in refusal_of(model, "gguf", tokenizer=tokenizer)


def test_every_chat_template_and_a_windows_limit_are_recorded(tmp_path, tiny, tokenizers):
    tokenizer = tokenizers.byte_level()
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    exported = export(tiny("mistral", sliding_window=40), tokenizer, tmp_path)
    found = metadata(exported.path)
    assert found["tokenizer.chat_template"] == "{{ messages }}"
    assert found["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert found["llama.context_length"] == 40
    assert passed(exported)


def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(tiny, tokenizers):
    lower, usual = tokenizers.byte_level(), tokenizers["bytes"]
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    cased = transformers.BertTokenizer(tokenizers["words"].get_vocab(), do_lower_case=False)
    for model, tokenizer, message in [
        (tiny("llama"), lower, "a Lowercase step"),
        (tiny("llama"), None, "pass tokenizer="),
        (tiny("llama"), tokenizers.byte_level(pre_tokenizers.Whitespace()), "splits text"),
        (tiny("llama", vocab_size=64), usual, "but the table 64 rows"),
        (tiny("llama", hidden_act="relu"), usual, "activation silu"),
        (tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), usual, "dynamic"),
        (tiny("smollm3", no_rope_layer_interval=2), usual, "every fourth layer"),
        (tiny("gemma3_text", **GEMMA | {"query_pre_attn_scalar": 9}), usual, "query_pre_attn"),
        (tiny("gpt_neox"), usual, "GPTNeoXForCausalLM.*into="),
        (tiny("gpt2", scale_attn_by_inverse_layer_idx=True), usual, "scale of attention"),
        (tiny("bert"), cased, "drops case"),
    ]:
        assert re.search(message, refusal_of(model, "gguf", tokenizer=tokenizer))


def test_a_wrong_file_or_format_leaves_nothing(tmp_path, tiny, tokenizers, monkeypatch):
    with pytest.raises(ValueError, match='bits=4, group_size=32, target="gguf"'):
        export(tiny.pack(tiny("llama"), group_size="row"), tokenizers["bytes"], tmp_path)
    wrong = families.replace(families.FAMILIES["llama"], rotates_neighbours=False)
    monkeypatch.setitem(families.FAMILIES, "llama", wrong)
    with pytest.raises(CheckFailedError, match=r"logits .* another function"):
        export(tiny("llama"), tokenizers["bytes"], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_that_llama_cpp_does_not_open_is_an_error_with_its_words(tmp_path):
    (tmp_path / "m.gguf").write_text("version 1")
    with pytest.raises(ValueError, match=r"llama\.cpp stops with: .*error"):
        open_exported(tmp_path / "m.gguf")


def test_without_llama_cpp_the_file_is_read_back(tmp_path, tiny, tokenizers, monkeypatch):
    monkeypatch.setattr(runtime, "_library_folders", tuple)
    model = tiny.pack(tiny("llama").bfloat16(), "lm_head", grid="nonlinear")
    exported = export(model, tokenizers["bytes"], tmp_path)
    assert [check.status for check in exported.checks] == ["passed", "not run"]
    assert "read back: equal" in str(exported.checks[0])
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(exported.path).tensors}
    assert stored["blk.1.ffn_up.weight"].n_bytes == 2 * 64 * 96
    loaded = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    ids = torch.randint(300, (1, 20))
    assert agreement_db(model.float()(ids).logits, loaded(ids).logits) > 50
