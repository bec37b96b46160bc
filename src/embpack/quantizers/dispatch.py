"""From settings to the quantizer that serves them."""

from typing import cast

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.quantizers.adaptive import fit_adaptive
from embpack.quantizers.gptq import encode_gptq
from embpack.quantizers.hessian import Statistics, checked_importance
from embpack.quantizers.rtn import encode_rows, fit_ranges
from embpack.quantizers.settings import Settings
from embpack.quantizers.survey import check_matrix, survey, without_autocast
from embpack.quantizers.trellis import TierCoder
from embpack.tables import AdaptiveTable, PackedTable, Table


def _pruned(weight: Tensor, importance: Tensor) -> Tensor:
    unused = checked_importance(importance, len(weight)) == 0
    return torch.where(unused[:, None].to(weight.device), 0, weight.detach())


@without_autocast()
def fit(
    weight: Tensor, settings: Settings, statistics: Statistics | None = None
) -> PackedTable | AdaptiveTable:
    """Quantize with what calibration learned about the table's use, if anything."""
    check_matrix(weight)
    if settings.prune and statistics and statistics.importance is not None:
        weight = _pruned(weight, statistics.importance)
    dtype = weight.dtype if weight.itemsize > 1 else torch.float32
    statistics = statistics or Statistics()
    if settings.method == "calibrated" and statistics.hessian is None:
        raise InputError(
            'method="calibrated" needs the inputs of a head: use quantize_model with calibration'
        )
    if settings.wants_adaptive:
        survey(weight)
        return fit_adaptive(weight, settings, statistics).to(weight.device, dtype)
    if settings.method in (None, "calibrated") and statistics.hessian is not None:
        fmt = settings.packed_format(weight.shape[1], survey(weight))
        data = encode_gptq(weight, fmt, statistics, signed_scales=settings.signed_scales)
    else:
        data, fmt = fit_ranges(weight, settings)
    return PackedTable(data.to(weight.device), fmt, dtype=dtype)


def round_like(table: Table, rows: Tensor, span: slice | Tensor, *, signed_scales: bool) -> Table:
    """The float `rows` for `table[span]`, with the same widths, and rounded with no calibration."""
    plain: Table
    if isinstance(table, AdaptiveTable):
        on_cpu, fmt = table.to("cpu"), table.format
        coder = TierCoder(on_cpu.transform, codes=fmt.codes)
        plain = coder.table(rows, on_cpu.locate()[0][span].clone(), scale_dtype=fmt.scale_dtype)
    else:
        packed = cast(PackedTable, table).format
        plain = PackedTable(encode_rows(rows, packed, signed_scales=signed_scales), packed)
    return plain.to(table.device, table.dtype)
