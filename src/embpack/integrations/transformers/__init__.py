"""transformers models: which tables they have, calibrating them, saving and loading them."""
