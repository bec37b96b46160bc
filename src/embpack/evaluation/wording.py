"""Figures as (label, text) rows, which the terminal and the report both show."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from embpack.errors import option

Row = tuple[str, str]
Figures = Mapping[str, Any]
Results = Mapping[str, Figures]  # by method

MOST_ITEMS = 20  # of a list; JSON has them all


def describe(method: str, figures: Figures) -> list[Row]:
    return list(_DESCRIBERS.get(method, _anything)(figures))


def _divergence(figures: Figures) -> Iterator[Row]:
    yield "KL", f"{figures['kl']:.5f} nats"
    yield "top-1 agreement", f"{figures['top1']:.1%}"


def _sqnr(figures: Figures) -> Iterator[Row]:
    yield "logit SQNR", f"{figures['sqnr_db']:.1f} dB"
    yield from _divergence(figures)
    source = "built-in held-out text" if figures["prompt"] is None else "the prompt"
    yield "measured on", f"{figures['tokens']:,} tokens of {source}"


def _prompt(figures: Figures) -> Iterator[Row]:
    yield "prompt", figures["prompt"]
    yield "continuation", figures["continuation"].strip()
    if figures["reference"] is not None:
        yield "reference", figures["reference"].strip()
    speed, theirs = figures.get("tokens_per_second"), figures.get("reference_tokens_per_second")
    if speed is not None:
        yield "tokens a second", f"{speed:.1f}" + (f" (reference {theirs:.1f})" if theirs else "")


def _perplexity(figures: Figures) -> Iterator[Row]:
    yield "perplexity", f"{figures['perplexity']:.3f}"
    if figures["reference"] is not None:
        yield "reference", f"{figures['reference']:.3f}"
        change, error = figures["increase_percent"], figures["stderr_percent"]
        yield "change", f"{change:+.2f}% (standard error {error:.2f}%)"
        yield from _divergence(figures)
    yield "measured on", f"{figures['tokens']:,} tokens"


def _tasks(figures: Figures) -> Iterator[Row]:
    for task, scores in figures.items():
        for metric, value in scores.items():
            name, comma, variant = metric.partition(",")
            if metric == "reference" or name.endswith("_stderr"):
                continue
            text, error = f"{value:.4f}", scores.get(f"{name}_stderr{comma}{variant}")
            if error is not None:
                text += f" (standard error {error:.4f})"
            if scores["reference"] is not None:
                text += f", reference {scores['reference'][metric]:.4f}"
            yield f"{task} {metric}", text


def _similarity(figures: Figures) -> Iterator[Row]:
    if "cosine" in figures:
        texts = "built-in texts in many languages" if figures.get("built_in") else "texts"
        spread = f"worst {figures['worst_cosine']:.5f} of {figures['texts']:,} {texts}"
        yield "cosine to float", f"{figures['cosine']:.5f} ({spread})"
    yield from _spearman(figures)


def _spearman(figures: Figures) -> Iterator[Row]:
    if "spearman" in figures:
        yield "Spearman", f"{figures['spearman']:.4f} on {figures['pairs']:,} pairs"
        if figures["reference_spearman"] is not None:
            yield "reference Spearman", f"{figures['reference_spearman']:.4f}"


def _answers(figures: Figures) -> Iterator[Row]:
    yield "score SQNR", f"{figures['sqnr_db']:.1f} dB"
    if "rankings" in figures:
        yield "rank correlation to float", f"{figures['rank_correlation']:.4f}"
        yield "best changed", f"in {figures['best_changed']:,} of {figures['rankings']:,} rankings"
        yield from _spearman(figures)
    else:
        yield "KL", f"{figures['kl']:.5f} nats"
        yield f"{figures['finds']} changed", f"{figures['changed']:,} of {figures['found']:,}"
        for change in figures["changes"]:
            before, after = (", ".join(change[key]) or "nothing" for key in ("reference", "model"))
            yield "", f"{before} -> {after}, in: {textwrap.shorten(change['text'], 40)}"
    yield "measured on", f"{figures['texts']:,} {'built-in ' * figures['built_in']}texts"


def _media(figures: Figures) -> Iterator[Row]:
    if "cosine" in figures:
        yield "cosine to float", f"{figures['cosine']:.5f} (worst {figures['worst_cosine']:.5f})"
    else:
        yield "logit SQNR", f"{figures['sqnr_db']:.1f} dB"
        yield from _divergence(figures)
    if "sample" in figures:
        yield "sample", figures["sample"].strip()
        yield "reference", figures["reference"].strip()
    count = f"{figures['count']:,} {'made-up ' * figures['built_in']}{figures['medium']}"
    advice = f"; eval takes real ones as {option('media', 'PATH')}" * figures["built_in"]
    yield "measured on", count + "s" * (figures["count"] > 1) + advice


def _layers(figures: Figures) -> Iterator[Row]:
    for layer in figures["layers"]:
        own, accumulated = layer["sqnr_db"], layer["accumulated_sqnr_db"]
        yield layer["name"], f"{own:5.1f} dB alone, {accumulated:5.1f} dB with earlier errors"


def _vocabulary(figures: Figures) -> Iterator[Row]:
    yield "kept", f"{figures['kept']:,} of {figures['whole']:,} tokens"
    tokens, whole = figures["tokens"], figures["reference_tokens"]
    yield "tokens", f"{tokens:,} (whole model {whole:,}, {figures['more_tokens_percent']:+.2f}%)"
    yield "unknown", f"{figures['unknown']:,} (whole model {figures['reference_unknown']:,})"
    if (dropped := figures["dropped_probability"]) is not None:
        yield "dropped probability", f"{dropped:.3%} over {figures['positions']:,} positions"
        yield "other methods", "compare over the kept tokens"
    yield "measured on", figures["source"]


def _anything(figures: Figures) -> Iterator[Row]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            value = [f"{key}: {_text(item)}" for key, item in value.items()]
        if isinstance(value, list | tuple):
            rest = [f"and {len(value) - MOST_ITEMS} more"] if len(value) > MOST_ITEMS else []
            yield str(name), "\n".join([*map(_text, value[:MOST_ITEMS]), *rest])
        else:
            yield str(name), _text(value)


def _text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    return f"{value:.5g}" if isinstance(value, float) else str(value)


_DESCRIBERS: dict[str, Callable[[Figures], Iterator[Row]]] = {
    "sqnr": _sqnr,
    "prompt": _prompt,
    "perplexity": _perplexity,
    "layers": _layers,
    "tasks": _tasks,
    "similarity": _similarity,
    "answers": _answers,
    "media": _media,
    "images": _media,
    "vocabulary": _vocabulary,
}
