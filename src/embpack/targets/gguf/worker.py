"""Holds one file in llama.cpp's library, and answers a JSON line with a JSON line and floats.

It is a program of its own because llama.cpp aborts on a file that it dislikes, and brings another
OpenMP than PyTorch's. It imports nothing of embpack's, so that it starts at once.
"""

import ctypes
import json
import math
import os
import struct
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int8, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

_RANK_POOLING = 4


class _Settings(ctypes.Structure):
    """Room for llama.cpp's parameter structs, whose later fields change between its releases.

    Structs of this size travel through memory, so one that is too long does no harm.
    """

    _fields_ = (("words", c_uint32 * 256),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        *((name, c_void_p) for name in ("states", "positions", "sequence_counts", "sequences")),
        ("wanted", POINTER(c_int8)),
    )


class _Worker:
    def __init__(self, library: str, path: str, tokens: int, threads: int) -> None:
        self._library = ctypes.CDLL(library)
        self._library["llama_get_memory"]  # the newest that is called: an old library stops here
        self._call("ggml_backend_load_all", None)
        if not self._call("ggml_backend_dev_count", c_size_t):
            self._call("ggml_backend_load_all_from_path", None, bytes(Path(library).parent))
        self._call("llama_backend_init", None)
        settings = self._call("llama_model_default_params", _Settings)
        self._model = self._pointer("llama_model_load_from_file", os.fsencode(path), settings)
        self._vocabulary = self._pointer("llama_model_get_vocab", self._model)
        self._rows = self._call("llama_vocab_n_tokens", c_int32, self._vocabulary)
        self._tokens = min(tokens, self._call("llama_model_n_ctx_train", c_int32, self._model))
        settings = self._call("llama_context_default_params", _Settings)
        settings.words[:3] = [self._tokens] * 3  # n_ctx, n_batch and n_ubatch
        self._context = self._pointer("llama_init_from_model", self._model, settings)
        self._call("llama_set_n_threads", None, self._context, threads, threads)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        function = self._library[name]
        function.restype = result
        return function(*arguments)

    def _pointer(self, name: str, *arguments: Any) -> c_void_p:
        if not (address := self._call(name, c_void_p, *arguments)):
            raise SystemExit(f"error in {name}")
        return c_void_p(address)

    def describe(self, key: str) -> dict[str, Any]:
        """What llama.cpp made of the file, and one value of its metadata."""
        ends = (
            i
            for i in range(self._rows)
            if self._call("llama_vocab_is_eog", c_bool, self._vocabulary, i)
        )
        value = ctypes.create_string_buffer(1024)
        self._call(
            "llama_model_meta_val_str", c_int32, self._model, key.encode(), value, c_size_t(1024)
        )
        return {
            "rows": self._rows,
            "tokens": self._tokens,
            "pools": self._call("llama_pooling_type", c_int32, self._context) > 0,
            "ranks": self._ranks(),
            "ends": list(ends),
            "value": value.value.decode(errors="replace"),
        }

    def _ranks(self) -> bool:
        return self._call("llama_pooling_type", c_int32, self._context) == _RANK_POOLING

    def tokenize(self, text: str, framed: bool = True, special: bool = True) -> list[int]:
        data = text.encode()
        ids = (c_int32 * (3 * len(data) + 8))()
        given = self._vocabulary, c_char_p(data), len(data), ids, len(ids), framed, special
        return ids[: self._call("llama_tokenize", c_int32, *given)]

    def _decode(self, ids: list[int], *, afresh: bool) -> None:
        if afresh and (memory := self._call("llama_get_memory", c_void_p, self._context)):
            self._call("llama_memory_clear", None, c_void_p(memory), False)
        wanted = (c_int8 * len(ids))(*[1] * len(ids))
        batch = _Batch(count=len(ids), tokens=(c_int32 * len(ids))(*ids), wanted=wanted)
        if status := self._call("llama_decode", c_int32, self._context, batch):
            raise SystemExit(f"error {status} in llama_decode")

    def logits(self, ids: list[int], afresh: bool) -> bytes:
        self._decode(ids, afresh=afresh)
        rows = (self._pointer("llama_get_logits_ith", self._context, i) for i in range(len(ids)))
        return b"".join(ctypes.string_at(row, 4 * self._rows) for row in rows)

    def vector(self, ids: list[int], scores: int = 1) -> bytes:
        self._call("llama_set_embeddings", None, self._context, True)
        self._decode(ids, afresh=True)
        width = scores if self._ranks() else self._call("llama_model_n_embd", c_int32, self._model)
        return ctypes.string_at(
            self._pointer("llama_get_embeddings_seq", self._context, 0), 4 * width
        )

    def score(self, query: str, document: str) -> bytes:
        """Of the two joined as llama-server joins them, and cut to the context.

        With a template, the server gives the probability of a yes. This is its logit.
        """
        if template := self._call("llama_model_chat_template", c_char_p, self._model, b"rerank"):
            text = template.decode().replace("{query}", query).replace("{document}", document)
            ids, half = self.tokenize(text, framed=False), self._tokens // 2
            yes, no = struct.unpack("2f", self.vector(ids[:half] + ids[half:][-half:], scores=2))
            return struct.pack("f", math.log(max(yes, 1e-45) / max(no, 1e-45)))
        start, end, between = (
            [self._call(f"llama_vocab_{name}", c_int32, self._vocabulary)]
            * self._call(f"llama_vocab_get_add_{name}", c_bool, self._vocabulary)
            for name in ("bos", "eos", "sep")
        )
        first, second = (self.tokenize(text, False, False) for text in (query, document))
        return self.vector((start + first + end + between + second)[: self._tokens - 1] + end)


def main(library: str, path: str, tokens: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # some backends print
    worker = _Worker(library, path, int(tokens), int(threads))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer = getattr(worker, method)(*arguments)
        floats = answer if isinstance(answer, bytes) else b""
        answers.write(json.dumps(len(floats) or answer).encode() + b"\n" + floats)
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
