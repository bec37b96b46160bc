"""The calibrated quantizer for packed tables: it keeps `x @ weight.T` close, not `weight`."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.ggml import LEVELS
from embpack.formats.packing import from_bytes, pack_rows
from embpack.kernels import cpu
from embpack.quantizers.nesting import Nesting
from embpack.quantizers.rounding import Feedback, error_metric, round_columns
from embpack.quantizers.statistics import Statistics

# The least share of a group's range that is worth trying as the grid's range, by code width.
_LEAST_RANGE = {1: 0.3, 2: 0.5, 3: 0.7, 4: 0.85, 5: 0.92, 6: 0.96, 8: 0.99}
_WIDE_GROUP = 128
_TRIAL_VALUES = 1 << 20  # a group's trials should stay in cache
_LEAST_CHUNK_ROWS = 256

_LEVELS = torch.tensor(LEVELS, dtype=torch.float32, device="cpu")
# The nearest level for each half step from -128 up: no midpoint lies inside one.
_HALF_STEPS = torch.arange(512, device="cpu") / 2 - 127.75
_NEAREST = _LEVELS[(_HALF_STEPS[:, None] - _LEVELS).abs().argmin(1)]


def encode_calibrated(
    weight: Tensor, fmt: Format, statistics: Statistics, *, signed_scales: bool = True
) -> Tensor:
    """The packed bytes of finite rows, on the CPU, fitted to `statistics.moment`.

    Groups are rounded one after another, each making up for the errors of those before it.
    Every candidate range of a group is rounded in full, so the best is chosen on its real cost.
    """
    metric = error_metric(statistics, fmt.width)
    order, groups = _rounding_order(metric.diagonal(), fmt)
    feedback = Feedback.from_metric(metric[order][:, order])
    shares = _range_shares(fmt, thorough=statistics.looked_up)
    step = max(_LEAST_CHUNK_ROWS, _TRIAL_VALUES // (len(shares) * fmt.group_width))
    data = torch.empty(len(weight), fmt.row_bytes, dtype=torch.uint8)
    for rows, out in zip(weight.detach().split(step), data.split(step), strict=True):
        rows = rows.to("cpu", torch.float32)
        columns, nesting = rows.T[order].contiguous(), _nesting(rows, fmt)
        codes = torch.empty(columns.shape, dtype=torch.uint8)
        scales, origins = columns.new_empty(2, fmt.groups, len(rows))
        for group, span in groups:
            values, errors = columns[span], columns[: span.start]
            values.addmm_(feedback.carry[span, : span.start], errors, alpha=-1)
            grids = nesting.snap(group, *_candidate_grids(values, fmt, shares, signed_scales))
            best = _round_group(values, *grids, feedback.within(span), fmt)
            codes[order[span]], scales[group], origins[group] = best
        out.copy_(pack_rows(nesting.parts(codes, scales, origins), fmt))
    return data


def encode_alone(rows: Tensor, fmt: Format, out: Tensor, *, search: bool) -> None:
    """The same choice with no feedback, for the grids that the native encoder does not have."""
    shares = _range_shares(fmt, thorough=False)[: None if search and not fmt.has_offsets else 1]
    step = max(1, _TRIAL_VALUES // (2 * len(shares) * fmt.width))
    for chunk, data in zip(rows.split(step), out.split(step), strict=True):
        values, nesting = _side_by_side(chunk, fmt), _nesting(chunk, fmt)
        grids = nesting.snap(slice(None), *_candidate_grids(values, fmt, shares, True))
        codes, *grid = (
            each.unflatten(-1, (fmt.groups, -1)) for each in _round_group(values, *grids, None, fmt)
        )
        data.copy_(pack_rows(nesting.parts(codes.transpose(0, 1).flatten(0, 1), *grid), fmt))


def _side_by_side(rows: Tensor, fmt: Format) -> Tensor:
    """A copy as `[group width, groups * rows]`."""
    groups = rows.unflatten(1, (fmt.groups, -1)).permute(2, 1, 0)
    return groups.clone(memory_format=torch.contiguous_format).flatten(1)


def _nesting(rows: Tensor, fmt: Format) -> Nesting:
    if not fmt.multiplier_bits:
        return Nesting(rows, rows, fmt)
    whole = _candidate_grids(_side_by_side(rows, fmt), fmt, rows.new_ones(1, 1), True)
    scales, origins = (each.reshape(fmt.groups, -1) for each in whole)
    return Nesting(scales, origins, fmt)


def _rounding_order(power: Tensor, fmt: Format) -> tuple[Tensor, list[tuple[int, slice]]]:
    """The columns, costliest group and column first, and each group's span in that order."""
    members = torch.arange(fmt.width).split(fmt.group_width)
    order, spans, start = [], [], 0
    for group in sorted(range(fmt.groups), key=lambda g: -float(power[members[g]].sum())):
        columns = members[group]
        order.append(columns[power[columns].argsort(descending=True, stable=True)])
        spans.append((group, slice(start, start + len(columns))))
        start += len(columns)
    return torch.cat(order), spans


