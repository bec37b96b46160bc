"""Runs a user's model for our own ends, and leaves it as it was."""

import copy
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from embpack.errors import InputError, option
from embpack.integrations.transformers.structure import stop_rescaling
from embpack.nn import module_kind
from embpack.sizes import host_memory
from embpack.tasks.calls import Call, Forward, entrances
from embpack.torch_internals import has_native_bfloat16, own_parameters, tree_map_only


def tie_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that read the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextmanager
def unfused() -> Iterator[None]:
    """torch's fused transformer layers would not call their Linears."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _state(module: nn.Module) -> dict[str, Any]:
    """Its mode, and what a forward may cache on it, as Qwen2.5-VL does its `rope_deltas`."""
    values = chain(vars(module).items(), module.named_buffers(recurse=False))
    cached = {k: v for k, v in values if isinstance(v, Tensor) or type(v) in (int, type(None))}
    return cached | {"training": module.training}


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. The model's state and the random state come back after."""
    states = {module: _state(module) for module in model.modules()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]), unfused(), ExitStack() as stack:
        if multiplies_slowly(model):
            stack.enter_context(CastingMatmul())
        try:
            model.eval()
            yield
        finally:
            for module, state in states.items():
                for name, value in state.items():
                    if getattr(module, name, value) is not value:
                        setattr(module, name, value)


# A model with more weights is not worth a float32 copy: its products are widened one at a time.
MOST_WIDENED = 1 << 28
_WIDENED_ROWS = 128
DEVICES = ("cuda", "mps", "cpu")  # the preferred first
_DEVICE_SHARE = 0.5  # of the free memory, for the weights; the rest is for the activations


@contextmanager
def rough_products(allowed: bool = True) -> Iterator[None]:
    """A CPU may round the factors of float32 products to bfloat16: with AMX, a third of the time.

    It is for sums over many tokens. A whole forward would lose its rotary angles to it.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if allowed and has_native_bfloat16() else before
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _product(x: Tensor, weight: Tensor, rough: bool) -> Tensor:
    dtype = torch.float32 if x.is_cpu and not _is_native(x) else x.dtype
    with rough_products(rough):
        if weight.dtype == dtype or not x.is_cpu:
            return (x.to(dtype) @ weight.to(x.device).to(dtype)).to(x.dtype)
        return _widening_product(x.reshape(-1, x.shape[-1]), weight, dtype).view(*x.shape[:-1], -1)


def _widening_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Stored rows are widened a few at a time, so that they are still in cache when used."""
    step = min(max(_WIDENED_ROWS, 2 * len(x)), 8 * _WIDENED_ROWS)
    if weight.stride(0) == 1:  # transposed, as a Linear's is
        wide, output = x.to(dtype), x.new_empty(len(x), weight.shape[1])
        for rows, out in zip(weight.T.split(step), output.split(step, 1), strict=True):
            out.copy_((rows.to(dtype) @ wide.T).T)
        return output
    output = x.new_zeros(len(x), weight.shape[1], dtype=dtype)
    for rows, inputs in zip(weight.split(step), x.split(step, 1), strict=True):
        output.addmm_(inputs.to(dtype), rows.to(dtype))
    return output.to(x.dtype)


def _is_native(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and has_native_bfloat16()


def _widened_attention(*args: Any, **kwargs: Any) -> Tensor:
    dtype = (args[0] if args else kwargs["query"]).dtype
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.float() if x.dtype == dtype else x, (args, kwargs)
    )
    return nn.functional.scaled_dot_product_attention(*args, **kwargs).to(dtype)


class _CastMatmul(torch.autograd.Function):
    """`x @ weight`. The backward pass fetches the weight again, and keeps no converted copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rough: bool) -> Tensor:
        ctx.weight, ctx.rough = weight, rough
        return _product(x, weight, rough)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, ctx.rough), None, None


class CastingMatmul(TorchFunctionMode):
    """Brings each product's weight to its input's device, and on a CPU to float32.

    Most CPUs multiply 16-bit matrices many times slower than they convert them.
    """

    def __init__(self, *, rough: bool = False) -> None:
        self._rough = rough

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.scaled_dot_product_attention and args and _is_slow(args[0]):
            return _widened_attention(*args, **(kwargs or {}))
        is_product = func in (nn.functional.linear, torch.addmm) and not kwargs
        if not (is_product and all(type(a) in (Tensor, nn.Parameter, type(None)) for a in args)):
            return func(*args, **(kwargs or {}))
        if func is torch.addmm:
            bias, x, weight = args
        else:
            x, weight, bias = args[0], args[1].t(), (*args, None)[2]
        if weight.dim() != 2 or x.dtype == weight.dtype == torch.float64:
            return func(*args)
        output = _CastMatmul.apply(x, weight.detach(), self._rough)
        return output if bias is None else output + bias.to(output)


def _is_slow(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and not _is_native(x)


def multiplies_slowly(model: nn.Module) -> bool:
    return any(map(_is_slow, model.parameters()))


def is_widened(model: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) <= MOST_WIDENED


@contextmanager
def _holding(tensors: Collection[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    stored = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in stored:
            tensor.data = change(data)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data


def _tensors(model: nn.Module) -> list[Tensor]:
    return list(chain(model.parameters(), model.buffers()))


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """A small model's 16-bit tensors hold float32 values inside the block."""
    floats = [t for t in _tensors(model) if t.is_floating_point()] if is_widened(model) else []
    with _holding(floats, Tensor.float):
        yield


