"""Each kind exports the output that its users read. `make families` converts every one of these."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers as hf
import zoo

import embpack
from embpack import targets
from embpack.cli import main
from embpack.sources.opening import open_model
from embpack.targets import open_exported
from embpack.targets.export import planned_job
from embpack.targets.files import ExportRecord
from embpack.tasks import task_of
from embpack.tasks.interface import ExportedGraphs
from embpack.tasks.runners import compared_by

pytest.importorskip("sentence_transformers")
TEXTS = ["Maria left Madrid in March.", "How long does bread keep?"]


def packed(name, folder):
    model = open_model(zoo.save(name, folder / "float")).model
    embpack.quantize_model(model, bits=8, method="minmax")
    return model


def job_of(model, task=None, *, folder=False):
    job = planned_job(model, targets.exporter_of("onnx"), task=task, folder=folder)
    return replace(job, model=copy.deepcopy(model))


def read(runner, kind):
    if kind in ("classifier", "cross-encoder", "tagger", "question-answering"):
        return runner.answer(*TEXTS).scores
    if kind in ("masked", "encoder-decoder"):
        return runner.infill(TEXTS[0])
    if kind == "speech":
        return runner.logits_on(0, [7, 8, 9])
    if kind == "dual-encoder":
        return torch.cat([runner.embed(TEXTS), runner.embed_image(0)[None]])
    return runner.embed([*TEXTS, "long " * 200])


@pytest.mark.parametrize(
    ("name", "task", "outputs"),
    [
        ("camembert", None, ["logits"]),
        ("ernie", None, ["start_logits", "end_logits"]),
        ("bert", "fill-mask", ["logits"]),
        ("cross-encoder", None, ["logits", "scores"]),
        ("sentence", None, ["sentence_embedding"]),  # a prompt, left out of pooling; truncate_dim
        ("static", None, ["sentence_embedding"]),
        ("sparse", None, ["sentence_embedding"]),
        ("t5", None, ["logits", "present.0.decoder.key"]),
        ("whisper", None, ["logits", "present.0.decoder.key"]),
        ("clip", None, ["text_embeds"]),
    ],
)
@torch.no_grad()
def test_the_graphs_give_what_the_model_s_own_runner_does(name, task, outputs, tmp_path):
    model = packed(name, tmp_path)
    job = job_of(model, task)
    interface, own = job.interface, task_of(model, job.tokenizer)
    assert interface.graphs[-1].output_names[: len(outputs)] == outputs
    details = json.loads(json.dumps({"max_seq_len": own.token_limit} | interface.record()))
    record = ExportRecord(target="onnx", task=interface.tag, details=details)
    runner = record.interface.runner(
        ExportedGraphs(interface.run, details, tmp_path, job.tokenizer)
    )
    expected = read(own.runner(), own.name)
    torch.testing.assert_close(read(runner, own.name), expected, atol=2e-3, rtol=1e-3)
    if own.name == "encoder-decoder":
        assert runner.complete(TEXTS[0], 4) == own.runner().complete(TEXTS[0], 4)


def test_a_reranker_s_file_gives_its_scores_and_reads_token_types(tmp_path, capsys):
    runtime = pytest.importorskip("onnxruntime")
    model, path = packed("bert (reranker)", tmp_path), tmp_path / "ranker.onnx"
    embpack.save(model, tmp_path / "packed")
    assert main(["export", str(tmp_path / "packed"), "--target", "onnx", "-o", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "Checked: logits of 5 texts in ONNX Runtime" in printed
    assert "Checked: tokenizer" in printed
    inputs = zoo.tokenizer()(*TEXTS, return_token_type_ids=True, return_tensors="pt")
    (scores,) = runtime.InferenceSession(path).run(None, {k: x.numpy() for k, x in inputs.items()})
    torch.testing.assert_close(torch.tensor(scores), model(**inputs).logits, atol=1e-3, rtol=0)
    assert compared_by(open_exported(path).runner) == ("answers",)
    assert embpack.evaluate(path, limit=6)["answers"]["sqnr_db"] > 20


@pytest.mark.parametrize(
    ("name", "task", "folder", "output"),
    [
        ("bert", None, False, "sentence_embedding"),
        ("bert", None, True, "logits"),
        ("camembert", "feature-extraction", False, "sentence_embedding"),
        ("camembert", "feature-extraction", True, "last_hidden_state"),
    ],
)
def test_the_task_picks_the_output(name, task, folder, output):
    job = job_of(zoo.transformers_model(name), task, folder=folder)
    assert job.interface.graphs[0].output_names == [output]


@pytest.mark.parametrize(
    ("name", "target", "task", "message"),
    [
        (
            "whisper",
            "circle",
            None,
            r"cannot carry Whisper.*speech-recognition\); use target=.onnx",
        ),
        ("camembert", "gguf", None, "cannot carry"),
        ("camembert", "onnx", "fill-mask", "its tasks are token-classification and feature-ex"),
        ("camembert", "onnx", "summary", "task must be one of"),
        ("paligemma", "executorch", None, "a prompt that attends both ways"),
        ("paligemma", "circle", None, "a prompt that attends both ways"),
        ("paligemma", "qnn", None, "a prompt that attends both ways"),
        ("mixtral", "qnn", None, "routes tokens to experts"),
        ("qwen2_vl", "onnx", "image-text-to-text", "cuts each image by its size"),
        ("mamba", "onnx", None, "a state that embpack has no graph for"),
        ("lfm2", "qnn", None, "a state other than a key-value cache"),
    ],
)
def test_what_a_target_cannot_carry_is_refused_by_name(name, target, task, message, tmp_path):
    path = tmp_path / f"model{targets.exporter_of(target).suffix}"
    with pytest.raises(ValueError, match=message):
        embpack.export(zoo.transformers_model(name), None, path, target=target, task=task)
    assert not list(tmp_path.iterdir())


def test_an_unknown_head_is_not_exported_as_vectors():
    model = hf.BertForMultipleChoice(zoo.transformers_model("bert").config)
    assert "needs example inputs" in targets.refusal_of(model, "onnx")
    assert targets.refusal_of(model, "onnx", task="feature-extraction") is None


def test_only_targets_that_carry_the_kind_are_listed():
    model = zoo.transformers_model("camembert")
    embpack.quantize_model(model, bits=8, method="minmax", target="gguf")
    assert targets.targets_for(model) == ["onnx", "executorch"]


@pytest.mark.parametrize(
    ("recipe", "listed"), [(None, False), ("8a8w", False), ("w8", True), ("16a8w", True)]
)
def test_qnn_is_listed_only_with_integer_layers_and_wide_activations(recipe, listed):
    model = zoo.transformers_model("llama")
    settings = {"recipe": recipe} if recipe else {"bits": 8, "method": "minmax"}
    embpack.quantize_model(model, target="qnn", **settings)
    assert ("qnn" in targets.targets_for(model)) == listed


def test_a_static_model_is_taken_for_an_npu(tmp_path):
    assert targets.refusal_of(packed("static", tmp_path), "qnn") is None
