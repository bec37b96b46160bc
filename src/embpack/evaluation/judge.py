"""Scores the candidates of a size search, on a tuning set and a test set."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from embpack.errors import InputError, option
from embpack.evaluation import heldout
from embpack.evaluation.divergence import Divergence
from embpack.evaluation.flow import Baseline
from embpack.evaluation.gates import trimming_kl
from embpack.evaluation.methods.retrieval import Collection, Overlap, read_collection
from embpack.evaluation.run import start_ids
from embpack.pipeline.request import Goal, Request
from embpack.tasks import task_of
from embpack.tasks.base import MOST_CHARACTERS, Task
from embpack.tasks.runners import InfillRunner, LogitsRunner, Runner, VectorRunner
from embpack.tasks.running import twin, widened_as_it_runs
from embpack.tasks.sampling import sample_ids
from embpack.texts import FilePath, read_chunks, read_lines

MOST_CACHED_BYTES = 256_000_000  # for each probe; past that, the reference runs again

Sample = Tensor | str  # a causal model's ids, or any other model's text
# Exports a model and opens it, or gives None if its runtime cannot be had.
InRuntime = Callable[[nn.Module], AbstractContextManager[Runner | None]]
OWN_SAMPLES, LENGTH = 16, 96
HELD_SHARE = 5  # at most one text in so many goes to each of the two sets
MOST_HELD_TEXTS, MOST_HELD_PASSAGES = 256, 8
PASSAGE_CHARACTERS = 400


class KlProbe:
    """The mean KL over some samples."""

    def __init__(self, reference: Any, samples: Sequence[Sample]):
        self._reference = reference
        self._samples = samples
        self._cached: list[Tensor] = []

    def loss(self, runner: Any) -> float:
        divergence = Divergence()
        for sample, expected in zip(self._samples, self._expected(), strict=True):
            found = _logits(runner, sample)
            divergence.add(found, expected[: len(found)].float())
        return divergence.kl

    def _expected(self) -> Iterator[Tensor]:
        yield from list(self._cached)
        room = MOST_CACHED_BYTES - sum(each.nbytes for each in self._cached)
        for sample in self._samples[len(self._cached) :]:
            # Log-probabilities are small where they matter, so float16 adds a KL under 1e-6.
            expected = _logits(self._reference, sample).log_softmax(1).half()
            room -= expected.nbytes
            if room >= 0:
                self._cached.append(expected)
            yield expected


def _logits(runner: Any, sample: Sample) -> Tensor:
    if isinstance(runner, LogitsRunner):
        runner.reset()
        return runner.feed(torch.as_tensor(sample)[: runner.max_seq_len])
    return runner.infill(sample)


class CosineProbe:
    """One minus the mean cosine over some texts."""

    def __init__(self, reference: Any, texts: Sequence[Sample]):
        self._texts = texts
        self._expected = reference.embed(texts).double()

    def loss(self, runner: Any) -> float:
        vectors = runner.embed(self._texts).double()
        return float(1 - functional.cosine_similarity(vectors, self._expected).mean())


class OverlapProbe:
    """The square of the share of search results that change.

    The search tunes on every other query. The rest confirm it, alone and with those.
    """

    def __init__(self, reference: Any, collection: Collection, *, unseen: bool):
        self._overlap = Overlap(reference, collection)
        self._parts = [slice(1, None, 2), slice(None)] if unseen else [slice(0, None, 2)]

    def loss(self, runner: Any) -> float:
        kept = self._overlap.found(runner).any(2).double()
        return max((1 - float(kept[part].mean())) ** 2 for part in self._parts)


Probe = KlProbe | CosineProbe | OverlapProbe


@dataclass(frozen=True)
class UserTexts:
    """The user's file in three parts that share no text."""

    calibration: list[str]
    search: list[str]
    unseen: list[str]


