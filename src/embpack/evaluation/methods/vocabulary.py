"""What trimming cost on a text: more tokens, unknown ones, and the probability that was dropped."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from embpack.errors import InputError
from embpack.evaluation.heldout import PASSAGES, SENTENCES
from embpack.evaluation.pairs import read_pairs
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import BLOCK, Run, start_ids
from embpack.evaluation.runners import InfillRunner, LogitsRunner
from embpack.evaluation.vocabularies import kept_tokens
from embpack.texts import read_chunks, read_lines
from embpack.trimming.vocabulary import Vocabulary

PREDICTED_TOKENS = 4096  # by default, for the dropped probability; all the text is counted


@register_method("vocabulary")
def vocabulary(run: Run) -> Figures:
    if (kept := kept_tokens(run.tokenizer, run.reference_tokenizer)) is None:
        raise InputError(
            "method vocabulary is for a trimmed model, with the whole one as reference"
        )
    both = {"": Vocabulary(run.tokenizer), "reference_": Vocabulary(run.reference_tokenizer)}
    counts: Counter[str] = Counter()
    dropped, positions, most = 0.0, 0, run.options.max_tokens or PREDICTED_TOKENS
    texts, source = _texts(run)
    for text in texts:
        for side, each in both.items():
            ids = each.encoder.encode(text, add_special_tokens=False).ids
            counts[f"{side}tokens"] += len(ids)
            counts[f"{side}unknown"] += ids.count(each.unknown_id)
        for logits in _predictions(run, text, ids, most - positions):
            dropped += float(logits.softmax(1).index_fill_(1, torch.tensor(kept), 0).sum())
            positions += len(logits)
    return {
        "kept": len(kept),
        "whole": both["reference_"].size,
        **counts,
        "more_tokens_percent": 100 * (counts["tokens"] / max(counts["reference_tokens"], 1) - 1),
        "dropped_probability": dropped / positions if positions else None,
        "positions": positions,
        "source": source,
    }


def _texts(run: Run) -> tuple[Iterable[str], str]:
    options, is_causal = run.options, isinstance(run.reference, LogitsRunner)
    if options.pairs is not None:
        pairs = read_pairs(options.pairs)[: options.limit]
        return (text for pair in pairs for text in (pair.first, pair.second)), str(options.pairs)
    if options.text is not None:
        lines = islice(read_lines(options.text), options.limit)
        return read_chunks(options.text) if is_causal else lines, str(options.text)
    if options.prompt is not None:
        return [options.prompt], "the prompt"
    return PASSAGES if is_causal else SENTENCES, "built-in texts in many languages"


def _predictions(run: Run, text: str, ids: list[int], most: int) -> Iterator[Tensor]:
    """The whole model's logits on its own `ids` for the text, if it predicts tokens."""
    if most > 0 and isinstance(run.reference, InfillRunner):
        yield run.reference.infill(text).float()
    elif most > 0 and ids and isinstance(run.reference, LogitsRunner):
        start = torch.tensor(start_ids(run.reference_tokenizer), dtype=torch.long)
        for window in torch.tensor(ids[:most]).split(run.window - len(start)):
            run.reference.reset()
            for block in torch.cat([start, window]).split(BLOCK):
                yield run.reference.feed(block).float()
