"""Makes the best model that fits a size, writes it for your runtime, and measures the cost."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from embpack import _hooks

if TYPE_CHECKING:
    from embpack.api.export import export as export
    from embpack.api.files import load as load
    from embpack.api.files import save as save
    from embpack.api.models import dequantize as dequantize
    from embpack.api.models import prepare as prepare
    from embpack.api.models import quantize_model as quantize_model
    from embpack.api.ship import ship as ship
    from embpack.api.tables import quantize as quantize
    from embpack.api.tables import quantize_file as quantize_file
    from embpack.evaluation import evaluate as evaluate
    from embpack.formats import Format as Format
    from embpack.integrations.torchrec import to_fbgemm as to_fbgemm
    from embpack.integrations.torchrec import to_torchrec as to_torchrec
    from embpack.integrations.transformers.generating import compile as compile
    from embpack.ptq import convert as convert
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
    "compile": "integrations.transformers.generating",
    "convert": "ptq",
    "dequantize": "api.models",
    "evaluate": "evaluation",
    "export": "api.export",
    "from_fused": "tables",
    "load": "api.files",
    "prepare": "api.models",
    "quantize": "api.tables",
    "quantize_file": "api.tables",
    "quantize_model": "api.models",
    "save": "api.files",
    "ship": "api.ship",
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
