"""Gathers what `page.html` shows, and writes the file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from torch import nn

import embpack
from embpack.errors import InputError, option
from embpack.evaluation.gates import Verdict
from embpack.evaluation.report.curve import Plot, Searched
from embpack.evaluation.report.damage import worst_texts, worst_tokens
from embpack.evaluation.report.sizes import (
    PARTS,
    bits_by_part,
    bytes_by_part,
    embedding_tables,
    tiers,
)
from embpack.evaluation.wording import Results, describe
from embpack.sizes import format_bytes
from embpack.storage import check_output, staged_file

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters.update(
    bytes=format_bytes, shown=format, quoted=repr, width=lambda share: f"{share:.2%}"
)
_HEADLINES = (
    ("sqnr", "sqnr_db", "{:.1f} dB", "logit SQNR"),
    ("sqnr", "kl", "{:.4f}", "KL, nats"),
    ("sqnr", "top1", "{:.1%}", "top-1 agreement"),
    ("perplexity", "increase_percent", "{:+.2f}%", "perplexity"),
    ("answers", "sqnr_db", "{:.1f} dB", "score SQNR"),
    ("answers", "changed", "{:,}", "answers changed"),
    ("answers", "rank_correlation", "{:.4f}", "rank correlation"),
    ("media", "kl", "{:.4f}", "KL with a sound or image"),
    ("images", "cosine", "{:.4f}", "images' cosine to float"),
    ("similarity", "cosine", "{:.4f}", "cosine to float"),
    ("similarity", "spearman", "{:.4f}", "Spearman"),
)


def check_report_path(path: Path) -> None:
    """Refuse, before the slow work, a path that cannot or should not take a page."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{option('report')} takes a file name that ends in .html, got {path}")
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
    search: Searched | None = None,
    against: str = "",
) -> None:
    """Write the page. The modules are in the types that they are stored in, or None."""
    modules = {"Reference": reference, "This model": model}
    sizes = {label: bytes_by_part(m) for label, m in modules.items() if m is not None}
    tables = {} if model is None else embedding_tables(model)
    page = _TEMPLATES.get_template("page.html").render(
        title=title,
        against=against,
        version=embpack.__version__,
        tiles=_tiles(results, sizes),
        verdicts=verdicts,
        parts=PARTS,
        sizes=sizes,
        figures={method: describe(method, figures) for method, figures in results.items()},
        search=search,
        plot=search and Plot(search),
        tables=tables,
        tiers=tiers,
        bits=[] if model is None else bits_by_part(model),
        texts=worst_texts(results),
        hurt=worst_tokens(results, tables, reference, tokenizer),
    )
    with staged_file(path) as staging:
        staging.write_text(page, encoding="utf-8", errors="replace")


def _tiles(results: Results, sizes: dict[str, list[int]]) -> Iterator[tuple[str, str]]:
    if "This model" in sizes:
        before = f"from {format_bytes(sum(sizes['Reference']))}" if "Reference" in sizes else "size"
        yield format_bytes(sum(sizes["This model"])), before
    for method, figure, pattern, label in _HEADLINES:
        if figure in results.get(method, {}):
            yield pattern.format(results[method][figure]), label
