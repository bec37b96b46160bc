"""Where integrations tell the surgery about the models that they know."""

from collections.abc import Callable, Iterable

from torch import nn

# Given a model that it knows, a selector returns the modules in it to quantize by default.
SELECTORS: list[Callable[[nn.Module], Iterable[nn.Module] | None]] = []
