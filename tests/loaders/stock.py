"""Opens exported folders in the stock loaders. `make loaders` installs those, and runs this file.

The models are small and random, with the tokenizers and settings of real ones.
"""

import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import ExitStack
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import sentence_transformers as st
import torch
import transformers
import zoo

import embpack
from embpack.integrations.adopting import adopt_tables
from embpack.nn import QuantizedEmbedding, QuantizedLinear, float_matrix, module_kind
from embpack.nn.swap import swap_tables
from embpack.targets import run_export
from embpack.targets.checks import agreement_db
from embpack.targets.onnx import tables
from embpack.targets.onnx.convert import OLDEST
from embpack.targets.onnx.nodes import Nodes, finish, save_model
from embpack.targets.onnx.rounding import Rounding
from embpack.tasks.encoder import encoder_of

HERE = Path(__file__).parent
LOADERS = HERE.parents[1] / "build" / "loaders"
LAVAPIPE = LOADERS / "lavapipe" / "share" / "vulkan" / "icd.d"
TEXTS = ["The bridge is closed.", "Straße 12 führt nach Köln, and then a good way further north."]
SOUND = (torch.arange(8000) * 0.2).sin().tolist()
BERT, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 96}
SIZES = {
    BERT: SMALL,
    SMOL: SMALL | {"num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1},
    "google-t5/t5-small": {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 1}
    | {"num_decoder_layers": 1},
    "openai/whisper-tiny": {"d_model": 96, "encoder_layers": 1, "decoder_layers": 1}
    | {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "init_std": 0.1},
}
# The source of the settings, transformers' class, and the output that is compared.
CASES = {
    "sentence": (BERT, "", "last_hidden_state"),
    "dense": (BERT, "", "last_hidden_state"),
    "sparse": (BERT, "ForMaskedLM", "logits"),
    "reranker": (BERT, "ForSequenceClassification", "logits"),
    "encoder": (BERT, "", "last_hidden_state"),
    "classifier": (BERT, "ForSequenceClassification", "logits"),
    "tagger": (BERT, "ForTokenClassification", "logits"),
    "answers": (BERT, "ForQuestionAnswering", "start_logits"),
    "masked": (BERT, "ForMaskedLM", "logits"),
    "llama": (SMOL, "ForCausalLM", "ids"),
    "portable": (SMOL, "ForCausalLM", "ids"),
    "few-tokens": (SMOL, "ForCausalLM", "ids"),
    "few-tokens-portable": (SMOL, "ForCausalLM", "ids"),
    "t5": ("google-t5/t5-small", "ForSeq2SeqLM", "ids"),
    "whisper": ("openai/whisper-tiny", "ForSpeechSeq2Seq", "ids"),
}
PIPELINES = ["sentence", "dense", "sparse", "reranker"]
FEW_TOKENS = ["few-tokens", "few-tokens-portable"]  # a whole head takes long on a software GPU
HYBRIDS = ["lfm2", "granitemoehybrid", "qwen3_5"]
TASKS = [case for case in CASES if case not in [*PIPELINES, "portable", *FEW_TOKENS]]


def float_model(case, folder):
    source, head, _ = CASES[case]
    config = transformers.AutoConfig.from_pretrained(source, **SIZES[source])
    config.num_labels = {"reranker": 1, "answers": 2}.get(case, 9)
    if case in FEW_TOKENS:
        config.vocab_size = 512
    if case == "reranker":  # so that its scores differ by more than rounding
        config.initializer_range = 0.15
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{head}")
    model = auto.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():  # so that what a decoder writes follows its input
        if name.endswith(("EncDecAttention.o.weight", "encoder_attn.out_proj.weight")):
            weight.data *= 10
    if case == "whisper":
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
        transformers.AutoFeatureExtractor.from_pretrained(source).save_pretrained(folder)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    if case not in PIPELINES:
        return auto.from_pretrained(folder)
    if case in ("reranker", "sparse"):
        return (st.CrossEncoder if case == "reranker" else st.SparseEncoder)(str(folder))
    parts = st.sentence_transformer.modules
    first = parts.Transformer(str(folder), max_seq_length=128 if case == "sentence" else 12)
    if case == "sentence":
        return st.SentenceTransformer(modules=[first, parts.Pooling(64), parts.Normalize()])
    later = [parts.Pooling(64, ("max", "mean"), include_prompt=False), parts.Dense(128, 32)]
    settings = {"prompts": {"query": "find: "}, "default_prompt_name": "query", "truncate_dim": 24}
    return st.SentenceTransformer(modules=[first, *later], **settings)


def pack(model, *, is_encoder):
    """The formats of `--size auto`, by plain rounding."""

    @cache
    def packed(weight, is_table):
        if is_encoder and is_table and len(weight) > 1000 and not is_tied:
            return embpack.quantize(weight, budget=4.25, target="onnx")
        return embpack.quantize(weight, **({"bits": 8, "group_size": "row"} if is_encoder else {}))

    inner = next(m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    is_tied = inner.get_output_embeddings() is not None
    large = (
        (name, float_matrix(module), module)
        for name, module in inner.named_modules()
        if module_kind(module) and min(module.weight.shape) >= 32 and "positions" not in name
    )
    table = inner.get_input_embeddings().weight
    swap_tables(inner, {name: packed(m.weight, m.weight is table) for name, _, m in large})
    adopt_tables(model)
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The folder that the browser is served, and its address."""
    root = tmp_path_factory.mktemp("site")
    (root / "node_modules").symlink_to(LOADERS / "node_modules")
    shutil.copy(HERE.parents[1] / "examples" / "browser" / "index.html", root / "search.html")
    shutil.copy(HERE / "answer.js", root)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield root, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def served(model, site, name, output, **options):
    """Exports the model to the site, and describes that to a loader."""
    result = run_export(model, None, site[0] / name, target="onnx", **options)
    request = {"folder": str(result.path), "model": name, "url": site[1], "task": result.task}
    return request | {"lines": result.loading_lines, "texts": TEXTS, "output": output}


@pytest.fixture(scope="session")
def exported(site, tmp_path_factory):
    """For a case: the packed model, its tokenizer, and a request that describes its export."""

    @cache
    def export(case):
        source, output = tmp_path_factory.mktemp(case), CASES[case][2]
        model = pack(float_model(case, source), is_encoder=output != "ids")
        request = served(model, site, case, output, portable="portable" in case)
        request |= {"sound": SOUND} if case == "whisper" else {}
        return model, transformers.AutoTokenizer.from_pretrained(source), request

    return export


@pytest.fixture(scope="session")
def ask():
    """Sends a request to a loader's process, which is started once."""
    with ExitStack() as stack:

        @cache
        def worker(is_javascript, release):
            command = [LOADERS / "python" / "bin" / "python", HERE / "in_python.py"]
            if is_javascript:
                for script in HERE.glob("*.js"):  # Node looks for packages beside a script
                    shutil.copy(script, LOADERS)
                browser = shutil.which(os.environ.get("CHROMIUM", "chromium"))
                command = ["node", LOADERS / "in_javascript.js", browser or ""]
            path = str(LOADERS / f"onnxruntime-{release}") if release else ""
            assert not path or Path(path).is_dir()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            own = {"PYTHONPATH": path, "VK_ADD_DRIVER_FILES": str(LAVAPIPE)}
            process = subprocess.Popen(command, env=os.environ | own, **pipes)
            stack.callback(process.communicate)
            return process

        def send(loader, request, release=None):
            process = worker(loader.startswith(("node", "chromium", "webgpu", "page")), release)
            print(json.dumps(request | {"loader": loader}), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield send


def assert_generated(model, tokenizer, request, ids):
    """Each new token is the packed model's likeliest, or as good as tied with it."""
    ids, prompt = torch.tensor([ids]), tokenizer(TEXTS[:1], return_tensors="pt")["input_ids"]
    if "sound" in request:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(request["folder"])
        heard = extractor(SOUND, sampling_rate=16_000, return_tensors="pt")
        logits = model(**heard, decoder_input_ids=ids).logits[0]
        logits[:, model.generation_config.suppress_tokens] = logits.min()
    elif model.config.is_encoder_decoder:
        logits = model(input_ids=prompt, decoder_input_ids=ids).logits[0]
    else:
        assert ids[0, :-6].tolist() == prompt[0].tolist()
        logits = model(input_ids=ids).logits[0]
    logits, new = logits[-7:-1], ids[0, -6:]
    assert len(logits) == 6
    assert (logits.amax(1) - logits[range(6), new]).max() < 0.1 * logits.std()


@pytest.mark.parametrize(
    ("loader", "case"),
    [
        *(("optimum", case) for case in TASKS),
        *(("node", case) for case in ["sentence", "reranker", *TASKS[1:]]),
        *(("chromium", case) for case in ["sentence", "llama", "t5"]),
        *(("genai", case) for case in ["llama", "portable"]),
    ],
)
def test_a_loader_gives_the_packed_model_s_results(exported, ask, loader, case):
    assert_results(*exported(case), ask(loader, exported(case)[2]))


def assert_results(model, tokenizer, request, found):
    if request["output"] == "ids":
        return assert_generated(model, tokenizer, request, found)
    inner = model[0].auto_model if request["model"] in PIPELINES else model
    expected = inner(**tokenizer(TEXTS, padding=True, return_tensors="pt"))[request["output"]][0]
    assert agreement_db(expected, torch.tensor(found)) > 25


def may_stay_on_the_cpu(file):
    """The nodes that work out sizes, masks and positions: no weight reaches them."""
    nodes, reached = onnx.load(file).graph.node, set()
    for node in nodes:
        reads = (name in reached or name.endswith((".codes", ".integers")) for name in node.input)
        if node.op_type != "Shape" and any(reads):
            reached.update(node.output)
    return {node.name for node in nodes if reached.isdisjoint(node.output)}


def assert_on_webgpu(log, files):
    if any("All nodes placed on [WebGpu" in line for line in log):  # which lists none
        return
    placed, provider = {"CPU": set(), "WebGpu": set()}, None
    for line in log:
        if heading := re.search(r"placed on \[(\w+)ExecutionProvider", line):
            provider = heading[1]
        elif node := re.search(r"\] +(\w+) \((.*)\)", line):
            placed[provider].add(node.groups())
    assert any(operator.startswith("MatMul") for operator, _ in placed["WebGpu"])
    allowed = set().union(*map(may_stay_on_the_cpu, files))
    assert not [node for node in placed["CPU"] if node[1] not in allowed]


@pytest.mark.parametrize("case", ["sentence", "llama"])
def test_the_layers_run_on_webgpu(exported, ask, case):
    request = exported(case)[2]
    found, log = ask("webgpu", request)
    assert_results(*exported(case), found)
    assert_on_webgpu(log, Path(request["folder"]).glob("onnx/*.onnx"))


@pytest.mark.parametrize("case", ["sentence", "llama"])
def test_webgpu_with_shader_f16_gives_the_same(exported, ask, tmp_path, case):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float16[4] x) => (float16[4] y)'
    onnx.save(onnx.parser.parse_model(header + "{ y = Add(x, x) }"), probe := tmp_path / "f16.onnx")
    found = ask("node_webgpu", exported(case)[2] | {"needs_f16": str(probe)})
    assert_results(*exported(case), found)


def run_on_webgpu(ask, site, file, feeds):
    """Each output, flat."""
    feeds = {
        name: [str(x.numpy().dtype), x.flatten().tolist(), x.shape] for name, x in feeds.items()
    }
    found, log = ask("webgpu_session", {"url": site[1], "file": f"/{file}", "feeds": feeds})
    assert_on_webgpu(log, [site[0] / file])
    return [torch.tensor(values, dtype=torch.float32) for values in found]


@pytest.mark.parametrize("case", FEW_TOKENS)
def test_a_left_padded_batch_continues_on_webgpu(exported, ask, site, case):
    model, ids = exported(case)[0], torch.arange(100, 136).view(3, 12)
    mask = (torch.arange(12) >= torch.tensor([[0], [2], [7]])).long()
    positions, past, logits = (mask.cumsum(1) - 1).clamp(min=0), [torch.zeros(0)] * 2, []
    for start, stop in ((0, 11), (11, 12)):
        feeds = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
        feeds["attention_mask"] = mask[:, :stop]
        for part, values in zip(("key", "value"), past, strict=True):
            feeds[f"past_key_values.0.{part}"] = values.view(3, 1, start, 32)
        new, *past = run_on_webgpu(ask, site, f"{case}/onnx/model.onnx", feeds)
        logits.append(new.view(3, stop - start, -1))
    expected = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits
    assert agreement_db(expected[mask.bool()], torch.cat(logits, 1)[mask.bool()]) > 25


@pytest.mark.parametrize(
    ("bits", "grid", "width", "group"),
    [
        (4, "symmetric", 256, 32),
        (4, "offset", 172, 48),
        (4, "zero_point", 256, 64),
        (2, "centered", 256, 32),
        (8, "symmetric", 50, "row"),
        (8, "zero_point", 256, 32),
    ],
)
def test_each_form_of_a_table_runs_on_webgpu(ask, site, bits, grid, width, group):
    torch.manual_seed(0)
    weight, x = torch.randn(48, width), torch.randn(1, 5, width)
    weight[:, 7] = 0
    table = embpack.quantize(weight, bits=bits, group_size=group, grid=grid)
    feeds = {"ids": torch.tensor([47, 0, 5]), "x": x, "huge": x + 300 * (torch.arange(width) == 7)}
    given = [ir.val(n, ir.DataType.from_numpy(v.numpy().dtype), v.shape) for n, v in feeds.items()]
    graph = ir.Graph(given, [], nodes=[], opset_imports={"": 21}, name="forms")
    nodes, (ids, plain, huge) = Nodes(graph), given
    blocks, rows = (
        tables.StoredBlocks(nodes, f"table_{multiplied}", table, multiplied=multiplied)
        for multiplied in (True, False)
    )
    product = partial(tables.block_product, blocks, accuracy_level=tables.INT8_ACTIVATIONS)
    wide = tables.in_two_parts(blocks, huge, Rounding().wide_block(table), product)
    lookup, integer = tables.standard_lookup(blocks, ids), tables.integer_product(rows, plain)
    graph.outputs.extend([lookup, product(plain), integer, wide])
    finish(model := ir.Model(graph, ir_version=10))
    save_model(model, site[0] / (file := f"{bits}_{grid}.onnx"))
    weight = table.dequantize()
    expected = [weight[feeds["ids"]], x @ weight.T, x @ weight.T, feeds["huge"] @ weight.T]
    found = run_on_webgpu(ask, site, file, feeds)
    for name, wanted, values in zip(
        ("lookup", "block", "integer", "wide"), expected, found, strict=True
    ):
        assert agreement_db(wanted.flatten(), values) > 30, name


def exported_hybrid(name, site, tokenizer):
    model, folder = zoo.transformers_model(name), f"{name}-{len(tokenizer)}"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = pack(model, is_encoder=False)
    return model, tokenizer, served(model, site, folder, "ids", tokenizer=tokenizer)


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_loaders_carry_a_hybrid_s_state(site, ask, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model, tokenizer, request = exported_hybrid(name, site, tokenizer)
    for loader in ("node", "genai"):
        assert_generated(model, tokenizer, request, ask(loader, request))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_carries_its_state_on_webgpu(site, ask, name):
    model, tokenizer, request = exported_hybrid(name, site, zoo.tokenizer())
    found, log = ask("webgpu", request)
    assert_generated(model, tokenizer, request, found)
    assert_on_webgpu(log, Path(request["folder"]).glob("onnx/*.onnx"))


@pytest.mark.parametrize("case", PIPELINES)
def test_sentence_transformers_keeps_every_setting(exported, ask, case):
    model, _, request = exported(case)
    if case == "reranker":
        expected = model.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)), convert_to_tensor=True)
    else:
        expected = model.encode(TEXTS, convert_to_tensor=True).to_dense()
    assert agreement_db(expected, torch.tensor(ask("sentence_transformers", request))) > 25


