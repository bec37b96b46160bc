"""Continues a sequence on any LogitsRunner."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from embpack.evaluation.run import BLOCK
from embpack.evaluation.runners import LogitsRunner


def stop_ids(tokenizer: Any, *runners: object) -> set[int]:
    """The tokens that end a text or a turn, as the tokenizer and the models name them."""
    stops = {tokenizer.eos_token_id}
    for runner in runners:
        config = getattr(getattr(runner, "model", None), "generation_config", None)
        ends = getattr(config, "eos_token_id", None)
        stops.update(ends if isinstance(ends, list) else [ends])
    return stops - {None}


def generate(
    runner: LogitsRunner, ids: Tensor, *, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Yield the tokens that follow `ids`, until the runner is full or the caller stops asking."""
    generator = torch.Generator().manual_seed(seed)
    runner.reset()
    for block in ids.split(BLOCK):
        logits = runner.feed(block)[-1]
    for _ in range(runner.max_seq_len - len(ids)):
        token = _pick(logits, temperature, generator)
        yield token
        logits = runner.feed(torch.tensor([token]))[-1]
    yield _pick(logits, temperature, generator)


def _pick(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    # Gumbel noise: with one seed, two close models go on picking the same tokens.
    noise = torch.empty(len(logits), dtype=torch.float64).exponential_(generator=generator)
    return int((logits.cpu().double() - temperature * noise.log()).argmax())
