"""What the fit may assume of a transformers model: where scales fold, and the residual streams.

Both are read from gradients in a hollow copy of the model, once for each kind of block. A fold is
then tried with powers of two as its scales, and stands only if no bit of the output changes.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embpack.integrations.transformers.hollow import EXPERTS, float_class, hollow, parameter_shapes
from embpack.integrations.transformers.structure import is_transformers_model
from embpack.nn import module_kind
from embpack.torch_internals import tree_leaves, tree_map_only

_TOKENS = 3
_OCTAVES = 10  # trial scales go so far either way, which also finds a clamp
_TOLERANCE = 1e-3
_OFFSETS = (0.0, 1.0)  # what a norm may add to its weight


@dataclass(frozen=True, eq=False)
class Fold:
    """Dividing `producer`'s output channels and multiplying the `consumers`' weight columns by the
    same scales leaves the model's function as it is.

    Attributes:
        producer: A Linear, or a norm that ends by applying `offset + weight` and any `bias`.
        width: How many channels it has. Those of a fused projection do not all take part.
        channels: Its channel for each column, unless they are one to one.
    """

    producer: nn.Module
    consumers: tuple[nn.Module, ...]
    width: int
    channels: Tensor | None = None
    offset: float = 0.0

    def for_columns(self, per_channel: Tensor) -> Tensor:
        return per_channel if self.channels is None else per_channel[self.channels]


class Stream(NamedTuple):
    """The residual stream that a Linear's output is added to."""

    module: nn.Module  # whose input it is
    factor: float  # the stream's multiplier in that sum, over the output's


@dataclass(frozen=True)
class Structure:
    folds: list[Fold] = field(default_factory=list)
    streams: dict[nn.Module, Stream] = field(default_factory=dict)  # by Linear

    def __or__(self, more: "Structure") -> "Structure":
        return Structure(self.folds + more.folds, self.streams | more.streams)

    def moved(self, to: Callable[[Any], Any]) -> "Structure":
        """With `to(module)` in the place of each module."""
        return Structure(
            [
                replace(fold, producer=to(fold.producer), consumers=tuple(map(to, fold.consumers)))
                for fold in self.folds
            ],
            {to(layer): Stream(to(module), by) for layer, (module, by) in self.streams.items()},
        )


def divided(parameter: Tensor, divisors: Tensor, offset: float = 0.0) -> Tensor:
    """A producer's weight or bias, for channels that are so many times smaller."""
    wide = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
    return ((wide + offset) / divisors - offset).to(parameter.dtype)


_FOUND: dict[Hashable, Structure] = {}  # by the kind of model, with names in place of modules


def structure_of(model: nn.Module) -> Structure:
    """Of the transformers models in it. Their weights play no part, and may be quantized."""
    structure = Structure()
    for inner in filter(is_transformers_model, model.modules()):
        if list(_blocks(inner)):
            if (key := (repr(vars(inner.config)), _kind(inner))) not in _FOUND:
                _FOUND[key] = _examine(inner)
            structure |= _FOUND[key].moved(inner.get_submodule)
    return structure


def _parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but not into routed experts or Linears."""
    yield path, module
    for name, child in () if module_kind(module) else module.named_children():
        if name != EXPERTS:
            yield from _parts(child, f"{path}.{name}".lstrip("."))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList):
            yield child
        elif not is_transformers_model(child):
            yield from _blocks(child)


def _kind(module: nn.Module) -> Hashable:
    """Equal for modules that differ only in their weights' values, and in numbering."""

    def settings(part: nn.Module) -> Hashable:
        plain = (item for item in vars(part).items() if type(item[1]) in (bool, float, str))
        return frozenset(item for item in plain if item[0] != "training" and item[0][0] != "_")

    return tuple(
        (name, float_class(part), frozenset(parameter_shapes(part).items()), settings(part))
        for name, part in _parts(module)
    )


