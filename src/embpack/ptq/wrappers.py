"""Wrappers go around a module's own forward, and observe or simulate what passes through it."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, TypeVar, get_args

from torch import Tensor, nn

from embpack.errors import InputTypeError, naming
from embpack.model.intercept import Call, Forward, Intercept
from embpack.model.weights import float_parameter, showing
from embpack.nn.activations import ActivationQuantizer, map_input
from embpack.nn.conversion import OTHER_KINDS, ModuleKind, module_kind
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.simulation import SimulatedTable
from embpack.ptq.specs import Spec
from embpack.ptq.weights import WeightObserver

Mode = Literal["pass_through", "calibrating", "quantized"]
MODES: tuple[Mode, ...] = get_args(Mode)

_ACTIVATION = Spec(dtype="uint8", symmetric=False, granularity="tensor", observer="minmax")
_WEIGHT = Spec(dtype="int8", granularity="channel", observer="calibrated")


class Wrapper(Intercept):
    """Takes the place of one module's `forward`. The module keeps its class, name and parameters.

    Attributes:
        kind: How the module uses its `weight`.
        defaults: Its observers by name, with the settings that a recipe or an override may beat.
        weight: The weight observer, unless the weight stays float.
        activations: The observers of the activations that are quantized.
    """

    kind: ClassVar[ModuleKind]
    defaults: ClassVar[Mapping[str, Spec]]
    transposed: ClassVar[bool] = False  # the weight is stored as [inputs, outputs]

    def __init__(
        self,
        name: str,
        module: nn.Module,
        weight: WeightObserver | None,
        activations: dict[str, ActivationObserver],
    ) -> None:
        super().__init__(module, self._serve)
        self.name = name
        self.weight = weight
        self.activations = activations
        self.mode: Mode = "calibrating"
        self.quantizers: dict[str, ActivationQuantizer] = {}
        self.tokens = 0  # rows of output in calibrating mode
        self.unpadded: Callable[[Tensor], Tensor] = Tensor.detach

    @property
    def observers(self) -> dict[str, WeightObserver | ActivationObserver]:
        return {**({"weight": self.weight} if self.weight else {}), **self.activations}

    @property
    def lacks_calibration(self) -> bool:
        blind = self.weight is not None and self.weight.lacks_inputs
        return blind or not all(each.is_ready for each in self.activations.values())

    @property
    def range_bytes(self) -> int:
        """At least what its activations' ranges take in a saved file."""
        channels = max(float_parameter(self.module).shape)
        by_channel = [each.spec.granularity == "channel" for each in self.activations.values()]
        return sum(len(json.dumps(self.name)) + 136 + 30 * channels * each for each in by_channel)

    def _serve(self, call: Call, forward: Forward) -> Tensor:
        if self.mode == "quantized":
            return self.simulate(call.args, call.kwargs, self.quantizers)
        output = forward(*call.args, **call.kwargs)
        if self.mode == "calibrating":
            self.tokens += output.shape[:-1].numel()
            for place, observer in self.activations.items():
                with naming(f"{self.name}.{place}"):
                    observer.observe(self.unpadded(call.input if place == "act_in" else output))
        return output

    def quantized_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """What runs while `module.weight` is the simulated table: the module's own forward."""
        return self.__wrapped__(*args, **kwargs)

    def simulated_weight(self) -> AbstractContextManager[None]:
        """Let `module.weight` read as the fitted table, as it will after `convert`."""
        if self.weight is None or not self.weight.is_fitted:
            return nullcontext()
        return showing(self.module, SimulatedTable(self.weight, float_parameter(self.module)))

    def scales_at(self, place: str) -> Tensor | None:
        """What the converted model's input or output will have been divided by."""
        if self.weight is None:
            return None
        return self.weight.column_scales if place == "act_in" else self.weight.row_scales

    def freeze_ranges(self) -> None:
        self.quantizers = {
            place: observer.quantizer(self.scales_at(place))
            for place, observer in self.activations.items()
            if observer.is_ready
        }

    def simulate(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], quantizers: Mapping[str, nn.Module]
    ) -> Tensor:
        act_in, act_out = quantizers.get("act_in"), quantizers.get("act_out")
        if self.weight is not None and self.weight.is_fitted:
            table = SimulatedTable(self.weight, float_parameter(self.module))
            call = Call(self.module, args, kwargs)
            return self.weight.run(call, self.quantized_forward, table, act_in, act_out)
        if act_in is not None:
            args, kwargs = map_input(act_in, args, kwargs)
        output = self.__wrapped__(*args, **kwargs)
        return output if act_out is None else act_out(output)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, {self.mode}: {', '.join(self.observers)})"


W = TypeVar("W", bound=type[Wrapper])

_WRAPPERS: dict[type | str, type[Wrapper]] = {}


def register_wrapper(module_type: type[nn.Module] | str) -> Callable[[W], W]:
    """Decorate a `Wrapper` subclass to make it serve `module_type` and its subclasses.

    The type may be given by its dotted name, which spares importing its package.
    """
    if not (isinstance(module_type, str) or issubclass(module_type, nn.Module)):
        raise InputTypeError(
            "register_wrapper takes a module's type, as in @register_wrapper(MyLayer)"
        )

    def register(wrapper: W) -> W:
        if not hasattr(wrapper, "kind"):
            raise InputTypeError(
                f"{wrapper.__name__} must subclass LinearWrapper, EmbeddingWrapper or "
                "EmbeddingBagWrapper"
            )
        _WRAPPERS[module_type] = wrapper
        if isinstance(module_type, type) and module_kind(object.__new__(module_type)) is None:
            OTHER_KINDS[module_type] = wrapper.kind
        return wrapper

    return register


def find_wrapper(module_type: type) -> type[Wrapper] | None:
    for base in module_type.__mro__:
        for key in (base, f"{base.__module__}.{base.__qualname__}"):
            if key in _WRAPPERS:
                return _WRAPPERS[key]
    return None


def wrapper_for(module_type: type) -> type[Wrapper]:
    """The wrapper registered for a type, or for its nearest base class."""
    if (wrapper := find_wrapper(module_type)) is None:
        name = module_type.__name__
        raise InputTypeError(
            f"there is no wrapper for {name}. To add one, subclass the wrapper of embpack.ptq "
            f"whose module is most alike and decorate it: @register_wrapper({name}) "
            f"class {name}Wrapper(LinearWrapper): ..."
        )
    return wrapper


@register_wrapper(nn.Embedding)
class EmbeddingWrapper(Wrapper):
    """By default each row has its own scale and zero point."""

    kind: ClassVar[ModuleKind] = "embedding"
    defaults: ClassVar = {"weight": Spec(symmetric=False).over(_WEIGHT), "act_out": _ACTIVATION}


@register_wrapper(nn.EmbeddingBag)
class EmbeddingBagWrapper(EmbeddingWrapper):
    kind = "bag"


@register_wrapper(nn.Linear)
class LinearWrapper(Wrapper):
    """By default the weight is symmetric, with a scale for each output channel."""

    kind = "linear"
    defaults: ClassVar = {
        "weight": Spec(symmetric=True).over(_WEIGHT),
        "act_in": _ACTIVATION,
        "act_out": _ACTIVATION,
    }


@register_wrapper("transformers.pytorch_utils.Conv1D")
class Conv1DWrapper(LinearWrapper):
    """GPT-2's Linear, whose weight is stored transposed."""

    transposed = True
