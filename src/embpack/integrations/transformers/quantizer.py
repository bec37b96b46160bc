"""Registers embpack as a quantization method, for `from_pretrained` and `save_pretrained`.

This module is imported while transformers is still importing its models' base class.
"""

import copy
import re
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from embpack.errors import InputError
from embpack.integrations.transformers import internals
from embpack.integrations.transformers.experts import split_experts
from embpack.integrations.transformers.provenance import (
    FINGERPRINT,
    concealed,
    record_revision,
    revealed,
    revision_of,
)
from embpack.integrations.transformers.structure import (
    has_adapter,
    is_transformers_model,
    outermost_models,
    output_head,
)
from embpack.nn import QuantizedModule, float_matrix
from embpack.nn.conversion import check_packable
from embpack.nn.modules import set_roles
from embpack.nn.swap import packed_tables, restore, swap_tables, unpack_tables
from embpack.storage.header import align_parameters
from embpack.storage.manifest import FORMAT_VERSION, Stored, check_version, read_stored, weight_key
from embpack.storage.saving import stored_state
from embpack.tables import Table

_FORGOTTEN = "_embpack_float_ties"

_EMPTY_PARAMETER = "empty_parameter"

METHOD = "embpack"


def _renamer(model: Any) -> Callable[[str], str | None]:
    """From a stored key to this model's, which may lack a head, have one, or be a newer layout."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    state, prefix = model.state_dict(), model.base_model_prefix
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

    def rename(key: str) -> str | None:
        keys = (rename_source_key(key, used, [], prefix, state)[0] for used in ([], rules))
        return next((renamed for renamed in keys if renamed in state), None)

    return rename


def _tables_by_key(model: Any, stored: Stored) -> dict[str, Table]:
    rename = _renamer(model)
    tables = {
        key: table
        for names, table in stored.tables.items()
        for name in names
        if (key := rename(weight_key(name))) is not None
    }
    # A head that the saved model did not have is tied as this class ties it.
    floats = set(map(rename, stored.tensors))
    for pair in model.all_tied_weights_keys.items():
        for key, other in (pair, pair[::-1]):
            if other in tables and key not in tables and key not in floats:
                tables[key] = tables[other]
    return tables


def forget_ties(model: Any, modules: set[nn.Module]) -> None:
    """Stop transformers from tying these modules' weights as Parameters."""
    for owner in model.modules():
        ties = getattr(owner, "all_tied_weights_keys", None) or {}
        keys = {
            weight_key(name)
            for name, module in (owner.named_modules(remove_duplicate=False) if ties else ())
            if module in modules
        }
        kept = {target: source for target, source in ties.items() if not {target, source} & keys}
        if kept != ties:
            vars(owner)[_FORGOTTEN] = vars(owner).get(_FORGOTTEN, {}) | ties
            internals.set_tied_weights(owner, kept)


def recall_ties(model: Any) -> None:
    """Undo `forget_ties` for the weights that are Parameters again."""
    for owner in model.modules():
        for pair in vars(owner).get(_FORGOTTEN, {}).items():
            target, source = attrgetter(*pair)(owner)
            if isinstance(target, nn.Parameter) and target is source:
                internals.set_tied_weights(owner, owner.all_tied_weights_keys | dict([pair]))


