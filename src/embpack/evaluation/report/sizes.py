"""The report's sections on where a model's bytes are, and on each table's tiers."""

import re
from collections.abc import Iterator
from typing import cast

from torch import nn

from embpack.evaluation.report.markup import Markup, bar, join, note, section, table, tag
from embpack.integrations.transformers.structure import outermost_models, token_tables
from embpack.nn import QuantizedModule, module_kind
from embpack.nn.swap import packed_tables
from embpack.sizes import format_bytes
from embpack.tables import AdaptiveTable, PackedTable, Table

PARTS = ("Embedding tables and head", "Attention", "Feed-forward", "Everything else")
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_FEED_FORWARD = re.compile(
    r"mlp|ffn|feed_?forward|intermediate|output\.|relu|\.fc\d", re.IGNORECASE
)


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


def bytes_section(columns: dict[str, list[int]]) -> Markup:
    """`columns` gives `bytes_by_part` for each model, by its label."""
    largest = max(map(sum, columns.values())) or 1
    stacks = []
    for label, sizes in columns.items():
        pieces = (
            tag("span", style=f"width:{100 * size / largest:.2f}%;background:var(--part{part})")
            for part, size in enumerate(sizes)
        )
        stacks.append(tag("div", f"{label}: {format_bytes(sum(sizes))}"))
        stacks.append(tag("div", *pieces, class_="bar stack"))
    rows = [
        [
            join([tag("span", class_="swatch", style=f"background:var(--part{part})"), name]),
            *(f"{format_bytes(s[part])} ({s[part] / (sum(s) or 1):.0%})" for s in columns.values()),
        ]
        for part, name in enumerate(PARTS)
    ]
    parts = table(["Part", *columns], rows, right="|".join(columns))
    return section("Where the bytes are", *stacks, parts)


def embedding_tables(model: nn.Module) -> dict[tuple[str, ...], Table]:
    modules = _table_modules(model)
    tables = packed_tables(model).items()
    return {names: found for names, found in tables if model.get_submodule(names[0]) in modules}


def tiers_section(model: nn.Module) -> Markup:
    blocks = list(_tier_blocks(model))
    return section("Rows in each tier", *blocks) if blocks else Markup()


def _tier_blocks(model: nn.Module) -> Iterator[Markup]:
    for names, found in embedding_tables(model).items():
        yield tag("h3", " = ".join(names))
        size = f"{found.bits_per_weight:.2f} bits a weight, {format_bytes(found.nbytes)}"
        yield note(f"{found.rows:,} × {found.width:,}; {found.format}; {size}")
        tiers = (
            found.tiers.values() if isinstance(found, AdaptiveTable) else [cast(PackedTable, found)]
        )
        counts = [(f"{tier.format.bits}-bit", tier.rows, tier.nbytes) for tier in tiers]
        counts.insert(0, ("zeros", found.rows - sum(rows for _, rows, _ in counts), 0))
        most = max(rows for _, rows, _ in counts)
        lines = [
            [tier, f"{rows:,}", f"{rows / found.rows:.1%}", format_bytes(nbytes), bar(rows / most)]
            for tier, rows, nbytes in counts
            if rows
        ]
        yield table(["Tier", "Rows", "Share", "Bytes", ""], lines, right="Rows|Share|Bytes")
