"""Which of the user's globs speaks for a table, and the settings that follow from it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from typing import Any

from embpack.errors import InputError, InputTypeError
from embpack.model.finding import Group
from embpack.quantizers import Settings

Overrides = Mapping[str, Mapping[str, Any] | None]

_KEYWORDS = (*(field.name for field in fields(Settings)), "importance")
_PACKED, _ADAPTIVE = ("bits", "group_size", "grid"), ("budget", "tiers")


def matching(glob: str, groups: list[Group]) -> list[Group]:
    """The weights that a glob names by any of their modules. Naming none is an error."""
    if not isinstance(glob, str):
        raise InputTypeError(f"a module-name glob is a string, got {glob!r}")
    found = [g for g in groups if any(fnmatchcase(name, glob) or name == glob for name in g.names)]
    if not found:
        tables = [group.name for group in groups if group.is_looked_up]
        raise InputError(
            f"{glob!r} matches no Embedding, EmbeddingBag or Linear; the model's tables are "
            + (", ".join(tables[:8]) + ", ..." * (len(tables) > 8) or "none")
        )
    return found


def most_specific_last(globs: Iterable[str]) -> list[str]:
    return sorted(globs, key=lambda glob: len(re.sub(r"[*?]|\[.*?]", "", str(glob))))


def overridden(settings: Settings, glob: str, changes: Mapping[str, Any]) -> Settings:
    """`changes` on top of `settings`. Asking for one kind of table drops the other's settings."""
    if not isinstance(changes, Mapping):
        raise InputTypeError(
            f"overrides[{glob!r}] must be a dict of settings or None, got {changes!r}"
        )
    for key in changes.keys() - set(_KEYWORDS):
        raise InputError(f"overrides[{glob!r}] has {key!r}; it takes {', '.join(_KEYWORDS)}")
    given = {key: value for key, value in changes.items() if key != "importance"}
    for kind, other in ((_PACKED, _ADAPTIVE), (_ADAPTIVE, _PACKED)):
        if any(changes.get(key) is not None for key in kind):
            given = dict.fromkeys(other) | given
    try:
        return replace(settings, **given)
    except ValueError as error:
        raise InputError(f"overrides[{glob!r}]: {error}") from None
