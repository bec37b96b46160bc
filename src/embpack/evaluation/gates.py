"""Thresholds on the figures, to fail a CI run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from embpack.errors import InputError, option


class _Gate(NamedTuple):
    figure: str
    methods: tuple[str, ...]  # those that give the figure
    is_floor: bool


_GATES = {
    "min_sqnr": _Gate("sqnr_db", ("sqnr", "answers", "media"), is_floor=True),
    "max_kl": _Gate("kl", ("sqnr", "perplexity", "answers", "media"), is_floor=False),
    "min_cosine": _Gate("cosine", ("similarity", "images"), is_floor=True),
    "min_overlap": _Gate("overlap", ("retrieval",), is_floor=True),
    "max_ppl_increase": _Gate("increase_percent", ("perplexity",), is_floor=False),
}
# Past these, a model is of no use to anyone. 4.4 dB is the noise of a cosine of 0.8.
_RUINED = {"max_kl": 1.0, "min_cosine": 0.8, "min_sqnr": 4.4}


@dataclass(frozen=True)
class Verdict:
    gate: str  # its keyword, such as "max_kl"
    limit: float
    method: str
    figure: str
    value: float
    passed: bool

    @property
    def excess(self) -> float:
        """The squared error, over that which the limit allows."""
        if self.figure == "sqnr_db":
            return 10 ** ((self.limit - self.value) / 10)
        if self.figure == "cosine":
            return (1 - self.value) / (1 - self.limit)
        if self.figure == "overlap":
            return ((1 - self.value) / (1 - self.limit)) ** 2
        return self.value / self.limit

    def __str__(self) -> str:
        outcome = "met" if self.passed else "missed"
        limit = int(self.limit) if float(self.limit).is_integer() else self.limit
        gate = option(self.gate, limit)
        return f"{outcome} {gate}: {self.method}.{self.figure} is {self.value:.5g}"


@dataclass(frozen=True, kw_only=True)
class Gates:
    """Limits in dB, in nats, as a cosine, as a share and in percent. None sets no limit."""

    min_sqnr: float | None = None
    max_kl: float | None = None
    min_cosine: float | None = None
    min_overlap: float | None = None
    max_ppl_increase: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if math.isnan(limit):
                raise InputError(f"{option(name)} must be a number, got {limit}")

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def methods(self, usual: Sequence[str] = ()) -> list[str]:
        """The fewest methods that give every gated figure, the `usual` ones if they can."""
        methods: list[str] = []
        for gate in sorted(map(_GATES.__getitem__, self.limits), key=lambda r: len(r.methods)):
            if not set(gate.methods) & set(methods):
                methods.append(next((m for m in usual if m in gate.methods), gate.methods[0]))
        return methods

    def require_measured_by(self, methods: Sequence[str]) -> None:
        """A gate on a figure that nothing measures would always pass, so it is refused."""
        for name in self.limits:
            sources = _GATES[name].methods
            if not set(sources) & set(methods):
                needed = " or ".join(option("methods", [source]) for source in sources)
                raise InputError(f"{option(name)} needs {needed}")

    def judge(self, results: Mapping[str, Mapping[str, Any]]) -> list[Verdict]:
        """One verdict for each gate and each method that gave its figure. NaN misses."""
        self.require_measured_by(list(results))
        verdicts = []
        for name, limit in self.limits.items():
            gate = _GATES[name]
            for method in filter(results.__contains__, gate.methods):
                value = results[method].get(gate.figure)
                if value is None and method == "answers":
                    raise InputError(f"a single score has no KL: use {option('min_sqnr')}")
                if value is None:
                    raise InputError(f"{option(name)} needs a reference to compare with")
                value += trimming_kl(results) if name == "max_kl" else 0
                passed = value >= limit if gate.is_floor else value <= limit
                verdicts.append(Verdict(name, limit, method, gate.figure, value, passed))
        return verdicts


def trimming_kl(results: Mapping[str, Mapping[str, Any]]) -> float:
    """The other methods' KL is over the kept tokens, and so lacks this."""
    return results.get("vocabulary", {}).get("kl") or 0.0


def ruined(results: Mapping[str, Mapping[str, Any]]) -> list[Verdict]:
    """The default limits that are missed. Each method is judged by the first figure that it has."""
    verdicts, trimming = [], {"vocabulary": results.get("vocabulary", {})}
    for method, figures in results.items():
        given = (name for name in _RUINED if figures.get(_GATES[name].figure) is not None)
        if (name := next(given, None)) and method in _GATES[name].methods:
            verdicts += Gates(**{name: _RUINED[name]}).judge(trimming | {method: figures})
    return [verdict for verdict in verdicts if not verdict.passed]
