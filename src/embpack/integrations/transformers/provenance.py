"""Which float model was quantized: its place, its commit on the hub, and its weights' checksum.

transformers keeps only a name on the model, and a name alone does not tell.
"""

import hashlib
import json
import os
import re
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embpack.formats import dtype_name
from embpack.storage import map_tensors

_REVISION = "hub_revision"
_VALUES_COMPARED = 1024
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")

FINGERPRINT = "source_fingerprint"
_ALIASES = "fingerprint_aliases"
_TYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}
_CHUNK = 1 << 22

_CONCEALED = re.compile("local:([0-9a-f]{32})/.*", re.DOTALL)


def _path_file(digest: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "embpack", "origins", digest)


def concealed(name: str | None) -> str | None:
    """For a file that may be published: a path becomes a digest and its last part.

    The path itself stays in this user's cache. A hub name is returned as it is.
    """
    if not name or not (Path(name).is_absolute() or Path(name).exists()):
        return name
    path = Path(name).resolve()
    digest = hashlib.sha256(bytes(path)).hexdigest()[:32]
    stand_in, file = f"local:{digest}/{path.name}", _path_file(digest)
    if revealed(stand_in) != str(path):
        with suppress(OSError):  # `eval` then asks for the reference
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(bytes(path))
    return stand_in


def is_concealed(name: str | None) -> bool:
    return bool(_CONCEALED.fullmatch(str(name)))


def revealed(name: str | None) -> str | None:
    """The path that `concealed` took out, if this user's cache has it. Otherwise `name`."""
    if match := _CONCEALED.fullmatch(str(name)):
        with suppress(OSError):
            return os.fsdecode(_path_file(match[1]).read_bytes()) or name
    return name


def record_revision(model: Any, file: Path | None) -> None:
    """Note the commit that one of the model's files came from, if it lies in the hub's cache."""
    if file is not None and file.parent.parent.name == "snapshots":
        setattr(model, _REVISION, file.parent.name)


def _distance(model: Any, snapshot: Path) -> tuple[float, int]:
    """How far the model is from a cached commit: by its float weights, then by its config."""
    prefix = f"{model.base_model_prefix}."
    stored = {
        key.removeprefix(prefix): tensor
        for file in snapshot.glob("model*.safetensors")
        for key, tensor in map_tensors(file).items()
    }

    def gap(own: Tensor, other: Tensor | None) -> float:
        if other is None or other.shape != own.shape:
            return 1.0
        own, other = (t.detach().flatten()[:_VALUES_COMPARED].cpu() for t in (own, other))
        own, other = own.double(), other.to(own.dtype).double()
        return float(((own - other).norm() / (own.norm() + other.norm())).nan_to_num())

    weights = sum(
        gap(weight, stored.get(key.removeprefix(prefix)))
        for key, weight in model.named_parameters()
        if weight.is_floating_point() and not weight.is_meta
    )
    config = json.loads(model.config.to_json_string(use_diff=False))
    fields = json.loads((snapshot / "config.json").read_bytes())
    return weights, sum(config.get(key, value) != value for key, value in fields.items())


def _cached_commit(model: Any) -> str | None:
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, f"models--{model.name_or_path.replace('/', '--')}")
    found = [config.parent for config in home.glob("snapshots/*/config.json")]
    found = [folder for folder in found if any(any(folder.glob(glob)) for glob in _WEIGHTS)]
    if len(found) > 1:
        distances = {snapshot: _distance(model, snapshot) for snapshot in found}
        found = [snapshot for snapshot in found if distances[snapshot] == min(distances.values())]
    if len(found) < 2:
        return found[0].name if found else None
    main = [ref.read_text().strip() for ref in home.glob("refs/main")]
    chosen = max(found, key=lambda folder: (folder.name in main, folder.stat().st_mtime))
    warnings.warn(
        f"{len(found)} cached revisions of {model.name_or_path} have this model's weights, and "
        f"{chosen.name} is taken for its source. For another, set model.{_REVISION} first",
        stacklevel=2,
    )
    return chosen.name


def revision_of(model: Any) -> str | None:
    """The commit that a transformers model was loaded from; None if it is not from the hub.

    Unless embpack loaded the model, that is the cached commit whose weights are nearest to its own.
    The answer is kept, so ask before changing the weights.
    """
    name = getattr(model, "name_or_path", None)
    if not name or Path(name).exists():
        return None
    if not hasattr(model, _REVISION):
        setattr(model, _REVISION, _cached_commit(model))
    return getattr(model, _REVISION)


def _checksum(model: Any, scope: str, dtype: torch.dtype) -> str:
    """Of its weights, as a model that was loaded in `dtype` has them."""
    checksum, part = 0, getattr(model, "base_model", model) if scope == "base" else model
    for name, weight in part.named_parameters():
        if "pooler" not in name:  # which is random where the source has none
            for chunk in weight.detach().flatten().split(_CHUNK):
                checksum = zlib.crc32(chunk.to("cpu", dtype).view(torch.uint8).numpy(), checksum)
    return f"{scope}:{dtype_name(dtype)}:{checksum:08x}"


def fingerprint_of(model: Any) -> str | None:
    """None if it has no source, or has weights that cannot be read."""
    weights = list(model.parameters())
    are_plain = all(type(w) is nn.Parameter and not w.is_meta for w in weights)
    types = [dtype for dtype in _TYPES.values() if any(w.dtype == dtype for w in weights)]
    if not (getattr(model, "name_or_path", None) and are_plain and types):
        return None
    scope = "base" if getattr(model, "base_model", model) is model else "whole"  # with its head
    own = _checksum(model, scope, types[0])
    return getattr(model, _ALIASES, {}).get(own, own)


def inherit_fingerprint(trimmed: Any, fingerprint: str | None) -> None:
    """A trimmed model stands for the whole one, until its weights change."""
    setattr(trimmed, _ALIASES, {fingerprint_of(trimmed): fingerprint})


def record_fingerprint(model: Any) -> None:
    if not hasattr(model, FINGERPRINT) and (fingerprint := fingerprint_of(model)):
        setattr(model, FINGERPRINT, fingerprint)


def has_fingerprint(model: Any, fingerprint: str) -> bool:
    """`model` must be in float32, or in the type that it is stored in."""
    scope, _, rest = fingerprint.partition(":")
    dtype = _TYPES.get(rest.partition(":")[0])
    return dtype is not None and _checksum(model, scope, dtype) == fingerprint