def _examine(model: Any) -> Structure:
    """By name. A model that does not run hollow has no known structure."""
    with (
        suppress(Exception),  # the model's code may raise anything
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        # Any such mode doubles the time of these small operators.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        model = hollow(model)
        for run in _ways_to_run(model):
            with suppress(Exception):
                names = {module: name for name, module in model.named_modules()}
                return _structure(model, run).moved(names.__getitem__)
    return Structure()


def _ways_to_run(model: Any) -> Iterator[Callable[[], Any]]:
    takes, blocks = inspect.signature(model.forward).parameters, list(_blocks(model))
    states = torch.randn(1, _TOKENS, getattr(model.config, "hidden_size", 1), dtype=torch.float32)
    if "input_ids" in takes:
        inputs: dict[str, Any] = {"input_ids": torch.arange(_TOKENS)[None] + 3}
        inputs |= {"use_cache": False} if "use_cache" in takes else {}
        if "encoder_hidden_states" in takes:
            yield partial(model, **inputs, encoder_hidden_states=states)
        yield partial(model, **inputs)

    def alone(block: nn.Module) -> Any:
        """A tower for sound or images would take far longer on a whole input."""
        _, *others = inspect.signature(block.forward).parameters.values()
        needed = (p for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
        return block(states.clone(), *(None for _ in needed))

    if "input_ids" not in takes:
        yield lambda: list(map(alone, blocks))


def _structure(model: nn.Module, run: Callable[[], Any]) -> Structure:
    calls: dict[nn.Module, list[Any]] = defaultdict(list)

    def note(block: nn.Module, *arguments: Any) -> None:
        calls[block].append(tree_map_only(Tensor, Tensor.clone, arguments))

    with ExitStack() as stack:
        for block in _blocks(model):
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        expected = _floats(run())
    structure, kinds = Structure(), dict[Hashable, Structure]()
    for block, (arguments, *again) in calls.items():
        if (kind := _kind(block)) not in kinds:
            kinds[kind] = Structure()
            with suppress(Exception):
                kinds[kind] = _Block(block, arguments).structure()
        own = kinds[kind].moved(block.get_submodule)
        structure |= Structure(own.folds) if again else own  # a shared block joins many streams
    # A block may also hand values to later ones behind its output, as shared keys and values go.
    return structure if _holds(structure.folds, run, expected) else replace(structure, folds=[])


def _floats(output: Any) -> list[Tensor]:
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def _holds(folds: Sequence[Fold], run: Callable[[], Any], expected: list[Tensor]) -> bool:
    with ExitStack() as stack:
        for fold in folds:
            stack.enter_context(_folded(fold))
        return bool(expected) and all(map(torch.equal, _floats(run()), expected))


@contextmanager
def _folded(fold: Any) -> Iterator[None]:
    """In a hollow model."""

    def rescale(scales: Tensor) -> None:
        for consumer in fold.consumers:
            consumer.weight.table.right = consumer.weight.table.right * fold.for_columns(scales)
        if is_linear := module_kind(fold.producer) is not None:
            fold.producer.weight.table.left = fold.producer.weight.table.left / scales[:, None]
        for name, own in fold.producer.named_parameters(recurse=False):
            if not (is_linear and name == "weight"):
                own.data = divided(own.data, scales, fold.offset * (name == "weight"))

    scales, used = torch.ones(fold.width).float(), fold.for_columns(torch.arange(fold.width))
    scales[used] = 2.0 ** torch.randint(-_OCTAVES, _OCTAVES + 1, (fold.width,)).float()[used]
    rescale(scales)
    try:
        yield
    finally:
        rescale(1 / scales)


def _is_norm(module: nn.Module) -> bool:
    shapes = parameter_shapes(module)
    return len(shapes.get("weight", ())) == 1 and shapes.keys() <= {"weight", "bias"}


def _gradients(of: Tensor, seed: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if not (inputs and of.requires_grad):
        return [None] * len(inputs)
    return torch.autograd.grad(of, inputs, seed, retain_graph=True, allow_unused=True)


def _ratio(values: Tensor | None, base: Tensor) -> float | None:
    """The one number that `base` is multiplied by to give `values`, if there is one."""
    if values is None:
        return None
    ratios = values.flatten() / base.flatten()
    middle = float(ratios.median())
    return middle if float((ratios - middle).abs().max()) < _TOLERANCE * abs(middle) else None


class _Step(NamedTuple):
    """A call of a module that has no parts."""

    module: nn.Module
    x: Tensor
    y: Tensor | None  # for a Linear or a norm: the variable that took its output's place


class _Block:
    """One hollow block, and the arguments that the model gave it.

    In a trace, each Linear and norm gives a new variable in place of its output. So a gradient
    shows only what lies between one of them and the next.
    """

    def __init__(self, block: nn.Module, arguments: Any) -> None:
        self._block, self._arguments = block, arguments
        self._names = {module: name for name, module in _parts(block)}
        self._variables: dict[int, Tensor] = {}  # by step
        self._steps, self._outputs = self._trace({})

    def structure(self) -> Structure:
        """By name."""
        linears: list[Any] = [each for each in self._names if module_kind(each) == "linear"]
        # A Linear that this call missed may read a norm in another, and an adapter may be off.
        has_adapter = any(hasattr(each, "base_layer") for each in self._names)
        if has_adapter or not all(each.weight.table.is_read for each in linears):
            return Structure()
        counts = Counter(step.module for step in self._steps)
        places = [i for i, s in enumerate(self._steps) if s.module in linears and s.y is not None]
        places = [at for at in places if counts[self._steps[at].module] == 1]
        # Of branches that join one stream side by side, only the last may cancel its error.
        joins = {id(found[0]): (at, found[1]) for at in places if (found := self._stream(at))}
        streams = {self._steps[at].module: stream for at, stream in joins.values()}
        return Structure(self._folds(places), streams).moved(self._names.__getitem__)

    def _run(self) -> Any:
        def fresh(x: Tensor) -> Tensor:
            return x.detach().requires_grad_(x.is_floating_point()).clone()

        args, kwargs = tree_map_only(Tensor, fresh, self._arguments)
        return self._block(*args, **kwargs)

    def _trace(self, gains: Mapping[nn.Module, Tensor]) -> tuple[list[_Step], list[Tensor]]:
        steps: list[_Step] = []

        def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if not isinstance(x := next(iter((*args, *kwargs.values())), None), Tensor):
                return output
            y = None
            if (module_kind(module) == "linear" or _is_norm(module)) and torch.is_tensor(output):
                if (y := self._variables.get(len(steps))) is None:
                    # Between a half and 1, no activation function is flat, and only ReLU linear.
                    y = torch.empty(output.shape, dtype=output.dtype).uniform_(0.5, 1)
                    self._variables[len(steps)] = y.requires_grad_()
                output = y * gains.get(module, 1)
            steps.append(_Step(module, x, y))
            return output

        with ExitStack() as stack, torch.enable_grad():
            for module in self._names:
                is_leaf = module_kind(module) or not list(module.children())
                if is_leaf and not isinstance(module, nn.Dropout | nn.Identity):
                    stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
            return steps, _floats(self._run())

    def _stream(self, at: int) -> tuple[Tensor, Stream] | None:
        """Looks for a later tensor that is `a * (an earlier module's input) + b * output`."""
        y: Any = self._steps[at].y
        earlier = [s for s in self._steps[:at] if s.x.shape == y.shape and s.x.requires_grad]
        inputs = [y, *(step.x for step in earlier), *self._block.parameters()]
        for total in (*(step.x for step in self._steps[at + 1 :]), *self._outputs):
            if total.numel() != y.numel():
                continue
            of_output, *others = _gradients(total, seed := torch.rand_like(total) + 1, inputs)
            is_learned = any(each is not None for each in others[len(earlier) :])
            if (b := _ratio(of_output, seed)) and not is_learned:
                for step, gradient in reversed(list(zip(earlier, others, strict=False))):
                    if a := _ratio(gradient, seed):
                        return step.x, Stream(step.module, round(a / b, 5))
        return None

    def _folds(self, places: Sequence[int]) -> list[Fold]:
        proposed: dict[nn.Module, Fold] = {}
        for fold in filter(None, map(self._source, places)):
            if (known := proposed.setdefault(fold.producer, fold)) is not fold:
                ids = torch.arange(fold.width)
                if torch.equal(known.for_columns(ids), fold.for_columns(ids)):
                    both = known.consumers + fold.consumers
                    proposed[fold.producer] = replace(known, consumers=both)
        expected, folds = _floats(self._run()), []
        for fold in proposed.values():
            offsets = _OFFSETS if _is_norm(fold.producer) else (0.0,)
            trials = (replace(fold, offset=offset) for offset in offsets)
            folds += [each for each in trials if _holds([each], self._run, expected)][:1]
        return folds

    def _source(self, at: int) -> Fold | None:
        """The module to whose channels this Linear's inputs are proportional, each to one."""
        consumer, x, _ = self._steps[at]
        values = x.detach().flatten(0, -2)
        energy, columns = values.square().sum(0), x.shape[-1]
        sources = {step.module: step.y for step in self._steps[:at] if step.y is not None}
        gradients = _gradients(x, x.detach() / energy, list(sources.values()))
        for (producer, y), gradient in reversed(list(zip(sources.items(), gradients, strict=True))):
            if gradient is None:
                continue
            # By Euler's theorem on homogeneous functions, this is the number of columns that are
            # proportional to a channel. For a gate, a query or a key it is no whole number.
            degrees = (gradient * y).flatten(0, -2).sum(0)
            counts = degrees.round().where((degrees - degrees.round()).abs() < _TOLERANCE, 0)
            counts = counts.clamp(min=0)
            counts *= counts.flip(0).cumsum(0).flip(0) <= columns  # of a product, the last factor
            if counts.sum() != columns:
                continue
            # Each such channel grows by its own index, which its columns then show.
            ids, width = torch.arange(len(counts)), len(counts)
            grown = self._trace({producer: (1 + ids / width * (counts > 0)).float()})[0][at].x
            growth = (grown.flatten(0, -2) * values).sum(0) / energy - 1
            channels = (growth * width).round().long()
            if torch.equal(channels.unique(), ids[counts > 0]):
                is_plain = torch.equal(channels, ids)
                return Fold(producer, (consumer,), width, None if is_plain else channels)
        return None
