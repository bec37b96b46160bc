"""Tensors that are worked out from a table's bytes, and kept for as long as those stay the same."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from embpack.torch_internals import writes_to


class Derived:
    """Kept by storage, since a module makes a new table over the same bytes."""

    def __init__(self, make: Callable[[Tensor, str], Tensor]) -> None:
        self._make = make
        self._known: WeakKeyDictionary[torch.UntypedStorage, dict[object, tuple[int, Tensor]]]
        self._known = WeakKeyDictionary()

    def __call__(self, data: Tensor, spec: str) -> Tensor:
        if (value := self.known(data, spec)) is None:
            self.keep(data, spec, value := self._make(data, spec))
        return value

    def known(self, data: Tensor, spec: str) -> Tensor | None:
        own = self._known.get(data.untyped_storage(), {})
        writes, value = own.get((data.storage_offset(), data.shape, spec), (-1, None))
        return value if writes == writes_to(data) else None

    def keep(self, data: Tensor, spec: str, value: Tensor) -> None:
        own = self._known.setdefault(data.untyped_storage(), {})
        own[data.storage_offset(), data.shape, spec] = writes_to(data), value

    def forget(self, data: Tensor) -> None:
        self._known.pop(data.untyped_storage(), None)