def run_printed(request, before, after):
    """The export's JavaScript lines, between code that gives their inputs and their result."""
    lines = "\n".join(request["lines"]).rpartition("\n\n")[2]
    offline = 'import { env } from "@huggingface/transformers"; env.allowRemoteModels = false;'
    code = f"{offline}\n{before}\n{lines}\nconsole.log(JSON.stringify({after}));"
    said = subprocess.check_output(["node", "--input-type=module", "-e", code], cwd=LOADERS)
    return json.loads(said.splitlines()[-1])


@pytest.mark.parametrize("case", ["sentence", "dense"])
def test_the_printed_lines_give_the_model_s_own_vectors(exported, case):
    (model, _, request), texts = exported(case), [TEXTS[0], "Köln is north.", TEXTS[1] * 20]
    found = torch.tensor(run_printed(request, f"const texts = {json.dumps(texts)};", "vectors"))
    expected = model.encode(texts, convert_to_tensor=True)
    assert agreement_db(expected, found) > 25
    assert agreement_db(expected[0] - expected[1], found[0] - found[1]) > 15


@pytest.mark.parametrize("case", ["encoder", "t5"])
def test_a_text_that_transformers_js_cuts_keeps_its_closing_token(exported, case):
    (model, tokenizer, request), text = exported(case), TEXTS[1] * 60
    inputs = tokenizer(text, truncation=True, return_tensors="pt")
    assert inputs["input_ids"].shape == (1, 512)
    expected, states = encoder_of(model)(**inputs)[0], "(await pipe(text))"
    if case == "t5":  # whose pipeline gives only text
        feeds = "Object.entries(pipe.tokenizer(text, { truncation: true }))"
        feeds = f"Object.fromEntries({feeds}.map(([name, x]) => [name, x.ort_tensor]))"
        states = f"new Tensor((await pipe.model.sessions.model.run({feeds})).last_hidden_state)"
    given = (
        f'import {{ Tensor }} from "@huggingface/transformers"; const text = {json.dumps(text)};'
    )
    found = run_printed(request, given, f"{states}.tolist()[0].at(-1)")
    assert agreement_db(expected[0, -1], torch.tensor(found)) > 25


