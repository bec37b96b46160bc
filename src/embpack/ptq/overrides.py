"""Matches the user's overrides to modules and observers."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.model.overrides import most_specific_last
from embpack.ptq.registry import find_wrapper, wrapper_for
from embpack.ptq.specs import FLOAT, SPEC_FIELDS, Spec

Overrides = Mapping[str, Mapping[str, Any] | Spec | None]


class Override(NamedTuple):
    module: nn.Module
    observer: str
    spec: Spec


def _spec(pattern: str, value: Any) -> Spec:
    if value is None or isinstance(value, Spec):
        return value or Spec(dtype=FLOAT)
    if not isinstance(value, Mapping):
        raise InputTypeError(f"override {pattern!r} must be a dict or None, got {value!r}")
    if unknown := [key for key in value if key not in SPEC_FIELDS]:
        raise InputError(
            f"override {pattern!r} has no setting or observer {unknown[0]!r}: the settings are "
            f"{', '.join(SPEC_FIELDS)}, and a module's observers weight, act_in and act_out"
        )
    return Spec(**value)


def _match(pattern: str, value: Any, modules: Mapping[str, nn.Module]) -> list[Override]:
    whole, single = [], []
    for name, module in modules.items():
        for observer in getattr(find_wrapper(type(module)), "defaults", ()):
            if fnmatchcase(name, pattern):
                whole.append((module, observer))
            elif fnmatchcase(f"{name}.{observer}".lstrip("."), pattern):
                single.append((module, observer))
    if not whole and not single:
        _explain_no_match(pattern, modules)
    names = {observer for _, observer in whole}
    entries = dict(value) if isinstance(value, Mapping) else {}
    own = {name: _spec(pattern, entries.pop(name)) for name in names & entries.keys()}
    shared = _spec(pattern, entries if own else value)
    return [Override(*found, own.get(found[1], Spec()).over(shared)) for found in whole + single]


def _explain_no_match(pattern: str, modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        if fnmatchcase(name, pattern):
            if any(find_wrapper(type(inner)) for inner in module.modules()):
                raise InputError(f"override {pattern!r} names a container: write '{name}.*'")
            wrapper_for(type(module))
    example = next((name for name, m in modules.items() if find_wrapper(type(m))), "")
    raise InputError(
        f"override {pattern!r} matches no module or observer; "
        f"names look like {example!r} and {f'{example}.act_out'.lstrip('.')!r}"
    )


def match_overrides(model: nn.Module, overrides: Overrides) -> list[Override]:
    """The most specific last, so that each beats those before it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    patterns = most_specific_last(overrides)
    return [each for pattern in patterns for each in _match(pattern, overrides[pattern], modules)]
