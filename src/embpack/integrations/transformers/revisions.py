"""Which commit of a hub model was loaded. transformers does not keep that on the model."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from embpack.storage import map_tensors

_ATTRIBUTE = "hub_revision"
_VALUES_COMPARED = 1024
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def record_revision(model: Any, file: Path | None) -> None:
    """Note the commit that one of the model's files came from, if it lies in the hub's cache."""
    if file is not None and file.parent.parent.name == "snapshots":
        setattr(model, _ATTRIBUTE, file.parent.name)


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
        f"{chosen.name} is taken for its source. For another, set model.{_ATTRIBUTE} first",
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
    if not hasattr(model, _ATTRIBUTE):
        setattr(model, _ATTRIBUTE, _cached_commit(model))
    return getattr(model, _ATTRIBUTE)
