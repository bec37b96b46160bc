"""How close an encoder's vectors are to the reference's, and how well they rank scored pairs."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation.divergence import spearman
from embpack.evaluation.heldout import SENTENCES
from embpack.evaluation.options import Options
from embpack.evaluation.pairs import Pair, read_pairs
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import Run, require_comparable
from embpack.evaluation.runners import VectorRunner
from embpack.texts import check_text, read_lines

BATCH = 256
WORST_TEXTS = 5


def _read(options: Options) -> list[Pair] | None:
    if options.pairs is not None:
        return read_pairs(options.pairs)[: options.limit]
    if options.text is not None:
        check_text(options.text)
    return None


@register_method("similarity", runner=VectorRunner, needs_reference=False, prepare=_read)
def similarity(run: Run) -> Figures:
    if run.prepared is not None:
        return _on_pairs(run, run.prepared)
    if run.reference is None:
        raise InputError(
            f"method similarity needs {option('reference', 'MODEL')} or {option('pairs', 'FILE')}"
        )
    texts: Iterable[str] = SENTENCES if run.options.prompt is None else [run.options.prompt]
    if run.options.text is not None:
        texts = read_lines(run.options.text)
    closeness = _Closeness(run)
    for batch in _batches(islice(texts, run.options.limit)):
        closeness.embed(batch)
    return closeness.figures() | {"built_in": texts is SENTENCES}


def _on_pairs(run: Run, pairs: list[Pair]) -> Figures:
    closeness = _Closeness(run)
    cosines = []
    for batch in _batches(text for pair in pairs for text in (pair.first, pair.second)):
        vectors = closeness.embed(batch)
        cosines.append(functional.cosine_similarity(vectors[:, 0::2], vectors[:, 1::2], dim=2))
    scores = torch.tensor([pair.score for pair in pairs], dtype=torch.float64)
    ours, *theirs = (spearman(each, scores) for each in torch.cat(cosines, dim=1))
    figures = {"spearman": ours, "reference_spearman": next(iter(theirs), None)}
    return figures | {"pairs": len(pairs)} | (closeness.figures() if theirs else {})


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    stream = iter(texts)
    while batch := list(islice(stream, BATCH)):
        yield batch


class _Closeness:
    def __init__(self, run: Run):
        self._run = run
        self._count = 0
        self._total = 0.0
        self._worst: list[tuple[float, str]] = []

    def embed(self, texts: list[str]) -> Tensor:
        """`[runners, texts, width]`, after noting how close the runners were."""
        vectors = [runner.embed(texts).double() for runner in self._run.runners]
        require_comparable(vectors[0], vectors[-1])
        cosines = functional.cosine_similarity(vectors[0], vectors[-1]).clamp(max=1).tolist()
        self._count += len(texts)
        self._total += sum(cosines)
        scored = {text: cosine for cosine, text in self._worst} | dict(
            zip(texts, cosines, strict=True)
        )
        self._worst = heapq.nsmallest(WORST_TEXTS, ((c, text) for text, c in scored.items()))
        self._run.progress(f"similarity after {self._count:,} texts")
        return torch.stack(vectors)

    def figures(self) -> Figures:
        return {
            "cosine": self._total / self._count,
            "worst_cosine": self._worst[0][0],
            "texts": self._count,
            "worst_texts": [{"text": text, "cosine": cosine} for cosine, text in self._worst],
        }
