"""The trimmed model, in memory and opened by the stock libraries, against the whole one."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import embpack
from embpack.errors import InputError
from embpack.trimming import trim

SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
PER_LAYER = {
    "hidden_size_per_layer_input": 8, "head_dim": 16, "num_kv_shared_layers": 0,
    "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
MODELS = [
    ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    ("PhiForCausalLM", {"tie_word_embeddings": False}),  # a head with a bias
    ("BertForMaskedLM", {}),
    ("BertForMaskedLM", {"tie_word_embeddings": False}),
    ("RobertaForMaskedLM", {"pad_token_id": 300}),  # positions count from it
    ("MPNetModel", {"pad_token_id": 1}),
    ("GPT2ForSequenceClassification", {}),  # finds the last token by the padding id
    ("BartForConditionalGeneration", SEQ2SEQ | {"encoder_ffn_dim": 32}),
    (
        "T5ForConditionalGeneration",
        {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    ("Gemma4ForCausalLM", PER_LAYER | {"global_head_dim": 16}),
    (
        "Gemma3nForCausalLM",
        PER_LAYER | {"activation_sparsity_pattern": [0.0, 0.0], "laurel_rank": 4},
    ),
]


@pytest.fixture(scope="module")
def tokenizer(make):
    return make.tokenizer("byte-level bpe")


@pytest.fixture(scope="module")
def texts(make):
    return make.texts(1, ["Latin", "Hangul"], 8)


@torch.no_grad()
def output(model, tokenizer, texts):
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    if "Conditional" in type(model).__name__:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model(**inputs)[0]


@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_outputs_are_the_same(make, tokenizer, texts, architecture, settings, tmp_path):
    if "Gemma" in architecture:
        settings = settings | {"vocab_size_per_layer_input": len(tokenizer) + 5}
    model = make.model(tokenizer, architecture, **settings)
    expected = output(model, tokenizer, texts)
    trimmed = trim(model, tokenizer, sentences=texts, keep=600)
    assert torch.equal(output(model, tokenizer, texts), expected)
    if expected.shape[-1] == model.config.vocab_size:
        expected = expected[..., trimmed.old_ids]

    trimmed.save(tmp_path)
    opened, loading = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert opened.config.vocab_size == len(trimmed.old_ids) <= 600
    assert opened.num_parameters() == trimmed.model.num_parameters() < model.num_parameters()
    reopened = transformers.TokenizersBackend.from_pretrained(tmp_path)
    for pair in ((trimmed.model, trimmed.tokenizer), (opened, reopened)):
        torch.testing.assert_close(output(*pair, texts), expected)
    padding = trimmed.model.get_input_embeddings().padding_idx
    assert padding == opened.get_input_embeddings().padding_idx


def test_generation_settings_name_the_same_tokens(make, tokenizer, tmp_path):
    model = make.model(tokenizer)
    settings = {
        "eos_token_id": [tokenizer.eos_token_id, 1700], "forced_eos_token_id": 1701,
        "suppress_tokens": [1702], "bad_words_ids": [[1703, 1704]],
        "sequence_bias": [[[1705], 50.0]],
    }  # fmt: skip
    model.generation_config.update(**settings, max_new_tokens=3)
    trimmed = trim(model, tokenizer, scripts="Latin", keep=400)
    trimmed.save(tmp_path)
    opened, new = type(model).from_pretrained(tmp_path), trimmed.old_ids.index
    saved = opened.generation_config
    assert saved.eos_token_id == [trimmed.tokenizer.eos_token_id, new(1700)]
    assert (saved.suppress_tokens, saved.bad_words_ids) == ([new(1702)], [[new(1703), new(1704)]])
    assert opened.generate(torch.tensor([[0]])).tolist() == [[0, new(1705), new(1705), new(1701)]]
    assert model.generation_config.suppress_tokens == [1702]


def test_a_model_that_computes_with_ids_is_refused(make, tokenizer):
    class Hashing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **inputs):
            rows = self.model.embed_tokens(input_ids) + (input_ids % 7)[..., None]
            return super().forward(inputs_embeds=rows, **inputs)

    with pytest.raises(InputError, match=r"Hashing: .* depends on their values"):
        trim(Hashing(make.model(tokenizer).config), tokenizer, scripts="Latin")


def test_quantized_and_plain_models_are_refused(make, tokenizer):
    model = make.model(tokenizer)
    embpack.quantize_model(model, bits=8)
    with pytest.raises(InputError, match="trim the float one"):
        trim(model, tokenizer, scripts="Latin")
    with pytest.raises(InputError, match="cannot trim a Embedding"):
        trim(torch.nn.Embedding(9, 9), tokenizer, scripts="Latin")


@pytest.mark.parametrize("static", [False, True])
def test_sentence_transformers_give_the_same_vectors(make, tokenizer, texts, static, tmp_path):
    if static:
        parts = [modules.StaticEmbedding(make.tokenizer("unigram"), embedding_dim=32)]
    else:
        make.model(tokenizer, "BertModel").save_pretrained(tmp_path / "whole")
        tokenizer.save_pretrained(tmp_path / "whole")
        parts = [modules.Transformer(str(tmp_path / "whole")), modules.Pooling(32)]
    prompts = {"query": make.texts(9, ["Thai"], 1)[0] + " "}
    model = SentenceTransformer(modules=parts, prompts=prompts, device="cpu")
    trimmed = trim(model, sentences=texts, keep=500)
    trimmed.save(tmp_path / "trimmed")
    for new in (trimmed.model, SentenceTransformer(str(tmp_path / "trimmed"), device="cpu")):
        assert len(new.tokenizer.get_vocab()) <= 500 < len(model.tokenizer.get_vocab())
        for prompt in (None, "query"):
            vectors = (each.encode(texts, prompt_name=prompt) for each in (new, model))
            torch.testing.assert_close(*vectors)


def test_a_shorter_per_layer_table_is_trimmed_and_allocated_by_use(make, texts):
    """As in Gemma 3n, it has no rows for the last ids, which trimming makes a larger share."""
    tokenizer = make.tokenizer("byte-fallback bpe")
    sizes = {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 64}
    tokenizer.add_tokens([f"<sound{n}>" for n in range(32)], special_tokens=True)
    model = make.model(tokenizer, MODELS[-1][0], **MODELS[-1][1] | sizes)
    trimmed = trim(model, tokenizer, sentences=texts, keep=700)
    rows, liked = len(trimmed.old_ids), torch.arange(500, 600, 5)
    assert len(trimmed.model.model.embed_tokens_per_layer.weight) == rows - 32
    often = torch.zeros(rows).index_fill(0, liked, 1)

    def spare_bits(model, **settings):
        embpack.quantize_model(model, tokenizer=trimmed.tokenizer, **settings)
        widths = model.model.embed_tokens_per_layer.table.locate(torch.arange(500, 600))[0].float()
        return widths[::5].mean() - widths.mean()

    assert spare_bits(embpack.evaluation.twin(trimmed.model), importance=1 + 1000 * often) > 1.5
    trimmed.model.lm_head.register_forward_hook(lambda head, args, logits: logits + 8 * often)
    assert spare_bits(trimmed.model) > 1
