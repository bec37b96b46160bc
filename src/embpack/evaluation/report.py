"""Writes one self-contained HTML page about a quantized model, from `report.html`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jinja2
import torch
from torch import nn

import embpack
from embpack.errors import InputError, option
from embpack.evaluation.divergence import WORST_TOKENS, token_text
from embpack.evaluation.gates import Verdict
from embpack.evaluation.run import Results, describe
from embpack.integrations.transformers.structure import outermost_models, token_tables
from embpack.nn import QuantizedModule, float_matrix, module_kind
from embpack.nn.swap import packed_tables
from embpack.pipeline.report import Part, parts_of
from embpack.pipeline.search import Search
from embpack.sizes import format_bytes
from embpack.storage import Destination, staged_file
from embpack.tables import AdaptiveTable, PackedTable, Table
from embpack.targets import Exported
from embpack.texts import FilePath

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
    ("retrieval", "overlap", "{:.1%}", "search results kept"),
    ("similarity", "spearman", "{:.4f}", "Spearman"),
)
PARTS = ("Embedding tables and head", "Attention", "Feed-forward", "Everything else")
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_FEED_FORWARD = re.compile(
    r"mlp|ffn|feed_?forward|intermediate|output\.|relu|\.fc\d", re.IGNORECASE
)
LONGEST_TEXT = 300
FLOOR = 1e-9  # a logarithmic axis cannot show zero
MARGIN = 0.2  # in powers of ten


class Compared(NamedTuple):
    """One of several sizes."""

    label: str
    nbytes: int
    results: Results

    @property
    def loss(self) -> float:
        return self.named_loss[1]

    @property
    def named_loss(self) -> tuple[str, float]:
        """A figure that is zero at best; NaN if there is none."""
        if "sqnr" in self.results:
            return "KL", self.results["sqnr"]["kl"]
        if "cosine" in self.results.get("similarity", {}):
            return "1 − cosine", 1 - self.results["similarity"]["cosine"]
        noise = 10 ** (-self.results.get("answers", {}).get("sqnr_db", math.nan) / 10)
        return "The scores' noise", noise


def report_destination(path: FilePath, force: bool, inputs: Iterable[Any]) -> Destination:
    """Ask for it before the slow work."""
    page = Destination(Path(path), force, tuple(inputs))
    if page.path.suffix.lower() not in (".html", ".htm") or page.path.is_dir():
        raise InputError(f"{option('report')} takes a file name that ends in .html, got {path}")
    page.check_file()
    return page


def write_report(
    path: FilePath,
    title: str,
    results: Results,
    *,
    model: nn.Module | None,
    reference: nn.Module | None,
    tokenizer: Any = None,
    verdicts: Sequence[Verdict] = (),
    search: Search | None = None,
    against: str = "",
    exported: Exported | None = None,
    compared: Sequence[Compared] = (),
) -> None:
    """Write the page. The modules are in the types that they are stored in, or None."""
    modules = {"Reference": reference, "This model": model}
    sizes = {label: bytes_by_part(m) for label, m in modules.items() if m is not None}
    tables = {} if model is None else embedding_tables(model)
    page = _TEMPLATES.get_template("report.html").render(
        title=title,
        against=against,
        version=embpack.__version__,
        tiles=_tiles(results, sizes, exported),
        verdicts=verdicts,
        parts=PARTS,
        sizes=sizes,
        figures={method: describe(method, figures) for method, figures in results.items()},
        search=search,
        plot=search and Plot([(t.budget, t.loss) for t in search.trials], search.goal.loss),
        compared=compared,
        headlines=lambda results: list(headlines(results)),
        plot_of_sizes=Plot([(each.nbytes / 1e6, each.loss) for each in compared]),
        tables=tables,
        tiers=tiers,
        bits=[] if model is None else bits_by_part(model),
        texts=worst_texts(results),
        hurt=worst_tokens(results, tables, reference, tokenizer),
    )
    with staged_file(path) as staging:
        staging.write_text(page, encoding="utf-8", errors="replace")


def _tiles(
    results: Results, sizes: dict[str, list[int]], exported: Exported | None
) -> Iterator[tuple[str, str]]:
    if "This model" in sizes:
        before = f"from {format_bytes(sum(sizes['Reference']))}" if "Reference" in sizes else "size"
        if exported is None:
            yield format_bytes(sum(sizes["This model"])), before
        else:
            yield format_bytes(exported.size), f"to ship for {exported.target}, {before}"
    yield from headlines(results)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    """The main figures as text, each with its label."""
    for method, figure, pattern, label in _HEADLINES:
        if figure in results.get(method, {}):
            yield pattern.format(results[method][figure]), label


def _table_modules(model: nn.Module) -> set[nn.Module]:
    heads = [found for inner in outermost_models(model) for found in token_tables(inner) or []]
    return {m for m in model.modules() if module_kind(m) in ("embedding", "bag") or m in heads}


def bytes_by_part(model: nn.Module) -> list[int]:
    """The bytes of each of PARTS. Tied weights count once."""
    sizes, seen, tables = [0] * len(PARTS), set(), _table_modules(model)
    for name, module in model.named_modules():
        matches = [module in tables, _ATTENTION.search(name), _FEED_FORWARD.search(name), True]
        part = next(index for index, match in enumerate(matches) if match)
        packed = [module.table.data] if isinstance(module, QuantizedModule) else []
        for tensor in [*module.parameters(recurse=False), *packed]:
            if tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                sizes[part] += tensor.nbytes
    return sizes


def bits_by_part(model: nn.Module) -> list[Part]:
    return parts_of(
        (names[0], t.shape.numel(), t.nbytes) for names, t in packed_tables(model).items()
    )


def embedding_tables(model: nn.Module) -> dict[tuple[str, ...], Table]:
    modules = _table_modules(model)
    tables = packed_tables(model).items()
    return {names: found for names, found in tables if model.get_submodule(names[0]) in modules}


def tiers(table: Table) -> list[tuple[str, int, int]]:
    """The name, rows and bytes of each tier. A packed table is one tier."""
    if isinstance(table, AdaptiveTable):
        stored = table.format.read_tiers(table.data)
    else:
        stored = {cast(PackedTable, table).format.bits: table.data}
    counts = [(f"{bits}-bit", len(rows), rows.numel()) for bits, rows in stored.items()]
    return [("zeros", table.rows - sum(rows for _, rows, _ in counts), 0), *counts]


class HurtToken(NamedTuple):
    text: str
    id: int
    bits: object
    value: float


class Ranking(NamedTuple):
    about: str
    figure: str
    tokens: list[HurtToken]  # the worst first


def worst_texts(results: Results) -> list[tuple[str, float]]:
    texts = results.get("similarity", {}).get("worst_texts", ())
    return [(each["text"][:LONGEST_TEXT], each["cosine"]) for each in texts]


def worst_tokens(
    results: Results,
    tables: Mapping[tuple[str, ...], Table],
    reference: nn.Module | None,
    tokenizer: Any,
) -> Ranking | None:
    """The tokens hurt most: by their share of the KL, or for an encoder by their rows' error."""
    for method in ("perplexity", "sqnr"):  # the longer text first
        if worst := results.get(method, {}).get("worst_tokens"):
            return _by_kl(worst, next(reversed(list(tables.values())), None))
    if not (tables and worst_texts(results)) or reference is None or tokenizer is None:
        return None
    ids = {i for text, _ in worst_texts(results) for i in tokenizer.encode(text, verbose=False)}
    return _by_row_error(sorted(ids), *next(iter(tables.items())), reference, tokenizer)


