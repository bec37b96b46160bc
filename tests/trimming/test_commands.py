"""`trim`, `quantize --trim-text`, and `eval` across the two vocabularies."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import embpack
from embpack.cli import main
from embpack.errors import GoalMissedError


@pytest.fixture
def run(make, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, kind, architecture in [
        ("causal", "byte-level bpe", "LlamaForCausalLM"),
        ("encoder", "wordpiece", "BertModel"),
    ]:
        tokenizer = make.tokenizer(kind)
        make.model(tokenizer, architecture, initializer_range=0.2).save_pretrained(name)
        tokenizer.save_pretrained(name)
    for name, seed, scripts in [("given", 1, ["Latin"]), ("other", 2, ["Latin", "Thai"])]:
        Path(f"{name}.txt").write_text("\n".join(make.texts(seed, scripts, 12)) + "\n", "utf-8")

    def command(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return command


def test_eval_of_a_trimmed_language_model_gives_what_the_whole_one_says(run):
    assert "Kept 400 of" in run("trim causal -o small --text given.txt --keep 400")
    results = run("eval small --text other.txt --json")
    assert results["sqnr"]["kl"] < 1e-9
    assert results["perplexity"]["top1"] == 1

    text, figures = Path("other.txt").read_text("utf-8"), results["vocabulary"]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(name).encode(text, add_special_tokens=False)
        for name in ("small", "causal")
    )
    assert figures["more_tokens_percent"] == pytest.approx(100 * (len(ours) / len(theirs) - 1))
    assert figures["unknown"] == 0
    kept = json.loads(Path("small/vocabulary_map.json").read_text())["old_ids"]
    with torch.no_grad():
        logits = embpack.load("causal")(torch.tensor([[0, *theirs]])).logits[0]
    dropped = 1 - logits.softmax(1)[:, kept].sum(1).mean()
    assert figures["dropped_probability"] == pytest.approx(float(dropped), rel=1e-4)
    ours, whole = logits[:, kept].log_softmax(1), logits.log_softmax(1)[:, kept]
    assert figures["kl"] == pytest.approx(float((ours.exp() * (ours - whole)).sum(1).mean()), 1e-4)


@pytest.mark.parametrize(
    ("name", "limit"), [("causal", {"max_kl": 0.5}), ("encoder", {"min_cosine": 0.9999})]
)
def test_a_summary_and_its_limits_count_trimming(run, make, name, limit):
    settings, texts = {"trim_text": "given.txt", "trim_keep": 400, "size": None}, {}
    if name == "encoder":  # its tokenizer has few pieces of the built-in texts
        Path("lines.txt").write_text("\n".join(make.texts(3, ["Latin"], 10)), "utf-8")
        texts, settings["trim_keep"] = {"text": "lines.txt"}, 200
    loose = dict.fromkeys(limit, 9.0 if name == "causal" else 0.01)
    quality = embpack.ship(name, "m", bits=8, **settings, **texts, **loose).quality
    again = embpack.evaluate("m", **texts)
    assert quality["vocabulary"] == pytest.approx(again["vocabulary"])
    if name == "causal":
        assert quality["sqnr"]["kl"] < 0.01 < 0.5 < quality["vocabulary"]["kl"]
        assert "missed --max-kl" in run("eval m --max-kl 0.5", status=1)
    else:
        assert quality["similarity"]["cosine"] == pytest.approx(again["similarity"]["cosine"])
    with pytest.raises(GoalMissedError, match="Trimming counts"):
        embpack.ship(name, "fixed", bits=8, **settings, **texts, **limit)
    with pytest.raises(GoalMissedError, match="no budget gives"):
        embpack.ship(name, "searched", calibration=texts.get("text"), **settings, **limit)


def test_an_encoder_is_compared_with_the_whole_one_on_its_own_tokens(run):
    SentenceTransformer("encoder", device="cpu").save("sentence", create_model_card=False)
    for name in ("encoder", "sentence"):
        out = run(f"quantize {name} -o q --force --bits 8 --trim-text given.txt")
        assert "may become unknown" in out
        given, other = (run(f"eval q --text {t}.txt --json") for t in ("given", "other"))
        assert given["similarity"]["worst_cosine"] > 0.999 > other["similarity"]["cosine"]
        assert given["vocabulary"]["unknown"] == 0 < other["vocabulary"]["unknown"]
        models = embpack.load("q"), embpack.load(name)
        in_memory = embpack.evaluate(*models, tokenizer="q", text="given.txt")
        assert in_memory["similarity"]["cosine"] == pytest.approx(given["similarity"]["cosine"])
    layers = run("eval q --methods layers --json")["layers"]["layers"]
    assert 35 < layers[0]["sqnr_db"] < 60


def test_no_file_of_the_old_vocabulary_stays_and_the_map_leads_to_the_first_model(run):
    for name in ("vocab.txt", "merges.txt", "tokenizer.model", "notes.txt"):
        Path("encoder", name).write_text("old")
    run("trim causal -o once --scripts Latin,Greek")
    run("trim once -o encoder --force --scripts Greek")
    left = {file.name for file in Path("encoder").iterdir() if file.suffix in (".txt", ".model")}
    assert left == {"notes.txt"}
    ids = json.loads(Path("encoder/vocabulary_map.json").read_text())
    assert re.fullmatch("local:[0-9a-f]+/causal", ids["source"])
    twice, whole = (embpack.load(name).lm_head.weight for name in ("encoder", "causal"))
    assert torch.equal(twice, whole[ids["old_ids"]])


def test_bad_requests_name_the_flag(run):
    for line, cause in [
        ("trim causal -o out", "with --text or --scripts"),
        ("trim causal -o causal --force --scripts Han", "would be lost"),
        ("trim causal -o encoder --scripts Han", "--force"),
        ("trim causal -o out --text missing.txt", "no such file"),
        ("quantize causal -o out --trim-keep 500", "with --trim-text or --trim-scripts"),
        ("quantize causal -o out --trim-scripts Han --trim-keep 9", "--trim-keep 9 is too few"),
        ("eval causal --reference causal --methods vocabulary", "for a trimmed model"),
    ]:
        assert cause in run(line, status=2)
    assert not Path("out").exists()
