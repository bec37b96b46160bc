"""Peak memory and time of `embpack quantize --size` on random Llamas, which need no download.

python benchmarks/large_models.py                      # 1.2 billion weights, in bfloat16
python benchmarks/large_models.py -- --fast            # what follows -- goes to the command
python benchmarks/large_models.py --width 256 --vocabulary 4096 --layers 4 8 16
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def save_random(folder: Path, width: int, layers: int, vocabulary: int) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 256),
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def peak_of(pid: int) -> str:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((f"{int(n.split()[1]) * 1024 / 1e9:.2f} GB" for n in lines if "VmHWM" in n), "")


def measure(source: Path, flags: list[str]) -> None:
    """Prints each line of the command with the peak so far."""
    command = [sys.executable, "-m", "embpack", "quantize", source, "-o", source.with_name("out")]
    started = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--size", "4.5bpw", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for line in process.stdout or ():
        print(f"{time.perf_counter() - started:5.0f} s {peak_of(process.pid):>8}  {line}", end="")
    _, status, usage = os.wait4(process.pid, 0)
    checkpoint = sum(path.stat().st_size for path in source.glob("*.safetensors")) / 1e9
    print(
        f"Status {status}: checkpoint {checkpoint:.2f} GB, peak {usage.ru_maxrss * 1024 / 1e9:.2f} "
        f"GB (the bound is {1.5 * checkpoint + 2:.2f}), {usage.ru_utime + usage.ru_stime:.0f} CPU s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, nargs="+", default=[16])
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child starts with its parent's peak.
            shape = (source := Path(folder, "float"), options.width, layers, options.vocabulary)
            (saving := multiprocessing.Process(target=save_random, args=shape)).start()
            saving.join()
            measure(source, options.flags)


if __name__ == "__main__":
    main()
