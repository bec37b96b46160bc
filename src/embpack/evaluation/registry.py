"""The methods by name: ours, those that users register, and those of installed packages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

from embpack.errors import InputError, InputTypeError, MissingExtraError
from embpack.evaluation.options import Options
from embpack.evaluation.run import Run
from embpack.evaluation.runners import (
    AnswerRunner,
    ImageRunner,
    InfillRunner,
    LogitsRunner,
    MediaRunner,
    VectorRunner,
)

ENTRY_POINT_GROUP = "embpack.methods"
RUNNER_NAMES: dict[type, str] = {
    LogitsRunner: "a causal language model",
    InfillRunner: "a masked or encoder-decoder language model",
    VectorRunner: "an encoder",
    AnswerRunner: "a model with a task head",
    MediaRunner: "a language model that takes sounds or images",
    ImageRunner: "a dual encoder",
}

Figures = dict[str, Any]
Measure = Callable[[Run], Mapping[str, Any]]
F = TypeVar("F", bound=Measure)


@dataclass(frozen=True)
class EvalMethod:
    name: str
    measure: Measure
    runners: tuple[type, ...] = (object,)
    needs_reference: bool = True
    prepare: Callable[[Options], object] | None = None

    def require_served_by(self, runner: object, role: str) -> None:
        if not isinstance(runner, self.runners):
            needs = " or ".join(RUNNER_NAMES.get(kind, kind.__name__) for kind in self.runners)
            fitting = [name for name, m in _METHODS.items() if isinstance(runner, m.runners)]
            raise InputError(
                f"method {self.name} needs {needs}, which the {role} is not; "
                f"these fit it: {', '.join(fitting)}"
            )


_METHODS: dict[str, EvalMethod] = {}


def register_method(
    name: str,
    *,
    runner: type | tuple[type, ...] = object,
    needs_reference: bool = True,
    prepare: Callable[[Options], object] | None = None,
) -> Callable[[F], F]:
    """Decorate a function from a `Run` to a dict of figures, to make it the method `name`.

    Args:
        runner: The kind or kinds of runner that can serve it, such as LogitsRunner.
        needs_reference: Whether to refuse a run without a reference.
        prepare: Called with the options before any model is loaded, so that bad input is refused
            quickly. Its result becomes `run.prepared`.
    """
    if not isinstance(name, str):
        raise InputTypeError('register_method takes a name, as in @register_method("entropy")')
    kinds = runner if isinstance(runner, tuple) else (runner,)

    def register(measure: F) -> F:
        taken = _METHODS.get(name)
        # A notebook cell that runs again may replace its own method.
        if taken is not None and taken.measure.__module__ != measure.__module__:
            raise InputError(f"method {name} is already defined, in {taken.measure.__module__}")
        _METHODS[name] = EvalMethod(name, measure, kinds, needs_reference, prepare)
        return measure

    return register


def get_method(name: str) -> EvalMethod:
    if name in _METHODS:
        return _METHODS[name]
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known = ", ".join(sorted({*_METHODS, *installed.names}))
        raise InputError(f"unknown method {name!r}; choose from {known}")
    try:
        loaded = installed[name].load()  # a decorated function registers itself here
    except ImportError as error:
        raise MissingExtraError(f"method {name} cannot be imported: {error}") from error
    if name in _METHODS:
        return _METHODS[name]
    if not callable(loaded):
        raise InputTypeError(f"entry point {installed[name].value} defines no method {name}")
    return EvalMethod(name, loaded)
