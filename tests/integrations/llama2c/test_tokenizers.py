import io
import struct

import pytest

from embpack.evaluation.heldout import PASSAGES
from embpack.integrations.llama2c import load_tokenizer

sentencepiece = pytest.importorskip("sentencepiece")

TEXTS = [
    "Once upon a time",
    "two  spaces\nand a line",
    "naïve 🦙 漢字",
    "x = 12345;",
    *PASSAGES[:3],
]


def train(**changes):
    """With the settings of llama2.c's own tokenizers."""
    model = io.BytesIO()
    settings = {"model_type": "bpe", "normalization_rule_name": "identity"} | changes
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the little dog saw the big red ball and ran to the park"] * 3),
        model_writer=model,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def oracle():
    return sentencepiece.SentencePieceProcessor(model_proto=train())


def test_user_defined_symbols_stay_whole(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train(user_defined_symbols=["<sep>"]))
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    text = "the dog<sep>ran to <sep> the park"
    assert load_tokenizer(tmp_path / "tokenizer.model").encode(text) == [1, *oracle.encode(text)]


def as_binary(oracle):
    spelled = {"<s>": "\n<s>\n", "</s>": "\n</s>\n"}
    pieces = [oracle.id_to_piece(index) for index in range(oracle.vocab_size())]
    pieces = [spelled.get(piece, piece).replace("▁", " ").encode() for piece in pieces]
    entries = (struct.pack("<fI", oracle.get_score(i), len(p)) + p for i, p in enumerate(pieces))
    return struct.pack("<I", max(map(len, pieces))) + b"".join(entries)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.bin"])
def test_ids_are_sentencepieces_also_after_saving(tmp_path, oracle, name):
    from transformers import AutoTokenizer

    content = as_binary(oracle) if name.endswith("bin") else oracle.serialized_model_proto()
    (tmp_path / name).write_bytes(content)
    tokenizer = load_tokenizer(tmp_path / name)
    tokenizer.save_pretrained(tmp_path / "saved")
    for ours in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        for text in TEXTS:
            assert ours.encode(text) == [1, *oracle.encode(text)]
            assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.bin", lambda oracle: b"", "longest piece of 0"),
        ("t.bin", lambda oracle: as_binary(oracle)[:-1], "cut short"),
        ("t.bin", lambda oracle: as_binary(oracle) + b"abc", "ends inside"),
        ("t.bin", lambda oracle: struct.pack("<IfI", 7, 0, 2**31), "wrong length"),
        ("t.bin", lambda oracle: struct.pack("<IfI", 7, 0, 1) + b"a", "fewer than"),
        ("t.model", lambda oracle: b"IQ== 0\nIg== 1\n", "SentencePiece"),
        ("t.model", lambda oracle: train(model_type="unigram"), "BPE"),
        ("t.model", lambda oracle: train(normalization_rule_name="nfkc"), "identity"),
    ],
)
def test_a_bad_file_is_named(tmp_path, oracle, name, content, message):
    (tmp_path / name).write_bytes(content(oracle))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_tokenizer(tmp_path / name)
