"""Top-k search over a table's rows, on any backend.

A scan multiplies a run of rows at a time with the backend's rounded product, and keeps a few more
candidates than were asked for. Those are decoded and scored again in float32. If that shows that
rounding could have hidden a better row, the query is scanned again more precisely.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from embpack.errors import InputError
from embpack.formats import AdaptiveFormat, format_from_spec
from embpack.formats.adaptive import BLOCK_ROWS, PLACE_BITS
from embpack.kernels import arguments, cpu, reference
from embpack.kernels.backends import backend_for
from embpack.kernels.derived import Derived, forget_derived

_QUERIES_AT_ONCE = 128
_SCORES_AT_ONCE = 1 << 25  # on a GPU
_SPARE_CANDIDATES = 22
# The last candidate must trail the k-th by this many times the scan's typical error.
_SAFE_MARGIN = 3.0
# Decoding a row costs about as much as scanning this many.
_DECODING_COST = 12
# A group's rows lie `_LANES` apart, since torch takes maxima fastest down the columns of a tile.
_GROUP, _LANES = 32, 128
_CHUNK_VALUES = 1 << 17  # decoded rows should stay in the CPU's cache
_DEVICE_CHUNK_VALUES = 1 << 24
# As in torch's `normalize`, the cosine to a row of zeros is 0.
LEAST_LENGTH = 1e-12


class _Best:
    """Each query's greatest scores so far, in falling order, and their rows."""

    def __init__(self, queries: Tensor, count: int):
        self.scores = queries.new_full((len(queries), count), -math.inf)
        self.ids = torch.full_like(self.scores, -1, dtype=torch.int64)

    def add(self, scores: Tensor, ids: Tensor) -> None:
        count = self.scores.shape[1]
        self.scores, places = torch.cat([self.scores, scores], 1).topk(count)
        self.ids = torch.cat([self.ids, ids.expand_as(scores)], 1).gather(1, places)

    def add_run(self, scores: Tensor, first: int) -> None:
        """A maximum is far cheaper than `topk`, so only groups that hold a contender are ranked."""
        rows, count, device = scores.shape[1], self.scores.shape[1], scores.device
        whole = rows - rows % (_GROUP * _LANES)
        if whole <= count * _GROUP:
            return self.add(scores, torch.arange(first, first + rows, device=device))
        peaks = scores[:, :whole].unflatten(1, (-1, _GROUP, _LANES)).amax(2).flatten(1)
        contenders = min(count, int((peaks > self.scores[:, -1:]).sum(1).max()))
        groups = peaks.topk(contenders, sorted=False).indices[:, :, None]
        starts = groups * _GROUP - groups % _LANES * (_GROUP - 1)
        members = starts + torch.arange(0, _GROUP * _LANES, _LANES, device=device)
        rest = torch.arange(whole, rows, device=device).expand(len(scores), -1)
        places = torch.cat([members.flatten(1), rest], 1)
        self.add(scores.gather(1, places), places + first)


