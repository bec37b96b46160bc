"""Makes peft's adapters train on quantized modules as they do on float ones.

peft finds weights among a model's Parameters, and has no way to register another kind. So importing
this module wraps the functions that look for them. A model without tables is served as before.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from peft.config import PeftConfigMixin
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import integrations, other
from torch import nn

from embpack.errors import InputError
from embpack.integrations.adopting import adopt_tables
from embpack.integrations.transformers.blocks import structure_of
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn import PackedWeight, QuantizedModule
from embpack.nn.swap import packed_tables, unpack_tables
from embpack.tables import PackedTable
from embpack.torch_internals import own_parameters

Function = Callable[..., Any]

_PLACE = "_embpack_place"
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")


def _around(owner: Any, name: str) -> Callable[[Function], None]:
    """Puts a function in place of peft's, which becomes its first argument."""
    original = getattr(owner, name)

    def install(wrapper: Function) -> None:
        wrapped = wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        modules = [module for key, module in list(sys.modules.items()) if key.startswith("peft.")]
        for holder in (owner, *modules):  # a tuner may have imported it by name
            if vars(holder).get(name) is original:
                setattr(holder, name, wrapped)

    return install


@_around(other.ModulesToSaveWrapper, "update")
def _train_a_float_copy(update: Function, wrapper: Any, adapter_name: str, **options: Any) -> None:
    update(wrapper, adapter_name, **options)
    copy = wrapper.modules_to_save[adapter_name]
    unpack_tables(copy, packed_tables(copy), trainable=adapter_name in wrapper.active_adapters)


@_around(integrations, "dequantize_module_weight")
def _decode_for_dora(read: Function, module: Any) -> Any:
    weight = getattr(module, "weight", None)
    return weight.dequantize() if isinstance(weight, PackedWeight) else read(module)


@_around(other, "_get_module_names_tied_with_embedding")
def _find_ties_by_table(find: Function, model: Any) -> list[str]:
    for inner in outermost_models(model)[:1]:
        for names in packed_tables(inner):
            own = set(inner.get_input_embeddings().modules()) if len(names) > 1 else ()
            tied = sorted(name for name in names if inner.get_submodule(name) not in own)
            if len(tied) < len(names):
                return tied
    return find(model)


@_around(PeftModel, "_setup_prompt_encoder")
def _show_the_token_table(set_up: Function, model: Any, adapter_name: str) -> None:
    """peft takes the first Parameter with a row for each token for the table."""
    tables = [m for m in model.modules() if isinstance(m, QuantizedModule)]
    tables = [module for module in tables if isinstance(module, nn.Embedding)]
    for module in tables:
        weight = module.weight
        blank = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
        own_parameters(module)["weight"] = nn.Parameter(blank)
    try:
        set_up(model, adapter_name)
    finally:
        for module in tables:
            del own_parameters(module)["weight"]


def _read_config(cls: type, pretrained_model_name_or_path: str, *args: Any, **options: Any) -> Any:
    """A stored adapter's config notes where its weights are, for `_fit_a_stored_adapter`."""
    config = _from_pretrained(cls, pretrained_model_name_or_path, *args, **options)
    where = {key: options[key] for key in _HUB_OPTIONS if options.get(key)}
    vars(config)[_PLACE] = str(pretrained_model_name_or_path), where
    return config


_from_pretrained = vars(PeftConfigMixin)["from_pretrained"].__func__
PeftConfigMixin.from_pretrained = classmethod(wraps(_from_pretrained)(_read_config))  # type: ignore


def _stored_weights(config: Any) -> dict[str, Any]:
    """By their names in the model. A new adapter has none."""
    with suppress(KeyError, OSError, ValueError):
        name, where = vars(config)[_PLACE]
        weights = load_peft_weights(name, device="cpu", **where)
        return {key.removeprefix("base_model.model."): value for key, value in weights.items()}
    return {}


def _rescaled(model: nn.Module) -> tuple[str, ...]:
    """The modules whose channels may have taken activation-aware scales, as key prefixes."""
    ends = {
        end
        for fold in structure_of(model).folds
        if all(isinstance(getattr(each, "table", None), PackedTable) for each in fold.consumers)
        for end in (fold.producer, *fold.consumers)
    }
    return tuple(f"{name}." for name, module in model.named_modules() if module in ends)


def _is_float(base: str | None, model: Any) -> bool:
    """Whether the model that an adapter names as its base is known to be a float one."""
    for inner in outermost_models(model)[:1] if base else ():
        if base == getattr(getattr(inner.config, "quantization_config", None), "source", None):
            return True
        with suppress(OSError):
            fields = inner.config.get_config_dict(base)[0]
            record = fields.get("quantization_config") or {}
            return bool(fields) and record.get("quant_method") != "embpack"
    return False


@_around(BaseTuner, "inject_adapter")
def _fit_a_stored_adapter(
    inject: Function, tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any
) -> None:
    config, tables = tuner.peft_config[adapter_name], packed_tables(model)
    rescaled = _rescaled(model) if tables else ()
    weights = _stored_weights(config) if tables else {}
    # IA3 multiplies channels, and so fits whatever their scales.
    touched = [key for key in weights if key.startswith(rescaled) and ".ia3_" not in key]
    is_new = not (weights or config.inference_mode)
    if (touched or (is_new and rescaled)) and _is_float(config.base_model_name_or_path, model):
        if touched:
            raise InputError(
                f"this adapter is for the float model {config.base_model_name_or_path}, whose "
                "channels quantizing has rescaled: merge it into that model, and quantize the "
                "result. If it was trained on this quantized model, put that one's folder as "
                "base_model_name_or_path in adapter_config.json"
            )
        config.base_model_name_or_path = ""  # its base is in memory only, and is not that model
    # peft stores a targeted table along with the adapter, and it may differ from the base's.
    floats = {key for key, value in weights.items() if value.is_floating_point()}
    replaced = {
        names: table
        for names, table in tables.items()
        if any(f"{name.removesuffix('.base_layer')}.base_layer.weight" in floats for name in names)
    }
    if replaced:
        unpack_tables(model, replaced, trainable=False)
        adopt_tables(model)
    inject(tuner, model, adapter_name, *args, **options)
