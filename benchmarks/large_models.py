"""Peak memory and time of `embpack quantize` to GGUF, on random Llamas.

python benchmarks/large_models.py -- --fast            # Llama 3's 8 billion; after -- come flags
python benchmarks/large_models.py --width 2048 --vocabulary 49152 --layers 2 4
"""

import argparse
import json
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import torch
import transformers
import usage
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_random(folder: Path, width: int, layers: int, vocabulary: int) -> int:
    """A shard for each layer, so that the model is never in memory. Returns its weights."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(1, width // 512),
        dtype="bfloat16",
    )
    with torch.device("meta"):
        outline = transformers.LlamaForCausalLM(config).state_dict()
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    torch.manual_seed(0)
    files = {}
    for number, (_, names) in enumerate(groupby(outline, lambda name: name.split(".")[:3])):
        shard = {
            name: torch.randn(shape) / width**0.5 if len(shape) > 1 else torch.ones(shape)
            for name in names
            for shape in [outline[name].shape]
        }
        files |= dict.fromkeys(shard, file := f"model-{number}.safetensors")
        save_file({name: values.bfloat16() for name, values in shard.items()}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(tensor.numel() for tensor in outline.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, nargs="+", default=[32])
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "float")
            weights = save_random(source, options.width, layers, options.vocabulary)
            flags = "--size", "4.5bpw", "--export", Path(folder, "out.gguf"), "--work", folder
            used = usage.run(
                sys.executable, "-m", "embpack", "quantize", source, *flags, *options.flags
            )
            print(f"{layers} layers, {weights / 1e9:.2f} billion weights: {used}", flush=True)


if __name__ == "__main__":
    main()
