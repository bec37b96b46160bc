"""Sizes: as users name them, in words, and of the memory that is free."""

import re
from dataclasses import dataclass
from fractions import Fraction

import psutil

from embpack.errors import InputError, InputTypeError, option


def format_bytes(count: int) -> str:
    """Decimal units, as disks and downloads use: "15.0 MB"."""
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def host_memory() -> int:
    return psutil.virtual_memory().available + psutil.swap_memory().free


_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_AMOUNT = re.compile(rf"(\d{{1,15}}(?:\.\d{{1,15}})?) ?({'|'.join(_UNITS)}|bpw|%)", re.ASCII)
# llama-quantize's usual mixes of types, from the smallest.
MIXES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S"),
    *("IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M"),
    *("Q4_1", "Q5_0", "Q5_K_S", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0"),
)


@dataclass(frozen=True)
class Size:
    """With no field, it is "auto"."""

    nbytes: int | None = None
    bits_per_weight: Fraction | None = None
    percent: Fraction | None = None  # of the float model as it is stored
    mix: str | None = None  # one of MIXES, until the model is at hand to give it bytes

    @classmethod
    def parse(cls, size: "str | int | Size") -> "Size":
        if isinstance(size, Size):
            return size
        wanted = (
            f'{option("size")} takes bytes ("76MB"), a share of the checkpoint ("50%"), '
            'bits a weight ("4.5bpw"), a name of llama.cpp\'s ("Q4_K_M") or "auto"'
        )
        if type(size) is not int and not isinstance(size, str):
            raise InputTypeError(f"{wanted}, got {size!r}")
        text = f"{size}b" if isinstance(size, int) else size.strip().lower()
        if text == "auto":
            return cls()
        for mix in (text.upper(), f"{text.upper()}_M"):  # its Q4_K is short for Q4_K_M
            if mix in MIXES:
                return cls(mix=mix)
        if re.match(r"[it]?q\d", text):
            raise InputError(f"{option('size')} knows {', '.join(MIXES)}, and not {size!r}")
        if not (match := _AMOUNT.fullmatch(text)):
            raise InputError(f"{wanted}, got {size!r}")
        amount, unit = Fraction(match[1]), match[2]
        if unit == "%":
            return cls(percent=amount)
        return cls(bits_per_weight=amount) if unit == "bpw" else cls(int(amount * _UNITS[unit]))

    @property
    def is_auto(self) -> bool:
        return self == Size()

    def in_bytes(self, weights: int, stored: int) -> int | None:
        """For a model of so many weights, which takes `stored` bytes."""
        if self.percent is not None:
            return int(self.percent * stored / 100)
        if self.bits_per_weight is None:
            return self.nbytes
        return int(self.bits_per_weight * weights / 8)


def in_words(nbytes: int, *, up: bool) -> str:
    """As `Size.parse` reads it, rounded to four digits in the direction that keeps it true."""
    step = 10 ** max(len(str(nbytes)) - 4, 0)
    nbytes = -(-nbytes // step) * step if up else nbytes // step * step
    unit = next((unit for unit in ("GB", "MB", "kB") if nbytes >= _UNITS[unit.lower()]), "B")
    return f"{nbytes / _UNITS[unit.lower()]:g}{unit}"
