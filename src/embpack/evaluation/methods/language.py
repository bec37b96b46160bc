"""Methods for language models: `sqnr`, `prompt`, `perplexity` and `vocabulary`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import torch
from torch import Tensor
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation.divergence import Divergence, describe_divergence
from embpack.evaluation.heldout import PASSAGES, SENTENCES
from embpack.evaluation.pairs import read_pairs
from embpack.evaluation.run import (
    BLOCK,
    Figures,
    Options,
    Row,
    Run,
    generate,
    register_method,
    require_comparable,
    start_ids,
    stop_ids,
)
from embpack.evaluation.subjects import kept_tokens
from embpack.tasks.runners import InfillRunner, LogitsRunner
from embpack.texts import FilePath, check_text, read_chunks, read_lines
from embpack.trimming.vocabulary import Vocabulary

CHAT_PROMPT = "Why is the sky blue?"
PLAIN_PROMPT = "Once upon a time"
PREDICTED_TOKENS = 4096  # by default, for the dropped probability; all the text is counted


def _describe_sqnr(figures: Figures) -> Iterator[Row]:
    yield "logit SQNR", f"{figures['sqnr_db']:.1f} dB"
    yield from describe_divergence(figures)
    source = "built-in held-out text" if figures["prompt"] is None else "the prompt"
    yield "measured on", f"{figures['tokens']:,} tokens of {source}"


@register_method("sqnr", runner=(LogitsRunner, InfillRunner), describe=_describe_sqnr)
def sqnr(run: Run) -> Figures:
    """Logit SQNR, KL and top-1 agreement, on a prompt or on the built-in text."""
    divergence = Divergence()
    blocks = _next_tokens(run) if isinstance(run.model, LogitsRunner) else _masked_tokens(run)
    for ours, theirs in blocks:
        divergence.add(ours, theirs)
    if divergence.positions == 0:
        raise InputError("the prompt is too short to hide any of its tokens")
    return {
        "sqnr_db": divergence.sqnr_db,
        "kl": divergence.kl,
        "top1": divergence.top1,
        "tokens": divergence.positions,
        "prompt": run.options.prompt,
        "worst_tokens": divergence.worst_tokens(run.tokenizer),
    }


def _next_tokens(run: Run) -> Iterator[tuple[Tensor, ...]]:
    if run.options.prompt is not None:
        yield from run.logits(run.encode_prompt(run.options.prompt))
        return
    for passage in PASSAGES[: run.options.limit]:
        ids = run.tokenizer.encode(passage, add_special_tokens=False, verbose=False)
        yield from run.logits(torch.tensor([*run.start_ids, *ids][: run.window]))


def _masked_tokens(run: Run) -> Iterator[tuple[Tensor, ...]]:
    prompt, limit = run.options.prompt, run.options.limit
    for text in PASSAGES[:limit] if prompt is None else [prompt]:
        ours, theirs = run.model.infill(text), run.reference.infill(text)
        require_comparable(ours, theirs)
        yield ours, theirs


def _describe_prompt(figures: Figures) -> Iterator[Row]:
    yield "prompt", figures["prompt"]
    yield "continuation", figures["continuation"].strip()
    if figures["reference"] is not None:
        yield "reference", figures["reference"].strip()
    speed, theirs = figures.get("tokens_per_second"), figures.get("reference_tokens_per_second")
    if speed is not None:
        yield "tokens a second", f"{speed:.1f}" + (f" (reference {theirs:.1f})" if theirs else "")


@register_method(
    "prompt", runner=(LogitsRunner, InfillRunner), needs_reference=False, describe=_describe_prompt
)
def prompt(run: Run) -> Figures:
    """The model's continuation of a prompt, beside the reference's."""
    if not isinstance(run.model, LogitsRunner):
        return _fill_in(run)
    text = run.options.prompt or (CHAT_PROMPT if run.chats else PLAIN_PROMPT)
    ids = run.encode_prompt(text)
    ours, speed = _continue(run, run.model, ids)
    theirs, their_speed = _continue(run, run.reference, ids) if run.reference else (None, None)
    return {
        "prompt": text,
        "continuation": ours,
        "reference": theirs,
        "tokens_per_second": speed,
        "reference_tokens_per_second": their_speed,
    }


def _continue(run: Run, runner: LogitsRunner, ids: Tensor) -> tuple[str, float | None]:
    """The text, and the decoding speed in tokens a second, which leaves out the prefill."""
    options, stops = run.options, stop_ids(run.tokenizer, *run.runners)
    stream = generate(runner, ids, temperature=options.temperature, seed=options.seed)
    tokens, times = [], []
    for token in islice(stream, min(options.max_new_tokens, run.max_seq_len - len(ids) + 1)):
        times.append(time.perf_counter())
        if token in stops:
            break
        tokens.append(token)
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    # Decoded alone, a continuation would lose its leading space in some tokenizers.
    before = run.tokenizer.decode(ids.tolist(), skip_special_tokens=True)
    whole = run.tokenizer.decode(ids.tolist() + tokens, skip_special_tokens=True)
    if whole.startswith(before):
        return whole.removeprefix(before), speed
    return run.tokenizer.decode(tokens, skip_special_tokens=True), speed


def _fill_in(run: Run) -> Figures:
    count = run.options.max_new_tokens
    text, ours = run.model.complete(run.options.prompt, count)
    theirs = run.reference.complete(text, count)[1] if run.reference else None
    return {"prompt": text, "continuation": ours, "reference": theirs}


def _require_text(options: Options) -> FilePath:
    if options.text is None:
        raise InputError(f"method perplexity needs a text file: {option('text', 'FILE')}")
    check_text(options.text)
    return options.text


def _describe_perplexity(figures: Figures) -> Iterator[Row]:
    yield "perplexity", f"{figures['perplexity']:.3f}"
    if figures["reference"] is not None:
        yield "reference", f"{figures['reference']:.3f}"
        change, error = figures["increase_percent"], figures["stderr_percent"]
        yield "change", f"{change:+.2f}% (standard error {error:.2f}%)"
        yield from describe_divergence(figures)
    yield "measured on", f"{figures['tokens']:,} tokens"


@register_method(
    "perplexity",
    runner=LogitsRunner,
    needs_reference=False,
    prepare=_require_text,
    describe=_describe_perplexity,
)
def perplexity(run: Run) -> Figures:
    """Of a text file, which is read and scored a window at a time."""
    divergence, change = Divergence(), ClusteredMean()
    sums = torch.zeros(len(run.runners), dtype=torch.float64)
    tokens = 0
    for window in _windows(run, run.prepared):
        losses = _losses(run, window, divergence)
        sums += losses.sum(1)
        change.add(losses[0] - losses[-1])
        tokens += losses.shape[1]
        run.progress(f"perplexity {float((sums[0] / tokens).exp()):.2f} after {tokens:,} tokens")
    if tokens == 0:
        raise InputError(f"{run.options.text} is too short: perplexity needs two tokens or more")
    perplexities = (sums / tokens).exp()
    figures: Figures = {"perplexity": float(perplexities[0]), "reference": None, "tokens": tokens}
    if run.reference is None:
        return figures
    ratio = float(perplexities[0] / perplexities[1])
    return figures | {
        "reference": float(perplexities[1]),
        "increase_percent": 100 * (ratio - 1),
        "stderr_percent": 100 * ratio * change.standard_error,
        "kl": divergence.kl,
        "top1": divergence.top1,
        "worst_tokens": divergence.worst_tokens(run.tokenizer),
    }


def _windows(run: Run, path: FilePath) -> Iterator[Tensor]:
    """Windows that do not overlap, each after the tokenizer's start token if it adds one."""
    chunks = (
        run.tokenizer.encode(chunk, add_special_tokens=False, verbose=False)
        for chunk in read_chunks(path)
    )
    stream = islice(chain.from_iterable(chunks), run.options.max_tokens)
    start = run.start_ids
    while ids := list(islice(stream, run.window - len(start))):
        if len(start + ids) > 1:
            yield torch.tensor(start + ids)


