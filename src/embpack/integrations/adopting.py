"""Brings each library's own records of a model up to date with the tables in it."""

from torch import nn

from embpack.integrations.sentence_transformers import adopt_static_modules
from embpack.integrations.torchrec import batch_collections
from embpack.integrations.transformers.structure import outermost_models


def adopt_tables(model: nn.Module) -> None:
    """Call it whenever tables were swapped into a model, or loaded into one."""
    if outermost_models(model):  # so transformers is imported already
        from embpack.integrations.transformers.quantizer import adopt

        adopt(model)
    adopt_static_modules(model)
    batch_collections(model)
