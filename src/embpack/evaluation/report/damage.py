"""The tokens and texts that quantization hurt most."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from embpack.evaluation.divergence import WORST_TOKENS, token_text
from embpack.evaluation.wording import Results
from embpack.nn import float_matrix, module_kind
from embpack.tables import AdaptiveTable, Table

LONGEST_TEXT = 300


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
    """By their share of the KL, or for an encoder by the error of their rows."""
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
