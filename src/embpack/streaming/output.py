"""A safetensors file that is laid out first and filled in pieces, in any order."""

import os
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path

from embpack.storage.header import encode_header
from embpack.streaming.job import Piece


class Output:
    """safetensors' own writer wants every tensor in memory at once."""

    def __init__(
        self, path: Path, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, str]
    ) -> None:
        layout = {name: ("U8", shape, prod(shape)) for name, shape in shapes.items()}
        self.path = path
        self._header, self._starts = encode_header(layout, metadata)
        self.nbytes = len(self._header) + sum(map(prod, shapes.values()))

    def create(self) -> None:
        with self.path.open("wb") as file:
            file.write(self._header)
            file.truncate(self.nbytes)
            os.fsync(file.fileno())

    def fill(self, name: str, pieces: Iterable[Piece]) -> None:
        """Returns once the pieces are on the disk, so that the journal never runs ahead of it."""
        with self.path.open("r+b") as file:
            for offset, data in pieces:
                file.seek(self._starts[name] + offset)
                file.write(data.contiguous().numpy().data)
            file.flush()
            os.fsync(file.fileno())