def _bits(found: Table | None, row: int) -> object:
    if found is None or row >= found.rows:
        return ""
    if isinstance(found, AdaptiveTable):
        return int(found.locate(torch.tensor([row], device=found.device))[0])
    return getattr(found.format, "bits", "")


def _by_kl(worst: list[dict[str, Any]], head: Table | None) -> Ranking:
    tokens = [HurtToken(t["token"], t["id"], _bits(head, t["id"]), t["kl_share"]) for t in worst]
    about = "The tokens whose predicted probabilities account for most of the KL."
    return Ranking(about, "Share of KL", tokens)


def _by_row_error(
    ids: list[int], names: tuple[str, ...], found: Table, reference: nn.Module, tokenizer: Any
) -> Ranking | None:
    original = dict(reference.named_modules()).get(names[0])
    if original is None or module_kind(original) is None or hasattr(original, "table"):
        return None
    if float_matrix(original).shape != found.shape:  # the model was trimmed
        return None
    exact = float_matrix(original)[ids].float()
    rows = found.lookup(torch.tensor(ids, device=found.device), dtype=torch.float32)
    errors = ((rows - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(0, 0).tolist()
    worst = sorted(zip(errors, ids, strict=True), reverse=True)[:WORST_TOKENS]
    tokens = [HurtToken(token_text(tokenizer, i), i, _bits(found, i), error) for error, i in worst]
    about = "The tokens of those texts whose rows moved furthest, relative to their length."
    return Ranking(about, "Error", tokens)


def _log(loss: float) -> float:
    return math.log10(max(loss, FLOOR))


class Plot:
    """Coordinates for a plot of sizes against the log of their losses, and of a limit."""

    width, height = 800, 320
    left, right, top, bottom = 70, 780, 15, 270

    def __init__(self, points: Iterable[tuple[float, float]], limit: float | None = None) -> None:
        self.points, self.limit = sorted(p for p in points if math.isfinite(p[1])), limit
        sizes = [size for size, _ in self.points] or [1.0]
        logs = [
            _log(loss) for loss in (limit, *(loss for _, loss in self.points)) if loss is not None
        ]
        margin = max(sizes[-1] - sizes[0], sizes[0] / 4) / 10
        self._first, self._last = sizes[0] - margin, sizes[-1] + margin
        self._low, self._high = min(logs, default=0) - MARGIN, max(logs, default=0) + MARGIN

    def x(self, size: float) -> float:
        share = (size - self._first) / (self._last - self._first)
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, loss: float) -> float:
        share = (self._high - _log(loss)) / (self._high - self._low)
        return round(self.top + share * (self.bottom - self.top), 1)

    def size_ticks(self) -> list[float]:
        power = 10.0 ** math.floor(math.log10(least := (self._last - self._first) / 10))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        ticks = range(math.ceil(self._first / step), math.floor(self._last / step) + 1)
        return [tick * step for tick in ticks]

    def loss_ticks(self) -> Iterator[float]:
        for power in range(math.floor(self._low), math.ceil(self._high)):
            for digit in (1, 2, 5) if self._high - self._low < 3 else (1,):
                if self._low <= power + math.log10(digit) <= self._high:
                    yield digit * 10.0**power