def split_file(path: FilePath, *, by_line: bool) -> UserTexts:
    """Hold out two even samples of the file: of its lines, or of passages of running text."""
    texts, room = [], MOST_CHARACTERS
    for text in read_lines(path) if by_line else read_chunks(path, size=PASSAGE_CHARACTERS):
        texts.append(text)
        if (room := room - len(text)) <= 0:
            break
    distinct = list(dict.fromkeys(texts))
    if len(distinct) < HELD_SHARE:
        if by_line:
            raise InputError(
                f"{path} has {len(distinct)} different lines, and the search needs {HELD_SHARE} "
                "or more: give one text a line, a few hundred if you can"
            )
        return UserTexts(texts, [], [])
    most = MOST_HELD_TEXTS if by_line else MOST_HELD_PASSAGES
    stride = max(HELD_SHARE, len(distinct) // most)
    search, unseen = distinct[1::stride][:most], distinct[1 + stride // 2 :: stride][:most]
    held = {*search, *unseen}
    return UserTexts([text for text in texts if text not in held], search, unseen)


def language_samples(
    runner: Any, tokenizer: Any, texts: Sequence[str], *, seed: int, unseen: bool
) -> list[Sequence[Sample]]:
    """Kinds of text that must each meet the limit: built-in, the user's, and the model's own."""
    written = [heldout.PASSAGES if unseen else heldout.SEARCH_PASSAGES, texts]
    groups: list[Sequence[Sample]] = [group for group in written if group and tokenizer is not None]
    if not isinstance(runner, LogitsRunner):
        return groups
    length = min(runner.max_seq_len, 2 * LENGTH)
    groups = [[_ids(tokenizer, str(text))[:length] for text in group] for group in groups]
    own = sample_ids(
        runner.model,  # type: ignore[attr-defined]
        tokenizer,
        count=OWN_SAMPLES,
        length=LENGTH,
        seed=seed + 1 + unseen,  # calibration has used `seed`
    )
    return [*groups, list(own)]


def _ids(tokenizer: Any, text: str) -> torch.Tensor:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return torch.tensor(start_ids(tokenizer) + ids)


class SampleJudge:
    """Scores each candidate in a copy of the reference that shares its weights.

    With `in_runtime`, what confirms a candidate is its export, since a runtime rounds more.
    """

    def __init__(
        self,
        reference: nn.Module,
        tokenizer: Any,
        goal: Goal,
        texts: UserTexts,
        seed: int,
        baseline: Baseline,
        in_runtime: InRuntime | None = None,
    ):
        self._model, self._baseline, self._in_runtime = reference, baseline, in_runtime
        self._reference = task_of(reference, tokenizer).runner()
        if baseline.is_trimmed and goal.max_kl is None:  # logits are compared over the kept tokens
            self._reference = task_of(widened_as_it_runs(baseline.model)).runner()
        kl, cosine = option("max_kl"), option("min_cosine")
        if goal.max_kl is not None and not isinstance(self._reference, LogitsRunner | InfillRunner):
            raise InputError(f"an encoder has no logits for {kl}: use {cosine}")
        if goal.min_cosine is not None and isinstance(self._reference, LogitsRunner):
            raise InputError(f"{cosine} is for an encoder: use {kl} for a language model")
        self._tokenizer, self.goal, self._texts, self._seed = tokenizer, goal, texts, seed
        self._collection = read_collection(baseline.given) if goal.min_overlap else None
        if self._collection and len(self._collection.queries) < 2:
            raise InputError("the search needs two queries or more, and a few hundred if you can")
        self._probes: dict[bool, Sequence[Probe]] = {}

    def loss(self, quantize: Callable[[nn.Module], None], *, unseen: bool) -> float:
        """The worst loss of any kind of text."""
        if unseen not in self._probes:
            self._probes = {unseen: self._new_probes(unseen)}  # one set's logits at a time
        quantize(candidate := twin(self._model))
        task = task_of(candidate, self._tokenizer)
        task.adopt_tables()  # so that it rounds activations as the result will
        exporting = self._in_runtime(candidate) if unseen and self._in_runtime else nullcontext()
        with exporting as exported:
            wanted = LogitsRunner | InfillRunner if self.goal.max_kl else VectorRunner
            runner = exported if isinstance(exported, wanted) else task.runner()
            losses = [probe.loss(runner) for probe in self._probes[unseen]]
        return math.nan if any(map(math.isnan, losses)) else max(losses) + self._trimming_kl

    @cached_property
    def _trimming_kl(self) -> float:
        if not (self._baseline.is_trimmed and self.goal.max_kl):
            return 0.0
        return trimming_kl(self._baseline.summarize(self._model, self._tokenizer, sample=False))

    def _new_probes(self, unseen: bool) -> Sequence[Probe]:
        if self._collection:
            return [OverlapProbe(self._reference, self._collection, unseen=unseen)]
        texts = self._texts.unseen if unseen else self._texts.search
        if self.goal.min_cosine is not None:
            return [CosineProbe(self._reference, texts)]
        groups = language_samples(
            self._reference, self._tokenizer, texts, seed=self._seed, unseen=unseen
        )
        return [KlProbe(self._reference, group) for group in groups]


def judge_for(
    task: Task, request: Request, goal: Goal, baseline: Baseline, in_runtime: InRuntime | None
) -> tuple[Request, SampleJudge]:
    """The judge holds out some of the user's text, and the request calibrates on the rest."""
    texts = UserTexts([], [], [])
    if request.calibration is not None and not goal.min_overlap:  # which has texts of its own
        texts = split_file(request.calibration, by_line=goal.min_cosine is not None)
        request = replace(request, calibration=texts.calibration or None)
    reference, seed = widened_as_it_runs(task.model), request.settings.seed
    judge = SampleJudge(reference, task.tokenizer, goal, texts, seed, baseline, in_runtime)
    return request, judge
