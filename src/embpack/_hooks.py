"""Loads the parts of embpack that other libraries look up by name, once those are imported.

This is how `import embpack` can import neither torch nor transformers and still be found by both.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FOLLOWERS = {
    # from_pretrained looks for a model's quantization method here.
    "transformers.quantizers.auto": ("embpack.integrations.transformers.quantizer",),
    # These two would pass over quantized weights in silence.
    "peft": ("embpack.integrations.adapters",),
    "transformers.trainer": ("embpack.integrations.transformers.trainer",),
    # torch.export.load looks for a program's operators here.
    "torch._export.serde.serialize": ("embpack.kernels", "embpack.nn.activations"),
}


def _follow(name: str) -> None:
    for follower in _FOLLOWERS[name]:
        try:
            import_module(follower)
        except (ImportError, AttributeError) as error:  # another release of it must still import
            warnings.warn(f"embpack could not register with {name}: {error}", stacklevel=2)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _FOLLOWERS else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                _follow(name)

            spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    for name in _FOLLOWERS.keys() & sys.modules.keys():
        _follow(name)
