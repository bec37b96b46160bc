"""Logit SQNR, KL and top-1 agreement, on a prompt or on the built-in text."""

from collections.abc import Iterator

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.evaluation.divergence import Divergence
from embpack.evaluation.heldout import PASSAGES
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import Run, require_comparable
from embpack.evaluation.runners import InfillRunner, LogitsRunner


@register_method("sqnr", runner=(LogitsRunner, InfillRunner))
def sqnr(run: Run) -> Figures:
    divergence = Divergence()
    blocks = _next_tokens(run) if isinstance(run.model, LogitsRunner) else _hidden_tokens(run)
    for ours, theirs in blocks:
        divergence.add(ours, theirs)
    if divergence.positions == 0:
        raise InputError("the prompt is too short to hide any of its tokens")
    return {
        "sqnr_db": divergence.sqnr_db,
        "kl": divergence.kl,
        "top1": divergence.top1,
        "tokens": divergence.positions,
        "prompt": run.options.prompt,
        "worst_tokens": divergence.worst_tokens(run.tokenizer),
    }


def _next_tokens(run: Run) -> Iterator[tuple[Tensor, ...]]:
    if run.options.prompt is not None:
        yield from run.logits(run.encode_prompt(run.options.prompt))
        return
    for passage in PASSAGES:
        ids = run.tokenizer.encode(passage, add_special_tokens=False, verbose=False)
        yield from run.logits(torch.tensor([*run.start_ids, *ids][: run.window]))


def _hidden_tokens(run: Run) -> Iterator[tuple[Tensor, ...]]:
    for text in PASSAGES if run.options.prompt is None else [run.options.prompt]:
        ours, theirs = run.model.infill(text), run.reference.infill(text)
        require_comparable(ours, theirs)
        yield ours, theirs
