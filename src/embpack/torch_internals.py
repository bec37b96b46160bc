"""Every use of a private part of torch. A new torch release can break embpack only from here.

The exception is the modules of `embpack.nn`, which read their own `_buffers` and override
`nn.Module`'s protected methods, as any subclass may: `getattr` would double a one-id lookup's cost.
"""

import copy
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# The shared library through which torch's OpenMP pool is found.
LIBRARY_FILE: str = torch._C.__file__

# Whether a mode, a tracer or a transform intercepts calls. Aliases, since they are on the hot path.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
jit_trace: Callable[[], object] = torch._C._get_tracing_state
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
autocasts: Callable[[], bool] = torch._C._is_any_autocast_enabled


def assume(condition: Any) -> None:
    """Tell a tracer what holds of a size that comes from data. The graph checks it."""
    torch._check(condition)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail where the tensor is, without waiting for its value."""
    torch._assert_async(condition, message)


def is_metadata_assertion(operator: Any) -> bool:
    """Whether this is the node that `torch.export` puts before each cast."""
    return operator is torch.ops.aten._assert_tensor_metadata.default


@contextmanager
def sizes_kept_free() -> Iterator[None]:
    """Without this, an example size of 0 or 1 becomes a constant of a captured graph.

    With free sizes, the cache of fake tensors doubles the time that it is meant to save.
    """
    from torch._dynamo import config
    from torch.fx.experimental import _config

    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        config.patch(fake_tensor_cache_enabled=False),
    ):
        yield


def writes_to(tensor: Tensor) -> int:
    """How often the tensor or a view of it was written. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def has_native_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def offset_in_archive(tensor: Tensor) -> int | None:
    """Where the storage of a tensor that `torch.load` put on the meta device lies in its file."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def int4_product(codes: Tensor, group: int, terms: Tensor) -> Callable[[Tensor], Tensor]:
    """torch's own 4-bit Linear. `terms` are each group's scale and zero."""
    if codes.is_cuda:
        pairs, tiles = codes[:, 0::2] << 4 | codes[:, 1::2], math.gcd(8, codes.shape[1] // 16)
        packed = torch.ops.aten._convert_weight_to_int4pack(pairs, tiles)
        return lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, group, terms)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group, terms)


def compile_with_inductor(module: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    from torch._inductor import compile

    return compile(module, inputs, options=options)


def call_past_dispatcher(operator: Any, function: Callable[..., object]) -> None:
    """Make Inductor's code call `function(*tensors, *constants, out=...)` for the operator.

    A list of tensors comes as so many arguments. All are contiguous, and so is `out`.
    """
    from torch._inductor import ir, lowering, select_algorithm
    from torch._inductor.virtualized import V

    name = operator.name().replace("::", "_")
    setattr(select_algorithm.extern_kernels, name, function)

    def lower(*given: Any) -> Any:
        result, leaves = V.graph.current_node.meta["val"], tree_leaves(given)
        tensors = [
            ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(each))
            for each in leaves
            if isinstance(each, ir.IRNode)
        ]
        call = ir.ExternKernelOut(
            ir.FixedLayout(result.device, result.dtype, list(result.shape)),
            tensors,
            leaves[len(tensors) :],
            python_kernel_name=f"extern_kernels.{name}",
        )
        return ir.TensorBox.create(call)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def uncompiled(thing: Any) -> Any:
    """The module inside `torch.compile`'s wrapper. Anything else is returned as it is."""
    return getattr(thing, "_orig_mod", thing)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's registry itself: changes count, and no property or parametrization hides it."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return module._modules


def copy_sharing_parameters(module: nn.Module) -> Any:
    """A copy whose parameters, buffers and children can be replaced without the module's."""
    twin = copy.copy(module)
    twin._parameters = dict(module._parameters)
    twin._buffers, twin._modules = copy.deepcopy((module._buffers, module._modules))
    return twin


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def remove_forward_hooks(module: nn.Module, functions: Container[Any]) -> None:
    """For hooks whose handles are lost, as in a model that was pickled whole."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
