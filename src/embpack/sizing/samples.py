"""What the size search measures on: one set to tune on, and one that only confirms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from embpack.errors import InputError
from embpack.evaluation import heldout
from embpack.evaluation.run import start_ids
from embpack.evaluation.runners import LogitsRunner
from embpack.integrations.calibration_data import MOST_CHARACTERS
from embpack.integrations.transformers.sampling import sample_ids
from embpack.sizing import passages
from embpack.sizing.probes import Sample
from embpack.texts import FilePath, read_chunks, read_lines

OWN_SAMPLES, LENGTH = 16, 96
HELD_SHARE = 5  # at most one text in so many goes to each of the two sets
MOST_HELD_TEXTS, MOST_HELD_PASSAGES = 256, 8
PASSAGE_CHARACTERS = 400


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
    written = [heldout.PASSAGES if unseen else passages.PASSAGES, texts]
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
