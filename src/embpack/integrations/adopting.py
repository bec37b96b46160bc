"""Brings each library's own records of a model up to date with the tables in it."""

from torch import nn

from embpack.integrations.sentence_transformers import adopt_static_modules
from embpack.integrations.torchrec import batch_collections
from embpack.integrations.transformers.experts import join_experts
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn.conversion import is_transposed_linear


def adopt_tables(model: nn.Module) -> None:
    """Call it whenever tables were swapped into a model, or loaded into one."""
    join_experts(model)
    if outermost_models(model):  # so transformers is imported already
        from embpack.integrations.transformers.quantizer import adopt

        adopt(model)
    adopt_static_modules(model)
    batch_collections(model)
    _orient_adapters(model)


def _orient_adapters(model: nn.Module) -> None:
    """peft notes that GPT-2's layers keep their weights transposed, which their tables do not."""
    for layer in model.modules():
        if hasattr(base := getattr(layer, "base_layer", None), "nf"):
            for part in layer.modules():
                if "fan_in_fan_out" in vars(part):
                    vars(part)["fan_in_fan_out"] = is_transposed_linear(base)  # type: ignore[arg-type]
