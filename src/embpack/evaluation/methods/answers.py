"""A task head's own output: its scores, and the labels, spans or rankings that changed."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from embpack.evaluation.divergence import Divergence, spearman
from embpack.evaluation.heldout import CONTEXTS, QUESTIONS, SENTENCES, STATEMENTS
from embpack.evaluation.options import Options
from embpack.evaluation.pairs import Pair, read_pairs
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import Run, require_comparable
from embpack.evaluation.runners import AnswerRunner
from embpack.texts import check_text, read_lines

CHANGES_SHOWN = 5

Example = tuple[str, ...]  # a text, or two


def _read(options: Options) -> list[Pair] | None:
    if options.pairs is None and options.text is not None:
        check_text(options.text)
    return None if options.pairs is None else read_pairs(options.pairs)[: options.limit]


def _given(run: Run) -> Iterable[Example] | None:
    if run.prepared is not None:
        return (pair[:2] for pair in run.prepared)
    if run.options.text is None and run.options.prompt is None:
        return None
    lines = [run.options.prompt] if run.options.text is None else read_lines(run.options.text)
    return (tuple(str(line).split("\t", 1)) for line in lines)


def _built_in(runner: AnswerRunner) -> Iterable[Example]:
    if not runner.takes_pairs:
        return ((text,) for text in (*STATEMENTS, *CONTEXTS, *SENTENCES))
    if runner.finds == "answers":
        return ((q, CONTEXTS[at]) for at, questions in enumerate(QUESTIONS) for q in questions)
    return ((q, context) for questions in QUESTIONS for q in questions[:2] for context in CONTEXTS)


@register_method("answers", runner=AnswerRunner, prepare=_read)
def answers(run: Run) -> Figures:
    divergence, changes, given = Divergence(), list[Figures](), _given(run)
    single_scores: list[tuple[str, float, float]] = []
    texts = changed = total = options = 0
    for example in islice(given or _built_in(run.model), run.options.limit):
        ours, theirs = run.model.answer(*example), run.reference.answer(*example)
        require_comparable(ours.scores, theirs.scores)
        divergence.add(ours.scores, theirs.scores)
        if (options := ours.scores.shape[1]) == 1:
            query = example[0] if len(example) > 1 else ""
            single_scores.append((query, float(ours.scores), float(theirs.scores)))
        lost, new = sorted(theirs.found - ours.found), sorted(ours.found - theirs.found)
        texts, total, changed = (
            texts + 1,
            total + len(theirs.found),
            changed + max(len(lost), len(new)),
        )
        if (lost or new) and len(changes) < CHANGES_SHOWN:
            changes.append({"text": example[0], "reference": lost, "model": new})
        run.progress(f"answers after {texts:,} texts")
    figures = {"sqnr_db": divergence.sqnr_db, "texts": texts, "built_in": given is None}
    if options == 1:
        return figures | _rankings(single_scores, run.prepared)
    counts = {"finds": run.model.finds, "found": total, "changed": changed, "changes": changes}
    return figures | {"kl": divergence.kl, "top1": divergence.top1} | counts


def _rankings(scores: list[tuple[str, float, float]], pairs: list[Pair] | None) -> Figures:
    """Within each query if some have several passages, and else over all the texts."""
    by_query = defaultdict(list)
    for query, *both in scores:
        by_query[query].append(both)
    everything = torch.tensor([both for _, *both in scores]).T
    lists: list[Tensor] = [torch.tensor(each).T for each in by_query.values() if len(each) > 2]
    lists = lists if 2 * sum(each.shape[1] for each in lists) > len(scores) else [everything]
    figures = {
        "rank_correlation": sum(spearman(*each) for each in lists) / len(lists),
        "rankings": len(lists),
        "best_changed": sum(int(ours.argmax() != theirs.argmax()) for ours, theirs in lists),
    }
    if pairs is None:
        return figures
    ours, theirs = (spearman(each, torch.tensor([p.score for p in pairs])) for each in everything)
    return figures | {"spearman": ours, "reference_spearman": theirs, "pairs": len(pairs)}
