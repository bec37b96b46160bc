"""What a converted model has beyond its tensors, as JSON values: its recipe and its ranges."""

from collections.abc import Callable
from typing import Any

from torch import nn

from embpack.errors import InputError
from embpack.nn.activations import (
    PLACES,
    STATE_KEY,
    ActivationQuantizer,
    ChannelQuantizer,
    DynamicQuantizer,
    StaticQuantizer,
    attach,
    detach,
)
from embpack.nn.conversion import float_matrix, module_kind

VERSION = 1
RECIPE_ATTRIBUTE = "_embpack_recipe"

_KINDS: dict[str, type[ActivationQuantizer]] = {
    "tensor": StaticQuantizer,
    "channel": ChannelQuantizer,
    "token": DynamicQuantizer,
}


def recipe_of(model: nn.Module) -> str | None:
    """The name of the recipe that a model was converted with, if it was."""
    return next(filter(None, (vars(m).get(RECIPE_ATTRIBUTE) for m in model.modules())), None)


def _quantizers(model: nn.Module) -> dict[str, ActivationQuantizer]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, ActivationQuantizer)}


def described_keys(model: nn.Module) -> set[str]:
    """The entries of the model's state dict that `describe` covers, and a file can do without."""
    return {f"{name}.{STATE_KEY}" for name in _quantizers(model)}


def describe(model: nn.Module) -> dict[str, Any] | None:
    """What `restore` needs; None for a model that was never converted."""
    kinds = {quantizer: kind for kind, quantizer in _KINDS.items()}
    activations = {
        name: {"granularity": kinds[type(module)], **module.fields()}
        for name, module in _quantizers(model).items()
    }
    recipe = recipe_of(model)
    if recipe is None and not activations:
        return None
    return {"version": VERSION, "recipe": recipe, "activations": activations}


def _build(module: Any, name: str, entry: Any) -> ActivationQuantizer:
    place = name.rpartition(".")[2]
    try:
        fields = {**entry}
        quantizer = _KINDS[fields.pop("granularity")](**fields)
        if place not in PLACES or module_kind(module) is None:
            raise InputError("no activation is quantized there")
        rows, width = float_matrix(module).shape
        channels = rows if place == "act_out" and module_kind(module) == "linear" else width
        if isinstance(quantizer, ChannelQuantizer) and len(quantizer.scales) != channels:
            raise InputError(f"it has {len(quantizer.scales)} scales for {channels} channels")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the saved range of {name!r} does not fit this model: {error}") from None
    return quantizer


def restore(model: nn.Module, description: Any, rename: Callable[[str], str | None] = str) -> None:
    """Give a loaded model the recipe and the activation quantizers that were saved, and no others.

    `rename` gives this model's name for a saved module, or None for one that it does without.
    """
    description = description or {"version": VERSION, "activations": {}}
    if not isinstance(description, dict) or description.get("version") != VERSION:
        raise InputError(
            f"the saved activation ranges are not of version {VERSION}; "
            "a newer embpack may read them"
        )
    recipe, activations = description.get("recipe"), description.get("activations")
    if not isinstance(recipe, str | None) or not isinstance(activations, dict):
        raise InputError("the saved recipe or activation ranges are damaged")
    modules = dict(model.named_modules(remove_duplicate=False))
    built = []
    for name, entry in activations.items():
        saved_owner, _, place = name.rpartition(".")
        if (owner := rename(saved_owner)) is not None:
            built.append((owner, place, _build(modules.get(owner), name, entry)))
    for name in _quantizers(model):
        owner, _, place = name.rpartition(".")
        detach(modules[owner], place)
    for owner, place, quantizer in built:
        attach(modules[owner], place, quantizer.train(modules[owner].training))
    for module in modules.values():
        vars(module).pop(RECIPE_ATTRIBUTE, None)
    if recipe is not None:
        vars(model)[RECIPE_ATTRIBUTE] = recipe
