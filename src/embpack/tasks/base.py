"""`Task`: what embpack must know of a kind of model, with the answers for any `nn.Module`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from embpack import storage
from embpack.errors import InputError, InputTypeError, option
from embpack.integrations.adopting import adopt_tables
from embpack.integrations.sentence_transformers import owners_of_tables
from embpack.integrations.transformers.blocks import Structure, structure_of
from embpack.integrations.transformers.experts import has_fused_experts, splitting_experts
from embpack.integrations.transformers.provenance import record_fingerprint, revision_of
from embpack.integrations.transformers.structure import token_tables, unwrapped
from embpack.quantizers import Statistics
from embpack.tasks.calls import Call, float_tensors, without_cache
from embpack.tasks.interface import Interface
from embpack.tasks.runners import PlainRunner, Runner
from embpack.texts import FilePath, read_chunks

# Tokens are counted in this much of the user's text, and the model runs on an even sample of it.
MOST_CHARACTERS = 1 << 23
MOST_RUN_TOKENS = 8192
WINDOW = 256

UNLIMITED_TOKENS = 8192  # for a model that states no limit

_LOGITS = ("logits", "start_logits", "end_logits")
_VECTORS = (  # the first of these groups that an output has
    ("scores",),
    ("sentence_embedding",),
    ("text_embeds", "image_embeds"),
    ("token_embeddings", "last_hidden_state"),
)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How many inputs a model is to make for itself, and of how many tokens each."""

    count: int
    length: int
    seed: int = 0
    chat_share: float = 1 / 16
    written_share: float = 0  # of a language model's inputs, which are built-in passages
    text_only: bool = False  # the export has no media encoders

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


class Given(NamedTuple):
    """The user's calibration data."""

    calls: Iterable[Call]
    ids: Tensor | None = None  # of a whole text, of which the calls run only a sample


class Reading(NamedTuple):
    """One of the tensors that users read from a model's output."""

    values: Tensor
    are_logits: bool = False  # of a softmax over the last dimension; else vectors or scores


def no_tokenizer() -> InputError:
    return InputError(
        f"the model has no tokenizer to turn text into ids: give {option('tokenizer')}"
    )


