"""Which positions of a call are real, so that padding counts for nothing in calibration."""

import inspect
from collections.abc import Mapping

from torch import Tensor

from embpack.model.intercept import Call

_MARK_TOKENS = ("attention_mask", "decoder_attention_mask")  # transformers
_MARK_PADDING = ("src_key_padding_mask", "tgt_key_padding_mask")  # torch.nn


class Padding:
    def __init__(self, call: Call | None = None) -> None:
        self._real: list[Tensor] = []
        if call is None:
            return
        names = inspect.signature(call.module.forward).parameters if call.args else ()
        keywords = dict(zip(names, call.args, strict=False)) | call.kwargs
        if isinstance(call.input, Mapping):  # sentence-transformers' features
            keywords |= call.input
        for name in (*_MARK_TOKENS, *_MARK_PADDING):
            if isinstance(mask := keywords.get(name), Tensor):
                self._real.append(mask != 0 if name in _MARK_TOKENS else mask == 0)

    def drop(self, values: Tensor) -> Tensor:
        """The real positions of `[batch, length, channels]`, or of `[batch, length]` ids."""
        shape = values.shape[:-1] if values.is_floating_point() else values.shape
        real = next((real for real in reversed(self._real) if real.shape == shape), None)
        return values if real is None or real.all() else values[real.to(values.device)]
