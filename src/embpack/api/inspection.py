"""The facts behind `embpack inspect`: the tables of a model or a file, their ties and sizes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embpack import storage
from embpack.formats import AdaptiveFormat, dtype_name
from embpack.formats.targets import targets_taking
from embpack.integrations import llama2c
from embpack.integrations.opening import load_model, open_model, source_of
from embpack.integrations.transformers import hub
from embpack.model import finding, model_bytes
from embpack.nn.swap import packed_tables
from embpack.ptq import recipe_of
from embpack.storage.manifest import METADATA_KEY, read_stored
from embpack.tables import Table


@dataclass(frozen=True, kw_only=True)
class Tier:
    bits: int
    rows: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Listed:
    """One table, float or quantized. `names` are the modules that share it."""

    names: tuple[str, ...]
    rows: int
    width: int
    bytes: int
    bits_per_weight: float
    description: str
    format: dict[str, Any] | None = None  # None for a float table
    tiers: tuple[Tier, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Inspection:
    contents: str
    bytes: int
    tables: tuple[Listed, ...]
    source: str | None = None
    recipe: str | None = None
    targets: tuple[str, ...] = ()


def _quantized(names: tuple[str, ...], table: Table) -> Listed:
    fmt, tiers = table.format, []
    if isinstance(fmt, AdaptiveFormat):
        for bits, rows in fmt.tiers.items():
            row_bytes = fmt.tier_format(bits).row_bytes if bits else 0
            tiers.append(Tier(bits=bits, rows=rows, bytes=rows * row_bytes))
    return Listed(
        names=names,
        rows=table.rows,
        width=table.width,
        bytes=table.nbytes,
        bits_per_weight=table.bits_per_weight,
        description=str(fmt),
        format=json.loads(fmt.spec),
        tiers=tuple(tiers),
    )


def _float(names: tuple[str, ...], shape: Any, dtype: torch.dtype, remark: str | None) -> Listed:
    rows, width = shape
    return Listed(
        names=names,
        rows=rows,
        width=width,
        bytes=rows * width * dtype.itemsize,
        bits_per_weight=8.0 * dtype.itemsize,
        description=dtype_name(dtype) + (f" ({remark})" if remark else ""),
    )


def _targets(tables: dict[tuple[str, ...], Table]) -> tuple[str, ...]:
    return tuple(targets_taking([(t.format, t.data) for t in tables.values()]) if tables else ())


def inspect_model(model: nn.Module) -> Inspection:
    tables, choices = packed_tables(model), finding.default_choices(model)
    listed = [_quantized(names, table) for names, table in tables.items()]
    for group in finding.find_groups(model):
        remark = finding.why_not_by_default(group, choices)
        if not group.is_quantized and (group.is_looked_up or remark is None):
            listed.append(_float(group.names, group.weight.shape, group.weight.dtype, remark))
    return Inspection(
        contents=type(model).__name__,
        bytes=model_bytes(model),
        tables=tuple(listed),
        source=source_of(model) if tables else None,
        recipe=recipe_of(model),
        targets=_targets(tables),
    )


def _inspect_file(path: Path) -> Inspection:
    header = storage.read_header(path)
    size = sum(entry.stop - entry.start for entry in header.entries.values())
    if METADATA_KEY not in header.metadata:
        matrices = tuple(
            _float((name,), entry.shape, entry.dtype, None)
            for name, entry in header.entries.items()
            if len(entry.shape) == 2 and entry.dtype.is_floating_point
        )
        return Inspection(contents="float tensors", bytes=size, tables=matrices)
    stored = read_stored([path])
    return Inspection(
        contents="a module's state" if stored.manifest.contents == "model" else "tables",
        bytes=size,
        tables=tuple(_quantized(names, table) for names, table in stored.tables.items()),
        targets=_targets(stored.tables),
    )


def inspect(name: str) -> Inspection:
    """A file, a folder or a hub name. Stored tables get the same checks as when they are loaded."""
    path = Path(name)
    if llama2c.is_checkpoint(name):
        return inspect_model(open_model(name).model)
    if path.is_file() or (path.suffix == ".safetensors" and not path.is_dir()):
        return _inspect_file(path)
    if not path.is_dir():
        return inspect_model(hub.float_skeleton(name) or load_model(name))
    if not any((path / file).exists() for file in ("config.json", "modules.json")):
        for file in (storage.TABLES_FILE, storage.MODEL_FILE):
            if (path / file).exists():
                return _inspect_file(path / file)
    return inspect_model(load_model(name))
