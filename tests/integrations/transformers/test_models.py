import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import embpack
from embpack.nn import QuantizedLinear
from embpack.nn.swap import RECIPE_ATTRIBUTE, packed_tables
from embpack.storage import read_header

ROWS, WIDTH = 400, 64
BODY = {
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 80,
}
SEQ2SEQ = {"vocab_size": ROWS, "d_model": WIDTH, "decoder_start_token_id": 0}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**BODY, tie_word_embeddings=True)),
    "untied": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**BODY)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**BODY, bos_token_id=0, eos_token_id=0)),
    "gemma": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(**BODY, num_key_value_heads=1, head_dim=16)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**BODY)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SEQ2SEQ, d_ff=32, num_layers=1, num_heads=2, d_kv=8)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(
        hf.BartConfig(**SEQ2SEQ, **BART, max_position_embeddings=80, scale_embedding=True)
    ),
}
SHARERS = {"untied": [1, 1], "t5": [4], "bart": [4]}
IDS = torch.arange(3, 17).view(2, 7) * 19


def logits(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(IDS, **extra).logits


def with_decoded_tables(reference, model):
    for names, table in packed_tables(model).items():
        reference.get_submodule(names[0]).weight.data = table.dequantize()
    return reference


def quantized(name, dtype=torch.float32, **settings):
    model = BUILDERS[name]().to(dtype).eval()
    embpack.quantize_model(model, **(settings or {"bits": 4, "method": "search"}))
    return model


@pytest.fixture(scope="module", params=BUILDERS)
def family(request, tmp_path_factory):
    """A model quantized with the defaults, its float original, and its saved folder."""
    torch.manual_seed(0)
    reference = BUILDERS[request.param]().eval()
    model, folder = copy.deepcopy(reference), tmp_path_factory.mktemp(request.param)
    embpack.quantize_model(model)
    embpack.save(model, folder)
    return request.param, model, reference, folder


def test_token_tables_and_their_ties_become_one_table_each(family):
    name, model, reference, _ = family
    tables = packed_tables(model)
    assert [len(names) for names in tables] == SHARERS.get(name, [2])
    assert {(type(t), t.shape) for t in tables.values()} == {(embpack.AdaptiveTable, (ROWS, WIDTH))}
    assert (ROWS, WIDTH) not in {p.shape for p in model.parameters()}
    expected = logits(with_decoded_tables(reference, model))
    torch.testing.assert_close(logits(model), expected, atol=2e-3, rtol=1e-3)


def test_the_model_keeps_working(family):
    _, model, reference, _ = family
    other = copy.deepcopy(model)
    other.tie_weights()
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))
    assert packed_tables(other).keys() == packed_tables(model).keys()
    if model.can_generate():
        options = {"max_new_tokens": 3, "do_sample": False}
        expected = with_decoded_tables(reference, model).generate(IDS, **options)
        assert torch.equal(other.generate(IDS, **options), expected)
    assert logits(other.to(torch.bfloat16)).dtype == torch.bfloat16


