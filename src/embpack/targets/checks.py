"""An export's check of itself: trials beside the packed model, and why the two differ."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from embpack.errors import CheckFailedError, first_line, option
from embpack.integrations.transformers.experts import has_experts
from embpack.nn.activations import ActivationQuantizer, map_input
from embpack.tasks.examples import ExampleInputs
from embpack.tasks.interface import TRIAL_TOKENS, Comparison, Interface
from embpack.tasks.tracing import untraced_copy

RUNTIME_ERROR = "an error"  # the finding where the runtime gave no result

# In float32, a graph differs from the model's own call only in the order of its sums.
SAME_FUNCTION_DB = 50.0
# A runtime that rounds also does so where no reference follows it, as in a 16-bit cache.
ROUNDED_DB = 30.0
# Rounding is chaotic: the least difference moves some values by a whole step, and so on. Two runs
# that round alike may thus end 3 dB further apart than either is from exact. The rest is chance.
_MARGIN_DB, _MARGIN_OF_ONE_VALUE_DB = 8.0, 20.0
_LEAST_DB = 3.0  # zeros have 0 dB, and unrelated values -3

# What a trial should give under the runtime's rounding.
Reference = Callable[[Comparison], Sequence[Tensor]]


@dataclass(frozen=True)
class Check:
    """`str` gives the line that is printed."""

    what: str
    finding: str
    status: Literal["passed", "warned", "failed", "not run"] = "passed"
    cause: str = ""

    def __str__(self) -> str:
        return f"{self.what}: {self.finding}" + (f"; {self.cause}" if self.cause else "")


def agreement_db(expected: Tensor, found: Tensor) -> float:
    """Signal to noise. Infinities and NaN must stand in the same places, and then do not count."""
    if expected.shape != found.shape:
        return -math.inf
    expected, found = expected.detach().double(), found.detach().double()
    same = (expected == found) | (expected.isnan() & found.isnan())
    noise = (expected - found).where(~same, 0).norm()
    # Some models forbid a token by the lowest float, which would drown any noise.
    signal = expected.where(expected.abs() < torch.finfo(torch.bfloat16).max / 2, 0).norm()
    if noise == 0:
        return math.inf
    return float(20 * (signal / noise).log10()) if noise.isfinite() else -math.inf


def least_agreement(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    if len(expected) != len(found):
        return -math.inf
    return min(map(agreement_db, expected, found), default=math.inf)


def compared(
    what: str, expected: Sequence[Tensor], found: Sequence[Tensor], least_db: float
) -> Check:
    """Of several outputs, the worst counts."""
    wanted, given = ([list(x.shape) for x in outputs] for outputs in (expected, found))
    if wanted != given:
        return Check(what, f"shapes {given}", "failed", f"the packed model gives {wanted}")
    if (db := least_agreement(expected, found)) == math.inf:
        return Check(what, "equal to the packed model's")
    finding = f"{db:.1f} dB against the packed model, of at least {least_db:.0f}"
    return Check(what, finding, "passed" if db >= least_db else "failed")


def round_input(layer: nn.Module, rounded: Callable[[Tensor], Tensor]) -> None:
    """For `Target.round_like_runtime`, with `partial(round_blocks, block=32)` or the like."""
    layer.register_forward_pre_hook(lambda _, *call: map_input(rounded, *call), with_kwargs=True)


def not_run(runtime: str, why: object) -> Check:
    return Check(runtime, "the file did not run", "not run", str(why))


def _unrounded(packed: nn.Module) -> nn.Module:
    """Without a recipe's activation quantizers."""
    if not any(isinstance(module, ActivationQuantizer) for module in packed.modules()):
        return packed
    for module in (copy := untraced_copy(packed)).modules():
        if isinstance(module, ActivationQuantizer):
            module.forward = nn.Identity().forward
    return copy


