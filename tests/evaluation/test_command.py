import json
import shutil
import sys
from html.parser import HTMLParser

import pytest

import embpack
from embpack.evaluation import register_method

HOSTILE = "<script>alert(1)</script> [bold]x[/bold] \x1b[31m"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data + "|" if data.strip() else ""


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_several_methods_print_only_json_against_the_recorded_source(
    cli, folders, text_file, packed, llama, tokenizer
):
    methods = ["--methods", "prompt", "sqnr", "perplexity"]
    status, out, _ = cli("eval", folders / "lm-packed", *methods, "--text", text_file, "--json")
    results = strict_json(out)
    expected = embpack.evaluate(packed, llama, tokenizer=tokenizer, text=text_file)
    assert (status, list(results)) == (0, methods[1:])
    assert results["sqnr"]["kl"] == pytest.approx(expected["sqnr"]["kl"])
    assert results["perplexity"]["reference"] == pytest.approx(expected["perplexity"]["reference"])


@pytest.mark.parametrize(
    "words",
    [
        "DIR --methods sqnr prompt",
        "DIR --methods sqnr,prompt",
        "DIR --methods=sqnr --methods prompt",
        "--methods sqnr prompt DIR",
        "--seed 1 DIR --methods sqnr prompt --prompt --tasks",
    ],
)
def test_ways_to_list_methods(cli, folders, words):
    arguments = [folders / "lm-packed" if word == "DIR" else word for word in words.split()]
    _, out, _ = cli("eval", *arguments, "--max-new-tokens", 1, "--json")
    assert list(json.loads(out)) == ["sqnr", "prompt"]


def test_a_model_against_itself_passes_and_stays_valid_json(cli, folders):
    flags = ["--reference", folders / "lm", "--min-sqnr", 99, "--max-kl", 0, "--json"]
    status, out, _ = cli("eval", folders / "lm", *flags)
    assert (status, strict_json(out)["sqnr"]["sqnr_db"]) == (0, None)


@pytest.mark.parametrize(
    ("model", "flag", "loose", "tight"),
    [
        ("lm", "--min-sqnr", 5, 60),
        ("lm", "--max-kl", 1, 1e-6),
        ("lm", "--max-ppl-increase", "50%", -50),
        ("encoder", "--min-cosine", 0.5, 0.9999999),
    ],
)
def test_a_missed_gate_gives_status_1(cli, folders, text_file, model, flag, loose, tight):
    command = ["eval", folders / f"{model}-packed", "--text", text_file]
    command += ["--max-tokens", 50] if model == "lm" else []
    assert cli(*command, flag, loose)[0] == 0
    status, out, err = cli(*command, flag, tight, "--json")
    assert status == 1
    assert f"missed {flag}" in err
    assert strict_json(out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lm-packed --methods prompt --min-sqnr 3", "--min-sqnr needs --methods sqnr"),
        ("lm-packed --max-kl nan", "must be a number"),
        ("lm-packed --max-ppl-increase much", "--max-ppl-increase"),
        ("lm-packed --min-cosine 0.9", "needs an encoder"),
        ("lm-packed --methods perplexity --text nothing.txt", "nothing.txt"),
        ("lm-packed --methods tasks", "--tasks"),
        ("lm-packed --dtype int8", "dtype must be"),
        ("lm-packed --report notes.txt", ".html"),
        ("lm-packed --model-mode kv --max-seq-len 2 --prompt xqxqxq", "has 6 tokens"),
        ("lm --min-sqnr 3", "--reference"),
        ("encoder-packed --methods sqnr", "these fit it: layers, retrieval, similarity"),
    ],
)
def test_a_wrong_call_gives_status_2_and_one_line(cli, folders, words, message):
    model, *flags = words.split()
    status, out, err = cli("eval", folders / model, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_flag_that_no_method_reads_is_refused(cli, folders, text_file):
    err = cli("eval", folders / "lm-packed", "--methods", "sqnr", "--text", text_file)[2]
    assert "--text would have no effect" in err


def test_a_model_without_a_tokenizer_takes_one_by_name(cli, folders, llama, tmp_path):
    llama.save_pretrained(tmp_path)
    command = ["eval", tmp_path, "--methods", "prompt", "--max-new-tokens", 1]
    assert "--tokenizer" in cli(*command)[2]
    assert cli(*command, "--tokenizer", folders / "lm")[0] == 0


def test_a_source_that_moved_is_named_with_the_remedy(cli, folders, tmp_path):
    shutil.copytree(folders / "lm", tmp_path / "float")
    cli("quantize", tmp_path / "float", "-o", tmp_path / "out", "--bits", 4, "--method", "search")
    shutil.rmtree(tmp_path / "float")
    status, _, err = cli("eval", tmp_path / "out")
    assert status == 2
    assert "--reference" in err
    assert cli("eval", tmp_path / "out", "--reference", folders / "lm")[0] == 0


def test_quantize_prints_the_figures_that_eval_gives(cli, folders, tmp_path):
    flags = ["-o", tmp_path / "out", "--bits", 4, "--method", "search"]
    summary = cli("quantize", folders / "lm", *flags)[1]
    figures = cli("eval", tmp_path / "out")[1].partition("\n")[2]  # less the reference's name
    assert "logit SQNR" in figures
    assert figures in summary


def test_a_package_adds_a_method_by_an_entry_point(cli, folders, tmp_path, monkeypatch):
    (tmp_path / "their_methods.py").write_text(
        "def size(run):\n"
        "    print('chatter')\n"
        "    return {'tokens': len(run.tokenizer), **run.options.extra}\n"
    )
    info = tmp_path / "theirs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[embpack.methods]\nsize = their_methods:size\n")
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--methods", "size", "--option", "a=b", "--json"]
    out = cli("eval", folders / "lm-packed", *flags)[1]
    del sys.modules["their_methods"]
    assert json.loads(out) == {"size": {"tokens": 640, "a": "b"}}


def test_markup_stays_text_in_the_terminal_and_the_report(cli, folders, tmp_path):
    register_method("<img src=x>")(lambda run: {"<iframe>": ["<a href=x>"]})
    flags = ["--prompt", HOSTILE, "--report", tmp_path / "r.html", "--max-new-tokens", 2]
    out = cli("eval", folders / "lm-packed", "--methods", "prompt", "sqnr", "<img src=x>", *flags)[
        1
    ]
    assert HOSTILE.replace("\x1b", "\\x1b") in out
    page = Page(tmp_path / "r.html")
    assert "<script>alert(1)</script> [bold]" in page.text
    assert not page.tags & {"script", "img", "iframe", "a", "link"}
    assert not page.attributes & {"src", "href"}


def test_the_report_counts_stored_bytes_once(cli, folders, tmp_path):
    cli("eval", folders / "lm-packed", "--report", tmp_path / "new" / "r.html", "--min-sqnr", 99)
    text = Page(tmp_path / "new" / "r.html").text
    assert (
        "Embedding tables and head|163.8 kB (59%)|23.0 kB (17%)" in text
    )  # 640 x 64: 32, 4.5 bits
    assert "4-bit|640|100.0%" in text
    assert "Tokens hurt most" in text
    assert "missed --min-sqnr 99" in text


def test_an_encoders_report_names_its_worst_texts_and_tokens(cli, folders, tmp_path):
    cli("eval", folders / "encoder-packed", "--prompt", "<script>", "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert "Cosine|<script>|" in page.text
    assert "Error|'<script>'|6|4|" in page.text
    assert "script" not in page.tags
