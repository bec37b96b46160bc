"""Which rows stay: those that are needed, and then those most likely in text like the given."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.trimming.corpus import TokenCounts
from embpack.trimming.vocabulary import Vocabulary

DEFAULT_ROWS = 40_000
SPARE_ROWS = 5_000  # by default, for unseen words and for the names that other scripts spell
_MAIN_SHARE = 0.1  # of the text's tokens, from which a script is more than a visitor
_RIDGE = 5.0  # for each column of the table. Set by the tokens that held-out prose lost
_FIT_STEPS = 60


def choose_rows(
    vocabulary: Vocabulary,
    usage: TokenCounts,
    table: Tensor,
    *,
    fixed: set[int],
    named: frozenset[str],
    keep: int | None,
) -> list[int]:
    """The old ids that stay, in their old order."""
    scripts = named | usage.scripts
    base = fixed | vocabulary.alphabet(scripts)
    kept = base.union(*map(vocabulary.with_parts, usage.ids))
    if keep is not None and keep < len(kept):
        raise InputError(
            f"{option('keep', keep)} is too few: {len(kept):,} rows are needed. Special tokens and "
            f"the {'bytes' if vocabulary.has_bytes else 'characters of these scripts'} take "
            f"{len(base):,}, and the given text {len(kept) - len(base):,} more"
        )
    frequent = _frequent_scripts(vocabulary, usage)
    if keep is None:
        main = kept.union(_pieces_in(vocabulary, named | frequent))
        keep = max(len(kept) + SPARE_ROWS, min(DEFAULT_ROWS, len(main) + SPARE_ROWS))
    candidates = _pieces_in(vocabulary, scripts)
    if len(kept) < keep and not kept.issuperset(candidates):
        chances = _chances(vocabulary, usage, table, candidates, unsampled=named - frequent)
        for at in chances.argsort(descending=True, stable=True).tolist():
            more = vocabulary.with_parts(candidates[at]) - kept
            if len(kept) + len(more) <= keep:
                kept |= more
            if len(kept) == keep:
                break
    return sorted(kept)


def _pieces_in(vocabulary: Vocabulary, scripts: frozenset[str]) -> list[int]:
    fitting = (index for index, own in vocabulary.scripts.items() if own <= scripts)
    return sorted(set(fitting) - vocabulary.added)


def _frequent_scripts(vocabulary: Vocabulary, usage: TokenCounts) -> frozenset[str]:
    tokens: Counter[str] = Counter()
    counts = usage.counts.tolist()
    for index in usage.ids - vocabulary.added:
        tokens.update(dict.fromkeys(vocabulary.scripts.get(index, ()), counts[index]))
    least = max(1, _MAIN_SHARE * tokens.total())
    return frozenset(script for script, count in tokens.items() if count >= least)


def _chances(
    vocabulary: Vocabulary,
    usage: TokenCounts,
    table: Tensor,
    candidates: list[int],
    *,
    unsampled: Collection[str],
) -> Tensor:
    """Each candidate's chance of being the next token of a new text."""
    prior = vocabulary.log_prior()[candidates]
    counts = usage.counts[candidates]
    chances = torch.zeros(len(candidates))
    if counts.any():
        rows = table.detach()[candidates].to("cpu", torch.float32)
        chances += _expected_counts(rows, prior, counts > 0) / counts.sum()
    for script in sorted(unsampled):  # each has a share, however late its tokens come
        inside = torch.tensor([vocabulary.scripts[index] <= {script} for index in candidates])
        chances[inside] += prior[inside].softmax(0) / len(unsampled)
    return chances


def _expected_counts(rows: Tensor, prior: Tensor, seen: Tensor) -> Tensor:
    """Logistic regression of being seen on a token's row and prior.

    A tokenizer's prior mixes all its languages, but a row tells which one a token is from: an
    English sample lifts the English words that it lacks above the common Finnish ones.
    """
    rows = rows.nan_to_num_(0, 0, 0).sub_(rows.mean(0))
    rows /= rows.std().clamp(min=1e-12) * (_RIDGE * rows.shape[1]) ** 0.5
    prior = prior - prior.median()
    offset = prior + seen.float().mean().logit(eps=1e-6)
    plain = (
        torch.stack([torch.ones_like(prior), prior], dim=1) / 10
    )  # a weak sample keeps the prior
    weights = torch.zeros(2 + rows.shape[1])

    def logits() -> Tensor:
        return offset + plain @ weights[:2] + rows @ weights[2:]

    def loss() -> Tensor:
        scores = logits()
        errors = scores.sigmoid() - seen.float()
        weights.grad = torch.cat([errors @ plain, errors @ rows]) + weights
        misfit = functional.softplus(torch.where(seen, -scores, scores))
        return misfit.sum(dtype=torch.float64) + weights.square().sum() / 2

    torch.optim.LBFGS([weights], max_iter=_FIT_STEPS, line_search_fn="strong_wolfe").step(loss)
    return functional.softplus(logits())  # the Poisson rate that has this chance of being seen
