"""The report's section on the tokens and texts that quantization hurt most."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from embpack.evaluation.divergence import WORST_TOKENS, token_text
from embpack.evaluation.report.markup import Markup, bar, join, note, section, table, tag
from embpack.evaluation.report.sizes import embedding_tables
from embpack.nn import float_matrix, module_kind
from embpack.tables import AdaptiveTable, Table

TITLE = "Tokens hurt most"
LONGEST_TEXT = 300


def damage_section(
    results: Mapping[str, Mapping[str, Any]],
    model: nn.Module | None,
    reference: nn.Module | None,
    tokenizer: Any,
) -> Markup:
    tables = {} if model is None else embedding_tables(model)
    for method in ("perplexity", "sqnr"):  # the longer text first
        if worst := results.get(method, {}).get("worst_tokens"):
            return _by_kl(worst, next(reversed(tables.values()), None))
    texts = results.get("similarity", {}).get("worst_texts")
    if not texts:
        return Markup()
    rows = [[each["text"][:LONGEST_TEXT], f"{each['cosine']:.5f}"] for each in texts]
    blocks = [section("Texts hurt most", table(["Text", "Cosine"], rows, right="Cosine"))]
    if tables and reference is not None and tokenizer is not None:
        ids = {i for text, _ in rows for i in tokenizer.encode(text, verbose=False)}
        blocks.append(_by_row_error(sorted(ids), *next(iter(tables.items())), reference, tokenizer))
    return join(blocks)


def _token(text: str) -> Markup:
    """Quoted, with whatever is invisible spelled out."""
    return tag("code", repr(text))


def _bits(found: Table | None, row: int) -> object:
    if found is None or row >= found.rows:
        return ""
    if isinstance(found, AdaptiveTable):
        return int(found.locate(torch.tensor([row], device=found.device))[0])
    return getattr(found.format, "bits", "")


def _ranking(figure: str, found: Table | None, ranked: list[tuple[str, int, float]]) -> Markup:
    most = ranked[0][2] or 1
    rows = [
        [_token(text), row, _bits(found, row), f"{value:.1%}", bar(value / most)]
        for text, row, value in ranked
    ]
    return table(["Token", "Id", "Bits", figure, ""], rows, right=f"Id|Bits|{figure}")


def _by_kl(worst: list[dict[str, Any]], head: Table | None) -> Markup:
    ranked = [(each["token"], each["id"], each["kl_share"]) for each in worst]
    about = "The tokens whose predicted probabilities account for most of the KL."
    return section(TITLE, note(about), _ranking("Share of KL", head, ranked))


def _by_row_error(
    ids: list[int], names: tuple[str, ...], found: Table, reference: nn.Module, tokenizer: Any
) -> Markup:
    original = dict(reference.named_modules()).get(names[0])
    if original is None or module_kind(original) is None or hasattr(original, "table"):
        return Markup()
    exact = float_matrix(original).detach()[ids].float()
    rows = found.lookup(torch.tensor(ids, device=found.device), dtype=torch.float32)
    errors = ((rows - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(0, 0).tolist()
    worst = sorted(zip(errors, ids, strict=True), reverse=True)[:WORST_TOKENS]
    ranked = [(token_text(tokenizer, row), row, error) for error, row in worst]
    about = "The tokens of those texts whose rows moved furthest, relative to their length."
    return section(TITLE, note(about), _ranking("Error", found, ranked))
