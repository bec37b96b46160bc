"""Every setting of every verb has an effect, or is refused.

Each table maps a setting to a value for it, or to `given(value, ...)` where it needs company.
"""

import inspect
import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

import embpack
from embpack.cli.app import app
from embpack.errors import Error
from embpack.evaluation import twin
from embpack.evaluation.heldout import SENTENCES
from embpack.evaluation.run import Options
from embpack.nn import QuantizedEmbedding
from embpack.pipeline import measure
from embpack.tasks.base import Sampling

WEIGHT = torch.randn(640, 64, generator=torch.Generator().manual_seed(0))
COUNTS = torch.arange(640.0) % 7
IDS = torch.arange(48).view(2, 24)
LISTENER = object()  # stands for a function, whose calls count as an effect


def given(value, **others):
    return value, others


FORMATS = {
    "bits": 8,
    "group_size": 16,
    "grid": "offset",
    "scale_dtype": torch.float32,
    "method": "minmax",
    "budget": 6,
    "tiers": given([2, 8], budget=5),
    "codes": given("trellis", budget=5),
    "importance": given(COUNTS, budget=5),
    "prune": given(True, budget=5, importance=COUNTS),
    "target": "mlx",
    "seed": given(1, budget=5),
}
MODELS = FORMATS | {
    "size": "60kB",
    "fast": True,
    "device": "cuda:99",
    "recipe": "w8",
    "calibration": [IDS + 99],
    "overrides": {"lm_head": {"bits": 2}},
    "only": "*.up_proj",
    "skip": "lm_head",
    "fit_tokens": given(8, calibration=[IDS, IDS + 99]),
    "tokenizer": given("other", calibration=["The soup"]),
    "progress": LISTENER,
}
EXPORTS = {
    "target": "circle",
    "tokenizer": "other",
    "task": "fill-mask",
    "dynamic_shapes": ({},),
    "max_seq_len": 8,
    "soc": "SM8750",
    "calibration": [IDS],
    "portable": True,
    "into": "missing.gguf",
    "all_tensors": True,
}
SHIPS = {
    "target": "mlx",
    "size": "60kB",
    "save": "second",
    "max_kl": 1e-9,
    "min_cosine": 0.9,
    "min_overlap": 0.9,
    "text": "text.txt",
    "queries": "text.txt",
    "trim_text": "text.txt",
    "trim_scripts": "Greek",
    "trim_keep": given(400, trim_scripts="Latin"),
    "tokenizer": given("other", calibration=["The soup"]),
    "params": "params.json",
    "task": "fill-mask",
    "portable": True,
    "max_seq_len": 8,
    "into": "missing.gguf",
    "check": False,
    "report": "page.html",
    "revision": "main",
    "work": "kept",
    "dry_run": True,
    "progress": LISTENER,
}
FILES = FORMATS | {
    "importance": given("counts.npy", budget=5),
    "prune": given(True, budget=5, importance="counts.npy"),
    "only": "a",
    "skip": "a",
    "progress": LISTENER,
}
EVALUATIONS = {
    "methods": ["layers"],
    "tokenizer": "other",
    "progress": LISTENER,
    "prompt": "The river",
    "chat_template": given(False, prompt="The soup", tokenizer="chat"),
    "temperature": 2.0,
    "seed": given(1, temperature=2.0, max_new_tokens=4),
    "max_new_tokens": given(1, methods=["prompt"]),
    "text": "text.txt",
    "max_tokens": 9,
    "pairs": "pairs.csv",
    "queries": given("pairs.csv", text="text.txt", max_seq_len=16),
    "top_k": 3,
    "media": "text.txt",
    "tasks": given(["none"], methods=["sqnr"]),
    "limit": 1,
    "num_fewshot": 0,
    "include_path": ".",
    "model_mode": given("kv", prompt="x " * 270),
    "max_seq_len": 8,
    "dtype": "bfloat16",
    "extra": {"a": "b"},
}
TRIMS = {
    "text": "text.txt",
    "sentences": ["The soup"],
    "scripts": "Latin",
    "keep": given(400, scripts="Latin"),
}
ELSEWHERE = {"force", "process_group"}  # test_paths.py, and tests/distributed


