"""An exported ONNX folder beside what its users would otherwise ship. Run `make loaders` first.

python benchmarks/onnx_folders.py encoder FOLDER...  # against ONNX Runtime's dynamic int8
python benchmarks/onnx_folders.py language FOLDER    # against onnxruntime-genai's int4 builder

The peers are made in build/peers. Times are medians on one thread, taken in turns.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from quality import DATA, ROOT, report_texts, windows_of
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from embpack.bench.timer import Case, Contender, measure
from embpack.evaluation.divergence import Divergence, spearman
from embpack.evaluation.pairs import Pair, read_pairs
from embpack.targets.files import read_record
from embpack.targets.onnx.runtime import open_session, run_session
from embpack.tasks.cache import empty_cache

LOADERS, PEERS = ROOT / "build" / "loaders", ROOT / "build" / "peers"

# optimum's float export, then ONNX Runtime's quantizer with its defaults.
DYNAMIC_INT8 = """
import sys, tempfile
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import main_export
with tempfile.TemporaryDirectory() as folder:
    options = {"task": "feature-extraction", "library_name": "transformers"}
    main_export(sys.argv[1], folder, do_validation=False, **options)
    quantize_dynamic(f"{folder}/model.onnx", sys.argv[2])
"""


def peer_of(source: str) -> Path:
    PEERS.mkdir(parents=True, exist_ok=True)
    return PEERS / Path(source).name


def say_times(what: str, milliseconds: dict[str, float]) -> None:
    """The first is the peer."""
    peer = next(iter(milliseconds.values()))
    for name, each in milliseconds.items():
        print(f"{what}, {name}: {each:.1f} ms, {each / peer:.2f} times")


def time_in_turns(what: str, contenders: dict[str, Contender], rounds: int) -> None:
    say_times(what, measure(what, Case(tuple, None, contenders, cold=True), rounds).peers)


def feeds_of(tokenizer, texts: list[str]) -> dict[str, torch.Tensor]:
    feeds = dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))
    return {"token_type_ids": feeds["input_ids"] * 0} | feeds


def sts_pairs(language: str) -> list[Pair]:
    return read_pairs(DATA / "stsb" / f"stsb-{language}-test.csv")


def sts_score(session, tokenizer, pairs: list[Pair]) -> float:
    """For a model that pools by the mean, in batches of 32 texts of like length."""
    texts = sorted({text for pair in pairs for text in pair[:2]}, key=lambda t: (len(t), t))
    sums = []
    for start in range(0, len(texts), 32):
        feeds = feeds_of(tokenizer, texts[start : start + 32])
        states = run_session(session, feeds)["last_hidden_state"]
        sums += list((states * feeds["attention_mask"][..., None]).sum(1))
    vectors = dict(zip(texts, sums, strict=True))
    cosines = [torch.cosine_similarity(vectors[a], vectors[b], 0) for a, b, _ in pairs]
    return 100 * spearman(torch.stack(cosines), torch.tensor([pair.score for pair in pairs]))


def encoder(folders: list[Path], languages: list[str], rounds: int, no_peer: bool) -> None:
    """The float model's STS-B is in benchmarks/trimming.py's table."""
    files, tokenizers = {}, {}
    if not no_peer:
        source = read_record(folders[0]).origin["name"]
        files["peer"] = peer_of(source).with_suffix(".onnx")
        tokenizers["peer"] = AutoTokenizer.from_pretrained(source)
        if not files["peer"].exists():
            python = LOADERS / "python" / "bin" / "python"
            subprocess.run([python, "-c", DYNAMIC_INT8, source, files["peer"]], check=True)
    for folder in folders:
        files[folder.name] = folder / "onnx" / "model.onnx"
        tokenizers[folder.name] = AutoTokenizer.from_pretrained(folder)
    sessions = {}
    for name, file in files.items():
        start = time.process_time()
        sessions[name] = open_session(file)
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, {time.process_time() - start:.1f} s")
        for language in languages:
            score = sts_score(sessions[name], tokenizers[name], sts_pairs(language))
            print(f"STS-B {language}, {name}: {score:.2f}")
    if not rounds:
        return
    texts, request = [pair.first for pair in sts_pairs("en")][::40][:32], []
    for batch, count in ((texts[:1], 8 * rounds), (texts, rounds)):
        feeds = {name: feeds_of(tokenizers[name], batch) for name in files}
        what = "{} x {} tokens".format(*feeds[folders[0].name]["input_ids"].shape)
        runs = {n: Contender(partial(run_session, sessions[n], feeds[n])) for n in files}
        time_in_turns(f"CPU, {what}", runs, count)
        request.append({"what": what, "rounds": count // 2, "feeds": feeds})
    script = shutil.copy(Path(__file__).with_name("onnx_wasm.js"), LOADERS)
    given = {"files": {name: str(file.resolve()) for name, file in files.items()}, "jobs": request}
    # Without its first, quick compiler, V8 runs the final code from the start.
    timed = subprocess.check_output(
        ["node", "--no-liftoff", script], input=json.dumps(given, default=Tensor.tolist), text=True
    )
    for what, seconds in json.loads(timed).items():
        say_times(f"WASM, {what}", {n: 1000 * statistics.median(s) for n, s in seconds.items()})


def genai_steps(folder: Path, prompt: list[int], tokens: int) -> tuple[Contender, Contender]:
    """The prefill, and the decoding after it."""
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = og.Model(config)
    parameters, total = og.GeneratorParams(model), len(prompt) + tokens
    parameters.set_search_options(max_length=total, min_length=total, do_sample=False)

    def prefill():
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        return (generator,)

    def decode(generator) -> None:
        for _ in range(tokens):
            generator.generate_next_token()

    return Contender(prefill), Contender(decode, prepare=prefill)


@torch.no_grad()
def language(folder: Path, tokens: int, rounds: int) -> None:
    """It needs onnxruntime-genai beside embpack, since the builder needs transformers 5."""
    source = read_record(folder).origin["name"]
    if not (peer := peer_of(source)).exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", source]
        options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*command, "-o", peer, "-c", PEERS / "cache", *options], check=True)
    files = {"builder": peer / "model.onnx", "embpack": folder / "onnx" / "model.onnx"}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    sessions = {name: open_session(file) for name, file in files.items()}
    past = empty_cache(reference, 1, 0)
    kls = {name: [] for name in files}
    for text in report_texts().values():
        ids = windows_of(text, tokenizer, tokens)[0][None, :tokens]
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        feeds["position_ids"] = torch.arange(ids.shape[1])[None]
        expected = reference(**feeds).logits[0]
        for name, session in sessions.items():
            (found := Divergence()).add(run_session(session, feeds | past)["logits"][0], expected)
            kls[name].append(round(found.kl, 3))
    for name, file in files.items():
        size = sum(part.stat().st_size for part in file.parent.glob("model.onnx*"))
        print(f"{name}: {size / 1e6:.1f} MB, KL {statistics.mean(kls[name]):.3f}: {kls[name]}")
    prefills, decodes = {}, {}
    for name, place in (("builder", peer), ("embpack", folder)):
        prefills[name], decodes[name] = genai_steps(place, ids[0, :64].tolist(), 32)
    time_in_turns("a prompt of 64 tokens", prefills, rounds)
    time_in_turns("32 new tokens", decodes, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (encoder, language)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
        command.add_argument("--rounds", type=int, default=6)
    parsers[encoder].add_argument("folders", type=Path, nargs="+")
    parsers[encoder].add_argument("--languages", nargs="*", default=["en", "zh"])
    parsers[encoder].add_argument("--no-peer", action="store_true")
    parsers[language].add_argument("folder", type=Path)
    parsers[language].add_argument("--tokens", type=int, default=512, help="of each text")
    arguments = vars(parser.parse_args())
    torch.set_num_threads(1)
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
