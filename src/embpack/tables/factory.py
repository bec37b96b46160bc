"""Builds whichever table a format describes."""

import torch
from torch import Tensor

from embpack.formats import AdaptiveFormat, AnyFormat
from embpack.tables.adaptive import AdaptiveTable
from embpack.tables.packed import PackedTable


def make_table(
    data: Tensor, format: AnyFormat, *, dtype: torch.dtype = torch.float32
) -> PackedTable | AdaptiveTable:
    kind = AdaptiveTable if isinstance(format, AdaptiveFormat) else PackedTable
    return kind(data, format, dtype=dtype)
