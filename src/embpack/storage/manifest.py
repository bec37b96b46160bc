"""The metadata that says which of a file's tensors are tables, and what their bytes mean."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.formats import AnyFormat, dtype_name, format_from_spec
from embpack.kernels.arguments import FLOAT_DTYPES
from embpack.nn.base import CODES_KEY, table_from_codes
from embpack.storage.header import Header, map_tensors, read_header
from embpack.tables import Table
from embpack.texts import FilePath

# Of folders' listings and configs, and of a file unless one of its tables needs a newer one.
FORMAT_VERSION = 1
NEWEST_VERSION = 3
METADATA_KEY = "embpack"
SINGLE_TABLE = "table"

Contents = Literal["table", "tables", "model"]

_RESULT_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def weight_key(module_name: str) -> str:
    return f"{module_name}.{CODES_KEY}" if module_name else CODES_KEY


def check_version(version: object, path: FilePath) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: the format version is {version!r}, not a whole number from 1")
    if version > NEWEST_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than this embpack reads "
            f"({NEWEST_VERSION}): upgrade embpack"
        )


@dataclass(frozen=True)
class TableRecord:
    names: tuple[str, ...]  # of the table, or of the modules that share it; the first is stored
    format: AnyFormat
    dtype: torch.dtype  # of its results


@dataclass(frozen=True, kw_only=True)
class Manifest:
    contents: Contents
    tables: tuple[TableRecord, ...]
    ptq: dict[str, Any] | None = None
    least_version: int = field(default=FORMAT_VERSION, compare=False)  # that the modules need

    def key_of(self, record: TableRecord) -> str:
        return weight_key(record.names[0]) if self.contents == "model" else record.names[0]

    def to_metadata(self) -> dict[str, str]:
        tables = [
            {"names": r.names, "format": json.loads(r.format.spec), "dtype": dtype_name(r.dtype)}
            for r in self.tables
        ]
        version = max([self.least_version, *(record.format.version for record in self.tables)])
        fields = {"version": version, "contents": self.contents, "tables": tables}
        optional = {} if self.ptq is None else {"ptq": self.ptq}
        return {METADATA_KEY: json.dumps({**fields, **optional}, separators=(",", ":"))}


def table_file_metadata(
    tables: Mapping[str, tuple[AnyFormat, torch.dtype]], *, single: bool = False
) -> dict[str, str]:
    """The `__metadata__` of a file whose tensor `name` holds a table of that format and type.

    A `single` table loads as itself and not as a dict.
    """
    records = tuple(TableRecord((name,), *table) for name, table in tables.items())
    return Manifest(contents="table" if single else "tables", tables=records).to_metadata()


def _record(fields: dict[str, Any]) -> TableRecord:
    names = fields["names"]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError("a table's names must be a list of strings")
    fmt = format_from_spec(json.dumps(fields["format"], separators=(",", ":")))
    return TableRecord(tuple(names), fmt, _RESULT_DTYPES[fields["dtype"]])


def _manifest(fields: dict[str, Any]) -> Manifest:
    contents, records = fields["contents"], tuple(map(_record, fields["tables"]))
    names = [name for record in records for name in record.names]
    if contents not in get_args(Contents):
        raise InputError(f"the contents are {contents!r}")
    if len(set(names)) < len(names):
        raise InputError("two tables have the same name")
    if contents == "table" and len(names) != 1:
        raise InputError(f"a file of one table lists {len(names)}")
    return Manifest(contents=contents, tables=records, ptq=fields.get("ptq"))


def read_manifest(header: Header) -> Manifest:
    if METADATA_KEY not in header.metadata:
        raise InputError(f"{header.path} was not saved by embpack: it has no embpack metadata")
    damaged = f"{header.path}: the embpack metadata is damaged"
    try:
        fields = json.loads(header.metadata[METADATA_KEY])
        version = fields["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{damaged}: {error!r}") from None
    check_version(version, header.path)
    try:
        return _manifest(fields)
    except ValueError as error:
        raise InputError(f"{damaged}: {error}") from None
    except (TypeError, KeyError) as error:
        raise InputError(f"{damaged}: {error!r}") from None


@dataclass(frozen=True)
class Stored:
    """The checked contents of a file, or of a model's shards, all mapped."""

    manifest: Manifest
    tables: dict[tuple[str, ...], Table]
    tensors: dict[str, Tensor]  # all that are not tables


def read_stored(paths: Sequence[FilePath]) -> Stored:
    """Raises ValueError, naming the file, unless metadata and bytes agree."""
    headers = [read_header(path) for path in paths]
    manifest = read_manifest(headers[0])
    tensors = {key: value for header in headers for key, value in map_tensors(header).items()}
    tables = {}
    for record in manifest.tables:
        key = manifest.key_of(record)
        path = next((header.path for header in headers if key in header.entries), None)
        if path is None:
            raise InputError(f"{paths[0]}: the metadata lists a table {key!r} that is not stored")
        try:
            tables[record.names] = table_from_codes(tensors.pop(key), record.format, record.dtype)
        except ValueError as error:
            raise InputError(
                f"{path}: the bytes of {key!r} disagree with the metadata: {error}"
            ) from None
    if tensors and manifest.contents != "model":
        raise InputError(f"{paths[0]}: the metadata has no format for {next(iter(tensors))!r}")
    return Stored(manifest, tables, tensors)
