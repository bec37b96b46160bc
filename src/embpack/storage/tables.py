"""Files that hold a table, or a dict of tables."""

from collections.abc import Mapping
from pathlib import Path

from embpack.errors import InputError, InputTypeError
from embpack.storage.header import write_tensors
from embpack.storage.manifest import SINGLE_TABLE, Manifest, TableRecord, read_stored
from embpack.tables import Table
from embpack.texts import FilePath

TABLES_FILE = "tables.safetensors"


def file_at(path: FilePath, name: str) -> Path:
    """`path`, or the file `name` in it if it is a folder."""
    return Path(path, name) if Path(path).is_dir() else Path(path)


def save_tables(path: FilePath, tables: Table | Mapping[str, Table]) -> None:
    """A table that a dict holds under several names is stored once."""
    named = {SINGLE_TABLE: tables} if isinstance(tables, Table) else tables
    names: dict[Table, list[str]] = {}
    for name, table in named.items():
        if not isinstance(name, str) or not isinstance(table, Table):
            raise InputTypeError(
                f"a dict to save maps names to tables, but {name!r} holds {type(table).__name__}"
            )
        if name == "__metadata__":
            raise InputError("safetensors reserves the name __metadata__")
        names.setdefault(table, []).append(name)
    manifest = Manifest(
        contents="table" if isinstance(tables, Table) else "tables",
        tables=tuple(TableRecord(tuple(n), t.format, t.dtype) for t, n in names.items()),
    )
    tensors = {shared[0]: table.data for table, shared in names.items()}
    write_tensors(file_at(path, TABLES_FILE), tensors, manifest.to_metadata())


def load_tables(path: FilePath) -> Table | dict[str, Table]:
    """What `save_tables` was given, served from the file's pages."""
    stored = read_stored([file_at(path, TABLES_FILE)])
    if stored.manifest.contents == "model":
        raise InputError(
            f"{path} holds a module's weights but not its code: build the module, on the meta "
            "device if you like, and pass it as embpack.load(path, into=module)"
        )
    tables = {name: table for names, table in stored.tables.items() for name in names}
    return next(iter(tables.values())) if stored.manifest.contents == "table" else tables
