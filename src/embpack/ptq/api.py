"""`prepare`, the changes of mode, and `convert`."""

from typing import Any, TypeVar

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.formats.packed import check_count
from embpack.nn.recipe_state import recipe_of
from embpack.ptq.fitting import Progress
from embpack.ptq.overrides import Overrides, match_overrides
from embpack.ptq.planning import Planner
from embpack.ptq.recording import DEFAULT_FIT_TOKENS, Recorder
from embpack.ptq.session import Session
from embpack.ptq.specs import Recipe, get_recipe
from embpack.ptq.wrappers import MODES, Mode, Wrapper
from embpack.quantizers import Settings

M = TypeVar("M", bound=nn.Module)

_SESSION = "_embpack_session"


def session_of(model: nn.Module) -> Session:
    if _SESSION not in vars(model):
        done = "is converted already" if recipe_of(model) else "is not prepared: call prepare first"
        raise InputError(f"this {type(model).__name__} {done}")
    return vars(model)[_SESSION]


def prepare(
    model: M,
    recipe: str | Recipe,
    *,
    overrides: Overrides | None = None,
    fit_tokens: int = DEFAULT_FIT_TOKENS,
    **settings: Any,
) -> M:
    """Wrap the model's tables and Linears, in place, and start calibrating. Returns the model.

    Args:
        recipe: "16a4w", "16a8w", "8a8w", "8da4w", "w4", "w8", or a `ptq.Recipe`.
        overrides: By glob over the names of modules or of observers ("lm_head.act_out"), the
            fields of a `ptq.Spec`, or None for float. A module's may also go by observer name.
        fit_tokens: How many calibration tokens the Linears are fitted on, which bounds the fit's
            time and memory. Activation ranges see every token.
        settings: Those of `quantize`, such as bits or budget, for the token table. Its `target`
            and `seed` hold for every weight.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"prepare takes an nn.Module, got {type(model).__name__}")
    if recipe_of(model) or any(_SESSION in vars(module) for module in model.modules()):
        state = "converted" if recipe_of(model) else "prepared"
        raise InputError(f"this {type(model).__name__} is {state} already")
    check_count("fit_tokens", fit_tokens, 1, 2**31)
    recipe = get_recipe(recipe)
    table = Settings(**settings)
    planner = Planner(model, recipe, table, match_overrides(model, overrides or {}))
    if not (wrapped := planner.wrappers()):
        reasons = "; ".join(f"{name}: {why}" for name, why in list(planner.skipped.items())[:3])
        raise InputError(f"nothing is left to quantize ({reasons})")
    session = Session(model, recipe.name, wrapped, Recorder(fit_tokens, table.seed))
    session.skipped = planner.skipped
    vars(model)[_SESSION] = session
    return model


def wrappers_of(model: nn.Module) -> dict[str, Wrapper]:
    """A prepared model's wrappers by module name; empty for any other model."""
    found = vars(model)[_SESSION].wrappers if _SESSION in vars(model) else []
    return {wrapper.name: wrapper for wrapper in found}


def set_mode(model: nn.Module, mode: Mode, *, progress: Progress | None = None) -> None:
    """Put every wrapper in "pass_through", "calibrating" or "quantized" mode.

    The codes are fitted on first entering "quantized". `progress` is then called with how many
    weights are fitted, and of how many.
    """
    if mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    session_of(model).set_mode(mode, progress)


def recalibrate(model: nn.Module) -> None:
    """Forget the activation ranges and calibrate again. Weights keep statistics and codes."""
    for wrapper in session_of(model).wrappers:
        wrapper.mode, wrapper.tokens = "calibrating", 0
        for observer in wrapper.activations.values():
            observer.reset()


def convert(model: M, *, progress: Progress | None = None) -> M:
    """Replace a calibrated model's simulation by packed modules, in place. Returns the model."""
    session = session_of(model)
    session.convert(progress)
    del vars(model)[_SESSION]
    return model
