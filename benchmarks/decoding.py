"""Tokens a second inside `generate`: the float model beside quantized copies of it.

    embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    python benchmarks/decoding.py HuggingFaceTB/SmolLM2-135M-Instruct smol [MORE_FOLDERS...]

All run in float32, in turn, at 1 and 2 threads.
"""

import statistics
import sys
import time
from collections import defaultdict
from itertools import product

import torch
from transformers import AutoModelForCausalLM

import embpack  # noqa: F401 - lets from_pretrained open the quantized folders

TOKENS, ROUNDS = 32, 7


def tokens_a_second(model):
    prompt = torch.randint(model.config.vocab_size, (1, 1))
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        do_sample=False,
    )
    return TOKENS / (time.perf_counter() - start)


def main(names):
    models = {n: AutoModelForCausalLM.from_pretrained(n, dtype=torch.float32) for n in names}
    rates = defaultdict(list)
    for _, threads, name in product(range(ROUNDS), (1, 2), names):
        torch.set_num_threads(threads)
        rates[threads, name].append(tokens_a_second(models[name]))
    for (threads, name), found in rates.items():
        rate, reference = statistics.median(found), statistics.median(rates[threads, names[0]])
        print(f"{threads} thread(s)  {rate:6.1f} tokens/s  {rate / reference:.2f}x  {name}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1:])