def _chaos_db(exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> float:
    """How near to `rounded` any right run comes. With few values, chance counts for more."""
    count = min((x.numel() for x in exact if x.numel()), default=1)
    margin = _MARGIN_DB + _MARGIN_OF_ONE_VALUE_DB / math.sqrt(count)
    return max(least_agreement(exact, rounded) - margin, _LEAST_DB)


def _without_rerouted(expected: Tensor, found: Tensor) -> Tensor:
    """`found`, less the errors of its worst rows: rounding sends a few tokens to other experts."""
    if expected.shape != found.shape or found.dim() < 2 or len(found) < 2:
        return found
    errors = (expected - found).flatten(1).norm(dim=1).nan_to_num(0, 0)
    worst = errors.topk(math.ceil(len(errors) / 8)).indices
    return found.index_copy(0, worst, expected[worst])


@torch.no_grad()
def judge(
    packed: nn.Module,
    runtime: str,
    trial: Comparison,
    opened: Any,
    least_db: float,
    *,
    reference: Reference | None = None,
    twin: Any = None,
) -> Check:
    """The limit is `least_db`, or less where the measured effect of rounding demands it.

    `twin` runs in PyTorch what was traced, which tells another function from rounding.
    """
    what, random_state = f"{trial.what} in {runtime}", torch.get_rng_state()
    try:
        own = trial.expected(packed)
        is_repeatable = torch.equal(random_state, torch.get_rng_state())
    except Exception as error:  # any model's code
        cause = f"the model's own call refuses the trial's inputs ({first_line(error)})"
        return Check(what, "not compared", "not run", cause)
    try:
        found = trial.found(opened)
    except Exception as error:  # no runtime's errors have a narrower base
        return Check(what, RUNTIME_ERROR, "failed", first_line(error))
    if not -math.inf < least_agreement(own, found) < SAME_FUNCTION_DB:
        return compared(what, own, found, least_db)
    unrounded = _unrounded(packed)
    exact = own if is_repeatable and unrounded is packed else trial.expected(unrounded)
    expected = reference(trial) if reference else own
    # One rerouted token would set the limit of a short output, so there the first output sets it.
    measured = slice(1 if (is_routed := has_experts(packed)) else None)
    least_db = min(least_db, _chaos_db(exact[measured], expected[measured]))
    if is_routed and least_db < SAME_FUNCTION_DB:
        found = list(map(_without_rerouted, expected, found))
    check = compared(what, expected, found, least_db)
    same_function = min(SAME_FUNCTION_DB, _chaos_db(exact, own))
    if twin is not None and least_agreement(own, trial.found(twin)) < same_function:
        cause = (
            f"that is not rounding: {type(packed).__name__} does something that the exported "
            "interface leaves out, such as another mask, position or preparation of the text"
        )
        return replace(compared(what, own, found, same_function), status="failed", cause=cause)
    if check.status == "passed":
        return check
    cause = "the runtime computes another function for this family or these settings, or tracing "
    cause += "fixed a choice that the model makes anew for each input"
    return replace(check, cause=cause)


def run_trials(
    interface: Interface,
    runtime: str,
    opened: Any,
    least_db: float,
    *,
    tokens: int = TRIAL_TOKENS,
    reference: Reference | None = None,
    twin: Any = None,
) -> list[Check]:
    """`opened` is what the target's `open` gave."""
    if isinstance(interface, ExampleInputs):
        trials = interface.trials(tokens, opened.takes)
    else:
        trials = interface.trials(tokens)
    packed = interface.task.model
    return [
        judge(packed, runtime, each, opened, least_db, reference=reference, twin=twin)
        for each in trials
    ]


def enforce(checks: Sequence[Check]) -> None:
    if failed := next((check for check in checks if check.status == "failed"), None):
        raise CheckFailedError(
            f"the export does not compute what the packed model does, so nothing was written. "
            f"{failed}. {option('check', False)} writes it all the same"
        )


def warn_of(checks: Sequence[Check]) -> None:
    for check in checks:
        if check.status != "passed":
            warnings.warn(str(check), stacklevel=3)
