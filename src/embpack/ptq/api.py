"""`prepare`, the changes of mode, and `convert`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.integrations.kinds import kind_of
from embpack.model import Request
from embpack.model.fitting import FITTING
from embpack.model.request import DEFAULT_FIT_TOKENS, Overrides
from embpack.nn.recipe_state import recipe_of
from embpack.progress import Counts, listening
from embpack.ptq.session import SESSION_ATTRIBUTE, Session
from embpack.ptq.specs import Recipe, get_recipe
from embpack.ptq.wrappers import MODES, Mode, Wrapper

M = TypeVar("M", bound=nn.Module)
Progress = Callable[[int, int], None]  # weights fitted, of how many


def session_of(model: nn.Module) -> Session:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a prepared model, got {type(model).__name__}")
    if SESSION_ATTRIBUTE not in vars(model):
        done = "is converted already" if recipe_of(model) else "is not prepared: call prepare first"
        raise InputError(f"this {type(model).__name__} {done}")
    return vars(model)[SESSION_ATTRIBUTE]


def _counting(progress: Progress | None) -> AbstractContextManager[None]:
    def count(task: str, done: int, total: int) -> None:
        if progress and task == FITTING:
            progress(done, total)

    return listening(progress and Counts(count))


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
        overrides: By glob over the names of modules or of observers ("lm_head.act_out"), a dict of
            settings, or None for float. The settings of all the globs that match are merged.
        fit_tokens: How many calibration tokens the Linears are fitted on, which bounds the fit's
            time and memory. Activation ranges see every token.
        settings: Those of `quantize_model`. The likes of bits or budget are for the token table,
            while `target` and `seed` hold for every weight. `calibration` is run at once.
    """
    kind = kind_of(model, settings.pop("tokenizer", None))
    request = Request.of(
        recipe=get_recipe(recipe), overrides=overrides, fit_tokens=fit_tokens, **settings
    )
    with kind.taken_apart(request):
        session = Session(kind, request)
        session.open()
        try:
            if request.calibration is not None:
                session.calibrate()
        except BaseException:
            session.close()
            raise
    return model


def wrappers_of(model: nn.Module) -> dict[str, Wrapper]:
    """A prepared model's wrappers by module name; empty for any other model."""
    found = session_of(model).wrappers if SESSION_ATTRIBUTE in vars(model) else []
    return {wrapper.name: wrapper for wrapper in found}


def set_mode(model: nn.Module, mode: Mode, *, progress: Progress | None = None) -> None:
    """Put every wrapper in "pass_through", "calibrating" or "quantized" mode.

    The codes are fitted on first entering "quantized". `progress` is then called with how many
    weights are fitted, and of how many.
    """
    if mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    with _counting(progress):
        session_of(model).set_mode(mode)


def recalibrate(model: nn.Module) -> None:
    """Forget the activation ranges and calibrate again. Weights keep statistics and codes."""
    set_mode(model, "calibrating")
    for wrapper in session_of(model).wrappers:
        wrapper.tokens = 0
        for observer in wrapper.activations.values():
            observer.reset()


def convert(model: M, *, progress: Progress | None = None) -> M:
    """Replace a calibrated model's simulation by quantized modules, in place.

    Returns the model; `ptq.report_of(model)` then says what was done.
    """
    with _counting(progress):
        session_of(model).convert()
    return model