def test_the_printed_lines_give_a_reranker_s_scores(exported):
    model, _, request = exported("reranker")
    given = f'const query = "Is it open?", passages = {json.dumps(TEXTS)};'
    found = torch.tensor(run_printed(request, given, "scores"))[:, 0]
    expected = model.predict([("Is it open?", text) for text in TEXTS], convert_to_tensor=True)
    assert (found - expected).abs().max() < (expected[0] - expected[1]).abs() / 3


# A pipeline's call for a text, or for a sound of that pitch.
CALLS = {
    "encoder": "pipe(text).then((states) => states.tolist())",
    "tagger": "pipe(text, { ignore_labels: [] })",
    "answers": 'pipe("Where?", text)',
    "masked": 'pipe(text + " [MASK]")',
    "llama": "pipe(text, { max_new_tokens: 4, return_full_text: false })",
    "t5": "pipe(text, { max_new_tokens: 4 })",
    "whisper": "pipe(new Float32Array(480000).map((_, i) => (text.length > 30) * Math.sin(i * i)), "
    "{ max_new_tokens: 8 })",
}


@pytest.mark.parametrize("case", TASKS)
def test_the_printed_pipeline_tells_two_inputs_apart(exported, case):
    call = CALLS.get(case, "pipe(text)")
    results = f"await Promise.all({json.dumps(TEXTS)}.map((text) => {call}))"
    first, second = run_printed(exported(case)[2], "", results)
    assert first != second