@dataclass(frozen=True)
class _Search:
    """Some queries. A row's score is greater when it is better: for l2, `-distance**2 / 2`."""

    data: Tensor
    spec: str
    metric: str
    queries: Tensor  # float32, of length 1 for the cosine
    mask: Tensor | None  # [1 or queries, rows]
    few_ids: Tensor | None  # in place of a mask
    interleave: bool

    def of(self, chosen: Tensor | slice) -> "_Search":
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[chosen]
        return replace(self, queries=self.queries[chosen], mask=mask)

    def find(self, k: int, precisions: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        exact = not precisions
        best = _Best(self.queries, k + k // 2 + _SPARE_CANDIDATES)
        if exact:
            self._scan_decoded(best)
        else:
            self._scan(best, precisions[0])
        missing = best.scores == -math.inf
        true = self._rescore(best.ids.clamp(min=0)).masked_fill_(missing, -math.inf)
        scores, places = true.topk(k)
        ids = best.ids.masked_fill(missing, -1).gather(1, places)
        if not exact:
            errors = best.scores - true
            if self.metric == "l2":
                errors -= self.queries.square().sum(1, keepdim=True) / 2
            typical = errors.square().mean(1).sqrt()  # NaN where no allowed row was left out
            unsure = best.scores[:, k - 1] - best.scores[:, -1] < _SAFE_MARGIN * typical
            if unsure.any():
                scores[unsure], ids[unsure] = self.of(unsure).find(k, precisions[1:])
        return scores, ids

    def _decode(self, ids: Tensor) -> Tensor:
        rows = backend_for(self.data).lookup(self.data, self.spec, ids, None, torch.float32)
        return normalize(rows, dim=-1, eps=LEAST_LENGTH) if self.metric == "cosine" else rows

    def _exclude(self, scores: Tensor, rows: Tensor | slice) -> Tensor:
        barred = None if self.mask is None else ~self.mask[:, rows]
        fmt = format_from_spec(self.spec)
        if isinstance(fmt, AdaptiveFormat) and fmt.tier_rows[0]:
            pruned = self.data[fmt.sections["map"]][1::2][rows] < 1 << PLACE_BITS - 8
            barred = pruned if barred is None else barred | pruned
        return scores if barred is None else scores.masked_fill_(barred, -math.inf)

    def _runs(self, step: int) -> Iterator[slice]:
        rows = arguments.table_shape(self.data, self.spec)[0]
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def _scan(self, best: _Best, bits: int) -> None:
        data, spec, queries = self.data, self.spec, self.queries
        lengths = None if self.metric == "dot" else row_lengths(data, spec)
        if backend_for(data) is cpu:
            ranking = self.metric, lengths, self.mask, self.interleave
            best.add(*cpu.scan(data, spec, queries, best.scores.shape[1], bits, *ranking))
            return
        for run in self._runs(_SCORES_AT_ONCE // len(queries) // BLOCK_ROWS * BLOCK_ROWS):
            scores = backend_for(data).linear_rows(data, spec, queries, run, bits)
            if lengths is not None and self.metric == "cosine":
                scores /= lengths[run]
            elif lengths is not None:
                scores.addcmul_(lengths[run], lengths[run], value=-0.5)
            best.add_run(self._exclude(scores, run), run.start)

    def _scan_decoded(self, best: _Best) -> None:
        step, device = 8 * chunk_rows(self.data, self.queries.shape[1]), self.data.device
        every = (torch.arange(run.start, run.stop, device=device) for run in self._runs(step))
        # Far from the origin, the expanded square would lose the distances to cancellation.
        origin = self.queries.mean(0) if self.metric == "l2" else None
        queries = self.queries if origin is None else self.queries - origin
        for ids in every if self.few_ids is None else self.few_ids.split(step):
            rows = self._decode(ids)
            if origin is None:
                scores = queries @ rows.T
            else:
                lengths = torch.linalg.vector_norm(rows.sub_(origin), dim=1)
                scores = torch.addmm(lengths.square(), queries, rows.T, beta=-0.5)
            best.add(self._exclude(scores, ids), ids)

    def _rescore(self, candidates: Tensor) -> Tensor:
        step = max(1, 8 * chunk_rows(self.data, self.queries.numel()))
        queries, parts = self.queries[:, None], []
        for ids in candidates.split(step, dim=1):
            rows = self._decode(ids)
            terms = rows.sub_(queries).square_() if self.metric == "l2" else rows.mul_(queries)
            parts.append(terms.sum(2))
        return torch.cat(parts, 1) * (-0.5 if self.metric == "l2" else 1)


def checked_queries(x: Tensor) -> Tensor:
    """float32 `[queries, width]`."""
    queries = x.detach().reshape(-1, x.shape[-1]).float()
    if not (finite := torch.linalg.vector_norm(queries, dim=1).isfinite()).all():
        first = int((~finite).nonzero()[0])
        raise InputError(f"query {first} holds NaN or infinity, or its square overflows float32")
    return queries


def distinct_ids(allowed: Tensor, rows: int) -> Tensor:
    reference.require_rows("the allowed id", allowed, 0, rows)
    return allowed.long().unique()


def _restriction(allowed: Tensor | None, rows: int) -> tuple[Tensor | None, Tensor | None]:
    """A mask, or the ids where they are so few that decoding them beats a scan."""
    if allowed is None:
        return None, None
    if allowed.dtype != torch.bool:
        if len(allowed) * _DECODING_COST < rows:
            return None, distinct_ids(allowed, rows)
        reference.require_rows("the allowed id", allowed, 0, rows)
        return allowed.new_zeros(1, rows, dtype=torch.bool).index_fill_(1, allowed.long(), 1), None
    if allowed.dim() == 1 and int(allowed.count_nonzero()) * _DECODING_COST < rows:
        return None, allowed.nonzero()[:, 0]
    return allowed.reshape(-1, rows), None


def topk(
    data: Tensor,
    spec: str,
    x: Tensor,
    k: int,
    metric: str,
    allowed: Tensor | None,
    interleave: bool,
) -> tuple[Tensor, Tensor]:
    rows = arguments.check_topk(data, spec, x, k, metric, allowed)
    queries = checked_queries(x)
    scores = queries.new_empty(len(queries), k)
    ids = torch.empty_like(scores, dtype=torch.int64)
    if scores.numel():
        if metric == "cosine":
            queries = normalize(queries, dim=1, eps=LEAST_LENGTH)
        search = _Search(data, spec, metric, queries, *_restriction(allowed, rows), interleave)
        rounded = backend_for(data).scan_precisions(spec) if search.few_ids is None else ()
        with torch.autocast(data.device.type, enabled=False):
            for start in range(0, len(queries), _QUERIES_AT_ONCE):
                some = slice(start, start + _QUERIES_AT_ONCE)
                scores[some], ids[some] = search.of(some).find(k, rounded)
    if metric == "l2":
        scores = (scores * -2).sqrt()
    return scores.view(*x.shape[:-1], k), ids.view(*x.shape[:-1], k)


def chunk_rows(data: Tensor, width: int) -> int:
    return max(1, (_CHUNK_VALUES if data.is_cpu else _DEVICE_CHUNK_VALUES) // width)


def _measure(data: Tensor, spec: str, ids: Tensor) -> Tensor:
    rows = backend_for(data).lookup(data, spec, ids, None, torch.float32)
    return torch.linalg.vector_norm(rows, dim=1).clamp_(min=LEAST_LENGTH)


@Derived
def row_lengths(data: Tensor, spec: str) -> Tensor:
    """The L2 norm of each decoded row. It takes a pass over the table, so it is kept."""
    fmt = format_from_spec(spec)
    rows, step = fmt.rows_of(data), chunk_rows(data, fmt.width)
    lengths = data.new_empty(rows, dtype=torch.float32)
    for start in range(0, rows, step):
        ids = torch.arange(start, min(start + step, rows), device=data.device)
        lengths[start : start + step] = _measure(data, spec, ids)
    return lengths


@contextmanager
def rewriting_rows(data: Tensor, spec: str, ids: Tensor) -> Iterator[None]:
    """Keeps what is derived from the bytes up to date while the block writes these rows."""
    lengths = row_lengths.known(data, spec)
    yield
    forget_derived(data)
    if lengths is not None:
        lengths[ids] = _measure(data, spec, ids)
        row_lengths.keep(data, spec, lengths)