def _range_shares(fmt: Format, *, thorough: bool) -> Tensor:
    """`[candidates, 1]`. The whole range comes first, so that it wins ties."""
    least = _LEAST_RANGE[fmt.bits] ** (2 if fmt.group_width >= _WIDE_GROUP else 1)
    count = 3 if fmt.bits == 8 else 16 if thorough else 8
    if _starts_from_search(fmt) or fmt.is_nonlinear:
        least = (1 + 2 * _LEAST_RANGE[fmt.bits]) / 3
    elif fmt.group_width >= _WIDE_GROUP:
        return torch.linspace(1, least, min(count, 8), dtype=torch.float32)[:, None]
    shares = torch.linspace(least, 2 - least, count - 1, dtype=torch.float32)
    return torch.cat([shares.new_ones(1), shares])[:, None]


def _starts_from_search(fmt: Format) -> bool:
    """With an offset, both ends of the range are free, which one row of shares cannot cover."""
    return fmt.has_offsets and fmt.groups > 1


def _searched_range(values: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    free = replace(
        fmt, group_size="row", grid="offset", scale_dtype=torch.float32, width=len(values)
    )
    data = cpu.empty_bytes(values.shape[1], free.row_bytes)
    cpu.encode(values.T, free, data, search=True, signed_scales=False)
    scales, low = from_bytes(data[:, free.code_bytes :], torch.float32).T
    return low, low + scales * fmt.max_code


def _candidate_grids(
    values: Tensor, fmt: Format, shares: Tensor, signed_scales: bool
) -> tuple[Tensor, Tensor]:
    """`[candidates, rows]` scales and origins (offsets or zero points), as they would be stored."""
    low, high = values.amin(0), values.amax(0)
    if fmt.has_offsets:
        low, high = _searched_range(values, fmt) if _starts_from_search(fmt) else (low, high)
        low = low.clamp(max=0) if fmt.multiplier_bits else low  # a block's offsets share a sign
        span = (high - low) * shares
        offsets = (low + (high - low - span) / 2).to(fmt.scale_dtype).float()
        return (span / fmt.max_code).to(fmt.scale_dtype).float(), offsets
    zero = torch.full_like(low, fmt.implied_zero_point)
    if fmt.grid == "zero_point":
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = (high - low) / fmt.max_code
        zero = (-low / scales).nan_to_num(posinf=0).round().clamp(0, fmt.max_code)
    elif fmt.is_nonlinear:  # either end of the levels may suit the peak better
        ends = _LEVELS[-(torch.arange(len(shares), device="cpu") % 2), None]
        scales = torch.where(high > -low, high, low) / ends
    elif fmt.grid in ("symmetric", "nested") and signed_scales:
        scales = torch.where(high > -low, high, low) / -zero  # the peak takes the longer side
    else:
        scales = torch.maximum(-low / zero, high / (fmt.max_code - zero).clamp(min=0.5))
    return (scales * shares).to(fmt.scale_dtype).float(), zero.expand(len(shares), -1)


def _nearest(fmt: Format, values: Tensor) -> Tensor:
    if not fmt.is_nonlinear:
        return values.round().clamp_(0, fmt.max_code)
    half_steps = (values * 2).add_(256).clamp_(0, 511).int()
    return _NEAREST.index_select(0, half_steps.flatten()).view_as(values)


def _round_group(
    values: Tensor, scales: Tensor, origins: Tensor, feedback: Feedback | None, fmt: Format
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best codes, scale and origin. Their errors replace `values`."""
    # A grid with no step has one level. Rounding on a vanishing step gives its errors.
    peaks = values.abs().amax(0)
    steps = torch.where(scales == 0, (peaks * 1e-12).clamp(min=1e-37), scales)
    if fmt.has_offsets:
        trials = (values[:, None] - origins).div_(steps)
    else:
        trials = (values[:, None] / steps).add_(origins)
    if feedback is None:
        levels = _nearest(fmt, trials)
        costs = trials.sub_(levels).square().sum(0)
    else:
        levels = round_columns(trials.flatten(1), feedback.carry, partial(_nearest, fmt))
        costs = feedback.cost @ trials.square().flatten(1)
    costs = costs.view_as(steps).sqrt() * steps.abs()
    best = costs.min(0, keepdim=True).indices

    def chosen(tensor: Tensor) -> Tensor:
        return tensor.gather(-2, best.expand(*tensor.shape[:-2], 1, -1)).squeeze(-2)

    values.copy_(chosen(trials) * (chosen(steps) * (peaks > 0)))
    levels = chosen(levels.view_as(trials))
    codes = torch.bucketize(levels, _LEVELS) if fmt.is_nonlinear else levels
    return codes.to(torch.uint8), chosen(scales), chosen(origins)
