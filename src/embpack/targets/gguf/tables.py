"""A model's weights as a GGUF file's tensors, with no value rounded."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from embpack.errors import InputError, option
from embpack.extras import require
from embpack.formats.packing import as_bytes
from embpack.nn import QuantizedModule, float_matrix, module_kind
from embpack.tables import PackedTable, Table
from embpack.targets.gguf.blocks import Encoded, encode_table, type_of

TABLE, HEAD, TOKEN_TYPES = "token_embd.weight", "output.weight", "token_types.weight"
# llama.cpp wants these in float32, as it does vectors.
FULL_PRECISION = re.compile(
    r"token_types|ffn_gate_inp|conv(1d)?\.weight|\.bias$|ssm_[ad]$|cls\.output"
)
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_TEXT_PART = re.compile(r"^(model\.)?(language|text)_model\.")
_STACKED = re.compile(r"(\.experts(?:\.\w+_proj)?|altup\w*_projections)\.\d+")
_BUFFERS = ("layer_scalar",)  # that are learnt
_SAMPLED_ROWS = 128


def type_block(kind: str) -> tuple[int, int]:
    """How many values a block of this ggml type has, and how many bytes."""
    gguf = require("gguf", "gguf")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def bytes_in(kind: str, shape: list[int]) -> int:
    values, nbytes = type_block(kind)
    return math.prod(shape) // values * nbytes


@dataclass(frozen=True, eq=False)
class Weight:
    """A file holds `part[order] * factor + shift`. Several parts, such as experts, are stacked."""

    name: str  # the model's own
    modules: tuple[nn.Module, ...]
    parts: tuple[Table | Tensor, ...]
    order: Tensor | None = None
    columns: Tensor | None = None  # the order of so many equal runs of columns
    factor: float = 1.0
    shift: float = 0.0

    @property
    def module(self) -> nn.Module:
        return self.modules[0]

    @property
    def is_packed(self) -> bool:
        return any(isinstance(part, Table) for part in self.parts)

    @property
    def is_matrix(self) -> bool:
        return len(self.parts[0].shape) == 2

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.parts[0].shape[0]) if self.order is None else self.order

    @property
    def shape(self) -> list[int]:
        stacked = [len(self.parts)] if len(self.parts) > 1 else []
        return [*stacked, len(self.rows), *self.parts[0].shape[1:]]

    def values(self, places: Tensor | slice = slice(None)) -> Tensor:
        """Rows of the file's tensor, counted through all its parts and ascending, as float32."""
        own, found = self.rows, []
        places = torch.arange(len(self.parts) * len(own))[places]
        counts = torch.bincount(places // len(own), minlength=len(self.parts))
        for part, at in zip(self.parts, places.split(counts.tolist()), strict=True):
            rows = own[at % len(own)]
            if len(rows) and isinstance(part, Table):
                found.append(part.lookup(rows, dtype=torch.float32))
            elif isinstance(part, Tensor):
                found.append(part[rows].float())
        return self._with_columns(torch.cat(found).mul_(self.factor).add_(self.shift))

    def kind(self, name: str) -> str:
        """ggml's type. A float matrix takes 16 bits where they hold it exactly."""
        if self.is_packed and name != TOKEN_TYPES:  # which is added as it is stored
            return self._packed_kind()
        parts: Any = self.parts
        if self.is_matrix and not FULL_PRECISION.search(name):
            for kind in ("BF16", "F16") if parts[0].dtype == torch.bfloat16 else ("F16", "BF16"):
                half = _FLOATS[kind]
                if all(x.dtype == half or x.to(half).to(x.dtype).equal(x) for x in parts):
                    return kind
        return "F32"

    def outline(self, name: str) -> Encoded:
        """The type and shape of `encoded`, with no bytes."""
        kind, (*counts, width) = self.kind(name), self.shape
        data = torch.empty(*counts, bytes_in(kind, [width]), dtype=torch.uint8, device="meta")
        return Encoded(data, kind)

    def encoded(self, kind: str) -> Tensor:
        """Each row's bytes, in the type of its `outline`."""
        if kind in _FLOATS:
            return as_bytes(self.values().to(_FLOATS[kind]))
        tables = (encode_table(self.name, self._scaled(part)).data for part in self.parts)
        rows = [data if self.order is None else data[self.order] for data in tables]
        return self._with_columns(rows[0] if len(rows) == 1 else torch.cat(rows))

    def _packed_kind(self) -> str:
        name = self.name.removesuffix(".weight")
        kind, *others = {type_of(name, x) if isinstance(x, Table) else "float" for x in self.parts}
        run = None if self.columns is None else self.shape[-1] // len(self.columns)
        if others:
            problem = "stacks these in one type"
        elif run and run % type_block(kind)[0]:
            problem = f"moves its columns in runs of {run}, which {kind} does not allow"
        else:
            return kind
        raise InputError(
            f"{name}: llama.cpp {problem}. Quantize the float model again with {option('size')} "
            f"and {option('target', 'gguf')}"
        )

    def _scaled(self, table: Any) -> Table:
        if self.factor == 1:
            return table
        parts = table.parts()
        offsets = None if parts.offsets is None else parts.offsets.float() * self.factor
        parts = parts._replace(scales=parts.scales.float() * self.factor, offsets=offsets)
        return PackedTable.from_parts(parts, table.format)

    def _with_columns(self, rows: Tensor) -> Tensor:
        if self.columns is None:
            return rows
        return rows.unflatten(1, (len(self.columns), -1))[:, self.columns].flatten(1)


def _modules_weights(path: str, module: nn.Module) -> Iterator[Weight]:
    values: dict[str, Any] = {k: v.detach() for k, v in module.named_parameters(recurse=False)}
    values |= {k: v for k, v in module.named_buffers(recurse=False) if k in _BUFFERS}
    if isinstance(module, QuantizedModule):
        values = {"weight": module.table} | values
    elif module_kind(module):
        values["weight"] = float_matrix(module)
    for key, value in values.items():
        parts = (value,)
        if path.endswith("experts") and len(value.shape) == 3:  # still fused
            parts = (value.mT if getattr(module, "is_transposed", True) else value).unbind()
        yield Weight(f"{path}.{key}".lstrip("."), (module,), parts)


def own_weights(model: nn.Module) -> list[Weight]:
    """Without media encoders. Matrices are `[outputs, inputs]`, and a tied one comes twice."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(map(_TEXT_PART.match, modules)):
        named = ((path, _TEXT_PART.sub("model.", path)) for path in modules)
        modules = {new: modules[old] for old, new in named if new != old or old == "lm_head"}
    stacks: dict[str, list[Weight]] = {}
    for path, module in modules.items():
        for weight in _modules_weights(path, module):
            stacks.setdefault(_STACKED.sub(r"\1", weight.name), []).append(weight)
    return [
        Weight(name, tuple(w.module for w in stack), tuple(x for w in stack for x in w.parts))
        for name, stack in stacks.items()
    ]


def are_tied(first: Weight, second: Weight) -> bool:
    one, other = (weight.parts[0].data for weight in (first, second))
    return one.data_ptr() == other.data_ptr()


def stored_sample(tensor: Any) -> tuple[Tensor | slice, Tensor]:
    """Where some of the rows of a `gguf.ReaderTensor` are, and their values. A vector is whole."""
    gguf, data = require("gguf", "gguf"), tensor.data
    data = data.reshape(-1, data.shape[-1]) if data.ndim > 2 else data
    places: Any = slice(None)
    if data.ndim > 1 and len(data) > _SAMPLED_ROWS:
        drawn = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
        places = drawn[:_SAMPLED_ROWS].sort().values
        data = data[places.numpy()]
    return places, torch.tensor(gguf.dequantize(data, tensor.tensor_type))
