"""Decides each observer's settings: an override beats the recipe, which beats the wrapper."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import nn

from embpack.errors import InputError
from embpack.model.finding import Group, default_choices, find_groups, obstacle
from embpack.nn import float_matrix, module_kind
from embpack.ptq.overrides import Override
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.registry import wrapper_for
from embpack.ptq.specs import FLOAT, Recipe, Spec
from embpack.ptq.weights import WeightObserver, settings_for
from embpack.ptq.wrappers import Wrapper
from embpack.quantizers import Settings

_XNNPACK_TARGET = "executorch"


@dataclass
class Planner:
    model: nn.Module
    recipe: Recipe
    table_settings: Settings  # its target and seed hold for every weight
    overrides: list[Override]

    def __post_init__(self) -> None:
        self.skipped: dict[str, str] = {}  # why a weight is left as it is
        self._names = {module: name for name, module in self.model.named_modules()}
        self._choices = default_choices(self.model)

    def wrappers(self) -> list[Wrapper]:
        """In the model's order, and not yet installed."""
        if not (groups := find_groups(self.model)):
            wrapper_for(type(self.model))
        if any(parameter.is_meta for parameter in self.model.parameters()):
            raise InputError("the model is on the meta device and holds no values: load it first")
        weights: dict[nn.Module, WeightObserver | None] = {}
        for group in groups:
            weights |= dict.fromkeys(group.modules, self._weight(group))
        wrappers = [
            wrapper_for(type(module))(name, module, weights[module], self._activations(module))
            for module, name in self._names.items()
            if module in weights
        ]
        return [wrapper for wrapper in wrappers if wrapper.observers]

    def _asked(self, modules: Iterable[nn.Module], observer: str) -> Spec:
        spec = Spec()
        for override in self.overrides:
            if override.observer == observer and override.module in modules:
                spec = override.spec.over(spec)
        return spec

    def _activations(self, module: nn.Module) -> dict[str, ActivationObserver]:
        observers = {}
        for place, default in wrapper_for(type(module)).defaults.items():
            if place == "weight":
                continue
            spec = self._asked([module], place).over(getattr(self.recipe, place)).over(default)
            try:
                if spec.dtype != FLOAT:
                    observers[place] = ActivationObserver(spec)
            except ValueError as error:
                raise InputError(f"{self._names[module]}.{place}: {error}") from None
        return observers

    def _weight(self, group: Group) -> WeightObserver | None:
        tied = list(dict.fromkeys(group.modules))
        linears = [module for module in tied if module_kind(module) == "linear"]
        is_table = any(self._choices.get(module, group.is_looked_up) for module in tied)
        asked, reason = self._asked(tied, "weight"), obstacle(group)
        if (asked.dtype or self.recipe.weight.dtype) == FLOAT:
            reason = "left float as asked"
        elif not (reason or is_table or linears or asked.dtype):
            reason = "not a token table"
        if reason:
            self.skipped[group.name] = reason
            return None
        try:
            # A tied head's defaults win, since NPUs multiply only symmetric weights.
            return self._settle(list(dict.fromkeys(linears + tied)), asked, is_table)
        except ValueError as error:
            raise InputError(f"{group.name}.weight: {error}") from None

    def _base(self, asked: Spec, is_table: bool) -> Settings:
        """The table settings that the overrides leave standing."""
        base = self.table_settings
        if not is_table:
            return Settings(target=base.target, seed=base.seed)
        if replace(asked, observer=None) != Spec():
            base = replace(base, budget=None, tiers=None)
        return base if asked.symmetric is None else replace(base, grid=None)

    def _settle(self, modules: list[Any], asked: Spec, is_table: bool) -> WeightObserver:
        """What was asked for is kept; the recipe's and wrapper's choices yield to the target."""
        wrapper, base = wrapper_for(type(modules[0])), self._base(asked, is_table)
        dtype = None if base.bits is None else f"int{base.bits}"
        asked = asked.over(Spec(dtype=dtype, granularity=base.group_size, observer=base.method))
        wanted = asked.over(self.recipe.weight).over(wrapper.defaults["weight"])
        if base.wants_adaptive:
            return WeightObserver(modules, wanted, self._bases(base)[0], wrapper.transposed)
        errors = []
        for settings, granularity, symmetric in product(
            self._bases(base),
            [wanted.granularity] + (["channel", 32] if asked.granularity is None else []),
            [wanted.symmetric] + ([None] if asked.symmetric is None else []),
        ):
            spec = replace(wanted, granularity=granularity, symmetric=symmetric)
            settings = settings_for(spec, settings)
            try:
                settings.packed_format(float_matrix(modules[0]).shape[1])
            except ValueError as error:
                errors.append(error)
            else:
                return WeightObserver(modules, spec, settings, wrapper.transposed)
        raise errors[0]

    def _bases(self, base: Settings) -> list[Settings]:
        if not self.recipe.for_xnnpack or base.target not in (None, _XNNPACK_TARGET):
            return [base]
        scale_dtype = base.scale_dtype or (None if base.wants_adaptive else torch.bfloat16)
        return [replace(base, target=_XNNPACK_TARGET, scale_dtype=scale_dtype), base]
