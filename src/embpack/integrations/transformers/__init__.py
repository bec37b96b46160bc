"""transformers models: which tables they have, calibrating them, saving and loading them."""

from embpack.integrations.transformers.structure import token_tables
from embpack.model import SELECTORS

SELECTORS.append(token_tables)
