"""What `quantize_model` did, and what it left alone."""

import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from embpack.formats import AnyFormat
from embpack.sizes import format_bytes


def model_bytes(model: nn.Module) -> int:
    """The size of a model's parameters and buffers, with what is tied counted once."""
    tensors = chain(model.parameters(), model.buffers())
    places = {(t.device, t.data_ptr() or id(t)): t for t in tensors if not t.is_sparse}
    return sum(tensor.nbytes for tensor in places.values())


def _label(names: tuple[str, ...]) -> str:
    return " = ".join(name or "(the module itself)" for name in names)


@dataclass(frozen=True, kw_only=True)
class QuantizedEntry:
    """One table. `names` are the modules that share it."""

    names: tuple[str, ...]
    shape: tuple[int, int]
    format: AnyFormat
    bytes_before: int
    bytes_after: int
    notes: tuple[str, ...] = ()

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes_after / (self.shape[0] * self.shape[1])

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        lines = [
            _label(self.names),
            f"{self.shape[0]:,} x {self.shape[1]:,}: {sizes}, "
            f"{self.bits_per_weight:.2f} bits a weight ({self.format})",
        ]
        return "\n  ".join([*lines, *self.notes])


@dataclass(frozen=True)
class SkippedEntry:
    """A table that stays as it was."""

    names: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{_label(self.names)}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Report:
    """Prints as text. `bytes_before` and `bytes_after` are those of the whole model."""

    tables: tuple[QuantizedEntry, ...]
    skipped: tuple[SkippedEntry, ...]
    bytes_before: int
    bytes_after: int

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for JSON."""
        tables = [
            vars(entry)
            | {"format": json.loads(entry.format.spec), "bits_per_weight": entry.bits_per_weight}
            for entry in self.tables
        ]
        fields = vars(self) | {"tables": tables, "skipped": [vars(e) for e in self.skipped]}
        return json.loads(json.dumps(fields))

    def __str__(self) -> str:
        lines = [*map(str, self.tables), *(f"Skipped {entry}" for entry in self.skipped)]
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        return "\n".join([*lines, f"Model: {sizes}"])

    __repr__ = __str__
