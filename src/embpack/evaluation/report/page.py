"""Puts the report's sections together, and writes the file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

import embpack
from embpack.errors import InputError
from embpack.evaluation.gates import Verdict
from embpack.evaluation.report.curve import curve_section
from embpack.evaluation.report.damage import damage_section
from embpack.evaluation.report.markup import Markup, join, note, section, tag
from embpack.evaluation.report.sizes import bytes_by_part, bytes_section, tiers_section
from embpack.evaluation.wording import describe
from embpack.sizes import format_bytes
from embpack.storage import check_output, staged_file

if TYPE_CHECKING:
    from embpack.sizing import Search

Results = Mapping[str, Mapping[str, Any]]

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_HEADLINES = (
    ("sqnr", "sqnr_db", "{:.1f} dB", "logit SQNR"),
    ("sqnr", "kl", "{:.4f}", "KL, nats"),
    ("sqnr", "top1", "{:.1%}", "top-1 agreement"),
    ("perplexity", "increase_percent", "{:+.2f}%", "perplexity"),
    ("similarity", "cosine", "{:.4f}", "cosine to float"),
    ("similarity", "spearman", "{:.4f}", "Spearman"),
)


def check_report_path(path: Path) -> None:
    """Refuse, before the slow work, a path that cannot or should not take a page."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--report takes the name of a file that ends in .html, got {path}")
    check_output(path, force=True)


def write_report(
    path: Path,
    title: str,
    results: Results,
    *,
    model: nn.Module | None,
    reference: nn.Module | None,
    tokenizer: Any = None,
    verdicts: Sequence[Verdict] = (),
    search: Search | None = None,
) -> None:
    """Write the page. The modules are in the types that they are stored in, or None."""
    modules = {"Reference": reference, "This model": model}
    sizes = {label: bytes_by_part(m) for label, m in modules.items() if m is not None}
    body = [
        tag("h1", title),
        note(f"What quantization cost, as measured by embpack {embpack.__version__}"),
        tag("div", *_tiles(results, sizes), class_="tiles"),
        _gates_section(verdicts),
        bytes_section(sizes) if sizes else "",
        section("Figures", *_figures(results)) if results else "",
        curve_section(search) if search else "",
        "" if model is None else tiers_section(model),
        damage_section(results, model, reference, tokenizer),
    ]
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{title}: embpack report"), tag("style", style))
    page = f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"
    with staged_file(path) as staging:
        staging.write_text(page, encoding="utf-8", errors="replace")


def _tiles(results: Results, sizes: dict[str, list[int]]) -> Iterator[Markup]:
    if "This model" in sizes:
        before = f"from {format_bytes(sum(sizes['Reference']))}" if "Reference" in sizes else "size"
        yield tag("div", tag("b", format_bytes(sum(sizes["This model"]))), before)
    for method, figure, pattern, label in _HEADLINES:
        if figure in results.get(method, {}):
            yield tag("div", tag("b", pattern.format(results[method][figure])), label)


def _gates_section(verdicts: Sequence[Verdict]) -> Markup:
    lines = [tag("div", v, class_="met" if v.passed else "missed") for v in verdicts]
    return section("Gates", *lines) if lines else Markup()


def _figures(results: Results) -> Iterator[Markup]:
    for method, figures in results.items():
        rows = describe(method, figures)
        yield tag("h3", method)
        yield tag("dl", *(join([tag("dt", label), tag("dd", text)]) for label, text in rows))
