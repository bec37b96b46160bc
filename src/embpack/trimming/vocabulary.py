"""A tokenizer's pieces: their Unicode scripts, which it needs, and how to drop the rest."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fontTools import unicodedata
from fontTools.unicodedata.Scripts import NAMES, RANGES, VALUES
from tokenizers import Tokenizer
from torch import Tensor

from embpack.errors import InputError

# Digits, punctuation, emoji, accents and private signs belong to every language.
_SHARED = ("Zyyy", "Zinh", "Zzzz")
_END_OF_SYMBOLS = 0x20000  # past it are rare ideographs, which normalizers leave as they are
_MAIN_SHARE = 0.05  # of the pieces with letters; a chat template or a few names bring fewer
_EXAMPLES = "English is in Latin, and Japanese in Han,Hiragana,Katakana"
KINDS = ("Unigram", "WordPiece", "BPE")
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


@cache
def _script(character: str) -> str | None:
    code = unicodedata.script(character)
    return None if code in _SHARED else NAMES[code]


def scripts_of(characters: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(None, map(_script, characters)))


def characters_of(scripts: Collection[str]) -> list[str]:
    """Those of the scripts, and the shared ones."""
    codes = {*_SHARED, *map(unicodedata.script_code, scripts)} - {"Zzzz"}
    spans = (span for span, code in zip(pairwise(RANGES), VALUES, strict=False) if code in codes)
    return [chr(at) for start, end in spans for at in range(start, min(end, _END_OF_SYMBOLS))]


def parse_scripts(names: str | Iterable[str]) -> frozenset[str]:
    """`"latin, Han"` or `["Latn", "Han"]` as Unicode spells them."""
    listed = (names if isinstance(names, str) else ",".join(names)).split(",")
    found = set()
    for name in filter(None, map(str.strip, listed)):
        code = unicodedata.script_code(name, default=name.title())
        if code not in NAMES:
            close = get_close_matches(name.title(), NAMES.values(), n=1, cutoff=0.8)
            hint = f"Did you mean {close[0]}?" if close else _EXAMPLES
            raise InputError(f"{name!r} is not a Unicode script. {hint}")
        found.add(NAMES[code])
    return frozenset(found)


def backend_of(tokenizer: Any) -> Tokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise InputError(
            f"cannot trim a {type(tokenizer).__name__}: it has no tokenizer.json. "
            f"Trimming serves the tokenizers library's {', '.join(KINDS)}"
        )
    return backend


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    """Every object in a part of tokenizer.json, however deep its sequences go."""
    if isinstance(stage, dict):
        yield stage
    if isinstance(stage, dict | list):
        for inner in stage.values() if isinstance(stage, dict) else stage:
            yield from _steps(inner)


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        backend = backend_of(tokenizer)
        self._json = backend.to_str()
        self._spec = json.loads(self._json)
        model = self._model = self._spec["model"]
        self.kind: str = model["type"]
        if self.kind not in KINDS:
            raise InputError(f"cannot trim a {self.kind} tokenizer, only {', '.join(KINDS)}")
        if model.get("dropout"):
            raise InputError("cannot trim a BPE tokenizer with dropout: its pieces are random")
        self._prefix: str = model.get("continuing_subword_prefix") or ""
        self._suffix: str = model.get("end_of_word_suffix") or ""
        if self.kind == "Unigram":
            self.pieces = {index: piece for index, (piece, _) in enumerate(model["vocab"])}
        else:
            self.pieces = {index: piece for piece, index in model["vocab"].items()}
        self._ids = {piece: index for index, piece in self.pieces.items()}
        self.unknown_id = model.get("unk_id", self._ids.get(model.get("unk_token")))
        self.added = {token["id"] for token in self._spec["added_tokens"]}
        self.size = max(*self.pieces, *self.added) + 1
        stages = _steps([self._spec["normalizer"], self._spec["pre_tokenizer"]])
        self._byte_level = any(step.get("type") == "ByteLevel" for step in stages)
        fallback = _BYTE_PIECES if model.get("byte_fallback") else []
        self._bytes = {byte: self._ids[p] for byte, p in enumerate(fallback) if p in self._ids}
        self.has_bytes = self._byte_level or bool(self._bytes)

    @cached_property
    def encoder(self) -> Tokenizer:
        """A copy with truncation and padding off."""
        encoder = Tokenizer.from_str(self._json)
        encoder.no_truncation()
        encoder.no_padding()
        return encoder

    @cached_property
    def scripts(self) -> dict[int, frozenset[str]]:
        """The scripts of each piece. Digits and punctuation have none."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

        def text(piece: str) -> str:
            if not self._byte_level or not byte_of.keys() >= set(piece):
                return piece
            # The first bytes of a character tell its script, so any ending will do.
            return bytes([*map(byte_of.__getitem__, piece), *b"\xa0" * 3]).decode(errors="ignore")

        return {index: scripts_of(text(self._bare(p))) for index, p in self.pieces.items()}

    def in_main_scripts(self, texts: Iterable[str]) -> list[str]:
        """Those of the texts that a trimmed vocabulary is meant for."""
        ordinary = self.scripts.keys() - self.fixed_ids()
        counts = Counter(script for index in ordinary for script in self.scripts[index])
        main = {script for script, count in counts.items() if count >= _MAIN_SHARE * counts.total()}
        return [text for text in texts if scripts_of(text) <= main]

    def ignores_spacing(self) -> bool:
        """Whether a word has the same pieces, whatever white space is around it."""
        words = self._words("a b")
        return len(words) == 2 and self._words(" a \n\tb\n") == words == self._words("a\nb")

    def log_prior(self) -> Tensor:
        """How common the tokenizer takes each id to be, as a logarithm, up to a constant."""
        prior = -(torch.arange(self.size) + self.size / 100).log()  # Zipf's law, with a flat top
        if self.kind == "Unigram":
            prior[: len(self.pieces)] = torch.tensor([score for _, score in self._model["vocab"]])
        return prior

    def fixed_ids(self) -> set[int]:
        """Added tokens, bytes, and the ids that the tokenizer's own settings name."""
        ids = self.added | set(self._bytes.values())
        ids |= {holder[key] for holder, key in _id_slots(self._spec)}
        ids |= {self.unknown_id} - {None}
        if self.kind == "Unigram":  # the lowest score sets the price of an unknown character
            ids.add(min(self.pieces, key=lambda index: self._model["vocab"][index][1]))
        return ids

    def alphabet(self, scripts: Collection[str]) -> set[int]:
        """The pieces without which some text in these scripts would decode otherwise."""
        singles = {i: bare for i, p in self.pieces.items() if len(bare := self._bare(p)) == 1}
        if self._byte_level:
            return set(singles)
        if self._bytes:  # keep the space marker: spelled in bytes, it would not decode to a space
            marks = set("".join(self._words("a b"))) - set("ab")
            spelled = self._bytes.keys()
            return {i for i, c in singles.items() if c in marks or not spelled >= set(c.encode())}
        # Normalizing can change a character's script: the micro sign becomes a Greek letter.
        normalized = set(self._normalize(" ".join(characters_of(scripts))))
        wanted = frozenset(scripts)
        needed = set()
        for index, piece in self.pieces.items():
            if self.scripts[index] <= wanted or singles.get(index) in normalized:
                if index in singles:
                    needed |= {index} if self._can_occur(piece) else set()
                elif not self._ids.keys() >= set(self._symbols(piece)):
                    needed.add(index)  # it holds a character that has no piece of its own
        return needed

    def with_parts(self, index: int) -> set[int]:
        """A token, and for BPE those that are merged on the way to it."""
        if self.kind != "BPE" or index in self.added or index not in self.pieces:
            return {index}
        if index in self._bytes.values():
            return {index}
        symbols = self._symbols(self.pieces[index])
        parts = set(symbols)
        while ranked := [
            (self._ranks[pair], at) for at, pair in enumerate(pairwise(symbols))
            if pair in self._ranks
        ]:  # fmt: skip
            _, at = min(ranked)
            symbols[at : at + 2] = [self._merged(symbols[at], symbols[at + 1])]
            parts.add(symbols[at])
        return {index} | {self._ids[part] for part in parts if part in self._ids}

    def cut(self, new_ids: Mapping[int, int]) -> Tokenizer:
        """The tokenizer of the ids in `new_ids` alone, whose order must be the old one."""
        spec = json.loads(self._json)
        model = spec["model"]
        kept = [index for index in new_ids if index in self.pieces]
        if self.kind == "Unigram":
            model["vocab"] = [model["vocab"][index] for index in kept]
        else:
            model["vocab"] = {self.pieces[index]: new_ids[index] for index in kept}
        if self.kind == "BPE":
            pieces = model["vocab"].keys()
            model["merges"] = [m for m in model["merges"] if pieces >= {*m, self._merged(*m)}]
        for holder, key in _id_slots(spec):
            holder[key] = new_ids[holder[key]]
        return Tokenizer.from_str(json.dumps(spec))

    @cached_property
    def _ranks(self) -> dict[tuple[str, str], int]:
        return {(left, right): rank for rank, (left, right) in enumerate(self._model["merges"])}

    def _merged(self, left: str, right: str) -> str:
        return left + right[len(self._prefix) :]

    def _bare(self, piece: str) -> str:
        """Without the subword prefix (`##`) and end-of-word suffix, unless it is one of those."""
        piece = piece.removeprefix(self._prefix) or piece
        return piece.removesuffix(self._suffix) or piece

    def _symbols(self, piece: str) -> list[str]:
        """The piece a character at a time, each with the marks that it would have there."""
        bare = self._bare(piece)
        symbols = [self._prefix + character for character in bare]
        if symbols and not piece.startswith(self._prefix + bare):
            symbols[0] = bare[0]
        if symbols and piece.endswith(bare + self._suffix):
            symbols[-1] += self._suffix
        return symbols

    def _can_occur(self, single: str) -> bool:
        """BERT lists a `##` form of every ideograph, which its pre-tokenizer never produces."""
        bare = self._bare(single)
        inside = self._prefix and single.startswith(self._prefix + bare)
        return not inside or any(len(self._words(first + bare)) < 2 for first in ("a", bare))

    def _normalize(self, text: str) -> str:
        normalizer = self.encoder.normalizer
        return text if normalizer is None else normalizer.normalize_str(text)

    def _words(self, text: str) -> list[str]:
        splitter, text = self.encoder.pre_tokenizer, self._normalize(text)
        return [text] if splitter is None else [w for w, _ in splitter.pre_tokenize_str(text)]


def _id_slots(spec: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Where tokenizer.json holds an id outside its vocabulary, as `holder[key]`."""
    yield from ((token, "id") for token in spec["added_tokens"])
    if spec["model"].get("unk_id") is not None:
        yield spec["model"], "unk_id"
    if spec["padding"]:
        yield spec["padding"], "pad_id"
    for step in _steps(spec["post_processor"]):
        if step.get("type") in ("BertProcessing", "RobertaProcessing"):
            yield from ((step[role], 1) for role in ("cls", "sep"))
        elif step.get("type") == "TemplateProcessing":
            for token in step["special_tokens"].values():
                yield from ((token["ids"], at) for at in range(len(token["ids"])))


def cut_tokenizer(
    tokenizer: Any, vocabulary: Vocabulary, new_ids: Mapping[int, int], sample: list[str]
) -> Any:
    """The trimmed tokenizer, in the old one's class. It must split `sample` as before."""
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
