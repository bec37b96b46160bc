"""The calibrated quantizer for packed tables: it keeps `x @ weight.T` close, not `weight`."""

import torch
from torch import Tensor

from embpack.formats import Format
from embpack.formats.packing import Parts, pack_rows
from embpack.quantizers.rounding import Feedback, error_metric, round_columns
from embpack.quantizers.statistics import Statistics

# The least share of a group's range that is worth trying as the grid's range, by code width.
_LEAST_RANGE = {1: 0.3, 2: 0.5, 3: 0.7, 4: 0.85, 5: 0.92, 6: 0.96, 8: 0.99}
_WIDE_GROUP = 128
_TRIAL_VALUES = 1 << 20  # a group's trials should stay in cache
_LEAST_CHUNK_ROWS = 256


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
        columns = rows.to("cpu", torch.float32).T[order].contiguous()
        codes = torch.empty(columns.shape, dtype=torch.uint8)
        scales, origins = columns.new_empty(2, fmt.groups, len(rows))
        for group, span in groups:
            values, errors = columns[span], columns[: span.start]
            values.addmm_(feedback.carry[span, : span.start], errors, alpha=-1)
            grids = _candidate_grids(values, fmt, shares, signed_scales)
            best = _round_group(values, *grids, feedback.within(span), fmt)
            codes[order[span]], scales[group], origins[group] = best
        offsets = origins.T if fmt.grid == "offset" else None
        zero_points = origins.T if fmt.grid == "zero_point" else None
        out.copy_(pack_rows(Parts(codes.T.contiguous(), scales.T, offsets, zero_points), fmt))
    return data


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
    if fmt.group_width >= _WIDE_GROUP:
        return torch.linspace(1, least, min(count, 8), dtype=torch.float32)[:, None]
    shares = torch.linspace(least, 2 - least, count - 1, dtype=torch.float32)
    return torch.cat([shares.new_ones(1), shares])[:, None]


def _candidate_grids(
    values: Tensor, fmt: Format, shares: Tensor, signed_scales: bool
) -> tuple[Tensor, Tensor]:
    """`[candidates, rows]` scales and origins (offsets or zero points), as they would be stored."""
    low, high = values.amin(0), values.amax(0)
    if fmt.grid == "offset":
        span = (high - low) * shares
        offsets = (low + (high - low - span) / 2).to(fmt.scale_dtype).float()
        return (span / fmt.max_code).to(fmt.scale_dtype).float(), offsets
    zero = torch.full_like(low, fmt.implied_zero_point)
    if fmt.grid == "zero_point":
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = (high - low) / fmt.max_code
        zero = (-low / scales).nan_to_num(posinf=0).round().clamp(0, fmt.max_code)
    elif fmt.grid == "symmetric" and signed_scales:
        scales = torch.where(high > -low, high, low) / -zero  # the peak takes the longer side
    else:
        scales = torch.maximum(-low / zero, high / (fmt.max_code - zero).clamp(min=0.5))
    return (scales * shares).to(fmt.scale_dtype).float(), zero.expand(len(shares), -1)


def _round_group(
    values: Tensor, scales: Tensor, origins: Tensor, feedback: Feedback, fmt: Format
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best codes, scale and origin. Their errors replace `values`."""
    # A grid with no step has one level. Rounding on a vanishing step gives its errors.
    peaks = values.abs().amax(0)
    steps = torch.where(scales == 0, (peaks * 1e-12).clamp(min=1e-37), scales)
    if fmt.grid == "offset":
        trials = (values[:, None] - origins).div_(steps)
    else:
        trials = (values[:, None] / steps).add_(origins)
    codes = round_columns(trials.flatten(1), feedback.carry, fmt.max_code).view_as(trials)
    costs = (feedback.cost @ trials.square().flatten(1)).view_as(steps).sqrt() * steps.abs()
    best = costs.min(0, keepdim=True).indices

    def chosen(tensor: Tensor) -> Tensor:
        return tensor.take_along_dim(best.expand(*tensor.shape[:-2], 1, -1), dim=-2).squeeze(-2)

    values.copy_(chosen(trials) * (chosen(steps) * (peaks > 0)))
    return chosen(codes).to(torch.uint8), chosen(scales), chosen(origins)
