"""The lengths of a table's decoded rows. They take a pass over it, so they are remembered."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from embpack.formats import format_from_spec
from embpack.kernels.backends import backend_for
from embpack.torch_internals import writes_to

_CHUNK_VALUES = 1 << 17  # decoded rows should stay in the CPU's cache
_DEVICE_CHUNK_VALUES = 1 << 24
# As in torch's `normalize`, the cosine to a row of zeros is 0.
LEAST_LENGTH = 1e-12

# By storage, since a module makes a new table, and a slice a new tensor, over the same bytes.
_KNOWN: WeakKeyDictionary[torch.UntypedStorage, dict[object, tuple[int, Tensor]]]
_KNOWN = WeakKeyDictionary()


def chunk_rows(data: Tensor, width: int) -> int:
    return max(1, (_CHUNK_VALUES if data.is_cpu else _DEVICE_CHUNK_VALUES) // width)


def _measure(data: Tensor, spec: str, ids: Tensor) -> Tensor:
    rows = backend_for(data).lookup(data, spec, ids, None, torch.float32)
    return torch.linalg.vector_norm(rows, dim=1).clamp_(min=LEAST_LENGTH)


def _key(data: Tensor, spec: str) -> object:
    return data.storage_offset(), data.shape, spec


def _remembered(data: Tensor, spec: str) -> Tensor | None:
    writes, lengths = _KNOWN.get(data.untyped_storage(), {}).get(_key(data, spec), (-1, None))
    return lengths if writes == writes_to(data) else None


def _remember(data: Tensor, spec: str, lengths: Tensor) -> None:
    _KNOWN.setdefault(data.untyped_storage(), {})[_key(data, spec)] = writes_to(data), lengths


def row_lengths(data: Tensor, spec: str) -> Tensor:
    if (lengths := _remembered(data, spec)) is None:
        fmt = format_from_spec(spec)
        rows, step = fmt.rows_of(data), chunk_rows(data, fmt.width)
        lengths = data.new_empty(rows, dtype=torch.float32)
        for start in range(0, rows, step):
            ids = torch.arange(start, min(start + step, rows), device=data.device)
            lengths[start : start + step] = _measure(data, spec, ids)
        _remember(data, spec, lengths)
    return lengths


@contextmanager
def rewriting_rows(data: Tensor, spec: str, ids: Tensor) -> Iterator[None]:
    """Keeps the remembered lengths true while the block writes these rows."""
    lengths = _remembered(data, spec)
    yield
    _KNOWN.pop(data.untyped_storage(), None)
    if lengths is not None:
        lengths[ids] = _measure(data, spec, ids)
        _remember(data, spec, lengths)
