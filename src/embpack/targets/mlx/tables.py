"""A model's tensors under mlx-lm's names, with its tables still packed.

Each of mlx-lm's families renames, splits and stacks a checkpoint's tensors in its own `sanitize`.
To learn where a table's rows end up, that is run on a matrix that holds each row's number.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from embpack.errors import InputError, refusing
from embpack.extras import require
from embpack.formats.packing import from_bytes, pack_bits, unpack_bits
from embpack.formats.targets import Candidate, Rule, TargetFormats
from embpack.integrations.transformers.internals import as_checkpoint
from embpack.nn import QuantizedModule
from embpack.nn.conversion import is_transposed_linear
from embpack.nn.swap import packed_tables
from embpack.tables import PackedTable
from embpack.targets.base import require_supported
from embpack.targets.files import Matrix

FORMATS = TargetFormats(
    name="mlx",
    summary="2 to 6 or 8 bits on the offset grid in whole groups of 32, 64 or 128, with "
    "bfloat16 scales",
    rules=(
        Rule(
            bits=(2, 3, 4, 5, 6, 8),
            grids=("offset",),
            scale_dtypes=(torch.bfloat16,),  # MLX computes in the scales' type
            per_row=False,
            group_sizes=(32, 64, 128),
        ),
    ),
    candidates=tuple(
        Candidate(bits, size, "offset") for bits in (4, 2, 3, 5, 6, 8) for size in (64, 32, 128)
    ),
    usual_bits=5.0,
    group_sizes=(64, 32),
    bfloat16_offsets=True,
    stacks_experts=True,
    halves=(torch.bfloat16,),
)

Arrays = dict[str, Any]  # of mlx.core


class _Packed(NamedTuple):
    """What MLX's quantized modules hold."""

    weight: Any
    scales: Any
    biases: Any
    group_size: int
    bits: int


