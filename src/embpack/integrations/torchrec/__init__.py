"""TorchRec's collections on embpack's kernels, and embpack's codes in TorchRec's and FBGEMM's."""

import sys

from torch import nn

from embpack.integrations.torchrec.handover import to_fbgemm, to_torchrec

__all__ = ["to_fbgemm", "to_torchrec"]


def batch_collections(model: nn.Module) -> None:
    """Make each `EmbeddingBagCollection` with quantized tables pool them in one call."""
    if "torchrec" in sys.modules:  # a model cannot hold its modules otherwise
        from embpack.integrations.torchrec.bags import convert_collections

        convert_collections(model)
