"""`Interface`: one output of a model as graphs, the trials that check them, and their runner."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from embpack.errors import InputError, OutOfRangeError, option
from embpack.integrations.transformers.structure import outermost_models, turning_lengths
from embpack.nn.swap import packed_tables
from embpack.tasks.runners import Runner
from embpack.tasks.tracing import Graph
from embpack.torch_internals import tree_leaves

if TYPE_CHECKING:
    from embpack.tasks.base import Task

TRIAL_TOKENS = 24
# A trial passes no longer window than this, nor one that takes more tokens times weights.
_MOST_TURNING_LENGTH, _MOST_TRIAL_WORK = 4096, 10**12
TRIAL_TEXTS = (
    "The old bridge over the river is closed until Friday, so the buses to Berlin go another way.",
    "How long does bread keep?",
    "Maria Lopez left Madrid in March to work at the observatory.",
)

# Runs the graph of that name, on inputs by name, and gives its outputs by name. A cache that the
# inputs lack starts empty, and an input that the graph does not take is ignored.
RunGraph = Callable[[str, dict[str, Tensor]], dict[str, Tensor]]


class Comparison(NamedTuple):
    """Two ways to the same tensors, on other inputs than the graphs' examples."""

    what: str
    expected: Callable[[Any], Sequence[Tensor]]  # from the packed model's own public call
    found: Callable[[Any], Sequence[Tensor]]  # from what the target's `open` gave


class ExportedGraphs(NamedTuple):
    """An export that is open in its runtime."""

    run: RunGraph
    details: Mapping[str, Any]  # what its interface and its target recorded
    folder: Path  # which holds its tokenizer and settings
    tokenizer: Any


