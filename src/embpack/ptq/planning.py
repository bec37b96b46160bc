"""A recipe's plan: an override beats the recipe, which beats the wrapper."""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from itertools import product

import torch
from torch import nn

from embpack.errors import InputError, naming
from embpack.formats.targets import get_target
from embpack.model import finding
from embpack.model.budget.planning import packed_rungs
from embpack.model.finding import SharedWeight
from embpack.model.overrides import FLOAT, WEIGHT, Changes, as_settings, merged
from embpack.model.planning import Plan, Planner, Wish, causes
from embpack.model.weights import WeightFit
from embpack.ptq.observers import OBSERVERS, Observer
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.specs import Spec
from embpack.ptq.weights import WeightObserver
from embpack.ptq.wrappers import Wrapper, find_wrapper, wrapper_for
from embpack.quantizers import Settings
from embpack.quantizers.settings import DEFAULT_BUDGET, METHODS

_XNNPACK_TARGET, _NPU_TARGET = "executorch", "qnn"


class RecipePlanner(Planner):
    """Every Linear is planned too, and the settings of all the globs that match are merged."""

    def parts(self, module: nn.Module) -> Collection[str]:
        return getattr(find_wrapper(type(module)), "defaults", ())

    def unserved(self, module_type: type) -> None:
        wrapper_for(module_type)

    def obstacle(self, shared: SharedWeight) -> str | None:
        return finding.obstacle(shared)

    def wishes(self) -> dict[SharedWeight, Wish]:
        if not self.found:
            self.unserved(type(self.model))
        if any(parameter.is_meta for parameter in self.model.parameters()):
            raise InputError("the model is on the meta device and holds no values: load it first")
        only, skip = (
            self.named_by({module for glob in globs for module in self.matcher.modules(glob)})
            for globs in (self.request.only, self.request.skip)
        )
        self._left_out = [s for s in self.found if s in skip or s not in (only or self.found)]
        wishes = {shared: self._wish(shared) for shared in self.found}
        routers = {shared: why for shared in self.found if (why := finding.why_a_router(shared))}
        self._left_out += routers
        return wishes | routers

    def _asked(self, modules: Collection[nn.Module], part: str) -> Changes:
        changes = (o.changes for o in self.overrides if o.part == part and o.module in modules)
        return reduce(merged, changes, {})

    def _wish(self, shared: SharedWeight) -> Wish:
        asked = self._asked(shared.modules, WEIGHT)
        width = asked.get("bits") or asked.get("budget")
        if shared in self._left_out or (width or self.request.recipe.weight.dtype) == FLOAT:
            return "left float as asked"
        return (
            asked
            if width or self.is_table(shared) or "linear" in shared.kinds
            else "not a token table"
        )

    def settle(self, shared: SharedWeight, changes: Changes) -> WeightObserver:
        """What was asked for is kept; the choices of recipe and wrapper yield to the target."""
        table, is_table = self.request.settings, self.is_table(shared)
        base = table if is_table else Settings(target=table.target, seed=table.seed)
        asked = {
            key: value for key, value in merged(vars(base), changes).items() if value is not None
        }
        # A tied head's defaults win, since NPUs multiply only symmetric weights.
        defaults = wrapper_for(type(shared.modules[-1])).defaults[WEIGHT]
        usual = as_settings(vars(self.request.recipe.weight.over(defaults)))
        ranges = Spec(observer=asked.pop("method", usual.pop("method", "calibrated")))
        ranges.require("observer", *dict.fromkeys([*METHODS, *OBSERVERS]), Observer)
        if ranges.observer in ("minmax", "search"):
            asked["method"] = ranges.observer
        if asked.keys() & {"budget", "tiers"} or asked["codes"] != "even":
            settings = self._for_runtime(Settings(**asked))[0]
            return WeightObserver(shared, settings, is_table=is_table, ranges=None)
        errors = []
        wanted = usual | asked
        for place, group_size, grid in product(
            (0, -1),
            [wanted.get("group_size")] + ["row", 32] * ("group_size" not in asked),
            [wanted.get("grid")] + [None] * ("grid" not in asked),
        ):
            layout: Changes = {"grid": grid}
            layout["group_size"] = "row" if group_size == "tensor" else group_size
            settings = self._for_runtime(Settings(**wanted | layout))[place]
            try:
                settings.packed_format(shared.weight.shape[1])
            except InputError as error:
                errors.append(error)
                continue
            observed = group_size == "tensor" or ranges.observer not in METHODS
            spec = replace(ranges, granularity=group_size) if observed else None
            return WeightObserver(shared, settings, is_table=is_table, ranges=spec)
        raise errors[0]

    def offer(self, weight: WeightFit, asked: Changes) -> list[Settings]:
        """Without a target, a recipe keeps to the packed formats that an NPU takes."""
        if weight.settings.wants_adaptive:
            return [replace(weight.settings, budget=DEFAULT_BUDGET)]
        return packed_rungs(get_target(weight.settings.target or _NPU_TARGET).rungs, weight, asked)

    def _for_runtime(self, settings: Settings) -> list[Settings]:
        """The settings as the recipe's runtime would have them, and then as they are."""
        if not self.request.recipe.for_xnnpack or settings.target not in (None, _XNNPACK_TARGET):
            return [settings]
        dtype = settings.scale_dtype or (None if settings.wants_adaptive else torch.bfloat16)
        return [replace(settings, target=_XNNPACK_TARGET, scale_dtype=dtype), settings]

    def require_work(self, plan: Plan) -> None:
        if not self.wrappers(plan):
            raise InputError(f"nothing is left to quantize ({causes(plan)})")

    def wrappers(self, plan: Plan) -> list[Wrapper]:
        """In the model's order, and not yet installed."""
        weights = {m: w for w in plan.weights if isinstance(w, WeightObserver) for m in w.modules}
        served = {
            m for shared in self.found if shared not in self._left_out for m in shared.modules
        }
        wrappers = [
            wrapper_for(type(module))(
                name, module, weights.get(module), self._activations(name, module)
            )
            for name, module in self.model.named_modules()
            if module in served
        ]
        return [wrapper for wrapper in wrappers if wrapper.observers]

    def _activations(self, name: str, module: nn.Module) -> dict[str, ActivationObserver]:
        observers = {}
        for place, default in wrapper_for(type(module)).defaults.items():
            if place != WEIGHT:
                with naming(f"{name}.{place}"):
                    asked = Spec(**self._asked([module], place))
                    spec = asked.over(getattr(self.request.recipe, place)).over(default)
                    if spec.dtype != FLOAT:
                        observers[place] = ActivationObserver(spec)
        return observers
