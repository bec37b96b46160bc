"""All that the user asked of one model, as one value."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embpack.errors import InputError, InputTypeError, option, refusing
from embpack.formats.packed import check_count
from embpack.formats.targets import Contents, TargetFormats
from embpack.pipeline.recipes import FLOAT, Recipe, Spec
from embpack.quantizers import Settings
from embpack.sizes import Size
from embpack.tasks.running import checked_device

Counts = Tensor | Sequence[float]
Importance = Counts | Mapping[str, Counts]
Overrides = Mapping[str, Any]
Globs = str | Sequence[str] | None


class _Default(int):
    """Tells a default from the same number given."""


DEFAULT_FIT_TOKENS = _Default(16384)  # the most; a narrow model takes fewer
SETTINGS = tuple(each.name for each in fields(Settings))


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A limit on KL, cosine or overlap. The search sees a loss that goes with the squared error."""

    max_kl: float | None = None
    min_cosine: float | None = None
    min_overlap: float | None = None

    def __post_init__(self) -> None:
        kl, cosine, overlap = map(option, vars(self))
        limits = {name: limit for name, limit in vars(self).items() if limit is not None}
        if len(limits) != 1:
            raise InputError(
                f"give {kl} for a language model, or either {cosine} or {overlap} for an encoder"
            )
        ((name, limit),) = limits.items()
        if name == "max_kl" and not 0 < limit < math.inf:
            raise InputError(f"{kl} must be above 0, got {limit}")
        if name != "max_kl" and not 0 < limit < 1:
            raise InputError(f"{option(name)} must lie between 0 and 1, got {limit}")

    @property
    def loss(self) -> float:
        if self.min_overlap:  # results change places in proportion to the error itself
            return (1 - self.min_overlap) ** 2
        return self.max_kl or 1 - (self.min_cosine or 0)

    @property
    def figure(self) -> str:
        return "KL" if self.max_kl else "cosine" if self.min_cosine else "overlap"

    @property
    def loss_name(self) -> str:
        return "KL" if self.max_kl else "1 − cosine" if self.min_cosine else "(1 − overlap)²"

    def show(self, loss: float) -> str:
        if self.min_overlap:
            return f"{1 - loss**0.5:.3f}"
        return f"{loss:.3g}" if self.max_kl else f"{1 - loss:.5f}"

    def __str__(self) -> str:
        if self.max_kl:
            return f"KL at most {self.max_kl}"
        return f"{self.figure} at least {self.min_cosine or self.min_overlap}"


@dataclass(frozen=True, kw_only=True)
class RecipeContext:
    """What a recipe's plan needs from the layers above the pipeline."""

    defaults_of: Callable[[type], Mapping[str, Spec]]  # a module type's observers; else it raises
    xnnpack: TargetFormats  # for a recipe that is `for_xnnpack`
    npu: TargetFormats  # among which a size chooses, where no target is named


@dataclass(frozen=True, kw_only=True)
class Request:
    """`quantize_model` documents the fields that users set."""

    settings: Settings = field(default_factory=Settings)
    recipe: Recipe | None = None
    overrides: Overrides = field(default_factory=dict)
    importance: Importance | None = None
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    calibration: Any = None
    fit_tokens: int = DEFAULT_FIT_TOKENS
    size: Size | None = None
    goal: Goal | None = None  # a quality to keep, for which a size is to be found
    fast: bool = False
    device: torch.device | None = None
    even_codes: bool = False  # asked for by name; with a size the default is "trellis"
    same_bits: bool = False  # no size was named, so `bits` is for the layers as for the tables
    to_ship: bool = False  # the result is to be written, and the model is ours to widen
    takes_ids: bool = False  # so its callers' inputs do not depend on its float type
    portable: bool = False  # such an ONNX export holds a tied table twice
    export_overhead: int | None = None  # the bytes beside the weights, if a size bounds an export
    contents: Contents | None = None  # what that export holds, if not all of the model
    into: Path | None = None  # the file that it is to be a copy of
    recipe_context: RecipeContext | None = None

    def __post_init__(self) -> None:
        if self.fit_tokens is not DEFAULT_FIT_TOKENS:
            check_count("fit_tokens", self.fit_tokens, 1, 2**31)
        if self.device is not None:
            object.__setattr__(self, "device", checked_device(self.device))
        if self.size is not None:
            object.__setattr__(self, "size", Size.parse(self.size))
        whole = f"{option('size')} or {option('recipe')}"
        if self.fast and not self.is_whole:
            raise InputError(f"{option('fast')} goes with {whole}")
        if self.fit_tokens != DEFAULT_FIT_TOKENS and (self.fast or not self.is_whole):
            raise InputError(f"{option('fit_tokens')} goes with {whole}, and not {option('fast')}")
        if not isinstance(self.overrides, Mapping):
            raise InputTypeError(
                f"overrides maps globs to settings or None, got {self.overrides!r}"
            )
        for name in ("only", "skip"):
            object.__setattr__(self, name, as_globs(name, getattr(self, name)))
        if self.goal and self.goal.min_cosine is not None and self.calibration is None:
            raise InputError(
                f"{option('min_cosine')} needs texts to measure on: {option('calibration', 'FILE')}"
            )

    @property
    def is_whole(self) -> bool:
        """Whether it is about the layers too, and not the tables alone."""
        return self.recipe is not None or self.size is not None

    @property
    def widens(self) -> bool:
        """Whether the model becomes float32, since bfloat16 is coarser than 16-bit activations."""
        if self.recipe is None:
            return False
        specs = self.recipe.act_in, self.recipe.act_out
        is_static = any(spec.dtype != FLOAT and spec.is_static for spec in specs)
        return self.to_ship or (self.takes_ids and is_static)

    @property
    def leaves_size_open(self) -> bool:
        """Whether a search may choose it."""
        has_width = self.settings.wants_packed or self.settings.budget is not None
        if self.recipe is not None or (self.same_bits and self.settings.bits):
            return False
        return self.size.is_auto if self.size else not has_width


def as_globs(keyword: str, given: Globs) -> tuple[str, ...]:
    """One glob, several or none."""
    with refusing(f"{keyword} must be a glob or a list of them"):
        globs = () if given is None else (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(glob, str) for glob in globs):
        raise InputTypeError(f"a module-name glob is a string, got {given!r}")
    return globs
