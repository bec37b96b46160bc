"""Methods for vectors, task heads and media: `similarity`, `answers`, `media` and `images`."""

import heapq
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation.divergence import Divergence, describe_divergence, spearman
from embpack.evaluation.heldout import CONTEXTS, PASSAGES, QUESTIONS, SENTENCES, STATEMENTS
from embpack.evaluation.pairs import Pair, read_pairs
from embpack.evaluation.run import Figures, Options, Row, Run, register_method, require_comparable
from embpack.progress import track
from embpack.tasks.media import SUFFIXES, media_files
from embpack.tasks.runners import AnswerRunner, ImageRunner, MediaRunner, Medium, VectorRunner
from embpack.texts import check_text, read_lines

BATCH = 256
WORST_TEXTS = 5
CHANGES_SHOWN = 5

Example = tuple[str, ...]  # a text, or two
MADE_UP = 4  # synthetic sounds or images, where the user gives none


def _read_inputs(options: Options) -> list[Pair] | None:
    if options.pairs is not None:
        return read_pairs(options.pairs)[: options.limit]
    if options.text is not None:
        check_text(options.text)
    return None


def _describe_spearman(figures: Figures) -> Iterator[Row]:
    if "spearman" in figures:
        yield "Spearman", f"{figures['spearman']:.4f} on {figures['pairs']:,} pairs"
        if figures["reference_spearman"] is not None:
            yield "reference Spearman", f"{figures['reference_spearman']:.4f}"


def _describe_similarity(figures: Figures) -> Iterator[Row]:
    if "cosine" in figures:
        texts = "built-in texts" if figures.get("built_in") else "texts"
        spread = f"worst {figures['worst_cosine']:.5f} of {figures['texts']:,} {texts}"
        yield "cosine to float", f"{figures['cosine']:.5f} ({spread})"
    yield from _describe_spearman(figures)


@register_method(
    "similarity",
    runner=VectorRunner,
    needs_reference=False,
    prepare=_read_inputs,
    describe=_describe_similarity,
)
def similarity(run: Run) -> Figures:
    """The cosine to the reference's vectors, and Spearman's correlation on scored pairs."""
    if run.prepared is not None:
        return _on_pairs(run, run.prepared)
    if run.reference is None:
        raise InputError(
            f"method similarity needs {option('reference', 'MODEL')} or {option('pairs', 'FILE')}"
        )
    prompt = run.options.prompt
    texts: Iterable[str] = run.built_in(SENTENCES) if prompt is None else [prompt]
    if run.options.text is not None:
        texts = read_lines(run.options.text)
    to_float = _Cosines(run)
    for batch in _batches(islice(texts, run.options.limit)):
        to_float.embed(batch)
    return to_float.figures() | {"built_in": prompt is None and run.options.text is None}


def _on_pairs(run: Run, pairs: list[Pair]) -> Figures:
    to_float = _Cosines(run)
    cosines = []
    for batch in _batches(text for pair in pairs for text in (pair.first, pair.second)):
        vectors = to_float.embed(batch)
        cosines.append(functional.cosine_similarity(vectors[:, 0::2], vectors[:, 1::2], dim=2))
    scores = torch.tensor([pair.score for pair in pairs], dtype=torch.float64)
    ours, *theirs = (spearman(each, scores) for each in torch.cat(cosines, dim=1))
    figures = {"spearman": ours, "reference_spearman": next(iter(theirs), None)}
    return figures | {"pairs": len(pairs)} | (to_float.figures() if theirs else {})


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    stream = iter(texts)
    while batch := list(islice(stream, BATCH)):
        yield batch


class _Cosines:
    def __init__(self, run: Run):
        self._run = run
        self._count = 0
        self._total = 0.0
        self._worst: list[tuple[float, str]] = []

    def embed(self, texts: list[str]) -> Tensor:
        """`[runners, texts, width]`, after recording the cosine between the runners."""
        vectors = [runner.embed(texts).double() for runner in self._run.runners]
        require_comparable(vectors[0], vectors[-1])
        cosines = functional.cosine_similarity(vectors[0], vectors[-1]).clamp(max=1).tolist()
        self._count += len(texts)
        self._total += sum(cosines)
        scored = {text: cosine for cosine, text in self._worst} | dict(
            zip(texts, cosines, strict=True)
        )
        self._worst = heapq.nsmallest(WORST_TEXTS, ((c, text) for text, c in scored.items()))
        self._run.progress(f"similarity after {self._count:,} texts")
        return torch.stack(vectors)

    def figures(self) -> Figures:
        return {
            "cosine": self._total / self._count,
            "worst_cosine": self._worst[0][0],
            "texts": self._count,
            "worst_texts": [{"text": text, "cosine": cosine} for cosine, text in self._worst],
        }


def _given(run: Run) -> Iterable[Example] | None:
    if run.prepared is not None:
        return (pair[:2] for pair in run.prepared)
    if run.options.text is None and run.options.prompt is None:
        return None
    lines = [run.options.prompt] if run.options.text is None else read_lines(run.options.text)
    return (tuple(str(line).split("\t", 1)) for line in lines)


def _built_in(run: Run) -> Iterable[Example]:
    if not run.model.takes_pairs:
        return ((text,) for text in run.built_in((*STATEMENTS, *CONTEXTS, *SENTENCES)))
    if run.model.finds == "answers":
        return ((q, CONTEXTS[at]) for at, questions in enumerate(QUESTIONS) for q in questions)
    return ((q, context) for questions in QUESTIONS for q in questions[:2] for context in CONTEXTS)


