"""Which weights a request reaches, and what it asks of each."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import reduce
from itertools import groupby

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.integrations.transformers.structure import is_further_table
from embpack.nn import module_kind
from embpack.pipeline.overrides import Changes, Matcher, by_module_name, merged, most_specific_last
from embpack.pipeline.recipes import FLOAT, WEIGHT, Recipe
from embpack.pipeline.request import Counts, Request
from embpack.pipeline.weights import SharedWeight, find_weights, why_a_router, why_not_by_default
from embpack.tasks.base import Task
from embpack.torch_internals import own_parameters

Wish = Changes | str  # what the overrides ask of a weight, or why it is left alone

_LEAST_WEIGHTS, _LEAST_SIDE = 512, 8  # below these, scales and the header eat what the codes save


class Selection:
    """A glob that matches any of a weight's tied modules speaks for all of them.

    Attributes:
        wishes: For each weight that is to be quantized, or that is worth a word on why it is not.
        left_out: The weights whose modules a recipe leaves wholly alone, activations too.
    """

    def __init__(self, task: Task, request: Request) -> None:
        self._model, self._request = task.model, request
        self.found, self._token_tables = find_weights(task.model), task.token_tables()
        self._matcher = Matcher(task.model, self._parts, self._require_wrapper)
        self._overrides = self._matcher.overrides(request.overrides)
        self.left_out: Collection[SharedWeight] = ()
        recipe = request.recipe
        self.wishes = self._most_specific() if recipe is None else self._merged(recipe)

    def is_table(self, shared: SharedWeight) -> bool:
        known = [self._token_tables[m] for m in shared.modules if m in self._token_tables]
        return any(known) if known else shared.is_looked_up

    def asked(self, modules: Collection[nn.Module], part: str) -> Changes:
        """The settings of all the overrides that reach this part of these modules."""
        changes = (o.changes for o in self._overrides if o.part == part and o.module in modules)
        return reduce(merged, changes, {})

    def counts(self, chosen: list[SharedWeight]) -> dict[SharedWeight, Counts]:
        """The request's importance, by the weights that it is for."""
        importance = self._request.importance
        if importance is None:
            return {}
        if isinstance(importance, Mapping):
            globs = most_specific_last(importance)
            return {shared: importance[glob] for glob in globs for shared in self._named([glob])}
        tables = list(filter(self.is_table, chosen)) if self._request.is_whole else chosen
        fitting = [shared for shared in tables if len(shared.weight) == len(importance)]
        further = (shared for shared in tables if fitting and is_further_table(shared.name))
        shorter = {shared: importance[: len(shared.weight)] for shared in further}
        return dict.fromkeys(fitting or tables[:1], importance) | shorter

    def _parts(self, module: nn.Module) -> Collection[str]:
        if (context := self._request.recipe_context) is None:
            return (WEIGHT,) if module_kind(module) else ()
        with suppress(InputTypeError):
            return context.defaults_of(type(module))
        return ()

    def _require_wrapper(self, module_type: type) -> None:
        if (context := self._request.recipe_context) is not None:
            context.defaults_of(module_type)

    def _holding(self, modules: Collection[nn.Module]) -> list[SharedWeight]:
        return [shared for shared in self.found if any(m in modules for m in shared.modules)]

    def _named(self, globs: Collection[str]) -> list[SharedWeight]:
        return self._holding({module for glob in globs for module in self._matcher.modules(glob)})

    def _why_not_by_default(self, shared: SharedWeight) -> str | None:
        if self._request.size is None:
            return why_not_by_default(shared, self._token_tables)
        own = own_parameters(shared.modules[0]).get("weight")
        if own is not None and (own.numel() < _LEAST_WEIGHTS or min(own.shape) < _LEAST_SIDE):
            return "too small to gain from it"
        is_other_lookup = shared.is_looked_up and not self.is_table(shared)
        target = self._request.settings.target
        is_left = is_other_lookup and target and not target.packs_positions
        return "not a token table" if is_left else None

    def _most_specific(self) -> dict[SharedWeight, Wish]:
        """Without a recipe, `only` replaces the default choice, and one override wins whole."""
        reasons = {shared: self._why_not_by_default(shared) for shared in self.found}
        tables = [shared for shared in self.found if shared.is_looked_up or not reasons[shared]]
        wishes: dict[SharedWeight, Wish] = {shared: reasons[shared] or {} for shared in tables}

        def wish(glob: str, named: list[SharedWeight], changes: Changes) -> None:
            if changes.get("bits") == FLOAT:
                left = [shared for shared in named if shared in wishes]
                wishes.update(dict.fromkeys(left, f"left alone, as {glob!r} asks"))
                return
            # Only a glob that names no table can mean other Linear layers.
            for shared in [shared for shared in named if shared in tables] or named:
                earlier = wishes.get(shared)
                counts = earlier.get("importance") if isinstance(earlier, dict) else None
                wishes[shared] = {"importance": counts} | changes

        if self._request.only:
            wishes = dict.fromkeys(wishes, "not among those asked for")
        for glob in self._request.only:
            wish(glob, self._named([glob]), {})
        for glob, matches in groupby(self._overrides, lambda override: override.glob):
            overrides = by_module_name(list(matches))
            wish(glob, self._holding({each.module for each in overrides}), overrides[0].changes)
        for glob in self._request.skip:
            wish(glob, self._named([glob]), {"bits": FLOAT})
        return wishes

    def _merged(self, recipe: Recipe) -> dict[SharedWeight, Wish]:
        """A recipe reaches every Linear too, and merges the settings of all globs that match."""
        if not self.found:
            self._require_wrapper(type(self._model))
        if any(parameter.is_meta for parameter in self._model.parameters()):
            raise InputError("the model is on the meta device and holds no values: load it first")
        only, skip = self._named(self._request.only) or self.found, self._named(self._request.skip)
        routers = {shared: why for shared in self.found if (why := why_a_router(shared))}
        self.left_out = {s for s in self.found if s in skip or s not in only or s in routers}

        def wish(shared: SharedWeight) -> Wish:
            asked = self.asked(shared.modules, WEIGHT)
            width = asked.get("bits") or asked.get("budget")
            if shared in self.left_out or (width or recipe.weight.dtype) == FLOAT:
                return "left float as asked"
            is_wanted = width or self.is_table(shared) or "linear" in shared.kinds
            return asked if is_wanted else "not a token table"

        return {shared: routers.get(shared) or wish(shared) for shared in self.found}
