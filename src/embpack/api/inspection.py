"""The facts behind `embpack inspect`: the tables of a model or a file, their ties and sizes."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embpack import storage
from embpack.formats import AdaptiveFormat, dtype_name
from embpack.nn.swap import packed_tables
from embpack.pipeline import weights
from embpack.pipeline.report import Part, model_bytes, parts_of
from embpack.ptq import recipe_of
from embpack.sources.opening import EXPORT_RECORD, Export, StoredModel, open_named, source_of
from embpack.sources.tensors import float_matrices, open_source
from embpack.storage.header import is_safetensors
from embpack.storage.manifest import METADATA_KEY, read_stored
from embpack.tables import Table
from embpack.targets import target_of, targets_for, targets_taking
from embpack.targets.files import ExportRecord, companion_folder, read_record
from embpack.tasks import task_of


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
    format: dict[str, Any] | None = None  # None for a float table, and in an export
    tiers: tuple[Tier, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Inspection:
    contents: str
    bytes: int
    tables: tuple[Listed, ...]
    is_export: bool = False
    source: str | None = None
    license: str | None = None  # of an export, as is the command that made it
    command: str | None = None
    recipe: str | None = None
    targets: tuple[str, ...] = ()
    parts: tuple[Part, ...] = field(init=False)  # the tables, summed over the layers

    def __post_init__(self) -> None:
        sizes = ((table.names[0], table.rows * table.width, table.bytes) for table in self.tables)
        object.__setattr__(self, "parts", tuple(parts_of(sizes)))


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
    return tuple(targets_taking([t.format for t in tables.values()]) if tables else ())


def inspect_model(model: nn.Module) -> Inspection:
    tables, token_tables = packed_tables(model), task_of(model).token_tables()
    listed = [_quantized(names, table) for names, table in tables.items()]
    for shared in weights.find_weights(model):
        remark = weights.why_not_by_default(shared, token_tables)
        if not shared.is_quantized and (shared.is_looked_up or remark is None):
            listed.append(_float(shared.names, shared.weight.shape, shared.weight.dtype, remark))
    return Inspection(
        contents=type(model).__name__,
        bytes=model_bytes(model),
        tables=tuple(listed),
        source=source_of(model) if tables else None,
        recipe=recipe_of(model),
        targets=tuple(targets_for(model)),
    )


def _inspect_file(path: Path) -> Inspection:
    listing = open_source(path).listing
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in listing.values())
    if not is_safetensors(path) or METADATA_KEY not in storage.read_header(path).metadata:
        matrices = tuple(_float((name,), *listing[name], None) for name in float_matrices(listing))
        return Inspection(contents="float tensors", bytes=size, tables=matrices)
    stored = read_stored([path])
    return Inspection(
        contents="a module's state" if stored.manifest.contents == "model" else "tables",
        bytes=size,
        tables=tuple(_quantized(names, table) for names, table in stored.tables.items()),
        targets=_targets(stored.tables),
    )


def _inspect_export(export: Export) -> Inspection:
    path, target = export.path, target_of(export.path)
    has_record = (companion_folder(path) / EXPORT_RECORD).is_file()
    record = read_record(path) if has_record else ExportRecord(target=target.name)
    files = filter(Path.is_file, (path, *path.rglob("*")))
    tables = (
        Listed(
            names=tuple(names),
            rows=rows,
            width=width,
            bytes=nbytes,
            bits_per_weight=8 * nbytes / max(rows * width, 1),
            description=description,
        )
        for names, rows, width, nbytes, description in target.matrices(path)
    )
    return Inspection(
        contents=f"an export for {target.name}" + f" ({record.task})" * bool(record.task),
        is_export=True,
        bytes=record.size or sum(file.stat().st_size for file in files),
        tables=tuple(tables),
        source=(record.origin or record.credits).get("name"),
        license=record.credits.get("license_name") or record.credits.get("license"),
        command=record.command,
    )


def inspect(name: str) -> Inspection:
    """A file, a folder or a hub name. Stored tables get the same checks as when they are loaded."""
    opened = open_named(name)
    if isinstance(opened, StoredModel):
        return inspect_model(opened.outline())
    if isinstance(opened, Export):
        return _inspect_export(opened)
    return _inspect_file(opened.path)
