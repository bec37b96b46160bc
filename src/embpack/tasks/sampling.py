"""Calibration that needs no data set: built-in and seeded text, and a prior over its tokens."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from embpack.integrations.transformers.structure import context_length, vocabulary_size
from embpack.progress import advance
from embpack.tasks.running import running

_FRAGMENT = "part of a character"
_BYTES = 256
_LEAST_KEPT = 64

SAMPLING = "Sampling the model's own text"
MOST_CACHED = 10**9  # bytes; a model whose samples need more draws them in several batches

Batch = tuple[int, int]  # its index, and how many there are


def ranked(count: int) -> Tensor:
    """Zipf's law with a flat top: vocabularies list common tokens first, but only roughly."""
    shares = 1 / (torch.arange(count, dtype=torch.float64) + 1 + count / 100)
    return shares / shares.sum()


def _script(text: str) -> str:
    if "\ufffd" in text:
        return _FRAGMENT
    letter = next((character for character in text if character.isalpha()), None)
    return "no letters" if letter is None else unicodedata.name(letter, "?").split()[0]


def token_prior(tokenizer: Any, rows: int) -> Tensor:
    """A guess at each row's share of text in an unknown language. It sums to 1.

    Each script gets a share, since its tokens are all that its languages have, however late they
    come in the vocabulary. So do bytes, which spell whatever has no token.
    """
    if tokenizer is None:
        prior = ranked(rows)
        prior[: 2 * _BYTES] += 1 / (2 * _BYTES)  # where most vocabularies keep their bytes
        return prior / prior.sum()
    known = min(rows, len(tokenizer))
    scripts = defaultdict(list)
    for index, text in enumerate(tokenizer.batch_decode([[index] for index in range(known)])):
        scripts[_script(text)].append(index)
    fragments = scripts.pop(_FRAGMENT, [])
    prior = torch.zeros(rows, dtype=torch.float64)
    for ids in scripts.values():
        prior[ids] = ranked(len(ids)) * len(ids) ** 0.5
    prior /= prior.sum().clamp(min=1)
    prior[:known] += ranked(known)
    prior[fragments] += 1 / (torch.arange(len(fragments)) + _BYTES / 2).square() * _BYTES / 2
    return prior / prior.sum()


