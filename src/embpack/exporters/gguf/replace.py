"""Copies a GGUF file with other tables. Every other byte of metadata and weights is kept."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import nn

from embpack.errors import InputError, MissingFileError, option
from embpack.exporters.gguf.blocks import HEAD, TABLE, encode_table
from embpack.extras import require
from embpack.nn import QuantizedEmbedding, QuantizedModule
from embpack.tables import Table


def _token_tables(model: Any) -> dict[str, Table]:
    """The model's quantized token table and head, by their names in a GGUF file."""
    if hasattr(model, "get_input_embeddings"):
        head = getattr(model, "get_output_embeddings", lambda: None)()
        modules = {TABLE: model.get_input_embeddings(), HEAD: head}
    else:
        found = [module for module in model.modules() if isinstance(module, QuantizedEmbedding)]
        if len(found) > 1:
            raise InputError(f"the model has {len(found)} tables; export the token table's module")
        modules = dict(zip([TABLE], found, strict=False))
    tables = {name: m.table for name, m in modules.items() if isinstance(m, QuantizedModule)}
    if not tables:
        raise InputError(
            f"the model's token table is not quantized; quantize it with {option('target', 'gguf')}"
        )
    return tables


def _read(source: Path) -> Any:
    gguf = require("gguf", "gguf")
    if not source.is_file():
        raise MissingFileError(f"no such file: {source}")
    try:
        reader = gguf.GGUFReader(source)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{source} is not a whole GGUF file: {error}") from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise InputError(f"{source} is big-endian; only little-endian GGUF files are supported")
    return reader


def _matching(tables: dict[str, Table], reader: Any, source: Path) -> dict[str, Table]:
    """The tables to replace. A tied head is left out where the file stores none."""
    shapes = {tensor.name: tensor.shape.tolist()[::-1] for tensor in reader.tensors}
    tied = len(tables) == 2 and tables[HEAD].data.data_ptr() == tables[TABLE].data.data_ptr()
    if tied and HEAD not in shapes:
        tables = {TABLE: tables[TABLE]}
    for name, table in tables.items():
        if name not in shapes:
            raise InputError(f"{source} has no tensor {name}: is it this model's, and not split?")
        if shapes[name] != list(table.shape):
            raise InputError(
                f"{name} is {shapes[name]} in {source}, but this model's is {list(table.shape)}"
            )
    return tables


def _pad(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(-file.tell() % alignment))


def replace_tables(model: nn.Module, source: Path, path: Path) -> None:
    types = require("gguf", "gguf").GGMLQuantizationType
    tables, reader = _token_tables(model), _read(source)
    contents = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, table in _matching(tables, reader, source).items():
        encoded = encode_table(name, table)
        contents[name] = encoded.data.numpy(), types[encoded.type]
    alignment, offset = int(reader.alignment), 0
    with path.open("wb") as file:
        file.write(reader.data[: reader.tensors[0].field.offset])
        for tensor in reader.tensors:
            data, kind = contents[tensor.name]
            # A tensor's record is its name and shape, then its type and its place in the data.
            file.writelines(part.tobytes() for part in tensor.field.parts[:-2])
            file.write(struct.pack("<IQ", kind, offset))
            offset += data.nbytes + -data.nbytes % alignment
        _pad(file, alignment)
        for data, _ in contents.values():
            file.write(data.reshape(-1).view(np.uint8))
            _pad(file, alignment)