def _losses(run: Run, window: Tensor, divergence: Divergence) -> Tensor:
    """`[runners, positions]`: the negative log-likelihood of each token but the first."""
    losses = []
    for logits, targets in zip(run.logits(window[:-1]), window[1:].split(BLOCK), strict=True):
        each = [functional.cross_entropy(block, targets, reduction="none") for block in logits]
        losses.append(torch.stack(each))
        if run.reference is not None:
            divergence.add(*logits)
    return torch.cat(losses, dim=1).double()


class ClusteredMean:
    """The cluster-robust standard error of a mean, in constant memory.

    The tokens of a window share a topic, so they count as one sample. With few windows that
    estimate is itself noisy, so the error of independent tokens is its floor.
    """

    def __init__(self) -> None:
        self._clusters = 0
        self._sums = torch.zeros(6, dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        n, total = len(values), float(values.sum())
        terms = [n, total, float(values.square().sum()), n * n, n * total, total * total]
        self._sums += torch.tensor(terms, dtype=torch.float64)
        self._clusters += 1

    @property
    def standard_error(self) -> float:
        n, total, squares, n_n, n_total, total_total = self._sums
        mean = total / n
        variance = (squares - n * mean**2) / (n - 1) / n
        if self._clusters > 1:
            spread = total_total - 2 * mean * n_total + mean**2 * n_n
            variance = variance.maximum(spread / n**2 * self._clusters / (self._clusters - 1))
        return float(variance.clamp(min=0).sqrt())


def _describe_vocabulary(figures: Figures) -> Iterator[Row]:
    yield "kept", f"{figures['kept']:,} of {figures['whole']:,} tokens"
    tokens, whole = figures["tokens"], figures["reference_tokens"]
    yield "tokens", f"{tokens:,} (whole model {whole:,}, {figures['more_tokens_percent']:+.2f}%)"
    yield "unknown", f"{figures['unknown']:,} (whole model {figures['reference_unknown']:,})"
    if (dropped := figures["dropped_probability"]) is not None:
        yield "dropped probability", f"{dropped:.3%} over {figures['positions']:,} positions"
        yield "KL of trimming", f"{figures['kl']:.5f} nats, which a limit adds to the other KL"
    yield "measured on", figures["source"]


@register_method("vocabulary", describe=_describe_vocabulary)
def vocabulary(run: Run) -> Figures:
    """What trimming cost on a text: more tokens, unknown ones, and dropped probability."""
    if (kept := kept_tokens(run.tokenizer, run.reference_tokenizer)) is None:
        raise InputError(
            "method vocabulary is for a trimmed model, with the whole one as reference"
        )
    both = {"": Vocabulary(run.tokenizer), "reference_": Vocabulary(run.reference_tokenizer)}
    counts: Counter[str] = Counter()
    dropped, kl, positions, most = 0.0, 0.0, 0, run.options.max_tokens or PREDICTED_TOKENS
    texts, source = _texts(run)
    for text in texts:
        for side, each in both.items():
            ids = each.encoder.encode(text, add_special_tokens=False).ids
            counts[f"{side}tokens"] += len(ids)
            counts[f"{side}unknown"] += ids.count(each.unknown_id)
        for logits in _predictions(run, text, ids, most - positions):
            rows = torch.tensor([index for index in kept if index < logits.shape[1]])
            dropped += float(logits.softmax(1).index_fill_(1, rows, 0).sum())
            # The trimmed model's KL from the whole one. The other way round it is infinite.
            kl += float((logits.logsumexp(1) - logits[:, rows].logsumexp(1)).sum())
            positions += len(logits)
    return {
        "kept": len(kept),
        "whole": both["reference_"].size,
        **counts,
        "more_tokens_percent": 100 * (counts["tokens"] / max(counts["reference_tokens"], 1) - 1),
        "dropped_probability": dropped / positions if positions else None,
        "kl": kl / positions if positions else None,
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
    return run.built_in(SENTENCES), "built-in texts"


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
