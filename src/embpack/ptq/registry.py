"""Which wrapper serves which type of module."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from embpack.errors import InputTypeError
from embpack.nn.conversion import OTHER_KINDS, module_kind

if TYPE_CHECKING:
    from embpack.ptq.wrappers import Wrapper

W = TypeVar("W", bound="type[Wrapper]")

_WRAPPERS: dict[type | str, "type[Wrapper]"] = {}


def register_wrapper(module_type: type[nn.Module] | str) -> Callable[[W], W]:
    """Decorate a `Wrapper` subclass to make it serve `module_type` and its subclasses.

    The type may be given by its dotted name, which spares importing its package.
    """
    if not (isinstance(module_type, str) or issubclass(module_type, nn.Module)):
        raise InputTypeError(
            "register_wrapper takes a module's type, as in @register_wrapper(MyLayer)"
        )

    def register(wrapper: W) -> W:
        if not hasattr(wrapper, "kind"):
            raise InputTypeError(
                f"{wrapper.__name__} must subclass LinearWrapper, EmbeddingWrapper or "
                "EmbeddingBagWrapper"
            )
        _WRAPPERS[module_type] = wrapper
        if isinstance(module_type, type) and module_kind(object.__new__(module_type)) is None:
            OTHER_KINDS[module_type] = wrapper.kind
        return wrapper

    return register


def find_wrapper(module_type: type) -> "type[Wrapper] | None":
    for base in module_type.__mro__:
        for key in (base, f"{base.__module__}.{base.__qualname__}"):
            if key in _WRAPPERS:
                return _WRAPPERS[key]
    return None


def wrapper_for(module_type: type) -> "type[Wrapper]":
    """The wrapper registered for a type, or for its nearest base class."""
    if (wrapper := find_wrapper(module_type)) is None:
        name = module_type.__name__
        raise InputTypeError(
            f"there is no wrapper for {name}. To add one, subclass the wrapper of embpack.ptq "
            f"whose module is most alike and decorate it: @register_wrapper({name}) "
            f"class {name}Wrapper(LinearWrapper): ..."
        )
    return wrapper
