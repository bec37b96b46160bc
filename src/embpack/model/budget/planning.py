"""With a size, every matrix is planned, and those that were given no width are left open."""

from collections.abc import Sequence
from dataclasses import replace

from embpack.errors import InputError
from embpack.formats.rungs import OWN_RUNGS, Role, Rung
from embpack.formats.targets import get_target
from embpack.model.finding import SharedWeight, why_a_router
from embpack.model.overrides import Changes, merged
from embpack.model.planning import Plan, Planner, causes
from embpack.model.weights import WeightFit
from embpack.quantizers import Settings
from embpack.quantizers.settings import DEFAULT_BUDGET
from embpack.torch_internals import own_parameters

_LAYOUT = ("group_size", "grid", "scale_dtype")
_LEAST_WEIGHTS, _LEAST_SIDE = 512, 8  # below these, scales and the header eat what the codes save


def role_of(weight: WeightFit) -> Role:
    if weight.looked_up:
        return "tied" if weight.multiplied else "lookup"
    return "head" if weight.is_table else "layer"


def packed_rungs(rungs: Sequence[Rung], weight: WeightFit, asked: Changes) -> list[Settings]:
    """The weight's settings on each rung, as far as they agree with what was asked."""
    own = {key: asked[key] for key in _LAYOUT if asked.get(key) is not None}
    base: Changes = vars(weight.settings) | {"budget": None, "tiers": None, "codes": "even"}
    found = {}
    for rung in rungs:
        fields: Changes = {"bits": rung.bits, "group_size": rung.group_size, "grid": rung.grid}
        if role_of(weight) in rung.roles:
            try:
                settings = Settings(**base | fields | own)
                found[settings.packed_format(weight.shape[1])] = settings
            except InputError:  # the target does not take it at this width
                continue
    return list(found.values())


def open_settings(weight: WeightFit, asked: Changes, *, trellis: bool) -> list[Settings]:
    """The settings of an adaptive table, or else each packed format's."""
    settings = weight.settings
    target = settings.target and get_target(settings.target)
    if asked.get("group_size") or asked.get("grid"):
        return packed_rungs(target.rungs if target else OWN_RUNGS, weight, asked)
    if target and not (asked.get("tiers") or role_of(weight) in target.adaptive_roles):
        return packed_rungs(target.rungs, weight, asked)
    plain = target or not trellis or settings.method == "minmax"
    codes = settings.codes if plain else "trellis"
    return [replace(settings, budget=DEFAULT_BUDGET, codes=codes)]


class SizePlanner(Planner):
    """The request's width or budget is the tables', and its other settings are every matrix's."""

    def why_not_by_default(self, shared: SharedWeight) -> str | None:
        shape = own_parameters(shared.modules[0]).get("weight")
        if shape is not None and (shape.numel() < _LEAST_WEIGHTS or min(shape.shape) < _LEAST_SIDE):
            return "too small to gain from it"
        is_other_lookup = shared.is_looked_up and not self.is_table(shared)
        is_for_target = self.request.settings.target is not None
        return "not a token table" if is_other_lookup and is_for_target else None

    def obstacle(self, shared: SharedWeight) -> str | None:
        if reason := super().obstacle(shared) or why_a_router(shared):
            return reason
        name, width = self.request.settings.target, shared.weight.shape[1]
        if name is not None:
            weight = WeightFit(shared, Settings(target=name), is_table=self.is_table(shared))
            if not open_settings(weight, {}, trellis=False):
                return f"target {name} has no format for a {role_of(weight)} of width {width}"
        return None

    def asked(self, shared: SharedWeight, changes: Changes) -> Changes:
        given = vars(self.request.settings)
        if not self.is_table(shared):
            given = given | {"bits": None, "budget": None, "prune": False}
        return merged(given, changes)

    def settle(self, shared: SharedWeight, changes: Changes) -> WeightFit:
        settings = Settings(**self.asked(shared, changes))
        return WeightFit(shared, settings, is_table=self.is_table(shared), in_turn=True)

    def offer(self, weight: WeightFit, asked: Changes) -> list[Settings]:
        return open_settings(weight, asked, trellis=not self.request.even_codes)

    def require_work(self, plan: Plan) -> None:
        if not plan.weights:
            raise InputError(
                f"found no matrix to quantize in {type(self.model).__name__}: "
                + (causes(plan) or "it has no nn.Linear, nn.Embedding or nn.EmbeddingBag")
            )