@contextmanager
def types_kept_on_error(model: nn.Module) -> Iterator[None]:
    """Undoes a `model.float()` inside the block, if the block fails."""
    weights = [(weight, weight.data) for weight in model.parameters()]
    buffers = [(m, *named) for m in model.modules() for named in m.named_buffers(recurse=False)]
    try:
        yield
    except BaseException:
        for weight, data in weights:
            weight.data = data
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        raise


def _count(kind: str) -> int:
    return torch.get_device_module(kind).device_count() if kind != "cpu" else 1


def checked_device(device: str | torch.device) -> torch.device:
    """The word auto means a GPU if there is one."""
    if device == "auto":
        return torch.device(next(filter(_count, DEVICES)))
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in DEVICES:
        raise InputError(f"{option('device')} takes auto, cpu, cuda or mps, got {str(device)!r}")
    if (found.index or 0) >= (count := _count(found.type)):
        kind = found.type.upper()
        raise InputError(f"{option('device', str(found))}: PyTorch finds {count} {kind} devices")
    return found


def free_memory(device: torch.device) -> int:
    """The bytes that work on this device may take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return host_memory()


@contextmanager
def on_device(model: nn.Module, device: torch.device, layers: Collection[Tensor]) -> Iterator[None]:
    """The model runs on `device`. If it does not fit, the weights `layers` go there one by one."""
    tensors, left = _tensors(model), set()
    coming = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
    if device.type != "cpu" and coming > _DEVICE_SHARE * free_memory(device):
        left = set(map(id, layers))
    moved = [tensor for tensor in tensors if id(tensor) not in left]
    with (
        _holding(moved, lambda data: data.to(device)),
        CastingMatmul() if left else nullcontext(),
    ):
        yield


def _in_float32(call: Call, forward: Forward) -> Any:
    with CastingMatmul():
        return forward(*call.args, **call.kwargs)


def widened_as_it_runs(model: nn.Module) -> nn.Module:
    """A twin that computes in float32. A large model's matrices stay as they are stored."""
    copied = twin(model).eval()
    narrow = {
        name: weight
        for name, module in (() if is_widened(model) else copied.named_modules())
        if module_kind(module) in ("linear", "embedding")
        and (weight := own_parameters(module).get("weight")) is not None
        and weight.itemsize < 4
    }
    with _holding(set(narrow.values()), lambda data: data.new_empty(0)):
        copied.float()
    tables = (m for m in map(copied.get_submodule, narrow) if module_kind(m) == "embedding")
    if narrow and "forward" not in vars(copied):  # else it is the twin of such a twin
        for intercept in entrances(copied, narrow, _in_float32):
            intercept.install()
        for table in tables:
            table.register_forward_hook(_as_float32)
    return copied


def _as_float32(module: nn.Module, args: Any, rows: Tensor) -> Tensor:
    return rows.float()


M = TypeVar("M", bound=nn.Module)


def twin(model: M) -> M:
    """The same modules again over the same memory. Quantizing one leaves the other in float."""
    return Caster(None).copy(model)


class Caster:
    """Gives models in one type without changing them. Weights that they share are cast once."""

    def __init__(self, dtype: torch.dtype | None):
        self._dtype = dtype
        # Each source is kept with its cast, so that no other tensor can take its address.
        self._casts: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def ready(self, model: M) -> M:
        """The model in eval mode and in the type: itself if it is so already, else a twin."""
        if self._needs_cast(model):
            return self.copy(model).to(self._dtype).eval()
        return self.copy(model).eval() if any(m.training for m in model.modules()) else model

    def copy(self, model: M) -> M:
        memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
        for parameter in model.parameters():
            memo[id(parameter)] = nn.Parameter(self._cast(parameter), requires_grad=False)
        for module in model.modules():  # a large tokenizer takes seconds to copy
            for name in ("tokenizer", "processor"):
                if name in vars(module):
                    memo[id(vars(module)[name])] = vars(module)[name]
        stop_rescaling(copied := copy.deepcopy(model, memo))
        return copied

    def _needs_cast(self, model: nn.Module) -> bool:
        types = {p.dtype for p in model.parameters() if p.is_floating_point()}
        return self._dtype is not None and types != {self._dtype}

    def _cast(self, weight: Tensor) -> Tensor:
        if self._dtype is None or not weight.is_floating_point():
            return weight.detach()
        key = tie_key(weight)
        if key not in self._casts:
            self._casts[key] = (weight, weight.detach().to(self._dtype))
        return self._casts[key][1]
