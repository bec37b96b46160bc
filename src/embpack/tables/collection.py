"""Many tables, pooled in one call."""

from collections.abc import Mapping

import torch
from torch import Tensor

from embpack import kernels
from embpack.errors import InputError, InputTypeError
from embpack.kernels.arguments import MODES
from embpack.tables.base import Table, require_tensor


def _modes_in_order(names: list[str], mode: str | Mapping[str, str]) -> tuple[str, ...]:
    modes = mode if isinstance(mode, Mapping) else dict.fromkeys(names, mode)
    if set(modes) != set(names):
        raise InputError(f"mode must name exactly the features {names}, got {list(modes)}")
    for name in names:
        if modes[name] not in MODES:
            raise InputError(
                f"the mode of {name!r} must be one of {', '.join(MODES)}, got {modes[name]!r}"
            )
    return tuple(modes[name] for name in names)


class TableCollection:
    """A recommender's sparse features, each with its table and its pooling mode.

    Args:
        tables: Each feature's table, in the order of the inputs and of the result. Widths, bits
            and kinds may differ, and one table may serve several features. Nothing is copied.
        mode: "sum", "mean" or "max": one for all features, or one for each by name.
        dtype: The type of the result.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        *,
        mode: str | Mapping[str, str],
        dtype: torch.dtype = torch.float32,
    ):
        if not isinstance(tables, Mapping):
            raise InputTypeError(
                f"tables must map feature names to tables, got {type(tables).__name__}"
            )
        if not tables:
            raise InputError("a collection needs at least one feature")
        for name, table in tables.items():
            if not isinstance(table, Table):
                raise InputTypeError(
                    f"{name!r} must be a quantized table, got {type(table).__name__}"
                )
        if len(devices := {str(table.device) for table in tables.values()}) > 1:
            raise InputError(f"the tables must be on one device, got {sorted(devices)}")
        self.names = tuple(tables)
        self.tables = tuple(tables.values())
        self.modes = _modes_in_order(list(tables), mode)
        self.widths = tuple(table.width for table in self.tables)
        self.dtype = dtype
        self._datas = tuple(table.data for table in self.tables)
        self._specs = tuple(table.spec for table in self.tables)

    def bag(
        self, ids: Tensor, offsets: Tensor, *, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool every feature, side by side, into `[batch, sum of widths]`.

        The inputs are FBGEMM's and TorchRec's: all of the first feature's bags, then the next
        feature's, with `features * batch + 1` offsets. The weights, one for each id, apply to the
        features whose mode is "sum".
        """
        if not (isinstance(ids, Tensor) and isinstance(offsets, Tensor)):
            kinds = f"{type(ids).__name__} and {type(offsets).__name__}"
            raise InputTypeError(f"ids and offsets must be tensors, got {kinds}")
        if per_sample_weights is not None:
            require_tensor("per_sample_weights", per_sample_weights)
        return kernels.many_bags(
            self._datas, self._specs, self.modes, ids, offsets, per_sample_weights, self.dtype
        )

    def split(self, pooled: Tensor) -> dict[str, Tensor]:
        """Views of the result of `bag`, by feature."""
        return dict(zip(self.names, pooled.split(list(self.widths), dim=-1), strict=True))

    def to(self, device: torch.device | str) -> "TableCollection":
        """The same collection on another device. Features that shared a table still do."""
        moved = {table: table.to(device) for table in dict.fromkeys(self.tables)}
        return TableCollection(
            {name: moved[table] for name, table in zip(self.names, self.tables, strict=True)},
            mode=dict(zip(self.names, self.modes, strict=True)),
            dtype=self.dtype,
        )

    def __repr__(self) -> str:
        return f"TableCollection({len(self.names)} features, total width {sum(self.widths)})"