def chat_ids(tokenizer: Any, messages: list[str]) -> list[int]:
    """A conversation that awaits the assistant; empty if the tokenizer has no template for it."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    from jinja2 import TemplateError

    roles = ("user", "assistant")
    turns = [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(messages)]
    try:
        # Some templates print today's date, and a table's bytes must not vary with it.
        template = tokenizer.get_chat_template().replace("strftime_now(", "(")
        text = tokenizer.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except (TemplateError, TypeError, ValueError):  # it wants tools, images or a template's name
        return []
    return tokenizer.encode(text, add_special_tokens=False)


def _configured_ids(model: Any) -> list[int]:
    ids: list[int] = []
    for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
        for role in ("bos", "eos", "pad", "sep", "decoder_start"):
            value = getattr(config, f"{role}_token_id", None)
            ids += [] if value is None else [value] if isinstance(value, int) else list(value)
    return ids


def kept_ids(model: Any, tokenizer: Any, rows: int) -> Tensor:
    """Special tokens and the chat template's: rare in samples, yet every prompt relies on them."""
    ids = _configured_ids(model)
    if tokenizer is not None:
        ids += chat_ids(tokenizer, ["a", "a", "a"])
        ids += tokenizer.all_special_ids
        added = tokenizer.added_tokens_decoder
        # Some vocabularies reserve thousands, which must not take the budget from real words.
        marked = [index for index in added if added[index].special]
        named = [index for index in added if added[index].content.startswith(("<", "["))]
        ids += [*marked, *named][: max(_LEAST_KEPT, rows // 200)]
    return torch.tensor(sorted({index for index in ids if 0 <= index < rows}), dtype=torch.long)


def draw(shares: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`[..., count]` indices into the last dimension. Much faster than `torch.multinomial`."""
    totals = shares.cumsum(-1)
    points = torch.rand(*shares.shape[:-1], count, generator=generator, dtype=torch.float32)
    points = points.to(totals)
    return torch.searchsorted(totals, points * totals[..., -1:]).clamp(max=shares.shape[-1] - 1)


def _spread(items: Sequence[str], most: int) -> list[str]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _start(tokenizer: Any) -> list[int]:
    return [first for first in tokenizer.encode("a")[:1] if first == tokenizer.bos_token_id]


def written_ids(model: Any, tokenizer: Any, count: int, length: int) -> Tensor:
    """`[at most count, length]`, from built-in, model-written passages of many kinds.

    They are more like real text than a small model's own, and cost nothing to draw.
    """
    text = files(__package__).joinpath("passages.txt").read_text("utf-8")
    passages, rows = _spread(text.split("\n%%\n"), count) if tokenizer else [], []
    for index, passage in enumerate(passages):
        filled = "\n\n".join([passage, *passages[index + 1 :], *passages[:index]][:4])
        ids = _start(tokenizer) + tokenizer.encode(filled, add_special_tokens=False, verbose=False)
        if len(ids) >= length and max(ids) < vocabulary_size(model):
            rows.append(ids[:length])
    return torch.tensor(rows, dtype=torch.long).view(-1, length)


def _openings(
    model: Any, tokenizer: Any, count: int, chats: int, length: int, generator: torch.Generator
) -> list[list[int]]:
    """Each sample's first ids: written openers, chat requests, or else one random token."""
    known = vocabulary_size(model)
    written: list[list[int]] = []
    if tokenizer is None:
        start: list[Any] = [getattr(model.config.get_text_config(), "bos_token_id", None)]
    else:
        known = min(known, len(tokenizer))
        start = _start(tokenizer)
        for text in _spread(OPENERS, count * 2 // 5):
            written.append(start + tokenizer.encode(text, add_special_tokens=False)[: length // 3])
        for text in _spread(REQUESTS * (chats // len(REQUESTS) or 1), chats):
            if chat := chat_ids(tokenizer, [text]):
                written.append(chat[: length - 1])
    drawn = draw(ranked(known) + 1 / known, count - len(written), generator)
    openings = written + [[*start, first] for first in drawn.tolist()]
    usable = ([i for i in ids if isinstance(i, int) and 0 <= i < known] for ids in openings)
    return [ids or [0] for ids in usable]


class _Chooser:
    """A logits processor that picks each next token itself: the opening's, or else a sample.

    `generate` would draw from the global random state, and would need the openings padded.
    """

    def __init__(
        self, openings: list[list[int]], length: int, generator: torch.Generator, batch: Batch
    ) -> None:
        self._forced = torch.tensor([(ids + [-1] * length)[:length] for ids in openings])
        self._generator, self._batch = generator, batch

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        forced = self._forced[:, ids.shape[1], None].to(scores.device)
        chosen = forced.where(forced >= 0, draw(scores.softmax(1), 1, self._generator))
        (index, batches), length = self._batch, self._forced.shape[1]
        advance(SAMPLING, index * length + ids.shape[1] + 1, batches * length)
        return scores.fill_(-torch.inf).scatter_(1, chosen, 0.0)


def generate(
    model: Any,
    inputs: Tensor | Mapping[str, Tensor],
    openings: list[list[int]],
    length: int,
    generator: torch.Generator,
    batch: Batch = (0, 1),
) -> Tensor:
    """Samples of `length` ids at temperature 1, each of which begins with its opening."""
    from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

    # The model's own settings would add penalties and beams, and stop at the end of a text.
    own = model.generation_config
    starts = (own.decoder_start_token_id, own.bos_token_id, own.pad_token_id, 0)
    plain = GenerationConfig(
        max_length=length,
        decoder_start_token_id=next(start for start in starts if start is not None),
        use_cache=True,
    )
    write = partial(GenerationMixin.generate, model)  # Whisper's own would transcribe
    if isinstance(inputs, Tensor):
        ids = inputs.to(model.device)
        write, inputs = partial(model.generate, ids), {"attention_mask": torch.ones_like(ids)}
    model.generation_config = plain
    try:
        return write(
            **inputs,
            generation_config=plain,
            logits_processor=LogitsProcessorList([_Chooser(openings, length, generator, batch)]),
        ).cpu()
    finally:
        model.generation_config = own


def until_end(model: Any, ids: list[int]) -> list[int]:
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    return list(takewhile(lambda each: each not in ends, ids))


def sample_ids(
    model: Any,
    tokenizer: Any = None,
    *,
    count: int,
    length: int,
    seed: int = 0,
    chat_share: float = 1 / 16,
) -> Tensor:
    """`[count, length]` ids that a causal LM writes at temperature 1; shorter if it must be."""
    generator = torch.Generator().manual_seed(seed)
    length = context_length(model, length)
    openings = _openings(model, tokenizer, count, int(count * chat_share), length, generator)
    batches, samples = min(-(-count * length * _cached_bytes(model) // MOST_CACHED), count), []
    with running(model):
        for index in range(batches):
            own = openings[index::batches]
            first = torch.tensor([ids[:1] for ids in own])
            samples.append(generate(model, first, own, length, generator, (index, batches)))
    return torch.cat(samples)


def _cached_bytes(model: Any) -> int:
    """About what a token takes in the key-value cache."""
    config = model.config.get_text_config()
    layers, width = (getattr(config, n, None) or 1 for n in ("num_hidden_layers", "hidden_size"))
    stated = config.to_dict()  # Gemma 4's attribute raises, since its layers differ
    heads = [stated.get(name) for name in ("num_key_value_heads", "num_attention_heads")]
    share = heads[0] / heads[1] if all(type(n) is int and n for n in heads) else 1
    return int(2 * layers * width * share * model.dtype.itemsize)


def made_up_inputs(
    model: Any, tokenizer: Any, count: int, length: int, generator: torch.Generator
) -> Tensor:
    """`[count, length]` for an encoder: openers run together, and likely tokens at random."""
    known = vocabulary_size(model)
    ids = draw(ranked(known), count * length, generator).view(count, length)
    if tokenizer is not None:
        for row in range(count // 2):
            text = " ".join(OPENERS[(row + step) % len(OPENERS)] for step in range(length // 4))
            written = tokenizer.encode(text, truncation=True, max_length=length)[:length]
            ids[row, : len(written)] = torch.tensor(written).clamp(max=known - 1)
    return ids


OPENERS = (
    # Scripts other than Latin
    "Вчера вечером мы долго говорили о том,",
    "Согласно новому закону, жители города",
    "Україна має багато річок, які",
    "Η ιστορία της πόλης αρχίζει",
    "今天的会议主要讨论了",
    "他从小就喜欢读书，后来",
    "這個問題的答案其實",
    "昨日は友達と一緒に",
    "このソフトウェアを使うと、",
    "오늘은 날씨가 좋아서",
    "في بداية القرن الماضي كانت",
    "این کتاب درباره",
    "בשנים האחרונות יש",
    "भारत के कई शहरों में",
    "বাংলা ভাষার ইতিহাস",
    "ประเทศไทยมีอาหาร",
    "தமிழ் மொழியின் வரலாறு",
    # Languages in Latin script
    "Am nächsten Morgen wollte sie nicht",
    "Die Regierung hat am Montag über",
    "Il était déjà tard lorsque nous",
    "Les chercheurs ont montré que",
    "Durante muchos años, la ciudad",
    "¿Por qué es tan importante",
    "Não há dúvida de que a",
    "La storia di questa città è",
    "Het is niet altijd duidelijk waarom",
    "Det var en gång en liten",
    "W ostatnich latach coraz więcej",
    "V roce, kdy se narodil, byla",
    "Türkiye'nin en büyük şehri olan",
    "Suomen kesä on lyhyt, mutta",
    "A magyar nyelv egyik",
    "Việt Nam là một quốc gia",
    "Pemerintah mengatakan bahwa",
    "În această perioadă, oamenii",
    "Watu wengi wanaishi katika",
    # Code, data and mathematics
    "import os\nimport sys\n\n",
    "    def __init__(self,",
    "#include <stdio.h>\n\nstatic int",
    "export function render(props) {\n",
    "public class Main {\n",
    'package main\n\nimport "fmt"\n\nfunc',
    "SELECT name, COUNT(*) FROM",
    "#!/bin/sh\nset -e\n",
    "<!DOCTYPE html>\n<html>",
    '{"id": 17, "name": "',
    "version: 2\nservices:\n",
    "| Year | Total |\n|---|---|\n|",
    "2021-03-04 11:52:07 ERROR",
    "Let $f(x) = \\frac{",
    "12 + 35 = 47\n",
    # Kinds of English
    '"Where are you going?" she',
    "“I don’t know,” said the old man, “but",
    "Once upon a time",
    "lol i cant believe 😂",
    "Q: How do I",
    "The film was released in",
    "He was born in 1871 in",
    "WASHINGTON (AP) —",
    "Abstract: We study",
    "The patient was treated with",
    "The court held that",
    "Ingredients:\n",
    "Thy voice is on the wind,\nAnd",
)

REQUESTS = (
    "Explain why the sky is blue.",
    "Write a Python function that reverses a list.",
    "What is 17 times 24? Show your steps.",
    "Write a short email that moves a meeting to Friday.",
    "Give me three ideas for a weekend trip.",
    "Hi! Who are you?",
    "Escribe un poema sobre el mar.",
    "请介绍一下你自己。",
)
