"""An `EmbeddingBagCollection` that pools all its quantized tables in one call."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from embpack import kernels
from embpack.nn import QuantizedEmbeddingBag, QuantizedModule
from embpack.nn.base import BUFFER
from embpack.torch_internals import has_forward_hooks


def _batchable(bag: nn.Module) -> bool:
    """Whether skipping the module's own call loses nothing."""
    return (
        type(bag) is QuantizedEmbeddingBag
        and bag.padding_idx is None
        and not has_forward_hooks(bag)
    )


class QuantizedEmbeddingBagCollection(EmbeddingBagCollection):
    """Takes and returns what the float collection does. Small tables may still be float."""

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        uses = [
            (name, bag, batchable)
            for bag, names in zip(self.embedding_bags.values(), self._feature_names, strict=True)
            for batchable in [_batchable(bag)]
            for name in names
        ]
        batched = [(name, bag) for name, bag, batchable in uses if batchable]
        if not batched or not self._is_plain(features):
            return super().forward(features)
        values = self._pool_together(features, batched)
        if len(batched) < len(uses):
            parts = iter(values.split([bag.embedding_dim for _, bag in batched], dim=1))
            pooled = [
                next(parts) if batchable else self._pool_alone(features[name], bag)
                for name, bag, batchable in uses
            ]
            values = torch.cat(pooled, dim=1)
        return KeyedTensor(
            keys=self._embedding_names, values=values, length_per_key=self._lengths_per_embedding
        )

    def _is_plain(self, features: Any) -> bool:
        """One call serves one batch size for all features, and has no gradient for the weights."""
        return (
            isinstance(features, KeyedJaggedTensor)
            and not features.variable_stride_per_key()
            and features.inverse_indices_or_none() is None
            and not (
                self._is_weighted and features.weights().requires_grad and torch.is_grad_enabled()
            )
        )

    def _pool_together(self, features: KeyedJaggedTensor, uses: list[tuple[str, Any]]) -> Tensor:
        names, keys = [name for name, _ in uses], features.keys()
        if names != keys:
            places = {key: place for place, key in enumerate(keys)}
            features = features.permute([places[name] for name in names])
        # A small batch is all overhead, so this does not go through each module's `table`.
        return kernels.many_bags(
            [bag._buffers[BUFFER] for _, bag in uses],
            [bag._layout.spec for _, bag in uses],
            [bag.mode for _, bag in uses],
            features.values(),
            features.offsets(),
            features.weights() if self._is_weighted else None,
            torch.float32,
        )

    def _pool_alone(self, feature: Any, bag: nn.Module) -> Tensor:
        weights = feature.weights() if self._is_weighted else None
        return bag(feature.values(), feature.offsets(), weights).float()


def convert_collections(model: nn.Module) -> None:
    """A subclass keeps its own `forward`, which reaches each quantized table by itself."""
    classes = EmbeddingBagCollection, QuantizedEmbeddingBagCollection
    module: Any
    for module in model.modules():
        if type(module) in classes:
            bags = module.embedding_bags.values()
            module.__class__ = classes[any(isinstance(bag, QuantizedModule) for bag in bags)]
