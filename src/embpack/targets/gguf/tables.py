"""A model's weights under GGUF's names, with no value rounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from embpack.extras import require
from embpack.nn import QuantizedModule, float_matrix, module_kind
from embpack.tables import PackedTable, Table
from embpack.targets.gguf.blocks import Encoded, encode_floats, encode_table, type_of

TABLE, HEAD, TOKEN_TYPES = "token_embd.weight", "output.weight", "token_types.weight"
# Parts that llama.cpp does not run, whatever the file.
_LEFT_OUT = {"pooler", "vision_tower", "multi_modal_projector"}
_SAMPLED_ROWS = 128


@dataclass(frozen=True, eq=False)
class Weight:
    """A file holds `value[order] * factor + shift`."""

    name: str  # the model's own
    module: nn.Module
    value: Table | Tensor
    order: Tensor | None = None
    factor: float = 1.0
    shift: float = 0.0

    @property
    def is_packed(self) -> bool:
        return isinstance(self.value, Table)

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.value.shape[0]) if self.order is None else self.order

    @property
    def shape(self) -> list[int]:
        return [len(self.rows), *self.value.shape[1:]]

    def values(self, places: Tensor | slice = slice(None)) -> Tensor:
        """Rows of the file's tensor, as float32."""
        value, rows = self.value, self.rows[places]
        floats = (
            value.lookup(rows, dtype=torch.float32) if isinstance(value, Table) else value[rows]
        )
        return floats.float() * self.factor + self.shift

    def outline(self, name: str) -> Encoded:
        """The type and shape of `encoded`, with no bytes."""
        if isinstance(self.value, Table) and name != TOKEN_TYPES:
            kind = type_of(self.name.removesuffix(".weight"), self.value)
            shape: Any = len(self.rows), self.value.data.shape[1]
        else:
            data, kind = self.encoded(name)
            shape = data.shape
        return Encoded(torch.empty(shape, dtype=torch.uint8, device="meta"), kind)

    def encoded(self, name: str) -> Encoded:
        table = self.value
        if not isinstance(table, Table) or name == TOKEN_TYPES:  # which is added as it is stored
            return encode_floats(self.values(), full=name == TOKEN_TYPES)
        if self.factor != 1 and isinstance(table, PackedTable):
            parts = table.parts()
            offsets = None if parts.offsets is None else parts.offsets.float() * self.factor
            parts = parts._replace(scales=parts.scales.float() * self.factor, offsets=offsets)
            table = PackedTable.from_parts(parts, table.format)
        data, kind = encode_table(self.name.removesuffix(".weight"), table)
        return Encoded(data if self.order is None else data[self.order], kind)


def own_weights(model: nn.Module) -> Iterator[Weight]:
    """Matrices are `[outputs, inputs]`. A tied one comes once for each of its modules."""
    for path, module in model.named_modules(remove_duplicate=False):
        if _LEFT_OUT.intersection(path.split(".")):
            continue
        values: dict[str, Any] = {k: v.detach() for k, v in module.named_parameters(recurse=False)}
        if isinstance(module, QuantizedModule):
            values = {"weight": module.table} | values
        elif module_kind(module):
            values["weight"] = float_matrix(module)
        for key, value in values.items():
            yield Weight(f"{path}.{key}".lstrip("."), module, value)


def by_gguf_name(
    model: nn.Module, architecture: str, blocks: int
) -> list[tuple[str | None, Weight]]:
    """Each weight with the name that llama.cpp's converter gives it, if there is one."""
    gguf = require("gguf", "gguf")
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], blocks) if architecture in known else None

    def name_of(own: str) -> str | None:
        own = own.replace("language_model.", "")
        spellings = (own, f"model.{own}", own.partition(".")[2]) if names else ()
        found = (names.get_name(each, (".weight", ".bias")) for each in spellings if names)
        return next(filter(None, found), None)

    return [(name_of(weight.name), weight) for weight in own_weights(model)]


def are_tied(first: Weight, second: Weight) -> bool:
    one, other = (w.value.data if isinstance(w.value, Table) else w.value for w in (first, second))
    return one.data_ptr() == other.data_ptr()


def paired_halves(rows: int, head_width: int) -> Tensor:
    """transformers rotates row j of a head with row j + width / 2, llama.cpp with the next one."""
    return torch.arange(rows).view(-1, 2, head_width // 2).transpose(1, 2).flatten()


def stored_sample(tensor: Any) -> tuple[Tensor | slice, Tensor]:
    """Where some of the rows of a `gguf.ReaderTensor` are, and their values. A vector is whole."""
    gguf, rows = require("gguf", "gguf"), len(tensor.data)
    places: Any = slice(None)
    if len(tensor.shape) > 1 and rows > _SAMPLED_ROWS:
        places = torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:_SAMPLED_ROWS]
    data = tensor.data[places.numpy() if isinstance(places, Tensor) else places]
    return places, torch.tensor(gguf.dequantize(data, tensor.tensor_type))
