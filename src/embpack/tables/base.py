"""What packed and adaptive tables have in common."""

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import Self

import torch
from torch import Tensor

from embpack import kernels
from embpack.errors import InputError, InputTypeError
from embpack.formats import AnyFormat


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor | torch.fx.Proxy):
        raise InputTypeError(f"{name} must be a tensor, got {type(value).__name__}")


def checked_padding(padding_idx: int | None, rows: int) -> int | None:
    """The row, which may have been counted from the end."""
    if padding_idx is None:
        return None
    if not hasattr(padding_idx, "__index__"):
        raise InputTypeError(f"padding_idx must be a whole number, got {padding_idx!r}")
    if not -rows <= padding_idx < rows:
        raise InputError(f"padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


def _refuse_max_norm(max_norm: float | None) -> None:
    if max_norm is not None:
        raise InputError("max_norm rewrites rows in place; renormalize them before quantizing")


def _fit_for_autograd(data: Tensor) -> Tensor:
    """The same bytes. Autograd refuses to keep a tensor that was made under `inference_mode`."""
    if torch.compiler.is_compiling() or type(data) is not Tensor or not data.is_inference():
        return data
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=data.dtype, device=data.device)
        return blank.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())


def search_arguments(
    x: Tensor, k: int, allowed: Tensor | Sequence[int] | None
) -> tuple[int, Tensor | None]:
    """`k` and `allowed` as the kernels take them."""
    require_tensor("the query", x)
    if isinstance(k, bool) or not isinstance(k, int | Integral):
        raise InputTypeError(f"k must be a whole number, got {k!r}")
    if allowed is None or isinstance(allowed, Tensor):
        return int(k), allowed
    try:
        dtype = None if len(allowed) else torch.int64
        return int(k), torch.as_tensor(allowed, dtype=dtype, device=x.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputTypeError(
            f"allowed must be a tensor or a list, of ids or a mask; got {type(allowed).__name__}"
        ) from error


def _even_offsets(ids: Tensor) -> Tensor:
    bags, size = ids.shape[0], ids.shape[1]
    if torch.compiler.is_compiling() or type(size) is not int or size == 0:
        return torch.arange(bags, device=ids.device) * size
    return torch.arange(0, bags * size, size, device=ids.device)  # one launch on a GPU


class Table:
    """A frozen `[rows, width]` matrix, held as one uint8 tensor `data` and its `format`.

    `dtype` is the type of the results, not of anything stored.
    """

    def __init__(self, data: Tensor, format: AnyFormat, *, dtype: torch.dtype = torch.float32):
        require_tensor("data", data)
        self.rows = format.rows_of(data)
        self.width = format.width
        self.data = _fit_for_autograd(data.contiguous())
        self.format = format
        self.spec = format.spec
        self.dtype = dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows, self.width))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Every stored byte: codes, scales, and an adaptive table's map and transform."""
        return self.data.numel()

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.rows * self.width, 1)

    def with_data(self, data: Tensor, dtype: torch.dtype | None = None) -> Self:
        """This table's format over another copy of its bytes, such as a module's buffer."""
        table = copy.copy(self)
        table.data, table.dtype = data, dtype or self.dtype
        return table

    def to(
        self,
        device: torch.device | str | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """The same table on another device, or with results of another type."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return self.with_data(self.data.to(device), dtype)

    def check(self) -> None:
        """Raise ValueError if bytes that came from outside contradict the format."""
        self.format.rows_of(self.data)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The whole table as floats."""
        return self.lookup(torch.arange(self.rows, device=self.device), dtype=dtype)

    def lookup(
        self,
        ids: Tensor,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        row_map: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `F.embedding`, whose keywords that only shape the table's gradient have no effect.

        With `row_map`, an id reads row `row_map[id]`, and -1 there reads as zeros.
        """
        require_tensor("ids", ids)
        if row_map is not None:
            require_tensor("row_map", row_map)
        _refuse_max_norm(max_norm)
        return kernels.lookup(self.data, self.spec, ids, row_map, dtype or self.dtype)

    def bag(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        *,
        mode: str = "mean",
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        row_map: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `F.embedding_bag`: 1-D ids with offsets, or 2-D ids with one bag a row.

        With `row_map`, an id reads row `row_map[id]`, and -1 there reads as a row of zeros, which
        counts towards a mean. `padding_idx` is an id, before any mapping, and does not count.
        """
        require_tensor("ids", ids)
        _refuse_max_norm(max_norm)
        if (weights := per_sample_weights) is not None:
            require_tensor("per_sample_weights", weights)
        if row_map is not None:
            require_tensor("row_map", row_map)
        if ids.dim() == 2 and offsets is None:
            if weights is not None and weights.shape != ids.shape:
                raise InputError(
                    f"per_sample_weights must have the ids' shape {list(ids.shape)}, "
                    f"got {list(weights.shape)}"
                )
            offsets = _even_offsets(ids)
            ids, include_last_offset = ids.reshape(-1), False
            weights = None if weights is None else weights.reshape(-1)
        elif ids.dim() != 1 or offsets is None:
            raise InputError(
                f"a bag takes 1-D ids with offsets or 2-D ids without, got {ids.dim()}-D ids "
                + ("without offsets" if offsets is None else "with offsets")
            )
        require_tensor("offsets", offsets)
        padding = checked_padding(padding_idx, self.rows if row_map is None else row_map.shape[0])
        return kernels.bag(
            self.data,
            self.spec,
            ids,
            offsets,
            mode,
            weights,
            -1 if padding is None else padding,
            include_last_offset,
            row_map,
            dtype or self.dtype,
        )

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `F.linear` with this table as the weight. The gradient reaches `x` and `bias`."""
        require_tensor("the input", x)
        if bias is not None:
            require_tensor("bias", bias)
        return kernels.linear(self.data, self.spec, x, bias)

    def topk(
        self,
        x: Tensor,
        k: int,
        *,
        metric: str = "dot",
        allowed: Tensor | Sequence[int] | None = None,
        interleave: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The float32 scores and the ids of each query's `k` best rows, the best first.

        Pruned rows are never returned. Where fewer than `k` rows remain, the last ids are -1.

        Args:
            x: One query `[width]`, or many `[..., width]`. The results are `[..., k]`.
            metric: "dot", "cosine", or "l2", whose scores are Euclidean distances.
            allowed: The only rows to consider: their ids, a boolean mask `[rows]`, or a mask for
                each query.
            interleave: Keep a second copy of 2 or 4-bit rows that have one scale each, which an x86
                CPU scans faster for a single query. A table that would gain nothing gets none.
        """
        k, allowed = search_arguments(x, k, allowed)
        return kernels.topk(self.data, self.spec, x, k, metric, allowed, bool(interleave))

    def __repr__(self) -> str:
        size = f"{self.bits_per_weight:.2f} bits a weight"
        return f"{type(self).__name__}({self.rows} x {self.width}, {self.format}, {size})"
