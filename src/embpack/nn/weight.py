"""What a quantized module's `weight` is: a read-only view of its table that acts as a tensor."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputTypeError
from embpack.tables import Table
from embpack.torch_internals import tree_map_only

_BAG_OPTIONS = (
    "offsets", "max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse",
    "per_sample_weights", "include_last_offset", "padding_idx",
)  # fmt: skip
_LOOKUP_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_PRODUCTS = ("matmul", "__matmul__", "mm")
_IMITATIONS = ("to", "type_as", "empty_like", "zeros_like", "ones_like", "is_floating_point")
# Attributes of a tensor that do not depend on its values.
_DESCRIPTIVE = ("is_", "new_", "grad", "layout", "element_size", "itemsize", "nelement")


def refuse_write(*_: object) -> NoReturn:
    raise InputTypeError(
        "a quantized weight is read-only: call embpack.dequantize(model) first and quantize it "
        "again afterwards, or assign another table to the module's `table`"
    )


def _on_decoded(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "PackedWeight", *others: Any) -> Any:
        operands = (*others, self.dequantize()) if reflected else (self.dequantize(), *others)
        return operation(*operands)

    return method


class PackedWeight:
    """Stands for a table's float matrix without building it.

    `F.embedding`, `F.embedding_bag`, `F.linear`, `x @ weight.T` and indexing by rows run on the
    table's kernels. Any other read decodes the whole table first, and a write is refused.
    """

    __slots__ = ("table", "transposed")
    ndim = 2

    def __init__(self, table: Table, transposed: bool = False) -> None:
        self.table = table
        self.transposed = transposed

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def shape(self) -> torch.Size:
        rows, width = self.table.rows, self.table.width
        return torch.Size((width, rows) if self.transposed else (rows, width))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self.table.rows * self.table.width

    def __len__(self) -> int:
        return self.shape[0]

    def data_ptr(self) -> int:
        """The address of the stored bytes, which tied modules have in common."""
        return self.table.data.data_ptr()

    def t(self) -> "PackedWeight":
        return PackedWeight(self.table, not self.transposed)

    def transpose(self, first: int, second: int) -> "PackedWeight":
        return self if first % 2 == second % 2 else self.t()

    def detach(self) -> "PackedWeight":
        return self

    T = mT = property(t)
    data = property(detach, refuse_write)

    def requires_grad_(self, requires_grad: bool = True) -> "PackedWeight":
        return refuse_write() if requires_grad else self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def to(self, *args: Any, **kwargs: Any) -> "PackedWeight":
        probe = self.table.data.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        return PackedWeight(self.table.to(probe.device, probe.dtype), self.transposed)

    def float(self) -> "PackedWeight":
        return self.to(torch.float32)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        if dim == 0 and not self.transposed:
            return self.table.lookup(index.reshape(-1))
        return self.dequantize().index_select(dim, index)

    def _stand_in(self) -> Tensor:
        """A tensor like this weight in all but its values, which takes no memory."""
        return self.table.data.new_empty((), dtype=self.dtype).expand(self.shape)

    def dequantize(self) -> Tensor:
        """The whole matrix as a float tensor."""
        matrix = self.table.dequantize()
        return matrix.T if self.transposed else matrix

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else (index,)
        ids = None if self.transposed else self._row_ids(first)
        if ids is None or not all(isinstance(item, int | slice) for item in rest):
            return self.dequantize()[index]
        rows = self.table.lookup(ids)
        return rows[(..., *rest)] if rest else rows

    def _row_ids(self, index: Any) -> Tensor | None:
        rows = self.table.rows
        if isinstance(index, slice):
            return torch.arange(rows, device=self.device)[index]
        if isinstance(index, int | list):
            index = torch.tensor(index, device=self.device)
        if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
            return None
        return torch.where((index < 0) & (index >= -rows), index + rows, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a quantized weight has no attribute {name!r}")
        if name.endswith("_"):
            return refuse_write
        if name.startswith(_DESCRIPTIVE):
            return getattr(self._stand_in(), name)
        return getattr(self.dequantize(), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        weight = args[1] if len(args) > 1 else kwargs.get("weight")
        if isinstance(weight, PackedWeight) and isinstance(first, Tensor):
            result = weight._run_kernel(func, name, first, args[2:], kwargs)
            if result is not None:
                return result
        if func is torch.addmm and len(args) == 3 and not kwargs:  # GPT-2's Conv1D
            bias, x, weight = args
            if (
                isinstance(weight, PackedWeight)
                and weight.transposed
                and bias.shape == weight.shape[1:]
            ):
                return weight.table.linear(x, bias)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if isinstance(first if is_in_place else kwargs.get("out"), PackedWeight):
            refuse_write()
        if name == "index_select" and isinstance(first, PackedWeight):
            return first.index_select(*args[1:], **kwargs)
        as_tensor = PackedWeight._stand_in if name in _IMITATIONS else PackedWeight.dequantize
        args, kwargs = tree_map_only(PackedWeight, as_tensor, (args, kwargs))
        return func(*args, **kwargs)

    def _run_kernel(
        self, func: Any, name: str, operand: Tensor, rest: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        options = {key: value for key, value in kwargs.items() if key != "weight"}
        if self.transposed:
            return self.table.linear(operand) if name in _PRODUCTS and not options else None
        if func is functional.linear:
            return self.table.linear(operand, *rest, **options)
        if func is functional.embedding:
            named = dict(zip(_LOOKUP_OPTIONS, rest, strict=False))
            return self.table.lookup(operand, **named, **options)
        if func is functional.embedding_bag:
            return self.table.bag(operand, **dict(zip(_BAG_OPTIONS, rest, strict=False)), **options)
        return None

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.table.linear(x) if self.transposed else x @ self.dequantize()

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = refuse_write
    __matmul__ = _on_decoded(operator.matmul)
    __neg__ = _on_decoded(operator.neg)
    __pow__ = _on_decoded(operator.pow)
    __add__ = __radd__ = _on_decoded(operator.add)
    __mul__ = __rmul__ = _on_decoded(operator.mul)
    __sub__, __rsub__ = _on_decoded(operator.sub), _on_decoded(operator.sub, reflected=True)
    __truediv__ = _on_decoded(operator.truediv)

    def __repr__(self) -> str:
        return f"PackedWeight({self.table}){'.T' if self.transposed else ''}"
