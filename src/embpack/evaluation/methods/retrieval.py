"""The method `retrieval`: how many of the float model's search results stay in the top k."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation.heldout import CONTEXTS, QUESTIONS, SENTENCES, STATEMENTS
from embpack.evaluation.run import Figures, Options, Row, Run, register_method
from embpack.progress import status
from embpack.tasks.runners import VectorRunner
from embpack.tasks.sentence import Prompt, search_prompts
from embpack.texts import read_lines

TOP_K = 10
_BATCH = 1024  # texts whose vectors are held at once
_QUERY_SHARE, _MOST_QUERIES = 5, 256  # without queries, one text in so many becomes one
_SENTENCE_END = re.compile(r"(?<=[a-z]{3}[.?]) ")


class Collection(NamedTuple):
    """What is searched for, and in what. Equal texts would tie, so each is there once."""

    queries: Sequence[str]
    texts: Sequence[str]
    k: int


def read_collection(options: Options) -> Collection | None:
    """None stands for the built-in one."""
    if options.text is None:
        if options.queries is not None:
            raise InputError(f"{option('queries')} needs texts to search: {option('text', 'FILE')}")
        return None
    texts = list(dict.fromkeys(islice(read_lines(options.text), options.limit)))
    queries = None if options.queries is None else list(read_lines(options.queries))
    return _collection(queries, texts, options.top_k)


def _collection(queries: Sequence[str] | None, texts: Sequence[str], k: int | None) -> Collection:
    if not queries:
        queries = texts[:: max(_QUERY_SHARE, len(texts) // _MOST_QUERIES)][:_MOST_QUERIES]
        asked = set(queries)
        texts = [text for text in texts if text not in asked]
    if len(texts) <= (k := k or min(TOP_K, len(texts) // 2) or 1):
        raise InputError(
            f"the top {k} of {len(texts)} different texts cannot change: "
            f"give more in {option('text')}, one a line"
        )
    return Collection(queries, texts, k)


def _built_in(run: Run) -> Collection:
    texts = chain.from_iterable(map(_SENTENCE_END.split, (*CONTEXTS, *STATEMENTS, *SENTENCES)))
    queries = [question for each in QUESTIONS for question in each]
    return _collection(queries, run.built_in(list(texts)), run.options.top_k)


class Overlap:
    """Each model embeds both the queries and the texts, with the reference's prompts."""

    def __init__(self, reference: Any, collection: Collection) -> None:
        if getattr(reference, "is_by_token", False):
            raise InputError("method retrieval needs one vector a text, and not one a token")
        self._collection, model = collection, getattr(reference, "model", None)
        self._prompts = search_prompts(model)
        # A runtime may leave out the module that normalizes, so only true lengths count.
        lengths = reference.embed(collection.texts[:2]).norm(dim=1)
        is_unit = torch.allclose(lengths, torch.ones(()), atol=0.01)
        self._is_dot = getattr(model, "similarity_fn_name", None) == "dot" and not is_unit
        self._expected = self._best(reference)

    def found(self, runner: Any) -> Tensor:
        """`[queries, k, k]`: whether each of its results is each of the reference's."""
        return self._best(runner)[:, :, None] == self._expected[:, None]

    def _best(self, runner: Any) -> Tensor:
        (queries, texts, k), (for_queries, for_texts) = self._collection, self._prompts
        asked = self._embed(runner, queries, for_queries)
        scores, ids = asked[:, :0], torch.zeros(len(asked), 0, dtype=torch.long)
        for start in range(0, len(texts), _BATCH):
            vectors = self._embed(runner, texts[start : start + _BATCH], for_texts)
            scores = torch.cat([scores, asked @ vectors.T], dim=1)
            new = torch.arange(start, start + len(vectors)).expand(len(asked), -1)
            scores, places = scores.topk(min(k, scores.shape[1]))
            ids = torch.cat([ids, new], dim=1).gather(1, places)
            status(f"retrieval after {start + len(vectors):,} texts")
        return ids.where(scores.isfinite(), -1)

    def _embed(self, runner: Any, texts: Sequence[str], prompt: Prompt | None) -> Tensor:
        if prompt is None:
            vectors = runner.embed(texts)
        elif hasattr(runner, "embed_with"):  # it has a default prompt, which this one replaces
            vectors = runner.embed_with(prompt, texts)
        else:
            vectors = runner.embed([prompt.text + text for text in texts])
        return vectors.double() if self._is_dot else functional.normalize(vectors.double())


def _describe(figures: Figures) -> Iterator[Row]:
    texts = f"{figures['texts']:,} {'built-in ' * figures['built_in']}texts"
    best = f"the best changed for {figures['best_changed']:,} of {figures['queries']:,} queries"
    yield f"top-{figures['k']} overlap", f"{figures['overlap']:.1%} ({best}, in {texts})"


@register_method("retrieval", runner=VectorRunner, prepare=read_collection, describe=_describe)
def retrieval(run: Run) -> Figures:
    """The share of the reference's top k that the model finds too, as a mean over the queries."""
    collection = run.prepared or _built_in(run)
    found = Overlap(run.reference, collection).found(run.model)
    return {
        "overlap": float(found.any(2).double().mean()),
        "best_changed": int((~found[:, 0, 0]).sum()),
        "k": collection.k,
        "queries": len(collection.queries),
        "texts": len(collection.texts),
        "built_in": run.prepared is None,
    }
