"""Makes peft's adapters train on quantized modules as they do on float ones.

peft finds weights among a model's Parameters, and has no way to register another kind. So importing
this module wraps the functions that look for them. A model without tables is served as before.
"""

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import integrations, other
from torch import nn

from embpack.integrations.transformers.blocks import describe_block
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn import PackedWeight, QuantizedModule
from embpack.nn.swap import packed_tables, unpack_tables
from embpack.torch_internals import own_parameters

Function = Callable[..., Any]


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


def _is_rescaled(model: nn.Module) -> bool:
    blocks = filter(None, map(describe_block, model.modules()))
    folds = (fold for block in blocks for fold in block.folds)
    return any(all(isinstance(end, QuantizedModule) for end in fold.consumers) for fold in folds)


@_around(BaseTuner, "inject_adapter")
def _doubt_a_float_adapter(
    inject: Function, tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any
) -> None:
    config = tuner.peft_config[adapter_name]
    if config.inference_mode and _is_rescaled(model):
        origins = (getattr(m.config, "quantization_config", None) for m in outermost_models(model))
        base = config.base_model_name_or_path
        if base and base in (getattr(origin, "source", None) for origin in origins):
            warnings.warn(
                f"this adapter names {base} as its base, and quantizing rescaled the layers' "
                "channels. If it was trained on the float model, its results here are wrong: "
                "merge it into that model, and quantize the result",
                stacklevel=2,
            )
    inject(tuner, model, adapter_name, *args, **options)