class FloatTables(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.count += result.shape == (ROWS, WIDTH)
        return result


def test_a_saved_model_loads_bit_for_bit_without_a_float_table(family):
    _, model, _, folder = family
    with FloatTables() as allocated:
        loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert (allocated.count, any(info.values())) == (0, False)
    for again in (loaded, embpack.load(folder)):
        assert type(again) is type(model)
        assert torch.equal(logits(again), logits(model))
        assert packed_tables(again).keys() == packed_tables(model).keys()
    stored = load_file(folder / "model.safetensors").values()
    assert sum(t.dtype == torch.uint8 for t in stored) == len(packed_tables(model))
    assert logits(loaded.half().float()).isfinite().all()


def test_the_base_model_loads_from_a_folder_with_a_head(family):
    _, model, _, folder = family
    base = hf.AutoModel.from_pretrained(folder)
    assert torch.equal(base.get_input_embeddings()(IDS), model.get_input_embeddings()(IDS))


def test_a_head_is_tied_again_over_a_saved_base_model(tmp_path):
    model = quantized("llama")
    model.model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert list(packed_tables(loaded)) == [("model.embed_tokens", "lm_head")]
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("name", ["llama", "untied"])
def test_save_pretrained_works_in_shards_and_again_after_loading(name, tmp_path):
    model = quantized(name)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert torch.equal(logits(embpack.load(tmp_path, into=BUILDERS[name]()).eval()), logits(model))
    embpack.save(embpack.load(tmp_path), tmp_path, force=True)
    assert [file.name for file in tmp_path.glob("*safetensors*")] == ["model.safetensors"]
    assert torch.equal(logits(embpack.load(tmp_path)), logits(model))


def test_untouched_weights_keep_their_type_and_loading_may_ask_for_another(tmp_path):
    embpack.save(quantized("llama", torch.bfloat16), tmp_path)
    stored = load_file(tmp_path / "model.safetensors").values()
    assert {tensor.dtype for tensor in stored} == {torch.bfloat16, torch.uint8}
    assert logits(embpack.load(tmp_path)).dtype == torch.bfloat16
    wide = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
    assert logits(wide).dtype == wide.lm_head.weight.dtype == torch.float32


@pytest.mark.parametrize("name", ["llama", "untied"])
def test_a_model_that_is_offloaded_keeps_its_tables(name, tmp_path):
    pytest.importorskip("accelerate")
    model = quantized(name)
    embpack.save(model, tmp_path / "model")
    places = {model.base_model_prefix: "disk", "lm_head": "cpu"}
    loaded = type(model).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    assert torch.equal(logits(loaded), logits(model))


def test_saving_again_writes_the_same_file(tmp_path):
    model, files = quantized("llama"), set()
    for _ in range(8):
        embpack.save(model, tmp_path, force=True)
        files.add((tmp_path / "model.safetensors").read_bytes())
    assert len(files) == 1


@pytest.mark.parametrize("padding", [0, 8])
def test_one_token_is_bit_for_bit_wherever_a_file_puts_the_weights(padding, tmp_path):
    model = quantized("llama")
    # The metadata holds the recipe's name, so this moves every tensor.
    setattr(model, RECIPE_ATTRIBUTE, "w4" + " " * padding)
    embpack.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    entries = read_header(tmp_path / "ours" / "model.safetensors").entries.values()
    assert not any(entry.start % 16 for entry in entries if entry.dtype == torch.float32)
    for folder in tmp_path.iterdir():
        assert torch.equal(embpack.load(folder)(IDS[:1, :1]).logits, model(IDS[:1, :1]).logits)


def test_an_override_adds_gpt2s_transposed_layers(tmp_path):
    reference = BUILDERS["gpt2"]().eval()
    model = copy.deepcopy(reference)
    embpack.quantize_model(model, bits=8, method="search", overrides={"*.mlp.*": {}, "*wpe": {}})
    assert type(model.transformer.h[0].mlp.c_fc) is QuantizedLinear
    assert len(packed_tables(model)) == 4
    torch.testing.assert_close(logits(model), logits(reference), atol=0.02, rtol=0)
    embpack.save(model, tmp_path)
    assert torch.equal(logits(embpack.load(tmp_path)), logits(model))


def test_a_wrapped_model_follows_its_own_rule_and_the_wrapper_the_general_one():
    wrapper = torch.nn.ModuleDict({"text": BUILDERS["bert"](), "tags": torch.nn.Embedding(99, 64)})
    report = embpack.quantize_model(wrapper, bits=4, method="minmax")
    assert [entry.names[0] for entry in report.tables] == [
        "text.bert.embeddings.word_embeddings",
        "tags",
    ]
    assert "position_embeddings: not a token table" in str(report)


def test_a_head_that_multiplies_by_the_table_itself_keeps_working():
    reference = hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**BODY, legacy=False)).eval()
    model = copy.deepcopy(reference)
    embpack.quantize_model(model, bits=4, method="minmax")
    assert list(packed_tables(model)) == [("deberta.embeddings.word_embeddings",)]
    expected = logits(with_decoded_tables(reference, model))
    torch.testing.assert_close(logits(model), expected, atol=2e-3, rtol=0)


def test_a_model_that_shares_the_config_stays_float(tmp_path):
    model = BUILDERS["llama"]()
    sibling = hf.LlamaForCausalLM(model.config).eval()
    embpack.quantize_model(model, bits=4, method="minmax")
    sibling.save_pretrained(tmp_path)
    assert torch.equal(logits(hf.LlamaForCausalLM.from_pretrained(tmp_path)), logits(sibling))


def test_the_same_seed_gives_the_same_bytes():
    model = BUILDERS["llama"]()
    copies = [copy.deepcopy(model) for _ in range(3)]
    for each, seed in zip(copies, (5, 5, 6), strict=True):
        torch.rand(1)
        embpack.quantize_model(each, seed=seed)
    first, second, third = (each.lm_head.table.data for each in copies)
    assert torch.equal(first, second)
    assert not torch.equal(first, third)


def test_nan_is_refused_before_sampling():
    model = BUILDERS["llama"]()
    model.lm_head.weight.data[11, 0] = float("nan")
    with pytest.raises(ValueError, match="embed_tokens: row 11"):
        embpack.quantize_model(model)
    assert not hasattr(model.config, "quantization_config")


def test_lora_trains_on_top_of_a_loaded_model(tmp_path):
    peft = pytest.importorskip("peft")
    embpack.save(quantized("llama"), tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens", "lm_head", "q_proj"])
    model = peft.get_peft_model(embpack.load(tmp_path / "base"), config)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(embpack.load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model.eval()))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize("load", [embpack.load, hf.AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, r"model\.safetensors is truncated"),
        (
            lambda folder: edit_config(folder, lambda c: c.update(vocab_size=ROWS + 1)),
            r"model\.safetensors disagrees with config\.json.*\[401, 64\]",
        ),
        (
            lambda f: edit_config(f, lambda c: c["quantization_config"].update(format_version=4)),
            r"config\.json has format version 4",
        ),
    ],
)
def test_a_damaged_folder_names_the_file_and_the_cause(tmp_path, load, damage, message):
    embpack.save(quantized("llama"), tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_failed_save_leaves_the_old_model_whole(tmp_path):
    class FullDisk:
        def save_pretrained(self, folder):
            raise OSError(28, "No space left on device")

    old = quantized("llama")
    embpack.save(old, tmp_path / "model")
    with pytest.raises(OSError, match="No space"):
        embpack.save(quantized("gpt2"), tmp_path / "model", tokenizer=FullDisk(), force=True)
    assert torch.equal(logits(embpack.load(tmp_path / "model")), logits(old))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
