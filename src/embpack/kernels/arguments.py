"""Checks of the operators' types and shapes. They read no values, so they hold when tracing."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from embpack.errors import InputError, InputTypeError
from embpack.formats import dtype_name, format_from_spec

MODES = ("sum", "mean", "max")
METRICS = ("dot", "cosine", "l2")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32)


def _check_tensor(name: str, value: Tensor, dtypes: Sequence[torch.dtype], data: Tensor) -> None:
    if value.dtype not in dtypes:
        names = " or ".join(map(dtype_name, dtypes))
        raise InputTypeError(f"{name} must be {names}, got {dtype_name(value.dtype)}")
    if value.device != data.device:
        raise InputError(f"{name} is on {value.device}, but the table is on {data.device}")


def _check_index_vector(name: str, value: Tensor, data: Tensor) -> None:
    _check_tensor(name, value, _INDEX_DTYPES, data)
    if value.dim() != 1:
        raise InputError(f"{name} must be 1-D, got shape {list(value.shape)}")


@lru_cache(maxsize=4096)
def stored_shape(spec: str, dtype: torch.dtype, stored: torch.Size) -> tuple[int, int]:
    """The rows and width of a table whose bytes have this type and shape."""
    fmt = format_from_spec(spec)
    return fmt.rows_of(torch.empty(stored, dtype=dtype, device="meta")), fmt.width


def table_shape(data: Tensor, spec: str) -> tuple[int, int]:
    """Rows and width. They are remembered, since working them out costs as much as a lookup."""
    if type(data) is Tensor:
        return stored_shape(spec, data.dtype, data.shape)
    fmt = format_from_spec(spec)  # a traced size may be symbolic
    return fmt.rows_of(data), fmt.width


def _check_table(data: Tensor, spec: str, dtype: torch.dtype) -> int:
    """The width."""
    if dtype not in FLOAT_DTYPES:
        raise InputTypeError(f"the result must have a floating-point type, got {dtype}")
    return table_shape(data, spec)[1]


def _check_pooling(data: Tensor, ids: Tensor, mode: str, weights: Tensor | None) -> None:
    if mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    if weights is not None:
        _check_tensor("per_sample_weights", weights, FLOAT_DTYPES, data)
        if weights.shape != ids.shape:
            raise InputError(
                f"per_sample_weights must have the ids' shape {list(ids.shape)}, "
                f"got {list(weights.shape)}"
            )


def check_lookup(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> int:
    """The width."""
    _check_tensor("ids", ids, _INDEX_DTYPES, data)
    if row_map is not None:
        _check_index_vector("row_map", row_map, data)
    return _check_table(data, spec, dtype)


def check_bag(
    data: Tensor,
    spec: str,
    ids: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    padding_idx: int,
    include_last_offset: bool,
    row_map: Tensor | None,
    dtype: torch.dtype,
) -> tuple[int, int]:
    """The shape of the result."""
    width = check_lookup(data, spec, ids, row_map, dtype)
    _check_index_vector("ids", ids, data)
    _check_index_vector("offsets", offsets, data)
    _check_pooling(data, ids, mode, weights)
    if weights is not None and mode != "sum":
        raise InputError(f'per_sample_weights need mode="sum", got {mode!r}')
    if include_last_offset and offsets.shape[0] == 0:
        raise InputError("include_last_offset needs at least one offset")
    return offsets.shape[0] - int(include_last_offset), width


@lru_cache(maxsize=256)
def _total_width(specs: tuple[str, ...]) -> int:
    return sum(format_from_spec(spec).width for spec in specs)


def check_many_bags(
    datas: Sequence[Tensor],
    specs: Sequence[str],
    modes: Sequence[str],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> tuple[int, int]:
    """The shape of the result. The tables' own shapes are left to `check_tables`."""
    if not len(datas) == len(specs) == len(modes) > 0:
        raise InputError("there must be at least one feature, each with a table and a mode")
    _check_table(datas[0], specs[0], dtype)
    _check_index_vector("ids", ids, datas[0])
    _check_index_vector("offsets", offsets, datas[0])
    for mode in set(modes):
        _check_pooling(datas[0], ids, mode, weights)
    bags = offsets.shape[0] - 1
    if bags < 0 or bags % len(datas):
        raise InputError(
            f"{len(datas)} features need {len(datas)} x batch + 1 offsets, got {offsets.shape[0]}"
        )
    return bags // len(datas), _total_width(tuple(specs))


def check_tables(datas: Sequence[Tensor], specs: Sequence[str]) -> None:
    for data, spec in zip(datas, specs, strict=True):
        table_shape(data, spec)


def check_linear(data: Tensor, spec: str, x: Tensor, bias: Tensor | None) -> int:
    """The number of rows."""
    _check_tensor("the input", x, FLOAT_DTYPES, data)
    rows, width = table_shape(data, spec)
    if x.dim() == 0 or x.shape[-1] != width:
        raise InputError(
            f"the input's last dimension must be the width {width}, got shape {list(x.shape)}"
        )
    if bias is not None:
        _check_tensor("bias", bias, FLOAT_DTYPES, data)
        if bias.shape != (rows,):
            raise InputError(f"bias must have shape [{rows}], got {list(bias.shape)}")
    return rows


def check_search(
    shape: Sequence[int], data: Tensor, x: Tensor, k: int, metric: str, allowed: Tensor | None
) -> None:
    """For a table of this shape, of which `data` may be one rank's share."""
    rows, width = shape
    _check_tensor("the query", x, FLOAT_DTYPES, data)
    if x.dim() == 0 or x.shape[-1] != width:
        raise InputError(
            f"the query's last dimension must be the width {width}, got shape {list(x.shape)}"
        )
    if not 0 <= k <= rows:
        raise InputError(f"k must be from 0 to the table's {rows} rows, got {k}")
    if metric not in METRICS:
        raise InputError(f"metric must be one of {', '.join(METRICS)}, got {metric!r}")
    if allowed is None:
        return
    _check_tensor("allowed", allowed, (torch.bool, *_INDEX_DTYPES), data)
    masks = (rows,), (*x.shape[:-1], rows)
    if allowed.shape not in masks if allowed.dtype == torch.bool else allowed.dim() != 1:
        raise InputError(
            f"allowed must be 1-D ids, a mask of shape [{rows}], or such a mask for each query; "
            f"got {dtype_name(allowed.dtype)} {list(allowed.shape)}"
        )


def check_topk(
    data: Tensor, spec: str, x: Tensor, k: int, metric: str, allowed: Tensor | None
) -> int:
    """The number of rows."""
    shape = table_shape(data, spec)
    check_search(shape, data, x, k, metric, allowed)
    return shape[0]
