"""What integer activations add to quantized models' KL, on the texts of quality.py.

    embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct --ptq w4 -o w4
    python benchmarks/activations.py HuggingFaceTB/SmolLM2-135M-Instruct w4 [MORE_FOLDERS...]

The head takes four tokens at a time, so that it runs on the kernel that decoding uses. With AMX,
the layers' many tokens are multiplied in bfloat16: EMBPACK_ISA=avx512vnni keeps them integers.
"""

import argparse

import torch
from quality import log_probabilities, mean_kl, report_texts, windows_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from embpack.kernels import use_activations

PRECISIONS = {"exact": "exact", "16": 16, "default": None, "8": 8}


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def as_in_decoding(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda x: torch.cat([forward(few) for few in x.split(4, 1)], 1)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["16", "default"])
    options = parser.parse_args()
    model, tokenizer = load(options.model), AutoTokenizer.from_pretrained(options.model)
    windows = [
        (ids, log_probabilities(model, ids))
        for text in report_texts().values()
        for ids in windows_of(text, tokenizer, options.tokens)
    ]
    for folder in options.folders:
        packed, first = as_in_decoding(load(folder)), None
        for name in options.precisions:
            with use_activations(PRECISIONS[name]):
                kl = mean_kl(packed, windows)
            first = first or kl
            print(f"{folder}, {name}: KL {kl:.6f}, {kl / first - 1:+.2%}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
