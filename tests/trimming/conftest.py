"""Small tokenizers of every kind, trained on seeded random texts in many scripts."""

import json
import random
from functools import cache

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

LETTERS = {
    "Latin": "abcdefghijklmnoprstuéñßAB",
    "Cyrillic": "абвгдежзиклмноп",
    "Greek": "αβγδεζηθικλ",
    "Han": "的一是不了人我在有他这中大来上𠮷",
    "Hiragana": "あいうえおかきくけこ",
    "Hangul": "가나다라마바사아자한국",
    "Arabic": "ابتثجحخدذرز",
    "Devanagari": "कखगघचछािीु्",
    "Thai": "กขคงจฉะาิี",
}
SIGNS = "0123.,!?#'-_😀€"
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
KINDS = (
    "unigram", "unigram with bytes", "wordpiece", "bpe", "bpe with word ends", "bpe with prefix",
    "byte-level bpe", "byte-level bpe of whole words", "byte-fallback bpe",
)  # fmt: skip


@cache
def lexicon(script):
    rng = random.Random(script)
    return ["".join(rng.choices(LETTERS[script], k=rng.randint(1, 7))) for _ in range(150)]


def random_texts(seed, scripts, count):
    """Mostly known words, with new ones, signs and uneven spaces."""
    rng = random.Random(seed)

    def word():
        script, draw = rng.choice(scripts), rng.random()
        if draw < 0.75:
            return rng.choice(lexicon(script))
        return "".join(rng.choices(LETTERS[script] if draw < 0.9 else SIGNS, k=rng.randint(1, 4)))

    gaps = [" "] * 8 + ["", "  "]
    return [
        "".join(word() + rng.choice(gaps) for _ in range(rng.randint(1, 9))).strip()
        for _ in range(count)
    ]


def _untrained(kind):
    options = {"vocab_size": 1800, "special_tokens": SPECIALS, "show_progress": False}
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer, backend.decoder = splitters.BertPreTokenizer(), decoders.WordPiece()
        letters = "".join(LETTERS.values()) + SIGNS
        return backend, trainers.WordPieceTrainer(**options, initial_alphabet=list(letters))
    if kind.startswith("byte-level"):
        backend = Tokenizer(models.BPE(ignore_merges="whole" in kind))
        backend.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = splitters.ByteLevel.alphabet()
        return backend, trainers.BpeTrainer(**options, initial_alphabet=alphabet)
    if kind.startswith("bpe with"):
        ends = "ends" in kind
        mark = {"end_of_word_suffix": "</w>"} if ends else {"continuing_subword_prefix": "##"}
        backend = Tokenizer(models.BPE(unk_token="<unk>", **mark))
        backend.pre_tokenizer = splitters.WhitespaceSplit()
        backend.decoder = decoders.BPEDecoder() if ends else decoders.WordPiece(cleanup=False)
        return backend, trainers.BpeTrainer(**options, **mark)
    is_unigram = kind.startswith("unigram")
    backend = Tokenizer(models.Unigram() if is_unigram else models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = splitters.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    if is_unigram:
        return backend, trainers.UnigramTrainer(**options, unk_token="<unk>")
    return backend, trainers.BpeTrainer(**options)


@cache
def _trained(kind):
    backend, trainer = _untrained(kind)
    backend.train_from_iterator(random_texts(0, list(LETTERS), 1500), trainer)
    spec = json.loads(backend.to_str())
    model = spec["model"]
    if kind == "unigram with bytes":
        model["vocab"] += [[piece, 0.0] for piece in BYTES]
    if kind == "byte-fallback bpe":
        model["vocab"] |= {piece: len(model["vocab"]) + at for at, piece in enumerate(BYTES)}
    if kind in ("unigram with bytes", "byte-fallback bpe"):
        model["byte_fallback"] = True
    return json.dumps(spec)


def make_tokenizer(kind):
    """Its end and padding tokens come last, so that trimming must move them."""
    backend = Tokenizer.from_str(_trained(kind))
    backend.add_special_tokens(["<end>", "<fill>"])
    backend.add_tokens(["нетword"])
    ends = [("<s>", 0), ("<end>", backend.token_to_id("<end>"))]
    template = processors.TemplateProcessing(single="<s> $A <end>", special_tokens=ends)
    backend.post_processor = {
        "wordpiece": processors.BertProcessing(*ends[::-1]),
        "byte-level bpe": processors.RobertaProcessing(*ends[::-1]),
        "byte-fallback bpe": processors.Sequence([template]),
    }.get(kind, template)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        **{"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<fill>", "unk_token": "<unk>"},
    )


def make_model(tokenizer, architecture="LlamaForCausalLM", **settings):
    model_class = getattr(transformers, architecture)
    sizes = {
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer) + 5,
    }  # fmt: skip
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")
    }
    model = model_class(model_class.config_class(**sizes | ids | settings)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and tensor.is_floating_point():
            tensor.normal_()  # zeros would hide a bias that was cut wrongly
    return model


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def make():
    class Makers:
        tokenizer, model, texts = map(staticmethod, (make_tokenizer, make_model, random_texts))
        scripts = tuple(LETTERS)

    return Makers
