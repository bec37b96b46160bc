"""What exported ONNX files cost, in their real runtimes.

python benchmarks/onnx_files.py quality FOLDER FILE   # a language model's KL, and its table's size
python benchmarks/onnx_files.py memory                # a tied table's resident memory (Linux)
python benchmarks/onnx_files.py htp FILE              # a qnn graph: the simulator against the CPU
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch
from quality import report_texts, windows_of

import embpack
from embpack.evaluation.divergence import Divergence
from embpack.nn import QuantizedEmbedding, QuantizedLinear
from embpack.sources.opening import open_model, origin_of
from embpack.targets import open_exported
from embpack.targets.qnn.interfaces import StepRunner
from embpack.targets.qnn.runtime import cpu_session

HEAD_SHAPE = (49152, 576)  # SmolLM2-135M's

# A process of its own, without torch. The first session loads what any session needs.
RESIDENT = """
import ctypes, mmap, pathlib, sys, onnxruntime
def resident(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", sys.argv[3])
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, {session.get_inputs()[0].name: [1]})
    ctypes.CDLL(None).malloc_trim(0)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
print(-resident(sys.argv[1]) + resident(sys.argv[2]))
"""


@torch.no_grad()
def quality(folder: Path, file: Path, tokens: int) -> None:
    packed, runner = open_model(folder, dtype=torch.float32), open_exported(file).runner
    reference = origin_of(packed.model).open(torch.float32)
    kls = []
    for name, text in report_texts().items():
        exported, native = Divergence(), Divergence()
        for ids in windows_of(text, packed.tokenizer, tokens):
            expected = reference(ids[None]).logits[0]
            runner.reset()
            exported.add(runner.feed(ids), expected)
            native.add(packed.model(ids[None]).logits[0], expected)
        print(f"{name}: KL {exported.kl:.4f} in ONNX Runtime, {native.kl:.4f} in PyTorch")
        kls.append(exported.kl)
    print(f"mean KL in ONNX Runtime: {sum(kls) / len(kls):.4f}")
    tensors = onnx.load(file).graph.initializer
    stored = sum(tensor.ByteSize() for tensor in tensors if tensor.name.startswith("table_"))
    nbytes = packed.model.get_input_embeddings().table.nbytes
    print(f"table: {stored:,} bytes in the file, {stored / nbytes:.3f} times its nbytes")


def memory() -> None:
    weight = torch.randn(HEAD_SHAPE)
    importance = 1 / torch.arange(1.0, len(weight) + 1)
    tables = {
        "small": embpack.quantize(weight[:64]),
        "4 bits, groups of 32": embpack.quantize(weight),
        "budget 4.25": embpack.quantize(weight, budget=4.25, importance=importance, target="onnx"),
    }
    with TemporaryDirectory() as folder:
        files = {name: Path(folder) / f"{index}.onnx" for index, name in enumerate(tables)}
        for name, table in tables.items():
            tied = torch.nn.Sequential(QuantizedEmbedding(table), QuantizedLinear(table))
            embpack.export(tied, torch.arange(2), files[name])
        del tables["small"]
        for name, table in tables.items():
            sizes = {"file": files[name].stat().st_size}
            for label, unpacked in (("resident", "0"), ("without prepacking", "1")):
                command = [sys.executable, "-c", RESIDENT, files["small"], files[name], unpacked]
                sizes[label] = int(subprocess.check_output(command))
            ratios = ", ".join(f"{key} {size / table.nbytes:.2f}x" for key, size in sizes.items())
            print(f"{name} ({table.nbytes / 1e6:.1f} MB): {ratios}")


def htp(file: Path, prompt: str, tokens: int) -> None:
    """Generates greedily on the simulator, and feeds the same tokens to the CPU."""
    subject = open_exported(file)
    runner, ids = subject.runner, subject.tokenizer(prompt)["input_ids"]
    logits = [runner.feed(torch.tensor(ids))]
    while len(ids) < min(tokens, runner.max_seq_len):
        ids.append(int(logits[-1][-1].argmax()))
        logits.append(runner.feed(torch.tensor(ids[-1:])))
    found = Divergence()
    found.add(torch.cat(logits), StepRunner.in_session(cpu_session(file)).feed(torch.tensor(ids)))
    print(subject.tokenizer.decode(ids, skip_special_tokens=True))
    print(
        f"{len(ids)} positions: {found.sqnr_db:.1f} dB, KL {found.kl:.4f}, top-1 {found.top1:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (quality, memory, htp)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
    parsers[quality].add_argument("folder", type=Path)
    parsers[quality].add_argument("file", type=Path)
    parsers[quality].add_argument("--tokens", type=int, default=1024, help="of each text")
    parsers[htp].add_argument("file", type=Path)
    parsers[htp].add_argument("--prompt", default="Once upon")
    parsers[htp].add_argument("--tokens", type=int, default=128)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
