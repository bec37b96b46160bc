"""The trimmed tokenizer in the class of the old one, as transformers will open it from a folder."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from embpack.errors import InputError
from embpack.trimming.vocabulary import Vocabulary, backend_of


def cut_tokenizer(
    tokenizer: Any, vocabulary: Vocabulary, new_ids: Mapping[int, int], sample: list[str]
) -> Any:
    """`sample` is given text, which must come out in the same pieces."""
    backend = vocabulary.cut(new_ids)
    new = backend if isinstance(tokenizer, Tokenizer) else _reopened(tokenizer, backend)
    encoder = Vocabulary(new).encoder
    pieces = vocabulary.encoder.get_vocab().items()
    expected = {piece: new_ids[old] for piece, old in pieces if old in new_ids}
    before, after = (each.encode_batch_fast(sample) for each in (vocabulary.encoder, encoder))
    same = all([new_ids.get(i) for i in a.ids] == b.ids for a, b in zip(before, after, strict=True))
    if not same or encoder.get_vocab() != expected:
        raise InputError(
            f"cannot trim this {type(tokenizer).__name__}: rebuilt with fewer tokens, it numbers "
            "or splits them in another way"
        )
    return new


def _reopened(tokenizer: Any, backend: Tokenizer) -> Any:
    """Many classes ignore most of tokenizer.json, and build themselves from its vocabulary."""
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        backend.save(str(Path(folder, "tokenizer.json")))
        new = type(tokenizer).from_pretrained(folder)
    for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(backend_of(new), stage, getattr(backend, stage))  # as they were, if changed since
    new.name_or_path = ""
    new.padding_side, new.truncation_side = tokenizer.padding_side, tokenizer.truncation_side
    return new