class Task:
    """One model, and how it is saved, calibrated, run and exported.

    Each kind of model is a subclass, which overrides the answers that differ.

    Attributes:
        core: The model without torch.compile's or peft's wrapper.
        parts: The tasks of the transformers models inside it.
    """

    name: ClassVar[str] = "module"
    interfaces: ClassVar[tuple[type[Interface], ...]] = ()  # its exports, the default first
    cuts_its_inputs: ClassVar[bool] = False  # at a length of its own, whatever `runner` is told
    works_in_place: ClassVar[bool] = False  # in eval mode, on tensors that a gradient needs

    def __init__(self, model: Any, tokenizer: Any, parts: Sequence["Task"]) -> None:
        self.model, self.core, self.parts = model, unwrapped(model), parts
        self._tokenizer = tokenizer

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether this is the task of a model, unless one earlier in `TASKS` says so too."""
        return True

    def save(self, path: FilePath, tokenizer: Any = None) -> None:
        """Write the model, and all that it needs to be used."""
        if tokenizer is not None:
            raise InputError("a tokenizer is saved only along with a transformers model")
        storage.save_module(path, self.model)

    @property
    def tokenizer(self) -> Any:
        """The one that was given, else the one that came with the model, else None."""
        is_only_part = self._tokenizer is None and len(self.parts) == 1
        return self.parts[0].tokenizer if is_only_part else self._tokenizer

    # Its parts

    def token_tables(self) -> dict[nn.Module, bool]:
        """For each module that a library describes: whether its rows stand for tokens."""
        known: dict[nn.Module, bool] = {}
        for module in self.model.modules():
            if (tables := token_tables(module)) is not None:
                known = dict.fromkeys(module.modules(), False) | known | dict.fromkeys(tables, True)
        return known

    def unsavable(self) -> Collection[nn.Module]:
        """The Linear layers that its library could not load back once they are quantized."""
        return ()

    def structure(self) -> Structure:
        """What the fit may assume of the architecture."""
        return structure_of(self.model)

    def record_source(self) -> None:
        """Note which float model this is, while its weights can still tell."""
        for inner in owners_of_tables(self.core):
            revision_of(inner)
            record_fingerprint(inner)

    def taken_apart(self, *, whole: bool) -> AbstractContextManager[None]:
        """Inside the block, fused experts are Linears, if the `whole` model is to be quantized.

        They are fused again if the block fails, and by `adopt_tables` where they stayed float.
        """
        if not (whole and has_fused_experts(self.model)):
            return nullcontext()
        self.record_source()  # by the weights as they are stored
        return splitting_experts(self.model)

    def adopt_tables(self) -> None:
        """Bring the libraries' own records up to date with the tables that were swapped in."""
        adopt_tables(self.model)

    # Calibrating

    def call(self, batch: Any) -> Call:
        """For a dict of keywords, a tuple or list of arguments, or one argument."""
        if isinstance(batch, Mapping):
            return Call(self.model, (), dict(batch))
        return Call(self.model, tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    def sample(self, sampling: Sampling) -> list[Call]:
        """Calibration inputs that need no data set, if it can make any. It may run the model."""
        return [call for part in self.parts for call in part.sample(sampling)]

    def given(self, calibration: Any, seed: int) -> Given:
        """Calls for the user's calibration data: a text file's path, texts or batches."""
        items, are_texts = read_calibration(calibration)
        if not are_texts:
            return Given(map(self.call, items))
        windows = text_windows(items, self.tokenizer)
        return Given(self.text_calls(windows, seed), torch.cat(windows))

    def text_calls(self, windows: list[Tensor], seed: int) -> list[Call]:
        """For a sample of the windows of ids that a text was cut into."""
        if self.parts:
            return self.parts[0].text_calls(windows, seed)
        return [self.call(ids[None]) for ids in even_sample(windows)]

    def read(self, output: Any) -> list[Reading]:
        """What users read from a call's output. The Fisher information is taken of this."""
        named = output if isinstance(output, Mapping) else {}
        if logits := [named[name] for name in _LOGITS if named.get(name) is not None]:
            return [Reading(values, are_logits=True) for values in logits]
        known = ([named[name] for name in names if name in named] for names in _VECTORS)
        return list(map(Reading, float_tensors(next(filter(None, known), output))))

    def with_prior(self, table: nn.Module, observed: Statistics) -> Statistics:
        """`observed`, and what is known of the table's rows without running the model."""
        for part in self.parts:
            observed = part.with_prior(table, observed)
        return observed

    def without_state(self, call: Call, earlier: Call | None) -> tuple[Call, bool]:
        """An equal call that needs no cache, and whether it takes the earlier one's place."""
        return without_cache(call, earlier)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A fast tokenizer keeps the truncation and padding of its last call, and saves them."""
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            yield
            return
        truncation, padding = backend.truncation, backend.padding
        try:
            yield
        finally:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
            backend.enable_padding(**padding) if padding else backend.no_padding()

    # Scoring

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        """Gives the output that its users read. Its protocol decides how that is scored."""
        if mode == "kv":
            name = type(self.model).__name__
            raise InputError(f"{name} has no KV cache that model_mode kv could use")
        return PlainRunner(self.model, max_seq_len=max_seq_len)

    # Exporting without example inputs

    def usable_interfaces(self) -> tuple[type[Interface], ...]:
        """Those of `interfaces` that this model can have. peft's wrapper has none."""
        return self.interfaces if self.model is self.core else ()

    def default_interface(self, *, folder: bool) -> type[Interface] | None:
        """That of the output which its users read, in a file or in a hub-style folder."""
        return next(iter(self.usable_interfaces()), None)

    def interface_for(self, tag: str | None, *, folder: bool) -> type[Interface]:
        """The interface with this pipeline tag, or else the default."""
        name, usable = type(self.model).__name__, {str(i.tag): i for i in self.usable_interfaces()}
        if tag is not None and usable and tag not in usable:
            raise InputError(f"{name} does not do {tag}; its tasks are {' and '.join(usable)}")
        chosen = self.default_interface(folder=folder) if tag is None else usable.get(tag)
        if chosen is None:
            others = "".join(f", or {option('task', each)}" for each in usable)
            raise InputError(
                f"embpack has no standard interface for {name}, so it needs example inputs: "
                f"embpack.export(model, example_inputs, path){others}"
            )
        return chosen

    @property
    def export_tokenizer(self) -> Any:
        """The transformers tokenizer that gives an export its ids, if there is one."""
        return self.tokenizer

    @property
    def token_limit(self) -> int:
        """The most tokens that the model takes."""
        return UNLIMITED_TOKENS

    @property
    def vocabulary(self) -> int:
        """How many ids the model takes."""
        tables = (m for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        return next(tables).num_embeddings


def read_calibration(calibration: Any) -> tuple[Iterator[Any], bool]:
    """Its items, and whether they are texts."""
    if isinstance(calibration, str | PathLike):
        calibration = read_chunks(calibration)
    elif isinstance(calibration, Tensor | Mapping):  # one batch
        calibration = [calibration]
    elif not isinstance(calibration, Iterable):
        raise InputTypeError(
            "calibration must be a text file's path, texts or batches, "
            f"got {type(calibration).__name__}"
        )
    items = iter(calibration)
    if (first := next(items, None)) is None:
        raise InputError("calibration holds no texts or batches")
    return chain([first], items), isinstance(first, str)


def text_windows(texts: Iterator[str], tokenizer: Any) -> list[Tensor]:
    if tokenizer is None:
        raise InputError(f"calibration on text needs a tokenizer: give {option('tokenizer')}")
    windows: list[Tensor] = []
    room = MOST_CHARACTERS
    for text in texts:
        if not isinstance(text, str):
            raise InputTypeError(f"calibration mixes texts with {type(text).__name__}")
        if text.strip() and (ids := tokenizer.encode(text[:room], verbose=False)):
            windows += torch.tensor(ids).split(WINDOW)
        room -= len(text)
        if room <= 0:
            break
    if not windows:
        raise InputError("calibration holds no text")
    return windows


def even_sample(windows: list[Tensor]) -> list[Tensor]:
    return windows[:: -(-sum(map(len, windows)) // MOST_RUN_TOKENS)]
