"""Wrappers go around a module's own forward, and observe or simulate what passes through it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, get_args

from torch import Tensor, nn
from torch.nn import functional

from embpack.errors import InputError
from embpack.nn import PackedWeight
from embpack.nn.activations import ActivationQuantizer, first_input, map_input
from embpack.nn.conversion import ModuleKind
from embpack.ptq.patch import ForwardPatch
from embpack.ptq.ranges import ActivationObserver
from embpack.ptq.registry import register_wrapper
from embpack.ptq.simulation import SimulatedTable
from embpack.ptq.specs import Spec
from embpack.ptq.weights import WeightObserver

Mode = Literal["pass_through", "calibrating", "quantized"]
MODES: tuple[Mode, ...] = get_args(Mode)

_ACTIVATION = Spec(dtype="uint8", symmetric=False, granularity="tensor", observer="minmax")
_WEIGHT = Spec(dtype="int8", granularity="channel", observer="calibrated")


class Wrapper(ForwardPatch):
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
        super().__init__(module)
        self.name = name
        self.weight = weight
        self.activations = activations
        self.mode: Mode = "calibrating"
        self.quantizers: dict[str, ActivationQuantizer] = {}
        self.tokens = 0  # rows of output in calibrating mode
        # Serves the calls instead while the layers are fitted.
        self.detour: Callable[..., Tensor] | None = None

    @property
    def observers(self) -> dict[str, WeightObserver | ActivationObserver]:
        return {**({"weight": self.weight} if self.weight else {}), **self.activations}

    @property
    def lacks_calibration(self) -> bool:
        weight = self.weight
        blind = weight and weight.wants_inputs and not (weight.is_fitted or weight.samples)
        return bool(blind) or not all(each.is_ready for each in self.activations.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.detour is not None:
            return self.detour(self, args, kwargs)
        if self.mode == "quantized":
            return self.simulate(args, kwargs, self.quantizers)
        output = self.__wrapped__(*args, **kwargs)
        if self.mode == "calibrating":
            self._observe(first_input(args, kwargs), output)
        return output

    def quantized_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """What runs while `module.weight` is the simulated table: the module's own forward."""
        return self.__wrapped__(*args, **kwargs)

    @contextmanager
    def simulated_weight(self) -> Iterator[None]:
        """Let `module.weight` read as the fitted table, as it will after `convert`."""
        attributes = vars(self.module)  # an entry here hides the Parameter of the same name
        if self.weight is None or not self.weight.is_fitted or "weight" in attributes:
            yield
            return
        parameter: Any = self.module._parameters["weight"]
        table = SimulatedTable(self.weight, parameter.T if self.transposed else parameter)
        attributes["weight"] = PackedWeight(table, self.transposed)
        try:
            yield
        finally:
            del attributes["weight"]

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
        if (columns := self.scales_at("act_in")) is not None:
            args, kwargs = map_input(lambda x: x / columns.to(x), args, kwargs)
        if "act_in" in quantizers:
            args, kwargs = map_input(quantizers["act_in"], args, kwargs)
        with self.simulated_weight():
            fitted = self.weight is not None and self.weight.is_fitted
            output = (self.quantized_forward if fitted else self.__wrapped__)(*args, **kwargs)
        if "act_out" not in quantizers:
            return output
        if (rows := self.scales_at("act_out")) is None:
            return quantizers["act_out"](output)
        return quantizers["act_out"](output / rows.to(output)) * rows.to(output)

    def _observe(self, x: Tensor, output: Tensor) -> None:
        self.tokens += output.shape[:-1].numel()
        for place, observer in self.activations.items():
            try:
                observer.observe(x if place == "act_in" else output)
            except ValueError as error:
                raise InputError(f"{self.name}.{place}: {error}") from None
        if self.weight is not None:
            self.weight.observe(self.module, x, output)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, {self.mode}: {', '.join(self.observers)})"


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

    def quantized_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        module: Any = self.module  # its own addmm would decode the whole table
        return functional.linear(first_input(args, kwargs), module.weight.T, module.bias)
