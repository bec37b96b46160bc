"""Folders in ONNX Runtime itself. tests/loaders opens them in the stock loaders."""

import copy
import json
from collections import Counter

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch import nn

import embpack
from embpack.integrations.sentence_transformers import load_later_modules
from embpack.kernels import use_activations
from embpack.nn.swap import swap_tables
from embpack.targets import open_exported, overhead, refusal_of, run_export
from embpack.targets.checks import agreement_db
from embpack.targets.export import planned_job
from embpack.targets.onnx import Onnx
from embpack.targets.onnx.nodes import Nodes, finish
from embpack.targets.onnx.runtime import open_session, run_session
from embpack.targets.onnx.truncation import close_cut_texts
from embpack.tasks.interface import padded
from embpack.tasks.tracing import float32_copy

onnx = pytest.importorskip("onnx")
ir = pytest.importorskip("onnx_ir")
ort = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def operators(folder):
    nodes = onnx.load(folder / "onnx" / "model.onnx").graph.node
    return Counter(f"{node.domain}::{node.op_type}".removeprefix("::") for node in nodes)


@pytest.fixture(scope="module")
def language_model(random_model, word_tokenizer, tmp_path_factory):
    model, path = random_model("mistral", body_bits=4), tmp_path_factory.mktemp("lm") / "web"
    return model, run_export(model, None, path, target="onnx", tokenizer=word_tokenizer)


def test_a_language_model_s_folder_is_in_the_hub_s_layout(language_model, word_tokenizer):
    model, exported = language_model
    folder = exported.path
    config = json.loads((folder / "config.json").read_text())
    assert "quantization_config" not in config
    assert config["transformers.js_config"]["dtype"] == "fp32"
    genai = json.loads((folder / "genai_config.json").read_text())["model"]
    assert (genai["decoder"]["num_key_value_heads"], genai["decoder"]["head_size"]) == (2, 8)
    assert (genai["vocab_size"], genai["eos_token_id"], genai["context_length"]) == (96, 2, 40)
    assert "ONNX Runtime 1.22 or later" in (folder / "README.md").read_text()
    assert operators(folder)["com.microsoft::GroupQueryAttention"] == 1
    weights = sum(x.nbytes for x in {x.data_ptr(): x for x in model.state_dict().values()}.values())
    graph = (folder / "onnx/model.onnx").stat().st_size
    assert graph < weights + overhead(model, "onnx", tokenizer=word_tokenizer)


def test_rotations_and_norms_come_out_fused(language_model):
    found = operators(language_model[1].path)
    assert found["com.microsoft::RotaryEmbedding"] == 2  # the queries and the keys
    assert not found.keys() & {"Neg", "Transpose", "Reciprocal"}
    nodes = onnx.load(language_model[1].path / "onnx" / "model.onnx").graph.node
    made_by = {name: node for node in nodes for name in node.output}
    roots = [node.output[0] for node in nodes if node.op_type == "Sqrt"]
    assert sum(node.op_type == "Div" and node.input[1] in roots for node in nodes) == 3
    queries, keys = (node for node in nodes if node.op_type == "RotaryEmbedding")
    assert queries.input[1:] == keys.input[1:]  # one table of angles
    attention = next(node for node in nodes if node.op_type == "GroupQueryAttention")
    assert "Reshape" not in {made_by[x].op_type for x in (*attention.input[:3], queries.input[0])}


def test_fused_attention_keeps_windows_and_left_padding(language_model):
    model, exported = language_model
    session = ort.InferenceSession(exported.path / "onnx" / "model.onnx")
    mask = (torch.arange(12) >= torch.tensor([[0], [2], [7]])).long()
    ids, positions = torch.randint(96, (3, 12)), (mask.cumsum(1) - 1).clamp(min=0)
    past, logits = [torch.zeros(3, 2, 0, 8).numpy()] * 2, []
    for start, stop in ((0, 10), (10, 11), (11, 12)):
        inputs = [x.numpy() for x in (ids[:, start:stop], mask[:, :stop], positions[:, start:stop])]
        names = (spec.name for spec in session.get_inputs())
        new, *past = session.run(None, dict(zip(names, inputs + past, strict=True)))
        logits.append(torch.tensor(new))
    expected = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits
    assert agreement_db(expected[mask.bool()], torch.cat(logits, 1)[mask.bool()]) > 25