def _describe_answers(figures: Figures) -> Iterator[Row]:
    yield "score SQNR", f"{figures['sqnr_db']:.1f} dB"
    if "rankings" in figures:
        yield "rank correlation to float", f"{figures['rank_correlation']:.4f}"
        yield "best changed", f"in {figures['best_changed']:,} of {figures['rankings']:,} rankings"
        yield from _describe_spearman(figures)
    else:
        yield "KL", f"{figures['kl']:.5f} nats"
        yield f"{figures['finds']} changed", f"{figures['changed']:,} of {figures['found']:,}"
        for change in figures["changes"]:
            before, after = (", ".join(change[key]) or "nothing" for key in ("reference", "model"))
            yield "", f"{before} -> {after}, in: {textwrap.shorten(change['text'], 40)}"
    yield "measured on", f"{figures['texts']:,} {'built-in ' * figures['built_in']}texts"


@register_method("answers", runner=AnswerRunner, prepare=_read_inputs, describe=_describe_answers)
def answers(run: Run) -> Figures:
    """A task head's scores, and the labels, spans or rankings that changed."""
    divergence, changes, given = Divergence(), list[Figures](), _given(run)
    single_scores: list[tuple[str, float, float]] = []
    texts = changed = total = options = 0
    for example in islice(given or _built_in(run), run.options.limit):
        ours, theirs = run.model.answer(*example), run.reference.answer(*example)
        require_comparable(ours.scores, theirs.scores)
        divergence.add(ours.scores, theirs.scores)
        if (options := ours.scores.shape[1]) == 1:
            query = example[0] if len(example) > 1 else ""
            single_scores.append((query, float(ours.scores), float(theirs.scores)))
        lost, new = sorted(theirs.found - ours.found), sorted(ours.found - theirs.found)
        texts += 1
        total += len(theirs.found)
        changed += max(len(lost), len(new))
        if (lost or new) and len(changes) < CHANGES_SHOWN:
            changes.append({"text": example[0], "reference": lost, "model": new})
        run.progress(f"answers after {texts:,} texts")
    figures = {"sqnr_db": divergence.sqnr_db, "texts": texts, "built_in": given is None}
    if options == 1:
        return figures | _rankings(single_scores, run.prepared)
    counts = {"finds": run.model.finds, "found": total, "changed": changed, "changes": changes}
    return figures | {"kl": divergence.kl, "top1": divergence.top1} | counts


def _rankings(scores: list[tuple[str, float, float]], pairs: list[Pair] | None) -> Figures:
    """Rank correlation within each query if most have several passages, else over all texts."""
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


def _media(run: Run) -> Sequence[Medium]:
    if (path := run.options.media) is None:
        return range(MADE_UP)[: run.options.limit]
    if not (files := media_files(path, run.model.medium)):
        kinds = ", ".join(SUFFIXES[run.model.medium])
        raise InputError(f"{option('media')} takes a file or a folder of {kinds}, got {path}")
    return files[: run.options.limit]


def _describe_media(figures: Figures) -> Iterator[Row]:
    if "cosine" in figures:
        yield "cosine to float", f"{figures['cosine']:.5f} (worst {figures['worst_cosine']:.5f})"
    else:
        yield "logit SQNR", f"{figures['sqnr_db']:.1f} dB"
        yield from describe_divergence(figures)
    if "sample" in figures:
        yield "sample", figures["sample"].strip()
        yield "reference", figures["reference"].strip()
    count = f"{figures['count']:,} {'made-up ' * figures['built_in']}{figures['medium']}"
    advice = f"; eval takes real ones as {option('media', 'PATH')}" * figures["built_in"]
    yield "measured on", count + "s" * (figures["count"] > 1) + advice


@register_method("media", runner=MediaRunner, describe=_describe_media)
def media(run: Run) -> Figures:
    """Logits on a sound or an image, with both models teacher-forced on the reference's text."""
    divergence, items, sample = Divergence(), _media(run), dict[str, str]()
    for item in track(f"Measuring on {run.model.medium}s", items):
        ids = run.reference.describe(item, run.options.max_new_tokens)
        if not sample and run.tokenizer is not None:
            own = run.model.describe(item, run.options.max_new_tokens)
            texts = run.tokenizer.batch_decode([own, ids], skip_special_tokens=True)
            sample = dict(zip(("sample", "reference"), texts, strict=True))
        if isinstance(item, int) and run.tokenizer is not None:  # synthetic: lengthen its caption
            ids += run.tokenizer.encode(PASSAGES[item], add_special_tokens=False, verbose=False)
        ours, theirs = run.model.logits_on(item, ids), run.reference.logits_on(item, ids)
        require_comparable(ours, theirs)
        divergence.add(ours, theirs)
    figures = {"sqnr_db": divergence.sqnr_db, "kl": divergence.kl, "top1": divergence.top1}
    return figures | {"tokens": divergence.positions} | sample | _measured_on(run, items)


@register_method("images", runner=ImageRunner, describe=_describe_media)
def images(run: Run) -> Figures:
    """The cosine between the two image towers' vectors."""
    items = _media(run)
    pairs = ([runner.embed_image(item) for runner in run.runners] for item in items)
    cosines = torch.stack([torch.cosine_similarity(ours, theirs, dim=0) for ours, theirs in pairs])
    figures = {"cosine": float(cosines.mean()), "worst_cosine": float(cosines.min())}
    return figures | _measured_on(run, items)


def _measured_on(run: Run, items: Sequence[Medium]) -> Figures:
    return {"medium": run.model.medium, "count": len(items), "built_in": run.options.media is None}
