"""Watches a model run, and learns how its tables are used."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from embpack.errors import InputError
from embpack.nn import float_matrix, module_kind
from embpack.quantizers import Statistics
from embpack.quantizers.statistics import blend
from embpack.quantizers.survey import CHUNK_VALUES

Tables = Mapping[str, Sequence[nn.Module]]  # each table's name, and the modules that share it

_MASKS = ("attention_mask", "decoder_attention_mask")


class _Usage:
    """Running sums for one table."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.rows, self.width = float_matrix(modules[0]).shape
        self.kinds = {module_kind(module) for module in modules}
        self.inputs = 0
        self.products: Tensor | None = None
        self.lookups: Tensor | None = None

    def add_inputs(self, x: Tensor) -> None:
        x = x.reshape(-1, self.width).to("cpu", torch.float64)
        self.products = x.T @ x if self.products is None else self.products.addmm_(x.T, x)
        self.inputs += len(x)

    def add_ids(self, ids: Tensor) -> None:
        ids = ids.flatten().long().cpu()
        ids = ids[(ids >= 0) & (ids < self.rows)]  # a subclass may give other values a meaning
        if self.lookups is None:
            self.lookups = torch.zeros(self.rows, dtype=torch.long)
        self.lookups.index_add_(0, ids, torch.ones_like(ids))


class Observer:
    """Collects the inputs of linear layers, the ids looked up and the predicted probabilities."""

    def __init__(self, tables: Tables) -> None:
        self._usage = {name: _Usage(modules) for name, modules in tables.items()}
        self._predicted: dict[int, Tensor] = {}  # by the number of classes
        self.masks: list[Tensor] = []  # of the present batch: 0 marks padding

    def _unpadded(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        mask = next((mask for mask in reversed(self.masks) if mask.shape == shape), None)
        return values if mask is None else values[mask.to(values.device) != 0]

    def see_call(self, name: str, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        usage, given = self._usage[name], next(iter((*args, *kwargs.values())), None)
        if not isinstance(given, Tensor):
            return
        if module_kind(module) == "linear":
            usage.add_inputs(self._unpadded(given, given.shape[:-1]))
        elif not given.is_floating_point():
            usage.add_ids(self._unpadded(given, given.shape))

    def see_output(self, _model: nn.Module, _args: Any, output: Any) -> None:
        """Logits are what has that name, or a plain output as wide as a head has rows."""
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() < 2 or not logits.is_floating_point():
            return
        classes = logits.shape[-1]
        tables = [usage for usage in self._usage.values() if usage.rows == classes]
        if not any(logits is not output or "linear" in usage.kinds for usage in tables):
            return
        total = self._predicted.setdefault(classes, torch.zeros(classes, dtype=torch.float64))
        rows = self._unpadded(logits, logits.shape[:-1]).reshape(-1, classes)
        for chunk in rows.split(max(1, CHUNK_VALUES // classes)):
            total += chunk.softmax(1, dtype=torch.float32).sum(0).cpu()
        if not total.isfinite().all():
            raise InputError("the model gave NaN or infinity during calibration")

    def statistics(self, *, lookup_share: float = 0.5) -> dict[str, Statistics]:
        """Importance is `lookup_share` the ids that were seen, and otherwise the predictions."""
        found = {}
        for name, usage in self._usage.items():
            predicted = Statistics(
                moment=None if usage.products is None else usage.products / max(usage.inputs, 1),
                importance=self._predicted.get(usage.rows),
                looked_up=usage.kinds != {"linear"},
            )
            found[name] = blend(predicted, Statistics(importance=usage.lookups), lookup_share)
        return found


class _Float32Products(TorchFunctionMode):
    """Most CPUs multiply 16-bit matrices many times slower than they convert them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = func in (nn.functional.linear, torch.addmm) and not kwargs
        if is_product and all(type(arg) in (Tensor, nn.Parameter, type(None)) for arg in args):
            return func(*(arg if arg is None else arg.float() for arg in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _multiplies_slowly(model: nn.Module) -> bool:
    native = torch.cpu._is_avx512_bf16_supported()
    slow = (torch.float16,) if native else (torch.float16, torch.bfloat16)
    return any(weight.is_cpu and weight.dtype in slow for weight in model.parameters())


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. The modes and the global random state come back after."""
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        if _multiplies_slowly(model):
            stack.enter_context(_Float32Products())
        try:
            model.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def observing(model: nn.Module, tables: Tables) -> Iterator[Observer]:
    """Observe whatever the model is given inside the block."""
    observer = Observer(tables)
    with running(model), ExitStack() as hooks:
        hooks.enter_context(model.register_forward_hook(observer.see_output))
        for name, modules in tables.items():
            for module in modules:
                hook = partial(observer.see_call, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield observer


def observe_batches(
    model: nn.Module, tables: Tables, batches: Iterable[Any]
) -> dict[str, Statistics]:
    """Run each batch: a dict of keywords, a tuple or list of arguments, or one argument."""
    seen = 0
    with observing(model, tables) as observer:
        for batch in batches:
            keywords = dict(batch) if isinstance(batch, Mapping) else {}
            arguments = () if keywords else batch if isinstance(batch, tuple | list) else (batch,)
            observer.masks = [keywords[key] for key in _MASKS if keywords.get(key) is not None]
            model(*arguments, **keywords)
            seen += 1
    if not seen:
        raise InputError("calibration holds no batches")
    return observer.statistics()
