"""Tells what a file is from its first bytes, so that a sound one is never called damaged."""

import re
import zipfile
from pathlib import Path

TORCH_ARCHIVE = "a PyTorch checkpoint"

_SIGNATURES = {
    rb"\x93NUMPY": "a NumPy array (.npy)",
    rb"GGUF": "a GGUF model",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",  # its version, then a field
    rb"....ET\d\d": "an ExecuTorch program",
    rb"....CIR0": "a Circle model",
    rb"....TFL3": "a LiteRT model",
    rb"\x80[\x02-\x05][^\0]": "a pickle, or a PyTorch checkpoint in the format before 1.6",
    rb"\x89HDF": "an HDF5 file",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches its file)",
    rb"(\xef\xbb\xbf)?\s*[{\[][^\0]*\Z": "a JSON file",
}
_MEMBERS = {"data.pkl": TORCH_ARCHIVE, ".npy": "a NumPy archive (.npz)"}


def describe_file(path: Path) -> str | None:
    """What it is, such as "a GGUF model". None for safetensors, and for what is not known."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK\3\4"):
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return "a truncated or damaged zip archive"
        kinds = (kind for end, kind in _MEMBERS.items() if any(n.endswith(end) for n in names))
        return next(kinds, "a zip archive")
    if head[4:9] == b"\0\0\0\0{":  # a safetensors file's length may look like any signature
        return None
    return next((kind for start, kind in _SIGNATURES.items() if re.match(start, head, re.S)), None)


def is_safetensors(path: Path) -> bool:
    """`save` writes one under any name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(10)
    return start[8:] == b'{"' and int.from_bytes(start[:8], "little") < path.stat().st_size
