"""Tensors that are worked out from a table's bytes, and kept for as long as those stay the same."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from embpack.torch_internals import writes_to

# By storage, since a module makes a new table over the same bytes.
_KNOWN: WeakKeyDictionary[torch.UntypedStorage, dict[object, tuple[int, Tensor]]]
_KNOWN = WeakKeyDictionary()


def forget_derived(data: Tensor) -> None:
    """Drop all that was made from these bytes, for a write that torch may not count."""
    _KNOWN.pop(data.untyped_storage(), None)


class Derived:
    """A function of a table's bytes and format, whose results are kept."""

    def __init__(self, make: Callable[[Tensor, str], Tensor]) -> None:
        self._make = make

    def __call__(self, data: Tensor, spec: str) -> Tensor:
        if (value := self.known(data, spec)) is None:
            self.keep(data, spec, value := self._make(data, spec))
        return value

    def known(self, data: Tensor, spec: str) -> Tensor | None:
        own = _KNOWN.get(data.untyped_storage(), {})
        writes, value = own.get((self, data.storage_offset(), data.shape, spec), (-1, None))
        return value if writes == writes_to(data) else None

    def keep(self, data: Tensor, spec: str, value: Tensor) -> None:
        own = _KNOWN.setdefault(data.untyped_storage(), {})
        own[self, data.storage_offset(), data.shape, spec] = writes_to(data), value
