"""Imports an optional dependency, or says which extra brings it."""

from importlib import import_module
from types import ModuleType

from embpack.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed; it comes with the {extra} extra: "
            f"pip install '.[{extra}]' in a checkout of embpack"
        ) from error
