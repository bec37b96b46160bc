"""Top-k over a sharded table: queries go to every rank, and each rank's best rows come back."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from embpack.formats.packing import as_bytes, from_bytes
from embpack.kernels.arguments import METRICS, check_search
from embpack.kernels.search import checked_queries, distinct_ids
from embpack.tables import Table
from embpack.tables.base import search_arguments

# Sends runs of these lengths to the ranks, and gets runs of those lengths from them.
Exchange = Callable[[Tensor, list[int], list[int]], Tensor]

_ANY_ROW, _IDS, _MASK, _MASKS = range(4)


class Queries(NamedTuple):
    queries: Tensor
    k: int
    metric: str = "dot"
    allowed: Tensor | None = None  # sorted ids, a mask, or a mask for each query

    @classmethod
    def checked(
        cls,
        local: Table,
        shape: torch.Size,
        x: Tensor,
        k: int,
        metric: str,
        allowed: Tensor | Sequence[int] | None,
    ) -> "Queries":
        k, allowed = search_arguments(x, k, allowed)
        check_search(shape, local.data, x, k, metric, allowed)
        if allowed is not None and allowed.dtype != torch.bool:
            allowed = distinct_ids(allowed, shape[0])
        return cls(checked_queries(x), k, metric, allowed)

    @classmethod
    def nothing(cls, local: Table) -> "Queries":
        return cls(local.data.new_empty(0, local.width, dtype=torch.float32), 0)

    def allowed_in(self, start: int, stop: int) -> tuple[int, Tensor]:
        """The kind of restriction, and its bytes for the rank that holds these rows."""
        if (allowed := self.allowed) is None:
            return _ANY_ROW, self.queries.new_empty(0, dtype=torch.uint8)
        if allowed.dtype == torch.bool:
            return _MASKS if allowed.dim() > 1 else _MASK, allowed[..., start:stop].flatten().byte()
        return _IDS, as_bytes(allowed[(allowed >= start) & (allowed < stop)] - start)


def _serve(
    local: Table, queries: Tensor, sent: Tensor, k: int, metric: int, kind: int
) -> tuple[Tensor, Tensor]:
    """This rank's `k` best, padded if it has fewer rows."""
    allowed = None
    if kind == _IDS:
        allowed = from_bytes(sent, torch.int64)
    elif kind != _ANY_ROW:
        allowed = sent.bool() if kind == _MASK else sent.bool().view(len(queries), local.rows)
    scores, ids = local.topk(queries, min(k, local.rows), metric=METRICS[metric], allowed=allowed)
    spare, worst = (0, k - ids.shape[1]), math.inf if METRICS[metric] == "l2" else -math.inf
    return pad(scores, spare, value=worst).flatten(), pad(ids, spare, value=-1).flatten()


def search_together(
    local: Table, bounds: Tensor, exchange: Exchange, request: Queries
) -> tuple[Tensor, Tensor]:
    """`bounds` holds each rank's first row, and then the number of rows."""
    count, k, ranks = len(request.queries), request.k, len(bounds) - 1
    shares = [request.allowed_in(*rows) for rows in pairwise(bounds.tolist())]
    own = [[count, len(sent), k, METRICS.index(request.metric), kind] for kind, sent in shares]
    asked = exchange(bounds.new_tensor(own), [1] * ranks, [1] * ranks).tolist()
    counts, sizes = [head[0] for head in asked], [head[1] for head in asked]
    queries = exchange(request.queries.repeat(ranks, 1), [count] * ranks, counts)
    allowed = exchange(torch.cat([sent for _, sent in shares]), [head[1] for head in own], sizes)
    work = zip(queries.split(counts), allowed.split(sizes), asked, strict=True)
    answers = [_serve(local, theirs, sent, *head[2:]) for theirs, sent, head in work]
    lengths = [len(ids) for _, ids in answers]
    scores, ids = (
        exchange(torch.cat(parts), lengths, [count * k] * ranks).view(ranks, count, k)
        for parts in zip(*answers, strict=True)
    )
    ids = torch.where(ids < 0, ids, ids + bounds[:-1, None, None])
    scores, places = scores.transpose(0, 1).flatten(1).topk(k, largest=request.metric != "l2")
    return scores, ids.transpose(0, 1).flatten(1).gather(1, places)
