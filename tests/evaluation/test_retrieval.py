"""The method `retrieval`, against sentence-transformers' own search."""

import json
import random
import re

import pytest
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import modules

import embpack
from embpack.evaluation import heldout
from embpack.evaluation.methods import retrieval


@pytest.fixture
def files(tmp_path):
    rng, words = random.Random(0), " ".join(heldout.CONTEXTS).split()
    for name, count, length in (("text", 60, 6), ("queries", 20, 3)):
        lines = (" ".join(rng.choices(words, k=length)) for _ in range(count))
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
    return {name: tmp_path / name for name in ("text", "queries")}


def prompted(folders, **settings):
    parts = modules.Transformer(str(folders / "encoder")), modules.Pooling(64, include_prompt=False)
    prompts = {"query": "How do I find: ", "document": "text: ", "other": "The soup "}
    return SentenceTransformer(
        modules=parts, device="cpu", prompts=prompts, default_prompt_name="other", **settings
    )


@pytest.mark.parametrize("score", ["cosine", "dot"])
def test_the_overlap_is_that_of_the_librarys_own_search(folders, files, pack, monkeypatch, score):
    monkeypatch.setattr(retrieval, "_BATCH", 7)
    model = prompted(folders, similarity_fn_name=score)
    texts, queries = (path.read_text("utf-8").splitlines() for path in files.values())

    def search(each):
        vectors = each.encode_query(queries), each.encode_document(texts)
        hits = util.semantic_search(*vectors, top_k=5, score_function=each.similarity)
        return [[hit["corpus_id"] for hit in row] for row in hits]

    both = list(zip(search(packed := pack(model, 2)), search(model), strict=True))
    figures = embpack.evaluate(packed, model, top_k=5, **files)["retrieval"]
    assert 0.9 > figures["overlap"] == pytest.approx(sum(len({*a} & {*b}) for a, b in both) / 100)
    assert figures["best_changed"] == sum(a[0] != b[0] for a, b in both)


def test_an_export_searches_with_the_same_prompts(folders, files, tmp_path):
    pytest.importorskip("onnxruntime")
    settings = {"target": "onnx", "bits": 8, "only": "*word_embeddings", "fast": True}
    shipped = embpack.ship(prompted(folders), tmp_path / "web", **settings, **files)
    assert shipped.in_runtime
    assert shipped.quality["retrieval"]["overlap"] > 0.97


def test_min_overlap_chooses_a_size_and_gates_it(cli, folders, files, tmp_path):
    command = ["quantize", folders / "encoder", "-o", tmp_path / "out", "--force"]
    flags = ["--min-overlap", 0.9, "--text", files["text"], "--queries", files["queries"]]
    status, out, _ = cli(*command, *flags)
    assert (status, "meets overlap at least 0.9" in out) == (0, True)
    status, again, _ = cli("eval", tmp_path / "out", *flags, "--json")
    overlap = json.loads(again)["retrieval"]["overlap"]
    assert (status, overlap < 0.97, f"{overlap:.1%}" in out) == (0, True, True)
    status, _, err = cli(*command, *flags, "--bits", 2)
    assert (status, "misses overlap" in err) == (1, True)
    assert cli("eval", tmp_path / "out", *flags)[0] == 1
    assert re.search(r"top-10 overlap .* built-in texts", cli(*command)[1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quantize encoder --min-overlap 0.9", "--text FILE"),
        ("quantize encoder --min-overlap 90 --text text", "between 0 and 1"),
        ("quantize encoder --min-overlap 0.9 --min-cosine 0.9 --text text", "either"),
        ("quantize lm --min-overlap 0.9 --text text", "for an encoder"),
        ("eval encoder-packed --queries queries", "--text FILE"),
        ("eval encoder-packed --text text --top-k 48", "top 48 of 48"),
        ("eval lm-packed --min-overlap 0.9", "needs an encoder"),
    ],
)
def test_wrong_calls(cli, folders, files, tmp_path, words, message):
    verb, model, *flags = (files.get(word, word) for word in words.split())
    status, _, err = cli(verb, folders / model, *flags, *["-o", tmp_path / "o"] * (verb != "eval"))
    assert (status, message in err) == (2, True), err
