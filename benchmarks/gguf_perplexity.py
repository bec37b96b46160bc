"""embpack's GGUF file beside llama-quantize's, by llama.cpp's own programs.

    python benchmarks/gguf_perplexity.py [--model NAME] [--size 940MB] [--types IQ4_XS] [-- --fast]

KL and perplexity are `llama-perplexity`'s, on the second halves of chunks that are taken in turn
from the five texts. `llama-imatrix` gets 11,776 tokens of the other halves of those texts. Each
program's time is printed as it ends, and `llama-bench` takes the files in turns. What is in the
work folder is not made again. A model with trellis codes is judged decoded, as float16.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import usage
from quality import ROOT, WINDOW, report_texts
from quality_plot import plot
from transformers import AutoModelForCausalLM, AutoTokenizer

import embpack
from embpack.targets.gguf.runtime import find_program

IMPORTANCE_CHUNKS = 23
FIGURES = {
    "KL": r"Mean +KLD: +(\S+ ± +\S+)",
    "perplexity / float's": r"Mean PPL\(Q\)/PPL\(base\) +: +(\S+)",
    "same top token": r"Same top p: (\S+)",
}
SERIES = (
    ("fitted", "embpack", "#1f5fbf", "o-"),
    ("fast", "embpack --fast", "#7fa8e6", "s"),
    ("llama-quantize", "llama-quantize, with an importance matrix", "#d95f02", "D"),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--size", nargs="*", default=["92MB"], help="embpack's")
    parser.add_argument("--trellis", nargs="*", default=[], help="sizes for PyTorch")
    parser.add_argument("--types", nargs="*", default=["Q4_K_M"], help="llama-quantize's")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--context", type=int, default=WINDOW, help="a chunk's tokens")
    parser.add_argument("--plot", type=Path, help="of every file in the work folder with a KL")
    parser.add_argument("--rounds", type=int, default=5, help="of llama-bench")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "gguf")
    parser.add_argument("flags", nargs="*", help="for embpack quantize, after --")
    arguments = parser.parse_args()
    if find_program("llama-perplexity") is None:
        parser.error("llama-perplexity is not on PATH")
    return arguments


def llama_cpp(program: str, *flags: object) -> subprocess.CompletedProcess[str]:
    command = [find_program(program) or program, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{program} failed:\n{result.stderr[-2000:]}")
    return result


def mixed(texts: dict[str, str], tokenizer: Any, chunks: int, size: int, path: Path) -> Path:
    """One chunk more than asked for, since llama.cpp may cut the joined text a little shorter."""
    ids = [tokenizer.encode(text, verbose=False) for text in texts.values()]
    rounds, pieces = -(-(chunks + 1) // len(ids)), []
    for index in range(chunks + 1):
        own = ids[index % len(ids)]
        start = (len(own) - size) * (index // len(ids)) // rounds
        pieces.append(tokenizer.decode(own[start : start + size]).replace("\ufffd", ""))
    path.write_text("".join(pieces), "utf-8")
    return path


def make(path: Path, *command: Any) -> Path:
    if not path.exists():
        with path.with_suffix(".log").open("w") as log:
            print(f"{path.name}: {usage.run(*command, stdout=log, stderr=log)}", flush=True)
    return path


def write_floats(source: Any, tokenizer: Any, path: Path) -> Path:
    if not path.exists():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
        if hasattr(model.config, "quantization_config"):
            embpack.dequantize(model)
        embpack.export(model, None, path, tokenizer=tokenizer, check=False)
    return path


def write_files(arguments: argparse.Namespace, tokenizer: Any) -> list[Path]:
    """The float file, and then those to compare."""
    work, threads = arguments.work, torch.get_num_threads()
    floats = write_floats(arguments.model, tokenizer, work / "float.gguf")
    files, importance = [floats], work / "imatrix.gguf"
    text = mixed(report_texts(tuning=True), tokenizer, IMPORTANCE_CHUNKS, WINDOW, work / "tune.txt")
    flags = "-c", WINDOW, "-b", WINDOW, "--chunks", IMPORTANCE_CHUNKS, "-t", threads, "--no-ppl"
    command = find_program("llama-imatrix"), "-m", floats, "-f", text, *flags, "-o", importance
    make(importance, *command)
    quantize = find_program("llama-quantize"), "--imatrix", importance, floats
    for kind in arguments.types:
        files.append(make(path := work / f"{kind}.gguf", *quantize, path, kind, threads))
    ours = sys.executable, "-m", "embpack", "quantize", arguments.model, "--work", work
    for size in arguments.size:  # all but the first find the measurement in the work folder
        path = work / f"embpack-{size}{''.join(arguments.flags)}.gguf"
        files.append(make(path, *ours, "--size", size, "--export", path, *arguments.flags))
    for size in arguments.trellis:
        folder = make(path := work / f"trellis-{size}", *ours, "--size", size, "-o", path)
        files.append(write_floats(folder, tokenizer, work / f"{folder.name}.gguf"))
    return files


def quality(arguments: argparse.Namespace, text: Path, floats: Path, path: Path) -> dict[str, str]:
    """llama-perplexity's report stays beside the file, under the text's name."""
    base, report = text.with_suffix(".logits"), path.with_suffix(f".{text.stem}")
    flags = "-c", arguments.context, "-b", WINDOW, "--chunks", arguments.chunks, "--no-warmup"
    flags += ("-t", torch.get_num_threads(), "--flash-attn", "off", "--kl-divergence-base", base)
    if not base.exists():
        llama_cpp("llama-perplexity", "-m", floats, "-f", text, *flags)
    if not report.exists():
        report.write_text(
            llama_cpp("llama-perplexity", "-m", path, *flags, "--kl-divergence").stdout
        )
    return {name: re.findall(pattern, report.read_text())[0] for name, pattern in FIGURES.items()}


def draw(arguments: argparse.Namespace, text: Path, floats: Path) -> None:
    points = {}
    for path in (each.with_suffix(".gguf") for each in arguments.work.glob(f"*.{text.stem}")):
        if path.name.startswith("trellis"):  # llama.cpp cannot run it at its own size
            continue
        ours = "fast" if "--fast" in path.name else "fitted"
        maker = ours if path.name.startswith("embpack") else "llama-quantize"
        kl = float(quality(arguments, text, floats, path)["KL"].split()[0])
        label = "" if maker == ours else path.stem
        points[f"{maker} {path.name}"] = {
            "MB": path.stat().st_size / 1e6,
            "mean": kl,
            "label": label,
        }
    plot({arguments.model: points}, arguments.plot, SERIES, x="MB", x_label="MB of the GGUF file")


def decoding_speed(path: Path, tokens: int = 64) -> float:
    flags = "-p", 0, "-n", tokens, "-r", 1, "-t", torch.get_num_threads(), "-o", "json"
    return json.loads(llama_cpp("llama-bench", "-m", path, *flags).stdout)[0]["avg_ts"]


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    floats, *files = write_files(arguments, tokenizer)
    text = arguments.work / f"{arguments.chunks}x{arguments.context}.txt"
    mixed(report_texts(), tokenizer, arguments.chunks, arguments.context, text)
    for path in files if arguments.chunks else ():
        figures = quality(arguments, text, floats, path)
        print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB, {figures}", flush=True)
    if arguments.plot:
        draw(arguments, text, floats)
    rounds = [list(map(decoding_speed, files)) for _ in range(arguments.rounds)]
    for path, speeds in zip(files, zip(*rounds, strict=True), strict=False):
        print(f"{path.name}: {statistics.median(speeds):.2f} tokens a second, of {speeds}")


if __name__ == "__main__":
    main()