@pytest.mark.parametrize("case", ["sentence", "llama", "portable"])
def test_the_oldest_stated_runtime_runs_a_folder(exported, ask, case):
    model, tokenizer, request = exported(case)
    folder, ids = Path(request["folder"]), tokenizer(TEXTS[1])["input_ids"]
    needs = json.loads((folder / "export.json").read_text())["details"]["needs"]
    release = needs.split()[2]
    assert release == OLDEST or case == "llama"
    found = ask("session", {"file": str(folder / "onnx" / "model.onnx"), "ids": ids}, release)
    inner = model[0].auto_model if case in PIPELINES else model
    assert agreement_db(inner(torch.tensor([ids]))[0][0], torch.tensor(found)) > 25


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("grid", ["symmetric", "zero_point"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_no_release_runs_a_tied_table_wrongly(ask, tmp_path, bits, grid, portable):
    """Those before the stated one may refuse it."""
    table = embpack.quantize(torch.randn(40, 96), bits=bits, group_size=32, grid=grid)
    model = torch.nn.Sequential(QuantizedEmbedding(table), QuantizedLinear(table))
    ids = torch.arange(40)[None]
    result = run_export(model, ids, tmp_path / "tied.onnx", target="onnx", portable=portable)
    (stated,) = (note.split()[-3] for note in result.notes if "ONNX Runtime" in note)
    installed = sorted(path.name.partition("-")[2] for path in LOADERS.glob("onnxruntime-*"))
    assert stated in installed
    for release in installed:
        try:
            found = ask("session", {"file": str(result.path), "ids": ids[0].tolist()}, release)
        except AssertionError:
            if release >= stated:
                raise
        else:
            assert agreement_db(model(ids)[0], torch.tensor(found)) > 35, release


@pytest.mark.parametrize(("choice", "device"), [("", "webgpu"), ("?device=wasm", "wasm")])
def test_the_example_page_searches_in_chromium(exported, ask, site, choice, device):
    shutil.copytree(exported("sentence")[2]["folder"], site[0] / "model", dirs_exist_ok=True)
    query = "Interest rates rose by half a point."
    status, best, *others = ask("page", {"url": f"{site[1]}search.html{choice}", "query": query})
    assert status.startswith(f"Searched 9 sentences on {device}")
    assert (best, len(others)) == (query, 4)
