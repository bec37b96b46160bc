"""All that the user asked of one model, as it travels from a verb or a command to the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from embpack.errors import InputError, InputTypeError, option, refusing
from embpack.formats.packed import check_count
from embpack.model.budget.size import Size
from embpack.model.placing import checked_device
from embpack.quantizers import Settings

Counts = Tensor | Sequence[float]
Importance = Counts | Mapping[str, Counts]
Overrides = Mapping[str, Any]
Globs = str | Sequence[str] | None

DEFAULT_FIT_TOKENS = 16384
SETTINGS = tuple(each.name for each in fields(Settings))


@dataclass(frozen=True, kw_only=True)
class Request:
    """`quantize_model` documents the fields."""

    settings: Settings = field(default_factory=Settings)
    recipe: Any = None  # a ptq.Recipe
    overrides: Overrides = field(default_factory=dict)
    importance: Importance | None = None
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    calibration: Any = None
    fit_tokens: int = DEFAULT_FIT_TOKENS
    size: Size | None = None
    fast: bool = False
    device: torch.device | None = None
    even_codes: bool = False  # asked for by name; with a size the default is "trellis"
    in_float32: bool = False  # whatever type the model is stored in
    portable: bool = False  # such an ONNX export holds a tied table twice

    def __post_init__(self) -> None:
        check_count("fit_tokens", self.fit_tokens, 1, 2**31)
        if self.device is not None:
            object.__setattr__(self, "device", checked_device(self.device))
        if self.size is not None:
            object.__setattr__(self, "size", Size.parse(self.size))
        elif self.fast:
            raise InputError(f"{option('fast')} goes with {option('size')}")
        if not isinstance(self.overrides, Mapping):
            raise InputTypeError(
                f"overrides maps globs to settings or None, got {self.overrides!r}"
            )
        for name in ("only", "skip"):
            object.__setattr__(self, name, as_globs(name, getattr(self, name)))

    @property
    def is_whole(self) -> bool:
        """Whether it is about the layers too, and not the tables alone."""
        return self.recipe is not None or self.size is not None

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """From a verb's keywords, among which are those of `quantize`. None is the default."""
        given = {key: value for key, value in keywords.items() if value is not None}
        for key in keywords.keys() - {*SETTINGS, *(each.name for each in fields(cls))}:
            raise InputTypeError(f"there is no setting {key!r}")
        settings = {key: given.pop(key) for key in SETTINGS if key in given}
        given["even_codes"] = settings.get("codes") == "even"
        return cls(settings=Settings(**settings), **given)


def as_globs(keyword: str, given: Globs) -> tuple[str, ...]:
    """One glob, several or none."""
    with refusing(f"{keyword} must be a glob or a list of them"):
        globs = () if given is None else (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(glob, str) for glob in globs):
        raise InputTypeError(f"a module-name glob is a string, got {given!r}")
    return globs
