"""Tells whoever starts a `Trainer` on packed layers that those will not train."""

import warnings
from typing import Any

from torch import nn
from transformers.trainer import DEFAULT_CALLBACKS
from transformers.trainer_callback import TrainerCallback

from embpack.integrations.transformers.structure import has_adapter
from embpack.nn.swap import packed_tables


class FrozenLayersWarning(TrainerCallback):
    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        tables = packed_tables(model)
        linears = sum(isinstance(model.get_submodule(names[0]), nn.Linear) for names in tables)
        if linears > 1 and not has_adapter(model):  # one may be the head
            frozen = sum(table.rows * table.width for table in tables.values())
            trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            warnings.warn(
                f"only {trained:,} weights will train, since the {frozen:,} quantized ones are "
                "frozen: add an adapter with peft, or call embpack.dequantize(model) first",
                stacklevel=2,
            )


DEFAULT_CALLBACKS.append(FrozenLayersWarning)
