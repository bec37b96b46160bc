"""A safetensors file that is laid out first and filled in pieces, in any order."""

import json
import os
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path

from embpack.streaming.job import Piece


class Output:
    """safetensors' own writer wants every tensor in memory at once."""

    def __init__(
        self, path: Path, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, str]
    ) -> None:
        entries: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
        starts, end = {}, 0
        for name, shape in shapes.items():
            starts[name], end = end, end + prod(shape)
            entries[name] = {"dtype": "U8", "shape": shape, "data_offsets": [starts[name], end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)  # the data starts on a cache line
        self.path, self._header = path, len(text).to_bytes(8, "little") + text
        self._starts = {name: len(self._header) + start for name, start in starts.items()}
        self.nbytes = len(self._header) + end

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
