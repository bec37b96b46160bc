"""Perplexity in llama.cpp with embpack's Q4_0 table and with llama-quantize's, on the same body.

    python benchmarks/gguf_perplexity.py [--llama-cpp FOLDER] [--chunks 64]

It writes the float model as GGUF, lets `llama-quantize` quantize that, and puts embpack's table in
a copy of the result. The table is calibrated on the model's own samples, and perplexity is
`llama-perplexity`'s on the first 512-token chunks of WikiText-2's test set.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import embpack

DATA = Path(os.environ.get("EMBPACK_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama model")
    parser.add_argument("--packed", type=Path, help="that model, quantized with --target gguf")
    parser.add_argument("--llama-cpp", help="the folder of its programs (default: PATH)")
    parser.add_argument("--body", default="Q4_0", help="llama-quantize's type for the layers")
    parser.add_argument("--text", type=Path, default=DATA / "wikitext2" / "wiki.test.raw")
    parser.add_argument("--chunks", type=int, default=64)
    arguments = parser.parse_args()
    if shutil.which("llama-perplexity", path=arguments.llama_cpp) is None:
        parser.error("llama-perplexity was not found: put it on PATH or give --llama-cpp")
    if not arguments.text.is_file():
        parser.error(f"no such file: {arguments.text}; set EMBPACK_DATA or give --text")
    return arguments


def llama_cpp(arguments: argparse.Namespace, program: str, *flags: object) -> str:
    command = [shutil.which(program, path=arguments.llama_cpp) or program, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{program} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def write_files(arguments: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """The files to compare, by their tables."""
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    whole = embpack.export(model, None, folder / "float.gguf", target="gguf", tokenizer=tokenizer)
    files = {}
    for kind in ("Q8_0", "Q4_0"):
        path = files[f"llama-quantize {kind}"] = folder / f"{kind}.gguf"
        types = ("--token-embedding-type", kind, "--output-tensor-type", kind)
        llama_cpp(arguments, "llama-quantize", *types, whole, path, arguments.body)
    if arguments.packed:
        model = embpack.load(arguments.packed)
    else:
        embpack.quantize_model(model, bits=4, target="gguf", tokenizer=tokenizer)
    files["embpack Q4_0"] = embpack.export(
        model, None, folder / "embpack.gguf", target="gguf", into=files["llama-quantize Q4_0"]
    )
    return files


def perplexity(arguments: argparse.Namespace, path: Path) -> str:
    flags = ("-m", path, "-f", arguments.text, "-c", 512, "--chunks", arguments.chunks)
    output = llama_cpp(arguments, "llama-perplexity", *flags, "-t", torch.get_num_threads())
    return re.findall(r"Final estimate: PPL = (.*)", output)[0]


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(arguments, Path(folder))
        print(f"{arguments.model}, {arguments.body} body, {arguments.chunks} chunks")
        print(f"{'table':22}{'file, MB':>9}  perplexity")
        for name, path in files.items():
            size = path.stat().st_size / 1e6
            print(f"{name:22}{size:9.1f}  {perplexity(arguments, path)}", flush=True)


if __name__ == "__main__":
    main()
