import json
import random
import re

import pytest
import torch

from embpack.evaluation import heldout, judge
from embpack.pipeline import work
from embpack.tasks import sampling
from embpack.tasks.causal import CausalRunner


@pytest.fixture
def lines(tmp_path):
    rng, words = random.Random(0), " ".join(heldout.SEARCH_PASSAGES).split()
    path = tmp_path / "lines.txt"
    path.write_text("\n".join(" ".join(rng.choices(words, k=8)) for _ in range(100)), "utf-8")
    return path


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr(judge, "OWN_SAMPLES", 8)
    monkeypatch.setattr(judge, "LENGTH", 40)


def chosen_budget(out):
    return float(re.search(r"Budget (\S+) meets", out)[1])


def test_max_kl_calibrates_once_and_finds_about_the_smallest_budget(
    cli, folders, tmp_path, monkeypatch
):
    calls, measure = [], work.measure
    monkeypatch.setattr(work, "measure", lambda *a, **k: calls.append(1) or measure(*a, **k))
    flags = ["--work", tmp_path / "work", "--max-kl", 0.01, "--report", tmp_path / "r.html"]
    status, out, _ = cli("quantize", folders / "lm", "-o", tmp_path / "found", *flags)
    assert (status, calls) == (0, [1])
    assert cli("eval", tmp_path / "found", "--max-kl", 0.01)[0] == 0
    cli("quantize", folders / "lm", "-o", tmp_path / "less", "--budget", chosen_budget(out) - 0.6)
    assert cli("eval", tmp_path / "less", "--max-kl", 0.01)[0] == 1
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Size against KL" in page
    assert page.count("<circle") == int(re.search(r"(\d+) sizes? tried", out)[1])
    assert "adaptive, tiers of" in page


def test_min_cosine_holds_on_the_users_texts(cli, folders, tmp_path, lines):
    flags = ["--min-cosine", 0.999, "--calibration", lines, "--tiers", "2,4,8"]
    assert cli("quantize", folders / "encoder", "-o", tmp_path / "out", *flags)[0] == 0
    out = cli("eval", tmp_path / "out", "--text", lines, "--json")[1]
    assert 0.999 <= json.loads(out)["similarity"]["cosine"] < 0.9998


def test_max_kl_serves_a_masked_model(cli, bert, tokenizer, tmp_path, lines):
    bert.save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    flags = ["-o", tmp_path / "out", "--max-kl", 0.02, "--calibration", lines]
    assert cli("quantize", tmp_path / "bert", *flags)[0] == 0
    assert cli("eval", tmp_path / "out", "--max-kl", 0.02)[0] == 0


def test_a_limit_out_of_reach_is_a_missed_gate_and_saves_nothing(cli, folders, tmp_path):
    status, _, err = cli("quantize", folders / "lm", "-o", tmp_path / "out", "--max-kl", 1e-12)
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "the largest, 8.5, gives" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lm --min-cosine 0.9 --bits 4", "use --max-kl"),
        ("encoder --max-kl 0.01 --ptq w4", "use --min-cosine"),
        ("lm --max-kl 0.01 --target gguf", "give --size auto"),
        ("lm --max-kl 0", "above 0"),
        ("lm --min-cosine 0.9 --calibration LINES", "use --max-kl"),
        ("encoder --max-kl 0.01", "use --min-cosine"),
        ("encoder --min-cosine 0.9", "--calibration FILE"),
    ],
)
def test_wrong_calls(cli, folders, tmp_path, lines, words, message):
    model, *flags = [lines if word == "LINES" else word for word in words.split()]
    status, _, err = cli("quantize", folders / model, "-o", tmp_path / "out", *flags)
    assert status == 2
    assert message in err


def test_calibration_search_and_confirmation_share_no_text(lines, llama, tokenizer):
    lines.write_text(2 * (lines.read_text("utf-8") + "\n"), "utf-8")
    parts = [set(part) for part in vars(judge.split_file(lines, by_line=True)).values()]
    assert [len(part) for part in parts] == [60, 20, 20]
    assert len(set.union(*parts)) == 100
    assert not set(heldout.SENTENCES) & {*heldout.SEARCH_PASSAGES, *sampling.OPENERS}
    seen, unseen = (
        {
            tuple(ids.tolist())
            for group in judge.language_samples(
                CausalRunner(llama), tokenizer, [], seed=0, unseen=u
            )
            for ids in group
        }
        for u in (False, True)
    )
    assert not seen & unseen


@pytest.mark.parametrize("room", [0, 60_000, 10**9])
def test_cached_logits_give_the_true_kl(packed, llama, monkeypatch, room):
    monkeypatch.setattr(judge, "MOST_CACHED_BYTES", room)
    ids = torch.randint(640, (4, 20))
    with torch.no_grad():
        log_q, log_p = (model(ids).logits.log_softmax(2) for model in (packed, llama))
    expected = float((log_p.exp() * (log_p - log_q)).sum(2).mean())
    probe = judge.KlProbe(CausalRunner(llama), list(ids))
    for _ in range(2):
        assert probe.loss(CausalRunner(packed)) == pytest.approx(expected, rel=0.01)
