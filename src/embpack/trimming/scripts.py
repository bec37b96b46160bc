"""Unicode's scripts, by their English names."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache
from itertools import pairwise

from fontTools import unicodedata
from fontTools.unicodedata.Scripts import NAMES, RANGES, VALUES

from embpack.errors import InputError

# Digits, punctuation, emoji, accents and private signs belong to every language.
_SHARED = ("Zyyy", "Zinh", "Zzzz")
_END_OF_SYMBOLS = 0x20000  # past it are rare ideographs, which normalizers leave as they are
_EXAMPLES = "English is in Latin, and Japanese in Han,Hiragana,Katakana"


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