@pytest.fixture
def verbs(llama, encoder, pack, tokenizer, chat_tokenizer, text_file, tmp_path, monkeypatch):
    """Each gives a value that stands for its whole result."""
    monkeypatch.chdir(tmp_path)
    for name in ("FOR_SMALL_TABLES", "FOR_LAYERS", "FOR_FAST"):
        monkeypatch.setattr(measure, name, Sampling(count=4, length=8))
    np.save("counts.npy", COUNTS.numpy())
    torch.save({"a": WEIGHT, "b": WEIGHT[:99].clone()}, "two.pt")
    np.save("one.npy", WEIGHT.numpy())
    Path("pairs.csv").write_text("".join(f"a {n},b {n * n},{n}\n" for n in range(4)))
    other = tokenizer.train_new_from_iterator(SENTENCES[:9], 400, show_progress=False)
    tokenizers = {None: tokenizer, "other": other, "chat": chat_tokenizer}

    def state(model):
        return [tensor.flatten().tolist() for tensor in model.state_dict().values()]

    def written(write):
        before = set(Path().iterdir())
        write()
        new = set(Path().iterdir()) - before
        files = (file for path in new for file in (path, *path.rglob("*")) if file.is_file())
        # A card repeats the call, which is no effect of a setting.
        contents = {f: re.sub(rb"embpack\.(export|ship)\(.*", b"", f.read_bytes()) for f in files}
        for path in new:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return contents

    def quantize(**settings):
        table = embpack.quantize(WEIGHT, **settings)
        return table.spec, table.data.tolist()

    def quantize_file(**settings):
        source = "one.npy" if "importance" in settings else "two.pt"
        return written(lambda: embpack.quantize_file(source, "out", **settings))

    def quantize_model(tokenizer=None, base=llama, **settings):
        embpack.quantize_model(model := twin(base), tokenizer=tokenizers[tokenizer], **settings)
        return state(model)

    def prepare(tokenizer=None, recipe="w4", **settings):
        model = embpack.prepare(twin(llama), recipe, tokenizer=tokenizers[tokenizer], **settings)
        for ids in IDS:
            model(ids[None])
        return state(embpack.convert(model))

    def ship(tokenizer=None, **settings):
        settings = {"size": None, "tokenizer": tokenizers[tokenizer]} | settings
        return written(lambda: embpack.ship(llama, "out", **settings))

    def export(to, name, inputs, tokenizer=None, **settings):
        lookup = QuantizedEmbedding(embpack.quantize(WEIGHT, bits=8, target=to))
        settings = {"target": to, "check": False} | settings
        model = lookup.table if inputs is None else lookup
        if is_whole := to in ("gguf", "mlx"):
            embpack.quantize_model(model := twin(llama), bits=8, method="minmax", target=to)
        settings |= {"tokenizer": tokenizers[tokenizer]} if tokenizer or is_whole else {}
        return written(lambda: embpack.export(model, inputs, name, **settings))

    def evaluate(tokenizer=None, base=llama, **options):
        results = embpack.evaluate(pack(base), base, tokenizer=tokenizers[tokenizer], **options)
        return {m: {k: v for k, v in r.items() if "second" not in k} for m, r in results.items()}

    def trim(**settings):
        return embpack.trim(llama, tokenizer, **{"scripts": "Greek"} | settings).old_ids

    return locals()


def ignored(verb, table, **base):
    """The settings that leave the result as it is without them."""
    results = {}

    def result(settings):
        if (key := repr(settings)) not in results:
            calls = []
            listen = lambda *line: calls.append(line)  # noqa: E731
            filled = {k: listen if v is LISTENER else v for k, v in settings.items()}
            results[key] = verb(**filled), bool(calls)
        return results[key]

    found = []
    for name, entry in table.items():
        value, others = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, {})
        try:
            changed = result(base | others | {name: value})
        except Error:
            continue
        found += [name] * (changed == result(base | others))
    return found


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - ELSEWHERE


def test_the_tables_have_every_setting():
    assert keywords(embpack.quantize) == FORMATS.keys()
    assert keywords(embpack.quantize_model) - {"work"} == MODELS.keys()  # test_resuming.py
    assert MODELS.keys() >= keywords(embpack.prepare)
    assert keywords(embpack.quantize_file) | FORMATS.keys() == FILES.keys()
    assert keywords(embpack.ship) == SHIPS.keys()
    assert keywords(embpack.export) - {"check"} == EXPORTS.keys()  # tests/targets/test_checks.py
    assert keywords(embpack.evaluate) | {each.name for each in fields(Options)} == set(EVALUATIONS)
    assert keywords(embpack.trim) == TRIMS.keys()


