"""`compile`: generation through a static cache, with each step compiled."""

import copy
from typing import Any, TypeVar

from torch import nn

from embpack.errors import InputError, InputTypeError
from embpack.formats.packed import check_count
from embpack.integrations.transformers import internals
from embpack.integrations.transformers.structure import is_transformers_model, position_limit
from embpack.kernels.compiler import CpuBackend

M = TypeVar("M", bound=nn.Module)

_USUAL_TOKENS, _MOST_TOKENS = 2048, 1 << 24


def compile(model: M, *, max_seq_len: int | None = None, unpack: bool = False) -> M:
    """The same model, over the same weights, whose `generate` runs each new token compiled.

    The first `generate` compiles, and so does the first with another batch size. On a CPU that
    needs a C++ compiler. The model that is given stays as it is.

    Args:
        max_seq_len: The tokens that its cache holds, the prompt included: by default 2,048. A call
            that may need more gets a larger cache, and compiles again.
        unpack: On a CPU, keep a copy of the trellis codes with a byte for each weight. Without
            AVX-512 VBMI that is much faster, and the results are the same.
    """
    from transformers import CompileConfig

    own: Any = copy.copy(model)
    if not (isinstance(model, nn.Module) and is_transformers_model(model) and own.can_generate()):
        raise InputTypeError(
            f"compile takes a transformers model that generates, not a {type(model).__name__}: "
            "merge any adapter first, and give other models to torch.compile"
        )
    if not internals.takes_static_cache(model):
        raise InputError(f"transformers cannot give a {type(model).__name__} a static cache")
    if max_seq_len is None:
        max_seq_len = min(_USUAL_TOKENS, position_limit(model) or _USUAL_TOKENS)
    check_count("max_seq_len", max_seq_len, 1, _MOST_TOKENS)
    on_cpu = {"backend": CpuBackend(unpack), "mode": "default"}
    how: Any = on_cpu if own.device.type == "cpu" else {}
    own.generation_config = settings = copy.deepcopy(own.generation_config)
    settings.cache_implementation, settings.max_cache_len = "static", max_seq_len
    internals.compile_on_any_device(own, CompileConfig(dynamic=False, **how))
    return own
