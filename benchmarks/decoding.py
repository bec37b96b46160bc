"""Tokens a second inside `generate`, plain and compiled, beside llama.cpp.

    embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct --size auto -o smol
    python benchmarks/decoding.py smol [MORE_MODELS...] --gguf Q4_K_M.gguf

The models run in float32, and all take turns. A figure leaves out the prompt, as `llama-bench`'s
does. llama.cpp must be a build for this CPU: conda-forge's uses no AVX at all.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from gguf_perplexity import decoding_speed
from transformers import AutoModelForCausalLM

import embpack


def tokens_a_second(model, tokens: int) -> float:
    prompt, times = torch.ones(1, 1, dtype=torch.long), []

    def clock(ids, scores):
        times.append(time.perf_counter())
        return scores

    settings = {"max_new_tokens": tokens + 1, "do_sample": False, "eos_token_id": None}
    model.generate(prompt, attention_mask=prompt, logits_processor=[clock], **settings)
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--gguf", type=Path, help="the peer")
    parser.add_argument("--ways", nargs="+", default=["plain", "compiled", "unpacked"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options, runs = parser.parse_args(), {}
    if options.gguf:
        runs["llama.cpp"] = partial(decoding_speed, options.gguf, options.tokens)
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for way in options.ways:
            own = model if way == "plain" else embpack.compile(model, unpack=way == "unpacked")
            runs[f"{name}, {way}"] = partial(tokens_a_second, own, options.tokens)
    for threads in options.threads:
        torch.set_num_threads(threads)
        _, *rounds = ([run() for run in runs.values()] for _ in range(1 + options.rounds))
        rates = list(map(statistics.median, zip(*rounds, strict=True)))
        for name, rate in zip(runs, rates, strict=True):
            print(f"{threads} thread(s) {rate:6.1f} tokens/s {rate / rates[0]:5.2f}x  {name}")


if __name__ == "__main__":
    main()