def test_an_ignored_setting_is_found():
    assert ignored(lambda a=0, b=0: a, {"a": 1, "b": 1}) == ["b"]


@pytest.mark.parametrize(
    ("verb", "table", "base"),
    [
        ("quantize", FORMATS, {}),
        ("quantize_file", FILES, {}),
        ("quantize_model", MODELS, {}),
        ("quantize_model", MODELS, {"size": "80kB", "codes": "even"}),
        ("quantize_model", MODELS, {"recipe": "16a4w"}),
        ("prepare", MODELS | {"progress": given(LISTENER, calibration=[IDS])}, {}),
        ("ship", SHIPS | {"bits": 8, "fit_tokens": 8}, {}),
        ("evaluate", EVALUATIONS, {}),
        ("trim", TRIMS, {}),
    ],
)
def test_a_verb_ignores_no_setting(verbs, verb, table, base):
    assert ignored(verbs[verb], table, **base) == []


def test_nor_for_an_encoder(verbs, encoder):
    lookups = {name: MODELS[name] for name in ("calibration", "fit_tokens", "fast", "importance")}
    lookups |= {"importance": COUNTS, "prune": True}
    assert ignored(verbs["quantize_model"], lookups, base=encoder, bits=4) == []
    for_layers = {"bits": 8, "group_size": 16, "budget": 6, "importance": COUNTS, "prune": True}
    assert ignored(verbs["quantize_model"], for_layers, recipe="w4", only="*.up_proj") == []
    of_decoding = ("chat_template", "seed", "max_new_tokens")  # they hold where nothing is decoded
    table = {name: entry for name, entry in EVALUATIONS.items() if name not in of_decoding}
    table["prompt"] = given("The river", text="text.txt")
    assert ignored(verbs["evaluate"], table, base=encoder) == []


@pytest.mark.parametrize(
    ("to", "name", "needs"),
    [
        ("acc", "graph", "torch"),
        ("onnx", "m.onnx", "onnxscript"),
        ("executorch", "m.pte", "executorch"),
        ("circle", "m.circle", "tico"),
        ("gguf", "m.gguf", "gguf"),
        ("mlx", "folder", "mlx_lm"),
    ],
)
def test_an_export_ignores_no_setting(verbs, to, name, needs):
    pytest.importorskip(needs)
    inputs = IDS if "." in name and to != "gguf" else None
    table = EXPORTS | {"target": "circle" if to == "gguf" else "gguf"}
    assert ignored(verbs["export"], table, to=to, name=name, inputs=inputs) == []


class ReachedError(Exception):
    pass


@pytest.mark.parametrize(
    ("line", "verb"),
    [
        ("quantize {}/lm --export m.gguf", "embpack.api.ship.ship"),
        ("quantize one.npy -o out", "embpack.api.tables.quantize_file"),
        ("export {}/lm-packed -o m.onnx", "embpack.targets.run_export"),
        ("trim {}/lm -o out --scripts Latin", "embpack.api.ship.trim_and_save"),
        ("eval {}/lm-packed", "embpack.evaluation.flow.run_methods"),
        ("bench", "embpack.bench.run_suite"),
    ],
)
def test_each_flag_reaches_its_verb_or_is_refused(cli, folders, verbs, monkeypatch, line, verb):
    def spy(*arguments, **settings):
        settings = {k: v for k, v in settings.items() if not hasattr(v, "save_pretrained")}
        calls.append(repr((arguments, settings)))
        raise ReachedError

    monkeypatch.setattr(verb, spy)
    words, calls = line.format(folders).split(), []
    cli(*words)
    for flag in typer.main.get_command(app).commands[words[0]].params:
        name = (flag.secondary_opts or flag.opts)[0]
        of_printing = name == "--json" or (words[0], name) == ("eval", "--force")
        if name.startswith("-") and not of_printing:
            value = {"text.txt": name in ("--text", "--calibration"), "Greek": name == "--scripts"}
            value = [] if flag.is_flag else [next(filter(value.get, value), "7")]
            status = cli(*words, name, *value)[0]
            assert status == 2 or calls.pop() != calls[0], name
