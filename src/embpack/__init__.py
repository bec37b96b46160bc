"""Small, fast embedding tables for PyTorch: quantize, run, evaluate, export."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from embpack import _hooks

if TYPE_CHECKING:
    from embpack.api import dequantize as dequantize
    from embpack.api import load as load
    from embpack.api import quantize_model as quantize_model
    from embpack.api import save as save
    from embpack.api.streaming import quantize_file as quantize_file
    from embpack.evaluation import evaluate as evaluate
    from embpack.exporters import export as export
    from embpack.formats import Format as Format
    from embpack.integrations.torchrec import to_fbgemm as to_fbgemm
    from embpack.integrations.torchrec import to_torchrec as to_torchrec
    from embpack.ptq import convert as convert
    from embpack.ptq import prepare as prepare
    from embpack.quantizers import quantize as quantize
    from embpack.quantizers.update import update as update
    from embpack.tables import AdaptiveTable as AdaptiveTable
    from embpack.tables import PackedTable as PackedTable
    from embpack.tables import TableCollection as TableCollection
    from embpack.tables import from_fused as from_fused
    from embpack.trimming import trim as trim

__version__ = "0.1.0"

# Importing torch takes seconds, so a name's module loads on first use.
_HOMES = {
    "AdaptiveTable": "tables",
    "Format": "formats",
    "PackedTable": "tables",
    "TableCollection": "tables",
    "convert": "ptq",
    "dequantize": "api",
    "evaluate": "evaluation",
    "export": "exporters",
    "from_fused": "tables",
    "load": "api",
    "prepare": "ptq",
    "quantize": "quantizers",
    "quantize_file": "api.streaming",
    "quantize_model": "api",
    "save": "api",
    "to_fbgemm": "integrations.torchrec",
    "to_torchrec": "integrations.torchrec",
    "trim": "trimming",
    "update": "quantizers.update",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        if name.isidentifier() and not name.startswith("_") and find_spec(f"embpack.{name}"):
            return import_module(f"embpack.{name}")
        raise AttributeError(f"module 'embpack' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"embpack.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


_hooks.install()
