"""Stands in for one module's `forward`, leaving its class, name and parameters as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class ForwardPatch:
    """Subclasses define `__call__`. Patches on one module come off in the reverse order."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._hidden: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward beneath. `inspect.signature`, which transformers relies on, looks here."""
        return self._hidden or partial(type(self.module).forward, self.module)

    def install(self) -> None:
        self._hidden = vars(self.module).get("forward")
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self._hidden is not None:
            vars(self.module)["forward"] = self._hidden
