"""Measures candidate after candidate on the same samples, running the reference only once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from embpack.evaluation.divergence import Divergence
from embpack.evaluation.runners import LogitsRunner

MOST_CACHED_BYTES = 256_000_000  # for each probe; past that, the reference runs again

Sample = Tensor | str  # a causal model's ids, or any other model's text


class KlProbe:
    """The mean KL over some samples."""

    def __init__(self, reference: Any, samples: Sequence[Sample]):
        self._reference = reference
        self._samples = samples
        self._cached: list[Tensor] = []

    def loss(self, runner: Any) -> float:
        divergence = Divergence()
        for sample, expected in zip(self._samples, self._expected(), strict=True):
            divergence.add(_logits(runner, sample), expected.float())
        return divergence.kl

    def _expected(self) -> Iterator[Tensor]:
        yield from list(self._cached)
        room = MOST_CACHED_BYTES - sum(each.nbytes for each in self._cached)
        for sample in self._samples[len(self._cached) :]:
            # Log-probabilities are small where they matter, so float16 adds a KL under 1e-6.
            expected = _logits(self._reference, sample).log_softmax(1).half()
            room -= expected.nbytes
            if room >= 0:
                self._cached.append(expected)
            yield expected


def _logits(runner: Any, sample: Sample) -> Tensor:
    if isinstance(runner, LogitsRunner):
        runner.reset()
        return runner.feed(torch.as_tensor(sample))
    return runner.infill(sample)


class CosineProbe:
    """One minus the mean cosine over some texts."""

    def __init__(self, reference: Any, texts: Sequence[Sample]):
        self._texts = texts
        self._expected = reference.embed(texts).double()

    def loss(self, runner: Any) -> float:
        vectors = runner.embed(self._texts).double()
        return float(1 - functional.cosine_similarity(vectors, self._expected).mean())
