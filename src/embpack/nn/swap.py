"""Puts fitted tables into a model, and reads them out again."""

from collections.abc import Mapping

import torch
from torch import nn

from embpack.errors import InputError, naming
from embpack.nn.activations import PLACES, detach
from embpack.nn.base import QuantizedModule
from embpack.nn.conversion import check_packable, pack_module, unpack_module
from embpack.nn.recipe_state import restore
from embpack.tables import Table


def swap_tables(model: nn.Module, tables: Mapping[str, Table]) -> None:
    """Give each named module its table: all of them, or none if one cannot take it.

    Modules that get the same table are tied. A module that is already quantized gets the new one.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, table in tables.items():
        if name not in modules:
            raise InputError(f"{type(model).__name__} has no module named {name!r}")
        with naming(f"cannot give {name or 'the module'} a table"):
            check_packable(modules[name], table)
    for name, table in tables.items():
        pack_module(modules[name], table)


def packed_tables(model: nn.Module) -> dict[tuple[str, ...], Table]:
    """Each table in a model once, by the names of the modules that share it."""
    groups: dict[int, tuple[list[str], Table]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedModule):
            table = module.table
            groups.setdefault(id(table.data), ([], table))[0].append(name)
    return {tuple(names): table for names, table in groups.values()}


@torch.inference_mode(False)
def unpack_tables(
    model: nn.Module, tables: Mapping[tuple[str, ...], Table], *, trainable: bool
) -> None:
    """Make these of `packed_tables(model)` float weights again: all, or none if memory runs out."""
    weights = {names: nn.Parameter(t.dequantize(), trainable) for names, t in tables.items()}
    for names, weight in weights.items():
        for module in {model.get_submodule(name) for name in names}:
            unpack_module(module, weight)
            for place in PLACES:
                detach(module, place)
    if tables and not packed_tables(model):
        restore(model, None)
