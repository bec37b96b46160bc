"""Decides each observer's settings: an override beats the recipe, which beats the wrapper."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import nn

from embpack.nn import module_kind
from embpack.ptq.overrides import Override
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.registry import wrapper_for
from embpack.ptq.specs import FLOAT, Recipe, Spec
from embpack.ptq.weights import WeightObserver, settings_for
from embpack.ptq.wrappers import Wrapper
from embpack.quantizers import Settings
from embpack.surgery.finding import Group, default_choices, find_groups, obstacle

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
            raise ValueError("the model is on the meta device and holds no values: load it first")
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
                raise ValueError(f"{self._names[module]}.{place}: {error}") from None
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
        module = (linears or tied)[0]  # a tied head's default wins: NPUs multiply symmetric weights
        wrapper = wrapper_for(type(module))
        try:
            weight = self._settle(module, wrapper, asked, is_table)
        except ValueError as error:
            raise ValueError(f"{self._names[module]}.weight: {error}") from None
        weight.users, weight.multiplied = len(tied), bool(linears)
        weight.looked_up = len(linears) < len(tied)
        return weight

    def _settle(
        self, module: Any, wrapper: type[Wrapper], asked: Spec, is_table: bool
    ) -> WeightObserver:
        """What was asked for is kept; the recipe's and wrapper's choices yield to the target."""
        given = self.table_settings
        base = given if is_table else Settings(target=given.target, seed=given.seed)
        if base.wants_adaptive and replace(asked, observer=None) != Spec():
            base = replace(base, budget=None, tiers=None)
        flags = Spec(dtype=base.bits and f"int{base.bits}", granularity=base.group_size)  # type: ignore[arg-type]
        asked = asked.over(flags)
        spec = asked.over(self.recipe.weight).over(wrapper.defaults["weight"])
        width = module.weight.shape[0 if wrapper.transposed else 1]
        errors = []
        for settings, granularity, symmetric in product(
            self._bases(base),
            [spec.granularity] + (["channel", 32] if asked.granularity is None else []),
            [spec.symmetric] + ([None] if asked.symmetric is None else []),
        ):
            if not settings.wants_adaptive:
                spec = replace(spec, granularity=granularity, symmetric=symmetric)
                settings = settings_for(spec, settings)
                try:
                    settings.packed_format(width)
                except ValueError as error:
                    errors.append(error)
                    continue
            return WeightObserver(module, spec, settings, wrapper.transposed)
        raise errors[0]

    def _bases(self, base: Settings) -> list[Settings]:
        if not self.recipe.for_xnnpack or base.target not in (None, _XNNPACK_TARGET):
            return [base]
        scale_dtype = base.scale_dtype or (None if base.wants_adaptive else torch.bfloat16)
        return [replace(base, target=_XNNPACK_TARGET, scale_dtype=scale_dtype), base]