class RowNumbers:
    """Numbers the rows of all of a model's tables, one table after another."""

    def __init__(self, network: Any) -> None:
        self._tables: list[PackedTable] = []
        self._first: dict[str, int] = {}  # by a module's name
        self._starts = [0]
        for names, table in packed_tables(network).items():
            require_supported(names[0], table, FORMATS)
            self._first |= dict.fromkeys(names, self._starts[-1])
            self._tables.append(cast(PackedTable, table))
            self._starts.append(self._starts[-1] + table.rows)

    def numbers(self, name: str, count: int) -> Tensor:
        """A stand-in for a module's table. Its two equal columns show if it gets transposed."""
        first = self._first[name]
        return torch.arange(first, first + count, dtype=torch.int32).repeat(2, 1).T

    def _owners(self, numbers: Tensor) -> Tensor:
        return torch.bucketize(numbers.contiguous(), torch.tensor(self._starts), right=True) - 1

    def width(self, numbers: Tensor) -> int:
        return self._tables[int(self._owners(numbers.flatten()[:1]))].width

    def packed(self, numbers: Tensor) -> _Packed:
        """Rows of several formats all get the widest codes and the smallest groups among them."""
        mx, flat = require("mlx.core", "mlx"), numbers.flatten()
        owners, counts = self._owners(flat).unique_consecutive(return_counts=True)
        tables = [self._tables[owner] for owner in owners.tolist()]
        bits = max(table.format.bits for table in tables)
        size = min(table.format.group_width for table in tables)
        pieces = []
        for owner, table, rows in zip(owners, tables, flat.split(counts.tolist()), strict=True):
            fmt, data = table.format, table.data[rows - self._starts[owner]]
            codes = data[:, : fmt.code_bytes]
            floats = from_bytes(data[:, fmt.code_bytes :], torch.int16)
            if fmt.bits != bits:
                codes = pack_bits(unpack_bits(codes, fmt.bits, fmt.width), bits)
            pieces.append(
                [codes, *floats.repeat_interleave(fmt.group_width // size, 1).chunk(2, 1)]
            )
        whole = (torch.cat(each).view(*numbers.shape, -1) for each in zip(*pieces, strict=True))
        types = mx.uint32, mx.bfloat16, mx.bfloat16
        weight, scales, biases = (
            mx.array(x.numpy()).view(t) for x, t in zip(whole, types, strict=True)
        )
        return _Packed(weight, scales, biases, size, bits)


def unread_weights(network: Any) -> dict[str, Tensor]:
    """Zeros that mlx-lm's Gemma 3n loads for layers that take another's keys and values."""
    config, zeros = network.config.get_text_config(), dict[str, Tensor]()
    for name, module in network.named_modules() if config.model_type == "gemma3n_text" else ():
        if getattr(module, "is_kv_shared_layer", False) and not hasattr(module, "k_proj"):
            matrix = config.num_key_value_heads * config.head_dim, config.hidden_size
            shapes = {"k_proj": matrix, "v_proj": matrix, "k_norm": (config.head_dim,)}
            zeros |= {f"{name}.{k}.weight": torch.zeros(()).expand(v) for k, v in shapes.items()}
    return zeros


def _layouts(network: Any, rows: RowNumbers) -> Iterator[dict[str, Tensor]]:
    """The ways that a family's checkpoints are published. What is packed is int32 row numbers."""
    listings = network.named_buffers, network.named_parameters
    own = {name: x.detach() for each in listings for name, x in each(remove_duplicate=False)}
    with torch.device("meta"):
        skeleton = type(network)(copy.deepcopy(network.config))
    turned = {name for name, module in skeleton.named_modules() if is_transposed_linear(module)}
    for name, module in network.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedModule):
            numbers = rows.numbers(name, module.table.rows)
            own[f"{name}.weight"] = numbers.T if name in turned else numbers
    state, seen = {}, set()
    for name, blank in skeleton.state_dict(keep_vars=True).items():
        if id(blank) not in seen:  # a tied head is saved once
            state[name] = own[name] if name in own else _fused_experts(name, blank, own, skeleton)
        seen.add(id(blank))
    state |= unread_weights(network)
    saved = as_checkpoint(skeleton, dict(state))
    if network.config.model_type == "gpt_oss":  # mlx-lm knows only the MXFP4 release's layout
        experts = [name for name, tensor in saved.items() if tensor.dim() == 3]
        saved.update({f"{name}.weight": saved.pop(name).mT for name in experts})
    yield saved
    base = f"{network.base_model_prefix}."
    yield {name.removeprefix(base): tensor for name, tensor in saved.items()}  # GPT-2
    yield state  # Qwen3.5, whose experts stay fused
    yield {name.replace(base, f"{base}language_model.", 1): x for name, x in state.items()}


def _fused_experts(name: str, blank: Tensor, own: dict[str, Tensor], skeleton: Any) -> Tensor:
    experts = [own.get(f"{name}.{index}.weight") for index in range(len(blank))]
    present = [expert for expert in experts if expert is not None]
    if len(present) < len(experts):
        raise InputError(
            f"the model has no {name}; if it has an adapter, merge that before quantizing"
        )
    if len({expert.dtype for expert in present}) > 1:
        raise InputError(f"MLX keeps all of {name} as one tensor: quantize each expert, or none")
    is_transposed = getattr(skeleton.get_submodule(name.rpartition(".")[0]), "is_transposed", True)
    return torch.stack(present).mT if is_transposed else torch.stack(present)


def _as_arrays(tensor: Tensor, rows: RowNumbers) -> tuple[Any, Any]:
    """Its values, and the same with row numbers for packed values. MLX computes neither yet."""
    mx = require("mlx.core", "mlx")
    if tensor.dtype != torch.int32:
        return (array := mx.array(tensor.contiguous().numpy())), array
    axis = -1 if tensor.shape[-1] == 2 and torch.equal(tensor[..., 0], tensor[..., 1]) else -2
    numbers = tensor.select(axis, 0).contiguous()
    weight, scales, biases, size, bits = rows.packed(numbers)
    values = mx.dequantize(weight, scales, biases, size, bits)
    spread = mx.broadcast_to(mx.array(numbers.numpy())[..., None], values.shape)
    return mx.moveaxis(values, -1, axis), mx.moveaxis(spread, -1, axis)


def _sanitized(model: Any, arrays: Arrays) -> Arrays:
    return model.sanitize(dict(arrays)) if hasattr(model, "sanitize") else arrays


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    parameters = require("mlx.utils", "mlx").tree_flatten(model.parameters())
    return {name: tuple(array.shape) for name, array in parameters}


def _placed(
    network: Any, rows: RowNumbers, make_model: Callable[[], Any]
) -> tuple[Any, Arrays, Arrays]:
    """mlx-lm's model, and the values and the row numbers by the names of its parameters."""
    problems: list[list[tuple[str, tuple[int, ...]]]] = []
    for layout in _layouts(network, rows):
        pairs = {name: _as_arrays(tensor, rows) for name, tensor in layout.items()}
        models = make_model(), make_model()  # `sanitize` may change its model
        try:
            values, numbers = (
                _sanitized(model, {name: pair[i] for name, pair in pairs.items()})
                for i, model in enumerate(models)
            )
        except KeyError as error:  # it looks for a name of another layout
            problems.append([(str(error), ())] * len(layout))
            continue
        found = {name: tuple(array.shape) for name, array in values.items()}
        if not (differing := found.items() ^ _shapes(models[0]).items()):
            return models[0], values, numbers
        problems.append(sorted(differing))
    name, shape = min(problems, key=len)[0]
    raise InputError(
        f"mlx-lm's {network.config.model_type} and this {type(network).__name__} differ in the "
        f"tensor {name} {list(shape)}"
    )


def mlx_weights(
    network: Any, make_model: Callable[[], Any]
) -> tuple[Arrays, dict[str, dict[str, int]]]:
    """The arrays to save for one of mlx-lm's models, and each packed module's settings."""
    mx, rows = require("mlx.core", "mlx"), RowNumbers(network)
    model, values, numbers = _placed(network, rows, make_model)
    modules = dict(model.named_modules())
    may_round = getattr(model, "cast_predicate", lambda _: True)
    arrays: dict[str, Any] = {}
    settings = {}
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        can_pack = key == "weight" and hasattr(modules.get(path), "to_quantized")
        if can_pack and (whole := _whole_rows(numbers.pop(name), rows)) is not None:
            packed = rows.packed(whole)._asdict()
            settings[path] = {key: packed.pop(key) for key in ("group_size", "bits")}
            arrays |= {f"{path}.{key}": array for key, array in packed.items()}
        elif can_pack and value.shape[-1] % 32 == 0 and not value.any():  # in the fewest bytes
            settings[path] = {"group_size": 32, "bits": 2}
            zeros = mx.quantize(value.astype(mx.bfloat16), **settings[path])
            arrays |= {f"{path}.{k}": x for k, x in zip(_Packed._fields, zeros, strict=False)}
        else:
            rounds = may_round(name) and mx.issubdtype(value.dtype, mx.floating)
            arrays[name] = value.astype(mx.bfloat16) if rounds else value
    return arrays, settings


def _whole_rows(numbers: Any, rows: RowNumbers) -> Tensor | None:
    """None if it is not made of packed rows, or `sanitize` cut, turned or scaled them."""
    if numbers.dtype != require("mlx.core", "mlx").int32:
        return None
    first, last = (torch.tensor(np.array(numbers[..., end])) for end in (0, -1))
    return first if torch.equal(first, last) and rows.width(first) == numbers.shape[-1] else None


def stored_matrices(folder: Path) -> Iterator[Matrix]:
    """The packed ones of an exported folder. A layer's experts are one."""
    with (
        refusing(f"cannot read {folder}", KeyError, SafetensorError),
        safe_open(folder / "model.safetensors", "np") as file,
    ):
        settings = json.loads((folder / "config.json").read_bytes()).get("quantization", {})
        for name in (name for name, value in settings.items() if isinstance(value, dict)):
            bits, size = settings[name]["bits"], settings[name]["group_size"]
            *rows, groups = file.get_slice(f"{name}.scales").get_shape()
            nbytes = math.prod(rows) * groups * (size * bits // 8 + 4)
            description = f"{bits} bits, groups of {size}"
            yield Matrix([name], math.prod(rows), groups * size, nbytes, description)
