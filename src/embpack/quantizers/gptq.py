"""GPTQ: columns are rounded in turn, and each makes up for the errors of those before it.

With the Hessian factored as `H = Lᵀ D L`, column `j` of a row `w` becomes

    q[j] = nearest(w[j] + sum(L[j, i] * (w[i] - q[i]) for i < j))

and the row's cost `e @ H @ e` is the sum of the squared misses, each times its pivot `D[j]`.
GPTQ is Frantar et al., 2022. This form of it is LDLQ, from QuIP (Chee et al., 2023).

That loop is the kernel `round_with_feedback`. This file feeds it the groups of a packed table,
and `trellis.py` feeds it the tiers of an adaptive one. Both work on the Hessian's device.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from embpack.formats import Format
from embpack.formats.packed import VECTOR
from embpack.formats.packing import pack_rows
from embpack.kernels.rounding import Ldl
from embpack.quantizers.grids import GridSearch
from embpack.quantizers.hessian import Statistics, cholesky_, damped, diagonal_of
from embpack.quantizers.yaqa import round_rows

_PANEL = 256  # columns that take the errors of all before them in one product


class _Group(NamedTuple):
    number: int
    span: slice  # in the order of rounding
    within: Ldl


class _Panel(NamedTuple):
    span: slice
    groups: list[_Group]
    across: Tensor | None  # rows of the block LDL factor: how a group moves for earlier errors


def encode_gptq(
    weight: Tensor, fmt: Format, statistics: Statistics, *, signed_scales: bool = True
) -> Tensor:
    """The packed bytes of finite rows, on the CPU.

    Every candidate grid of a group is rounded in full, so the best is chosen on its real cost.
    A diagonal Hessian gives no feedback, and only weighs the columns' errors.
    """
    order, panels = _factor(statistics, fmt)
    grids = GridSearch(fmt, order.device, signed_scales=signed_scales)
    data, back = torch.empty(len(weight), fmt.row_bytes, dtype=torch.uint8), order.argsort()

    def encode(ids: Tensor, rows: Tensor) -> Tensor:
        nesting, errors = grids.nesting(rows), rows.index_select(1, order)  # weights, until rounded
        codes = torch.empty_like(rows, dtype=torch.uint8)
        scales, origins = rows.new_empty(2, fmt.groups, len(rows))
        for panel, groups, across in panels:
            start, aims = panel.start, errors[:, panel]
            if across is not None:
                aims = aims.addmm(errors[:, :start], across[:, :start].T)
            for number, span, within in groups:
                own, earlier = (
                    slice(span.start - start, span.stop - start),
                    slice(start, span.start),
                )
                values = aims[:, own]
                if across is not None:
                    values = values.addmm(errors[:, earlier], across[own, earlier].T)
                best = grids.round(values, nesting, number, within)
                codes[:, span], scales[number], origins[number] = best[:3]
                errors[:, span] -= best.values
        data[ids] = pack_rows(
            nesting.parts(codes.index_select(1, back), scales, origins), fmt
        ).cpu()
        return errors if statistics.gram is None else errors.index_select(1, back)

    round_rows(weight, statistics.gram, encode, order.device)
    return data


def _factor(statistics: Statistics, fmt: Format) -> tuple[Tensor, list[_Panel]]:
    """The columns in the order of rounding, and all that their feedback needs."""
    hessian, width = cast(Tensor, statistics.hessian), fmt.width
    order, spans = _activation_order(diagonal_of(hessian).cpu(), fmt)
    order = order.to(hessian.device)
    # Cholesky's factor of the reversed Hessian is ours, turned over.
    factor = damped(statistics, width, order.flip(0))
    if factor.dim() == 1:
        costs = factor.flip(0).float()
        groups = [_Group(number, span, Ldl(None, costs[span])) for number, span in spans]
        return order, [_Panel(slice(0, width), groups, None)]
    factor, panels, step = cholesky_(factor), [], max(1, _PANEL // fmt.group_width)
    for members in (spans[at : at + step] for at in range(0, len(spans), step)):
        start, stop, groups = members[0][1].start, members[-1][1].stop, []
        rows = factor[width - stop :, width - stop : width - start].T.flip(0, 1)
        for number, span in members:
            own = rows[span.start - start : span.stop - start]
            groups.append(_Group(number, span, _within(own[:, span], fmt)))
            own[:, : span.start] = solve_triangular(own[:, span], own[:, : span.start], upper=False)
        panels.append(_Panel(slice(start, stop), groups, rows.float()))
    return order, panels


def _within(root: Tensor, fmt: Format) -> Ldl:
    """Of `root.T @ root`. The columns of a codebook's vector pass no errors among themselves."""
    if fmt.codebook is None:
        return ldl_of(root)
    vectors = torch.arange(len(root), device=root.device) // VECTOR
    blocks = root * (vectors[:, None] == vectors)
    lower = solve_triangular(blocks, root, upper=False)
    return Ldl(lower.float().contiguous(), blocks.square().sum(0).float())


def ldl_of(root: Tensor) -> Ldl:
    """Of `root.T @ root`, for a lower triangle."""
    return Ldl((root / root.diag()[:, None]).float().contiguous(), root.diag().square().float())


def _activation_order(diagonal: Tensor, fmt: Format) -> tuple[Tensor, list[tuple[int, slice]]]:
    """The columns, costliest group and column first, and each group's number and span among them.

    A codebook's vectors stay whole.
    """
    members, vector = torch.arange(fmt.width).split(fmt.group_width), VECTOR if fmt.codebook else 1
    order, spans, start = [], [], 0
    for group in sorted(range(fmt.groups), key=lambda g: -float(diagonal[members[g]].sum())):
        vectors = members[group].view(-1, vector)
        order.append(vectors[diagonal[vectors].sum(1).argsort(descending=True, stable=True)])
        spans.append((group, slice(start, start + vectors.numel())))
        start += vectors.numel()
    return torch.cat(order).flatten(), spans
