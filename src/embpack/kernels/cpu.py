"""Hands tensors to the native core, which checks every id, offset and size again."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from embpack.formats import GRIDS, AdaptiveFormat, Format, dtype_name, format_from_spec
from embpack.formats.packing import widen
from embpack.kernels import _core, arguments, precision, reference
from embpack.kernels.derived import Derived
from embpack.kernels.rounding import Candidates, Ldl, Levels, Rounded
from embpack.torch_internals import LIBRARY_FILE

_core.borrow_thread_pool(LIBRARY_FILE)

_CPU = torch.device("cpu")
CORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MOST_PRODUCTS: int = _core.MOST_PRODUCTS  # of `many_linears`
HEAD_MULTIPLE: int = _core.HEAD_MULTIPLE  # of a width that `attend` takes
_MODES = {mode: _core.Mode[mode] for mode in arguments.MODES}


@lru_cache(maxsize=4096)
def _native(spec: str) -> Any:
    """The format as the core's object. None for llama.cpp's grids, which go through `widen`."""
    fmt = format_from_spec(spec)
    scale_type = _core.ScaleType[dtype_name(fmt.scale_dtype)]
    if isinstance(fmt, AdaptiveFormat):
        options = fmt.codes == "trellis", fmt.lean, fmt.has_mean
        return _core.Format.adaptive(fmt.width, fmt.tier_rows, scale_type, *options)
    if fmt.grid not in GRIDS:
        return None
    grid = _core.Grid[fmt.grid]
    return _core.Format.packed(fmt.bits, fmt.group_width, grid, scale_type, fmt.width)


@lru_cache(maxsize=256)
def _native_features(specs: tuple[str, ...], modes: tuple[str, ...]) -> tuple[list[Any], list[Any]]:
    return [_native(spec) for spec in specs], [_MODES[mode] for mode in modes]


def _lend(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    # DLPack ignores torch's lazy negation bit, which a view such as `z.conj().imag` has.
    return to_dlpack((tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous())


def _lend_floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else _lend(tensor.float())


def _output(dtype: torch.dtype, *shape: int) -> Tensor:
    # The core writes every float type but float64, which `_finished` makes from float32.
    return torch.empty(
        *shape, dtype=torch.float32 if dtype is torch.float64 else dtype, device=_CPU
    )


def _finished(out: Tensor, dtype: torch.dtype) -> Tensor:
    return out.double() if dtype is torch.float64 else out


def _decode_widened(rows: Tensor, fmt: Format) -> Tensor:
    data, wide = widen(rows, fmt)
    return lookup(data, wide.spec, torch.arange(len(data), device=_CPU), None, torch.float32)


def lookup(
    data: Tensor, spec: str, ids: Tensor, row_map: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if (fmt := _native(spec)) is None:
        return reference.lookup(data, spec, ids, row_map, dtype, _decode_widened)
    out = _output(dtype, *ids.shape, arguments.check_lookup(data, spec, ids, row_map, dtype))
    _core.lookup(fmt, _lend(data), _lend(ids), _lend(row_map), _lend(out), torch.get_num_threads())
    return _finished(out, dtype)


def bag(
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
) -> Tensor:
    call = data, spec, ids, offsets, mode, weights, padding_idx, include_last_offset, row_map, dtype
    if (fmt := _native(spec)) is None:
        return reference.bag(*call, read=lookup)
    out = _output(dtype, *arguments.check_bag(*call))
    _core.bags(
        [fmt],
        (_lend(data),),
        [_MODES[mode]],
        _lend(ids),
        _lend(offsets),
        _lend_floats(weights),
        padding_idx,
        include_last_offset,
        _lend(row_map),
        _lend(out),
        torch.get_num_threads(),
    )
    return _finished(out, dtype)


def many_bags(
    datas: Sequence[Tensor],
    specs: Sequence[str],
    modes: Sequence[str],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    shape = arguments.check_many_bags(datas, specs, modes, ids, offsets, weights, dtype)
    formats, native_modes = _native_features(tuple(specs), tuple(modes))
    if not all(formats):
        return reference.many_bags(datas, specs, modes, ids, offsets, weights, dtype, pool=bag)
    out = _output(dtype, *shape)
    _core.bags(
        formats,
        tuple(map(to_dlpack, datas)),
        native_modes,
        _lend(ids),
        _lend(offsets),
        _lend_floats(weights),
        -1,
        True,
        None,
        _lend(out),
        torch.get_num_threads(),
    )
    return _finished(out, dtype)


@lru_cache(maxsize=4096)
def _products(
    specs: str, role: str, forced: object, unpacks: bool, *stored: tuple[torch.dtype, torch.Size]
) -> tuple[list[Any], int, int]:
    """How the core multiplies by each table, if it does; their rows in all; and the width."""
    products, total = [], 0
    for spec, layout in zip(specs.split(), stored, strict=True):
        (rows, width), fmt = arguments.stored_shape(spec, *layout), _native(spec)
        total += rows
        if fmt is not None and forced != "exact":
            usual = precision.suits_8_bits(format_from_spec(spec), rows, role)
            rescored = precision.RESCORED_ROWS * (rows >= precision.LEAST_HEAD_ROWS)
            fmt = fmt.unpacked() if unpacks else fmt
            products.append(_core.Product(fmt, forced == 8 if forced else usual, rescored))
    return products if len(products) == len(stored) else [], total, width


def linear(data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str = "") -> Tensor:
    # Between a model's layers the caches are cold, and each call into torch costs microseconds.
    products, rows, width = _products(spec, role, precision.forced, False, (data.dtype, data.shape))
    shape = x.shape
    plain = x.is_cpu and x.dtype in CORE_DTYPES and shape and shape[-1] == width
    if bias is not None or not plain:
        arguments.check_linear(data, spec, x, bias)
    if products:
        inputs = x if plain else x.float()
        out = inputs.new_empty(*shape[:-1], rows)
        if _core.linear(
            products,
            (to_dlpack(data.contiguous()),),
            _lend(inputs),
            None if bias is None else _lend_floats(bias),
            to_dlpack(out),
            torch.get_num_threads(),
        ):
            return out if plain else out.double()
    return reference.linear(data, spec, x, bias, lookup)


@Derived
def unpacked(data: Tensor, spec: str) -> Tensor:
    """A table with trellis codes, with a byte for each level. Only the core reads this form."""
    fmt = cast(AdaptiveFormat, format_from_spec(spec))
    added = (n * (fmt.width - fmt.tier_format(b).code_bytes) for b, n in fmt.tiers.items() if b)
    out = empty_bytes(len(data) + sum(added))
    _core.unpack(_native(spec), _lend(data), to_dlpack(out), torch.get_num_threads())
    return out


def many_linears(
    datas: Sequence[Tensor], specs: str, x: Tensor, role: str, unpacks: bool, out: Tensor
) -> bool:
    """Write each table's results, one after the other, and say so, if the core takes them all.

    `x` is contiguous. If it `unpacks`, they all have trellis codes.
    """
    stored = [(data.dtype, data.shape) for data in datas]
    products, _, _ = _products(specs, role, precision.forced, unpacks, *stored)
    if not (products and x.dtype in CORE_DTYPES):
        return False
    read = map(unpacked, datas, specs.split()) if unpacks else datas
    lent = tuple(map(to_dlpack, read)), to_dlpack(x), None, to_dlpack(out)
    return _core.linear(products, *lent, torch.get_num_threads())


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, out: Tensor
) -> None:
    """Write `scaled_dot_product_attention` of one token, for tensors that are contiguous."""
    _, heads, places, width = keys.shape
    lent = map(to_dlpack, (queries, keys, values, mask, out))
    _core.attend(*lent, queries.shape[1] // heads, places, width, scale, torch.get_num_threads())


def empty_bytes(*shape: int) -> Tensor:
    """Room for a table, on huge pages where the system grants them: random rows come faster."""
    data = torch.empty(*shape, dtype=torch.uint8, device=_CPU)
    _core.prefer_huge_pages(_lend(data))
    return data


def encode(rows: Tensor, fmt: Format, out: Tensor, *, search: bool, signed_scales: bool) -> Tensor:
    """Quantize float32 rows into `out`, and return their `row_peaks`.

    Every instruction set writes the same bytes.
    """
    peaks, threads = _output(torch.float32, len(rows)), torch.get_num_threads()
    tensors = _lend(rows), to_dlpack(out), to_dlpack(peaks)
    _core.encode(_native(fmt.spec), *tensors, search, signed_scales, threads)
    return peaks


def round_with_feedback(
    values: Tensor, grid: Levels, ldl: Ldl, candidates: Candidates | None
) -> Rounded:
    """As `rounding.round_with_feedback`. Every instruction set gives the same codes."""
    rounded = values.clone(memory_format=torch.contiguous_format)
    codes = torch.empty(values.shape, dtype=torch.uint8, device=_CPU)
    best = codes.new_zeros(len(values))
    _core.round_with_feedback(
        *(grid.bits, values.shape[1], grid.trellis, to_dlpack(rounded), to_dlpack(codes)),
        *map(_lend, (*ldl, grid.levels, *(candidates or (None, None)), best, grid.codebook)),
        0 if grid.codebook is None else grid.codebook.shape[1],
        grid.even_signs,
        torch.get_num_threads(),
    )
    return Rounded(codes, rounded, best)


def row_peaks(rows: Tensor) -> Tensor:
    """Each float32 row's largest magnitude; NaN if it holds one."""
    out = _output(torch.float32, len(rows))
    _core.peaks(_lend(rows), _lend(out), torch.get_num_threads())
    return out


