"""Tiny models and tokenizers for the runtimes of local language models: llama.cpp and MLX."""

import io
import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import embpack
from embpack.nn import float_matrix, module_kind
from embpack.nn.swap import swap_tables
from embpack.targets.gguf.runtime import find_program
from embpack.targets.tokenization import trial_lines
from embpack.tasks.base import Sampling

TEXTS = ["the little dog saw the big red ball and ran to the park"]
TEXTS += [line for _, line in trial_lines()]


@pytest.fixture(scope="session")
def llama_cpp():
    if not find_program("llama-quantize"):
        pytest.skip("llama.cpp is not on PATH")


@pytest.fixture
def few_samples(monkeypatch):
    monkeypatch.setattr("embpack.pipeline.measure.FOR_FAST", Sampling(count=2, length=16))


class Tiny:
    def __call__(self, family, **changes):
        """A random model of two layers. Its norms and biases are random too."""
        sizes = {
            "vocab_size": 400,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "max_position_embeddings": 256,
            "initializer_range": 0.15,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 1,
        }
        is_encoder = "bert" in family
        if not is_encoder and family not in ("gpt2", "gpt_neox"):
            sizes["num_key_value_heads"] = 2
        config = transformers.AutoConfig.for_model(
            family, **json.loads(json.dumps(sizes | changes))
        )
        auto = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
        model = auto.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        return model

    @staticmethod
    def pack(model, *names, **settings):
        """The named modules, or every matrix, with plain rounding."""
        tables, made = {}, {}
        for name, module in model.named_modules():
            if name in names or (module_kind(module) and not names):
                weight = float_matrix(module)
                if weight.data_ptr() not in made:
                    made[weight.data_ptr()] = embpack.quantize(weight, **settings)
                tables[name] = made[weight.data_ptr()]
        swap_tables(model, tables)
        return model


@pytest.fixture(scope="session")
def tiny():
    return Tiny()


class Tokenizers(dict):
    @staticmethod
    def byte_level(*steps, use_regex=True, size=390):
        backend = Tokenizer(models.BPE())
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=["<p>", "<b>", "<e>", "<f>"],
            initial_alphabet=last.alphabet(),
        )
        backend.train_from_iterator(TEXTS, trainer)
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<e>", pad_token="<p>"
        )


def _trained(model, trainer):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(TEXTS[:2], trainer)
    return json.loads(backend.to_str())["model"]


def _unigram():
    """As XLM-RoBERTa's, with SentencePiece's usual rules for preparing a text."""
    sentencepiece, file = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2]),
        model_writer=file,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = pytest.importorskip("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(
        file.getvalue()
    )
    pieces = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(each.piece, each.score) for each in model.pieces[3:]]
    tokenizer = transformers.XLMRobertaTokenizer([*pieces, ("<mask>", 0.0)])
    rules = model.normalizer_spec.precompiled_charsmap
    tokenizer.backend_tokenizer.normalizer = normalizers.Precompiled(rules)
    return tokenizer


@pytest.fixture(scope="session")
def tokenizers():
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = _trained(models.BPE(), trainers.BpeTrainer(vocab_size=340, special_tokens=fixed))
    pieces = transformers.LlamaTokenizer(
        bpe["vocab"], list(map(tuple, bpe["merges"])), add_bos_token=True
    )
    pieces.add_tokens([transformers.AddedToken("<sep>", normalized=False)])
    letters = [
        *"abcdefghijklmnopqrstuvwxyz0123456789",
        *"\u1112\u1161\u11ab\u1100\u116e\u11a8\u110b\u1165",
        *"मसबहत",
    ]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "dog", "##ing", *",.?'", *letters]
    words += [f"##{letter}" for letter in letters]
    return Tokenizers(
        bytes=Tokenizers.byte_level(pre_tokenizers.Digits(individual_digits=True)),
        pieces=pieces,
        unigram=_unigram(),
        words=transformers.BertTokenizer({word: index for index, word in enumerate(words)}),
    )