def test_pytorch_can_round_as_a_language_model_s_graph_does(language_model, word_tokenizer):
    (model, exported), ids = language_model, torch.randint(96, (20,))
    found = open_exported(exported.path).runner.feed(ids)
    with use_activations("exact"):
        plain, rounded = (
            each(ids[None]).logits[0]
            for each in (model, rounded_like_runtime(model, word_tokenizer))
        )
    # Wherever one value is rounded the other way, the two runs part.
    assert max(map(agreement_db, plain, found)) < 60 < 90 < max(map(agreement_db, rounded, found))


def test_eval_runs_a_language_model_s_folder(language_model):
    model, exported = language_model
    ids = torch.randint(96, (20,))
    assert (
        agreement_db(model(ids[None]).logits[0], open_exported(exported.path).runner.feed(ids)) > 25
    )


@pytest.fixture
def sentence_model(random_model, word_tokenizer, tmp_path):
    package = pytest.importorskip("sentence_transformers")
    embpack.save(random_model("bert", body_bits=8), tmp_path / "bert", tokenizer=word_tokenizer)
    parts = package.sentence_transformer.modules
    layers = [
        parts.Transformer(str(tmp_path / "bert"), max_seq_length=9),
        parts.Pooling(32, ("max", "mean"), include_prompt=False),
        parts.Dense(64, 16),
        parts.Normalize(),
    ]
    settings = {"prompts": {"query": "w7 w8 "}, "default_prompt_name": "query", "truncate_dim": 12}
    return package.SentenceTransformer(modules=layers, device="cpu", **settings)