def read_only(data: Tensor, spec: str, ids: Tensor | None = None) -> None:
    """Read these rows' bytes, or all, and compute nothing: the limit that benchmarks compare to."""
    _core.read_only(_native(spec), _lend(data), _lend(ids), torch.get_num_threads())


def scan_precisions(spec: str) -> tuple[int, ...]:
    """The bits that a search rounds its queries to, in turn, before it decodes the rows."""
    fmt = _native(spec)
    if fmt is None or precision.forced == "exact" or not _core.linear_token_limit(fmt):
        return ()
    return (16,) if precision.forced == 16 else (8, 16)


@Derived
def interleaved(data: Tensor, spec: str) -> Tensor:
    """A table's rows as the core's first scan reads them fastest."""
    out = empty_bytes(_core.interleave(_native(spec), _lend(data), None))
    _core.interleave(_native(spec), _lend(data), to_dlpack(out))
    return out


def scan(
    data: Tensor,
    spec: str,
    x: Tensor,
    count: int,
    bits: int,
    metric: str,
    lengths: Tensor | None,
    mask: Tensor | None,
    interleave: bool = False,
) -> tuple[Tensor, Tensor]:
    """Unsorted scores and ids, which include each query's best `count` by rounded products."""
    rows, threads = arguments.table_shape(data, spec)[0], torch.get_num_threads()
    scores = _output(torch.float32, len(x), threads * count)
    ids = torch.empty_like(scores, dtype=torch.int64)
    gains = interleave and bits == 8 and _core.interleave(_native(spec), _lend(data), None)
    given = lengths, mask, scores, ids, interleaved(data, spec) if gains else None
    searched = _native(spec), _lend(data), rows, _lend(x), _core.Metric[metric]
    _core.scan(*searched, *map(_lend, given), bits == 8, threads)
    return scores, ids