@dataclass(kw_only=True, eq=False)
class Interface(ABC):
    """How one model is exported without example inputs, for any target."""

    tag: ClassVar[str | None]  # the hub's pipeline tag for this output, which users call a task
    reads_media: ClassVar[bool] = False  # so the export needs its processor's files

    task: "Task"  # of the packed model, which nothing may change
    model: Any  # a copy of that model to trace, which `make_graphs` may change
    tokenizer: Any = None
    folder: bool = False  # the export is a folder for the hub's loaders
    max_seq_len: int | None = None  # as the user gave it

    def refusal(self) -> str | None:
        """Why this model cannot have this interface in any target. It does no work."""
        return None

    def notes(self) -> list[str]:
        """What an exported file leaves to its host, or leaves out."""
        return []

    @abstractmethod
    def make_graphs(self) -> list[Graph]:
        """The last is the main one."""

    @abstractmethod
    def trials(self, tokens: int) -> list[Comparison]:
        """What the export's check compares, on at most so many tokens."""

    @classmethod
    @abstractmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        """For `embpack eval`. It has the protocol of the task's own runner."""

    def record(self) -> dict[str, Any]:
        """What `runner` must know of the model, as JSON values."""
        facts: dict[str, Any] = {"vocabulary": self.task.vocabulary}
        for inner in outermost_models(self.task.model)[:1]:
            facts["model_config"] = json.loads(inner.config.to_json_string())
            facts["model_config"].pop("quantization_config", None)
        return facts

    @classmethod
    def recognizes(cls, details: Mapping[str, Any]) -> bool:
        """Whether this wrote a record with its tag, which other interfaces may share."""
        return True

    @cached_property
    def graphs(self) -> list[Graph]:
        return self.make_graphs()

    def run(self, name: str, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        """A `RunGraph` in PyTorch."""
        return next(graph for graph in self.graphs if graph.name == name).run(feeds)

    def planned_tokens(self, default: int) -> int:
        """The length for a target that plans its memory ahead."""
        limit = self.task.token_limit
        if self.max_seq_len is not None and self.max_seq_len > limit:
            asked = option("max_seq_len", self.max_seq_len)
            raise InputError(f"{asked} exceeds the model's {limit} positions")
        return self.max_seq_len or min(default, limit)

    def planned_sizes(self) -> dict[str, int]:
        """For such a target: the bounds on the free sizes that do not count tokens, by name."""
        return {}

    def trial_tokens(self, context: int) -> int:
        """Enough to pass each length within `context` at which the model's behaviour changes."""
        models = outermost_models(self.task.model)
        lengths = (n for model in models for n in turning_lengths(model) if n < context)
        counts = (n + max(TRIAL_TOKENS, n // 4) for n in lengths if n <= _MOST_TURNING_LENGTH)
        affordable = (n for n in counts if n * weight_count(self.task.model) <= _MOST_TRIAL_WORK)
        return min(max(affordable, default=TRIAL_TOKENS), context)

    def trial_ids(self, count: int, *, row: int = 0) -> Tensor:
        """At most `count` ids: a sentence where the tokenizer knows its words, then random ones."""
        count, known = min(count, self.task.token_limit), self.task.vocabulary
        ordinary = torch.arange(known)
        ordinary = ordinary[~torch.isin(ordinary, torch.tensor(_special_ids(self.task.model)))]
        generator = torch.Generator().manual_seed(row)
        drawn = ordinary[torch.randint(len(ordinary), (count,), generator=generator)]
        if self.tokenizer is not None:
            ids = self.tokenizer(TRIAL_TEXTS[row % len(TRIAL_TEXTS)], verbose=False)["input_ids"]
            is_closed = ids and ids[-1] in self.tokenizer.all_special_ids and ids[-1] < known
            written = (ids[:-1] if is_closed else ids)[:count]
            if 2 * len(set(written)) > len(written) and max(written) < known:
                drawn[: len(written)] = torch.tensor(written)
            if is_closed:  # BART's classifier reads the end token
                ends = ids[-min(count, len(closing_ids(self.tokenizer)) or 1) :]
                drawn[-len(ends) :] = torch.tensor(ends)
        return drawn

    def trial_batch(self, tokens: int) -> dict[str, Tensor]:
        """Five texts of several lengths, padded on the right."""
        config = getattr(self.task.model, "config", None)
        pad: Any = getattr(config and config.get_text_config(), "pad_token_id", None)
        rows = [self.trial_ids(max(2, tokens - 3 * row), row=row).tolist() for row in range(5)]
        return padded({"input_ids": rows}, pad if pad in range(self.task.vocabulary) else 0)


def closing_ids(tokenizer: Any) -> list[int]:
    """Those that the tokenizer adds after a text."""
    encoded = tokenizer(TRIAL_TEXTS[1], return_special_tokens_mask=True, verbose=False)
    is_added = encoded["special_tokens_mask"]
    last = max((at for at, added in enumerate(is_added) if not added), default=len(is_added))
    return list(encoded["input_ids"][last + 1 :])


def weight_count(model: nn.Module) -> int:
    packed = sum(table.shape.numel() for table in packed_tables(model).values())
    return packed + sum(parameter.numel() for parameter in model.parameters())


def _special_ids(model: Any) -> list[int]:
    """Ids that stand for something other than text, or that end or pad it."""
    config = getattr(model, "config", None)
    fields = vars(config) | vars(config.get_text_config()) if config else {}
    named = (v for k, v in fields.items() if k.endswith(("_token_id", "_token_index")))
    # Gemma 3n's last ids are for images and sound, and its own call embeds them by other tables.
    media = range(fields.get("vocab_size_per_layer_input", 0), fields.get("vocab_size") or 0)
    ids = [index for index in tree_leaves(list(named)) if isinstance(index, int)]
    return [*ids, *media] if media.start else ids


def padded(tokenized: Mapping[str, Any], pad: int | None, side: str = "right") -> dict[str, Tensor]:
    """A tokenizer's lists as one batch with its mask. Unlike its own, this needs no pad token."""
    rows = {"attention_mask": [[1] * len(ids) for ids in tokenized["input_ids"]], **tokenized}
    return {
        name: nn.utils.rnn.pad_sequence(
            [torch.tensor(row, dtype=torch.long) for row in values],
            batch_first=True,
            padding_value=(pad or 0) if name == "input_ids" else 0,
            padding_side=side,
        )
        for name, values in rows.items()
    }


def row_by_row(run: RunGraph) -> RunGraph:
    """Runs a batch through graphs that take one input at a time."""

    def all_rows(name: str, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        pieces = zip(*(x.split(1) for x in feeds.values()), strict=True)
        rows = [run(name, dict(zip(feeds, piece, strict=True))) for piece in pieces]
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    return all_rows


class ExportedModel:
    """An export that answers as a transformers model would, so that a task's runner serves it."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, graphs: ExportedGraphs) -> None:
        from transformers import CONFIG_MAPPING, PreTrainedConfig

        self._graphs, self.name_or_path = graphs, str(graphs.folder)
        fields = graphs.details.get("model_config", {})
        known = fields.get("model_type") in CONFIG_MAPPING
        config_class: Any = CONFIG_MAPPING[fields["model_type"]] if known else PreTrainedConfig
        self.config = config_class.from_dict(dict(fields))

    def run(self, graph: str, feeds: dict[str, Tensor]) -> Any:
        """The outputs, by key and by attribute."""
        from transformers.utils import ModelOutput

        if (ids := feeds.get("input_ids")) is not None:
            rows = self._graphs.details["vocabulary"]
            if ids.numel() and ids.max() >= rows:  # some runtimes read past the table
                raise OutOfRangeError(f"token id {int(ids.max())} is out of range for {rows} rows")
            feeds = {"attention_mask": torch.ones_like(ids), "token_type_ids": ids * 0} | feeds
        return ModelOutput(self._graphs.run(graph, feeds))

    def __call__(self, **inputs: Tensor) -> Any:
        return self.run("model", inputs)

    def get_encoder(self) -> NoReturn:
        raise InputError("this export gives its head's output, and no vectors")

    base_model = property(get_encoder)