def _hide_weight(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    del state[prefix + "weight"]


def _stand_in(table: Table) -> nn.Parameter:
    """It has the table's rows, by which transformers sizes a tied bias, and about its bytes."""
    per_row = table.nbytes // table.rows
    rows = table.data.flatten()[: table.rows * per_row].view(table.rows, per_row)
    parameter = nn.Parameter(rows, requires_grad=False)
    internals.mark_initialized(parameter)
    return parameter


class Placeholders:
    """Gets stored tables into a model while `from_pretrained` loads the rest.

    transformers initializes, ties and places weights as Parameters. So each table's mapped bytes
    stand in as a Parameter that its loader does not see, until `swap`.
    """

    def __init__(self, model: Any, stored: Stored) -> None:
        keys = [*stored.tensors, *(weight_key(name) for names in stored.tables for name in names)]
        split_experts(model, keys=keys, rename=_renamer(model))
        tables = _tables_by_key(model, stored)
        self._tables = {key.removesuffix(".weight"): table for key, table in tables.items()}
        self._ptq, self._rename = stored.manifest.ptq, _renamer(model)
        self._weights = {}
        for name, table in self._tables.items():
            module = model.get_submodule(name)
            try:
                check_packable(module, table)
            except (TypeError, ValueError) as error:
                raise InputError(f"{name} does not fit its stored table: {error}") from None
            self._weights[module] = module.weight
        forget_ties(model, set(self._weights))
        self._hooks = [
            module.register_state_dict_post_hook(_hide_weight) for module in self._weights
        ]
        stand_ins = {table: _stand_in(table) for table in self._tables.values()}
        for name, table in self._tables.items():
            model.get_submodule(name).weight = stand_ins[table]
        keys = [weight_key(names[0]) for names in stored.tables]
        internals.ignore_unexpected_keys(model, (f"^{re.escape(k)}$" for k in (*keys, *tables)))

    def swap(self, model: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        devices = {module: self._device_of(model, module) for module in self._weights}
        for module, weight in self._weights.items():
            module.weight = weight  # still on the meta device, and in the type that was asked for
        placed: dict[tuple[Table, torch.device], Table] = {}
        tables = {}
        for name, table in self._tables.items():
            module = model.get_submodule(name)
            device = devices[module]
            if (table, device) not in placed:
                placed[table, device] = table.to(device, float_matrix(module).dtype)
            tables[name] = placed[table, device]
        swap_tables(model, tables)
        restore(model, self._ptq, self._module_name)

    def _module_name(self, stored: str) -> str | None:
        key = self._rename(weight_key(stored))
        return key and key.removesuffix(".weight")

    @staticmethod
    def _device_of(model: Any, module: Any) -> torch.device:
        if not hasattr(model, "hf_device_map"):
            floats = (p.device for p in model.parameters() if p.is_floating_point())
            return next(floats, module.weight.device)  # OLMo has none beside its layers
        if module.weight.is_meta:  # offloaded, but a table stays where its module runs
            return internals.execution_device(module)
        return module.weight.device


@register_quantization_config(METHOD)
class EmbpackConfig(QuantizationConfigMixin):
    """The `quantization_config` of config.json. The tables' formats are in the weights file."""

    def __init__(
        self,
        *,
        format_version: int = FORMAT_VERSION,
        source: str | None = None,
        source_params: str | None = None,
        source_revision: str | None = None,
        source_fingerprint: str | None = None,
        **_: Any,
    ) -> None:
        self.quant_method = METHOD
        self.format_version = format_version
        self.source = revealed(source)  # the float model that this one was made from
        self.source_params = revealed(source_params)  # a Meta-style checkpoint's params.json
        self.source_revision = source_revision  # its commit, if it is a hub model
        self.source_fingerprint = source_fingerprint  # of the weights that were quantized

    def to_dict(self) -> dict[str, Any]:
        """As it is saved, with no local path."""
        fields = super().to_dict()
        return fields | {key: concealed(fields.get(key)) for key in ("source", "source_params")}


@register_quantizer(METHOD)
class EmbpackQuantizer(HfQuantizer):
    requires_calibration = True  # from_pretrained only loads; quantize_model quantizes
    is_trainable = True  # adapters and the float layers train; tables are frozen
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files = options.get("checkpoint_files")
        if not files:
            raise InputError("an embpack model loads from its folder, and not from a state_dict")
        check_version(
            self.quantization_config.format_version, Path(files[0]).parent / "config.json"
        )
        stored = read_stored(files)
        record_revision(model, Path(files[0]))
        try:
            self._placeholders = Placeholders(model, stored)
        except ValueError as error:
            raise InputError(f"{files[0]} disagrees with config.json: {error}") from None

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._placeholders.swap(model)
        del self._placeholders
        adopt(model)
        model.is_quantized = False  # it would make transformers refuse half() and float()
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """For transformers' own `model.dequantize()`."""
        unpack_tables(model, packed_tables(model), trainable=not has_adapter(model))
        adopt(model)
        return model if dtype is None else model.to(dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        if internals.has_loaded_adapter(model):  # only the adapter will be saved
            return model.state_dict(), {}
        internals.keep_keys_on_saving(model)  # the metadata lists them
        model.config.quantization_config = self.quantization_config
        state = model.state_dict()
        state.pop(_EMPTY_PARAMETER, None)
        return stored_state(model, state)


def config_for(model: Any) -> EmbpackConfig:
    name = getattr(model, "name_or_path", None) or None
    return EmbpackConfig(
        source=str(Path(name).resolve()) if name and Path(name).exists() else name,
        source_params=getattr(model, "checkpoint_params", None),
        source_revision=revision_of(model),
        source_fingerprint=getattr(model, FINGERPRINT, None),
    )


def _mark(model: Any) -> None:
    """Make `save_pretrained` write our format. The config is copied: another model may share it."""
    quantizer = getattr(model, "hf_quantizer", None) or EmbpackQuantizer(config_for(model))
    if not isinstance(quantizer, EmbpackQuantizer):
        return
    shared, own = model.config, copy.copy(model.config)
    own.quantization_config = quantizer.quantization_config
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
        if is_transformers_model(module) and _quantized_modules(module):
            module.hf_quantizer = quantizer


def _unmark_float_models(model: Any) -> None:
    for inner in filter(is_transformers_model, model.modules()):
        quantizer = getattr(inner, "hf_quantizer", None)
        if isinstance(quantizer, EmbpackQuantizer) and not _quantized_modules(inner):
            del inner.hf_quantizer
            vars(inner).pop("quantization_method", None)
            if not _quantized_modules(model):
                vars(inner.config).pop("quantization_config", None)
                vars(inner).pop(FINGERPRINT, None)


def _keep_a_parameter(model: Any) -> None:
    """`dtype` and `device` read the first parameter, and a packed OLMo has none."""
    if hasattr(model, _EMPTY_PARAMETER):
        delattr(model, _EMPTY_PARAMETER)
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        table = next(iter(packed_tables(model).values()))
        empty = table.data.new_empty(0, dtype=table.dtype)
        model.register_parameter(_EMPTY_PARAMETER, nn.Parameter(empty, requires_grad=False))


def _quantized_modules(model: nn.Module) -> set[nn.Module]:
    return {module for module in model.modules() if isinstance(module, QuantizedModule)}


def adopt(module: nn.Module) -> None:
    """Bring transformers' own records up to date with the tables of the models in `module`."""
    for model in outermost_models(module):
        recall_ties(model)
        _unmark_float_models(model)
        _keep_a_parameter(model)
        if quantized := _quantized_modules(model):
            forget_ties(model, quantized)
            align_parameters(model)
            _mark(model)
            if model.can_generate() and not model.config.is_encoder_decoder:
                set_roles(model.get_decoder(), output_head(model))