def test_a_sentence_model_s_folder_keeps_its_settings(sentence_model, tmp_path):
    exported = run_export(sentence_model, None, tmp_path / "web", target="onnx")
    assert not any("::" in name for name in operators(exported.path))
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    ort.InferenceSession(exported.path / "onnx/model.onnx", options)
    loaded = Counter(node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node)
    assert (loaded["MatMulIntegerToFloat"], loaded["DequantizeLinear"]) == (6, 0)
    assert loaded["LayerNormalization"] == 3  # none is fused with its Add
    assert 'backend="onnx", truncate_dim=12' in exported.loading_lines[1]
    ids = torch.tensor([[7, 8, 20, 30, 40]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    vectors = run_session(open_session(exported.path / "onnx/model.onnx"), feeds)
    expected = sentence_model.encode(["w20 w30 w40"], convert_to_tensor=True)
    assert agreement_db(expected, vectors["sentence_embedding"]) > 25
    settings = json.loads((exported.path / "config_sentence_transformers.json").read_text())
    assert (
        json.loads((exported.path / "tokenizer_config.json").read_text())["model_max_length"] == 9
    )
    assert settings["prompts"][settings["default_prompt_name"]] == "w7 w8 "
    features = {"token_embeddings": torch.randn(2, 5, 32), "attention_mask": torch.ones(2, 5)}
    features["prompt_length"] = 2
    own, saved = list(sentence_model)[1:], load_later_modules(exported.path)
    own, saved = (nn.Sequential(*parts)(dict(features)) for parts in (own, saved))
    torch.testing.assert_close(saved["sentence_embedding"], own["sentence_embedding"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_that_was_cut_with_its_closing_tokens_gets_them_back(
    random_model, word_tokenizer, side
):
    """As transformers.js cuts. tests/loaders runs that."""
    tokenizer = copy.deepcopy(word_tokenizer)
    tokenizer.model_max_length = 6
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "w3 $A w4 w5", special_tokens=[(f"w{n}", n) for n in (3, 4, 5)]
    )
    names = ("input_ids", "attention_mask")
    inputs = [ir.val(name, ir.DataType.INT64, ["batch", "tokens"]) for name in names]
    nodes = Nodes(graph := ir.Graph(inputs, [], nodes=[], opset_imports={"": 21}, name="ids"))
    graph.outputs.append(nodes("Identity", inputs[0]))
    job = planned_job(random_model("bert"), Onnx(), folder=True, tokenizer=tokenizer)
    close_cut_texts(nodes, job)
    finish(model := ir.Model(graph, ir_version=10))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    texts = ["w10 w11 w12 w13 w14 w15 w16", "w10 w11 w12 w13", "w10 w11 w12", "w10 w11", "w10"]
    cut = padded({"input_ids": [ids[:6] for ids in tokenizer(texts)["input_ids"]]}, 0, side)
    expected = padded(tokenizer(texts, truncation=True), 0, side)["input_ids"]
    assert not torch.equal(cut["input_ids"], expected)
    assert torch.equal(*run_session(session, cut).values(), expected)


@pytest.mark.parametrize("modes", [("mean", "max"), "cls"])
def test_a_pooling_that_the_loader_would_change_is_refused(sentence_model, modes):
    sentence_model[1].pooling_mode = modes
    assert "Pooling module" in refusal_of(sentence_model, "onnx", folder=True)


@pytest.fixture(scope="module")
def encoder(random_model, word_tokenizer, tmp_path_factory):
    model, path = random_model("bert", body_bits=4), tmp_path_factory.mktemp("encoder") / "web"
    model.embeddings.LayerNorm.bias[7] = 12  # an outlier channel
    exported = run_export(model, None, path, target="onnx", tokenizer=word_tokenizer)
    return model, open_session(exported.path / "onnx" / "model.onnx")


def states_of(session, ids):
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return run_session(session, feeds)["last_hidden_state"]


def test_a_text_s_result_does_not_depend_on_its_batch(encoder):
    ids = torch.randint(96, (8, 6))
    alone = torch.cat([states_of(encoder[1], row[None]) for row in ids])
    assert agreement_db(alone, states_of(encoder[1], ids)) > 100


def rounded_like_runtime(model, tokenizer):
    job = planned_job(model, Onnx(), folder=True, tokenizer=tokenizer)
    Onnx().round_like_runtime(job, rounded := float32_copy(model), None)
    return rounded


def test_pytorch_can_round_as_an_encoder_s_graph_does(encoder, word_tokenizer):
    (model, session), ids = encoder, torch.randint(96, (8, 6))
    found = states_of(session, ids)
    plain = agreement_db(model(ids)[0], found)
    assert (
        30 < plain < agreement_db(rounded_like_runtime(model, word_tokenizer)(ids)[0], found) - 15
    )


@pytest.mark.parametrize("portable", [False, True])
def test_a_head_that_meets_a_huge_channel_keeps_its_logits(
    random_model, word_tokenizer, tmp_path, portable
):
    """As in GPT-2, that channel adds the same to every logit."""
    model, ids = random_model("gpt2"), torch.randint(96, (20,))
    model.transformer.ln_f.bias[7] = 300
    weight = torch.randn(96, 32).index_fill(1, torch.tensor(7), 0)
    table = embpack.quantize(weight, grid="symmetric")
    swap_tables(model, {"transformer.wte": table, "lm_head": table})
    options = {"target": "onnx", "tokenizer": word_tokenizer, "portable": portable}
    runner = open_exported(run_export(model, None, tmp_path / "web", **options).path).runner
    with use_activations("exact"):
        assert agreement_db(model(ids[None]).logits[0], runner.feed(ids)) > 40
