"""Perplexity of a text file, read and scored a window at a time."""

from collections.abc import Iterator
from itertools import chain, islice

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation.divergence import Divergence
from embpack.evaluation.options import Options
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import BLOCK, Run
from embpack.evaluation.runners import LogitsRunner
from embpack.texts import FilePath, check_text, read_chunks


def _check(options: Options) -> FilePath:
    if options.text is None:
        raise InputError(f"method perplexity needs a text file: {option('text', 'FILE')}")
    check_text(options.text)
    return options.text


@register_method("perplexity", runner=LogitsRunner, needs_reference=False, prepare=_check)
def perplexity(run: Run) -> Figures:
    divergence, change = Divergence(), ClusteredMean()
    sums = torch.zeros(len(run.runners), dtype=torch.float64)
    tokens = 0
    for window in _windows(run, run.prepared):
        losses = _losses(run, window, divergence)
        sums += losses.sum(1)
        change.add(losses[0] - losses[-1])
        tokens += losses.shape[1]
        run.progress(f"perplexity {float((sums[0] / tokens).exp()):.2f} after {tokens:,} tokens")
    if tokens == 0:
        raise InputError(f"{run.options.text} is too short: perplexity needs two tokens or more")
    perplexities = (sums / tokens).exp()
    figures: Figures = {"perplexity": float(perplexities[0]), "reference": None, "tokens": tokens}
    if run.reference is None:
        return figures
    ratio = float(perplexities[0] / perplexities[1])
    return figures | {
        "reference": float(perplexities[1]),
        "increase_percent": 100 * (ratio - 1),
        "stderr_percent": 100 * ratio * change.standard_error,
        "kl": divergence.kl,
        "top1": divergence.top1,
        "worst_tokens": divergence.worst_tokens(run.tokenizer),
    }


def _windows(run: Run, path: FilePath) -> Iterator[Tensor]:
    """Windows that do not overlap, each after the tokenizer's start token if it adds one."""
    chunks = (
        run.tokenizer.encode(chunk, add_special_tokens=False, verbose=False)
        for chunk in read_chunks(path)
    )
    stream = islice(chain.from_iterable(chunks), run.options.max_tokens)
    start = run.start_ids
    while ids := list(islice(stream, run.window - len(start))):
        if len(start + ids) > 1:
            yield torch.tensor(start + ids)


def _losses(run: Run, window: Tensor, divergence: Divergence) -> Tensor:
    """`[runners, positions]`: the negative log-likelihood of each token but the first."""
    losses = []
    for logits, targets in zip(run.logits(window[:-1]), window[1:].split(BLOCK), strict=True):
        each = [functional.cross_entropy(block, targets, reduction="none") for block in logits]
        losses.append(torch.stack(each))
        if run.reference is not None:
            divergence.add(*logits)
    return torch.cat(losses, dim=1).double()


class ClusteredMean:
    """The standard error of a mean whose values come in clusters, in constant memory.

    The tokens of a window share a topic, so they count as one sample. With few windows that
    estimate is itself noisy, so the error of independent tokens is its floor.
    """

    def __init__(self) -> None:
        self._clusters = 0
        self._sums = torch.zeros(6, dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        n, total = len(values), float(values.sum())
        terms = [n, total, float(values.square().sum()), n * n, n * total, total * total]
        self._sums += torch.tensor(terms, dtype=torch.float64)
        self._clusters += 1

    @property
    def standard_error(self) -> float:
        n, total, squares, n_n, n_total, total_total = self._sums
        mean = total / n
        variance = (squares - n * mean**2) / (n - 1) / n
        if self._clusters > 1:
            spread = total_total - 2 * mean * n_total + mean**2 * n_n
            variance = variance.maximum(spread / n**2 * self._clusters / (self._clusters - 1))
        return float(variance.clamp(min=0).sqrt())
