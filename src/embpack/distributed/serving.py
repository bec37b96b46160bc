"""One table whose rows are spread over the ranks of a process group."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embpack import storage
from embpack.distributed.group import reaching_peers
from embpack.distributed.rows import from_records, slice_rows, to_records
from embpack.distributed.searching import Queries, search_together
from embpack.errors import InputError, InputTypeError, OutOfRangeError
from embpack.formats import TIER_BITS, dtype_name
from embpack.tables import AdaptiveTable, Table
from embpack.tables.base import checked_padding
from embpack.texts import FilePath

_ADVICE = "Start the group again; the stored table is unharmed"


def _signature(table: Table) -> int:
    """Equal for tables whose rows mean the same, however many each has."""
    meaning = table.spec.encode()
    if isinstance(table, AdaptiveTable):
        transform = table.data[table.format.sections["transform"]].cpu().numpy().tobytes()
        meaning = replace(table.format, tier_rows=(0,) * len(TIER_BITS)).spec.encode() + transform
    return int.from_bytes(hashlib.sha256(meaning).digest()[:7])


class ShardedTable:
    """Each rank holds a run of rows, in rank order, and may ask for any row.

    Rows travel packed, once a call however often they are named, and are decoded and pooled by the
    rank that asked. So results equal the unsharded table's exactly.

    The constructor, `lookup`, `bag` and `topk` are collective: every rank of the group makes the
    same calls, each with its own ids or queries, which may be none.

    Args:
        local: This rank's rows. All ranks' must have one format.
        process_group: By default, all ranks.
    """

    def __init__(self, local: Table, *, process_group: dist.ProcessGroup | None = None):
        if not isinstance(local, Table):
            raise InputTypeError(f"a shard must be a quantized table, got {type(local).__name__}")
        self.local, self.process_group = local, process_group
        ranks = dist.get_world_size(process_group)
        own = torch.tensor([[local.rows, _signature(local)]] * ranks, device=local.device)
        counts, signatures = self._exchange(own, [1] * ranks, [1] * ranks).unbind(1)
        if (signatures != signatures[0]).any():
            odd = int((signatures != signatures[0]).nonzero()[0])
            raise InputError(
                f"the shards of ranks 0 and {odd} differ in format or transform; this rank's is "
                f"{local!r}. Quantize them together, or with the same bits and scale_dtype"
            )
        self._bounds = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        self.first_row = int(self._bounds[dist.get_rank(process_group)])
        self.shape = torch.Size((int(self._bounds[-1]), local.width))

    def lookup(self, ids: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """As `Table.lookup`."""
        table, _, places = self._fetch(ids)
        return table.lookup(places, dtype=dtype)

    def bag(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        *,
        mode: str = "mean",
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `Table.bag`."""
        table, fetched, places = self._fetch(ids)
        return table.bag(
            places,
            offsets,
            mode=mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=include_last_offset,
            padding_idx=self._padding_place(padding_idx, fetched),
            dtype=dtype,
        )

    def topk(
        self,
        x: Tensor,
        k: int,
        *,
        metric: str = "dot",
        allowed: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `Table.topk`. Every rank searches its own rows, and this one merges their best."""
        search = partial(search_together, self.local, self._bounds, self._exchange)
        try:
            request = Queries.checked(self.local, self.shape, x, k, metric, allowed)
        except (TypeError, ValueError, IndexError):
            search(Queries.nothing(self.local))  # the other ranks still need this one's rows
            raise
        scores, ids = search(request)
        ids = ids.view(*x.shape[:-1], request.k)
        return scores.view_as(ids), ids

    def _padding_place(self, padding_idx: int | None, fetched: Tensor) -> int | None:
        if (row := checked_padding(padding_idx, self.shape[0])) is None:
            return None
        places = (fetched == row).nonzero()
        return int(places[0]) if len(places) else None

    def _fetch(self, ids: Tensor) -> tuple[Table, Tensor, Tensor]:
        """A table of the rows that `ids` name, their ids in order, and each id's place in it."""
        try:
            wanted, places = self._distinct(ids)
        except (TypeError, ValueError, IndexError):
            self._trade(self._bounds[:0])  # the other ranks still need this one's rows
            raise
        return from_records(self.local, self._trade(wanted)), wanted, places

    def _distinct(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            kind = dtype_name(ids.dtype) if isinstance(ids, Tensor) else type(ids).__name__
            raise InputTypeError(f"ids must be a tensor of int64 or int32, got {kind}")
        if ids.device != self.local.device:
            raise InputError(f"ids is on {ids.device}, but the table is on {self.local.device}")
        wanted, places = ids.long().unique(return_inverse=True)
        for extreme in wanted[:1].tolist() + wanted[-1:].tolist():
            if not 0 <= extreme < self.shape[0]:
                raise OutOfRangeError(
                    f"id {extreme} is out of range for a table of {self.shape[0]} rows"
                )
        return wanted, places

    def _trade(self, wanted: Tensor) -> Tensor:
        """Serve the others' requests, and get the records of these sorted ids."""
        asking = torch.searchsorted(wanted, self._bounds).diff()
        ones, sent = [1] * len(asking), asking.tolist()
        received = self._exchange(asking, ones, ones).tolist()
        requests = self._exchange(wanted, sent, received)
        return self._exchange(to_records(self.local, requests - self.first_row), received, sent)

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = values.new_empty(sum(received), *values.shape[1:])
        with reaching_peers(_ADVICE):
            dist.all_to_all_single(out, values, received, sent, self.process_group)
        return out

    def __repr__(self) -> str:
        held = f"rows {self.first_row} to {self.first_row + self.local.rows} here"
        return f"ShardedTable({self.shape[0]} x {self.shape[1]}, {held})"


def load_sharded(path: FilePath, *, process_group: dist.ProcessGroup | None = None) -> Any:
    """Open a saved table, or a dict of them, with an equal share of the rows on each rank.

    Every rank of the group calls it. The file records no sharding, so any number of ranks can open
    it, and each keeps only its own rows.
    """
    rank, ranks = dist.get_rank(process_group), dist.get_world_size(process_group)

    def shard(table: Table) -> ShardedTable:
        rows = range(table.rows * rank // ranks, table.rows * (rank + 1) // ranks)
        return ShardedTable(slice_rows(table, rows), process_group=process_group)

    loaded = storage.load_tables(path)
    if isinstance(loaded, dict):
        return {name: shard(table) for name, table in loaded.items()}
    return shard(loaded)
