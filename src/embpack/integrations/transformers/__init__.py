"""transformers models: which tables they have, calibrating them, saving and loading them."""

from torch import nn

from embpack.integrations.transformers.structure import outermost_models, token_tables
from embpack.surgery import FINISHERS, SELECTORS


def _finish(module: nn.Module) -> None:
    if outermost_models(module):  # so transformers is imported already
        from embpack.integrations.transformers.quantizer import adopt

        adopt(module)


SELECTORS.append(token_tables)
FINISHERS.append(_finish)
