"""Language models and encoders with fixed shapes, and the inputs that calibrate them.

Both take a `position`. Masks, rotary angles and all else that follows from it alone become
look-up tables in the graph, so the host computes none of them.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from embpack.errors import InputError, refusing
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn.swap import packed_tables
from embpack.targets.onnx.runtime import run_in_order
from embpack.tasks.cache import empty_cache
from embpack.tasks.causal import GrowingCacheLM
from embpack.tasks.interface import Interface, RunGraph, row_by_row
from embpack.tasks.runners import CachedRunner
from embpack.tasks.tracing import PAST

Function = Callable[..., Any]

SAMPLED_TEXTS, SAMPLED_LENGTH = 4, 128
# A text's first token has by far the largest activations, and they differ from token to token.
SAMPLED_OPENINGS = 32
RANDOM_TEXTS = 16


class StepRunner(CachedRunner):
    """Runs a `StepLM`, or its graph. A step drops the cache's oldest slot and adds the newest."""

    def __init__(self, run: Function, empty: list[Tensor], vocab_size: int) -> None:
        super().__init__(max_seq_len=empty[0].shape[2] + 1, vocab_size=vocab_size)
        self._run, self._empty, self._past = run, empty, empty

    @classmethod
    def in_session(cls, session: Any) -> Self:
        empty = [torch.zeros(spec.shape) for spec in session.get_inputs()[2:]]
        rows = session.get_outputs()[0].shape[-1]
        return cls(lambda *inputs: run_in_order(session, inputs), empty, rows)

    def step(self, ids: Tensor, position: int) -> Tensor:
        past = self._past if position else self._empty
        logits, *newest = self._run(ids[None], torch.tensor([position]), *past)
        pairs = zip(past, newest, strict=True)
        self._past = [torch.cat([old[:, :, 1:], new], dim=2) for old, new in pairs]
        return logits[0]


class _Fixed(nn.Module):
    input_names: list[str]
    output_names: list[str]

    def __init__(self, interface: Interface, length: int):
        super().__init__()
        self.tokenizer, self.length = interface.tokenizer, length
        self.vocabulary = interface.task.vocabulary

    def sequences(self, calibration: Iterable[Any]) -> Iterator[Tensor]:
        """1-D ids, of at most `length`, from texts or from tensors of ids."""
        for item in calibration:
            if isinstance(item, str) and self.tokenizer is None:
                raise InputError("calibration texts need tokenizer=")
            ids = (
                self.tokenizer(item, verbose=False)["input_ids"] if isinstance(item, str) else item
            )
            with refusing("calibration takes texts or token ids", RuntimeError):
                rows = torch.atleast_2d(torch.as_tensor(ids, dtype=torch.long))
            for row in rows:
                yield from filter(len, row.split(self.length))


class StepLM(_Fixed):
    """One token a step. The cache holds the last `length - 1` tokens, right-aligned.

    `(input_ids [1, 1], position [1], *past) -> (logits, *the token's own keys and values)`.
    """

    def __init__(self, interface: Interface, length: int):
        super().__init__(interface, length)
        self.inner = GrowingCacheLM(model := interface.model)
        self.first_token = getattr(model.config, "bos_token_id", None) or 0
        past = empty_cache(model, 1, length - 1)
        self.empty = list(past.values())
        self.input_names = ["input_ids", "position", *past]
        self.output_names = ["logits", *(name.replace(PAST, "new_key_values") for name in past)]

    def forward(self, input_ids: Tensor, position: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        visible = torch.arange(self.length) + position >= self.length - 1
        named = dict(zip(self.input_names[2:], past, strict=True))
        logits, *present = self.inner(input_ids, visible[None], position[None], named)
        return logits, *(state[:, :, -1:] for state in present)

    def example(self) -> tuple[Tensor, ...]:
        past = (state.clone() for state in self.empty)
        return torch.tensor([[self.first_token]]), torch.tensor([0]), *past

    def runner(self, run: Function) -> StepRunner:
        """`run` is this module, or takes and gives what it does."""
        return StepRunner(run, self.empty, self.vocabulary)

    def opened(self, call: Function) -> StepRunner:
        """`call` takes this module's inputs as a list."""
        return self.runner(lambda *inputs: call(inputs))

    def calibrate(self, run: Function, calibration: Iterable[Any] | None) -> None:
        """Feed `calibration`, and text that the model samples, to `run`."""
        generator = torch.Generator().manual_seed(0)
        for ids in self.sequences(calibration or ()):
            self._feed(run, ids.tolist(), len(ids), generator)
        firsts = torch.randint(self.vocabulary, (SAMPLED_OPENINGS,), generator=generator).tolist()
        for index, first in enumerate([self.first_token, *firsts]):
            steps = min(SAMPLED_LENGTH, self.length) if index < SAMPLED_TEXTS else 2
            self._feed(run, [first], steps, generator)

    def _feed(self, run: Function, ids: list[int], steps: int, generator: torch.Generator) -> None:
        """The `ids`, and then the model's own samples until `steps` are done."""
        runner = self.runner(run)
        for position in range(steps):
            logits = runner.step(torch.tensor([ids[position]]), position)
            if position + 1 == len(ids):
                ids.append(int(logits.flatten().softmax(0).multinomial(1, generator=generator)))


class PaddedEncoder(_Fixed):
    """`(input_ids [1, length], position [1]) -> [1, width]`; `position` is the last token's."""

    def __init__(self, interface: Interface, length: int):
        super().__init__(interface, length)
        self.inner = interface.graphs[0].module
        self.input_names, self.output_names = ["input_ids", "position"], ["sentence_embedding"]
        # A static model's vector for one token is its row, so the extreme rows set the ranges.
        tables = (
            () if outermost_models(interface.model) else packed_tables(interface.model).values()
        )
        rows = (table.dequantize() for table in tables if table.rows == self.vocabulary)
        self._extremes = [
            end[None] for x in rows for end in (x.amin(1).argmin(), x.amax(1).argmax())
        ]

    def forward(self, input_ids: Tensor, position: Tensor) -> Tensor:
        return self.inner(input_ids, (torch.arange(self.length) <= position)[None].long())

    def example(self) -> tuple[Tensor, ...]:
        return torch.zeros(1, self.length, dtype=torch.long), torch.tensor([self.length - 1])

    def opened(self, call: Function) -> RunGraph:
        return padded_encoder(call, self.length)

    def calibrate(self, run: Function, calibration: Iterable[Any] | None) -> None:
        """Feed `calibration`, or else random words, to `run`."""
        texts = self._random_texts() if calibration is None else calibration
        for ids in self.sequences(chain(self._extremes, texts)):
            padded = nn.functional.pad(ids, (0, self.length - len(ids)))
            run(padded[None], torch.tensor([len(ids) - 1]))

    def _random_texts(self) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(0)
        for count in torch.linspace(1, self.length, RANDOM_TEXTS).long().tolist():
            ids = torch.randint(self.vocabulary, (count,), generator=generator)
            yield ids if self.tokenizer is None else self.tokenizer.decode(ids)


def padded_encoder(run: Callable[[list[Tensor]], list[Tensor]], length: int) -> RunGraph:
    """A batch with a mask, through the graph that takes one padded text and its last position."""

    def one_text(_: str, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = feeds["input_ids"][feeds["attention_mask"].bool()]
        padded = torch.nn.functional.pad(ids, (0, length - len(ids)))
        return {"sentence_embedding": run([padded[None], torch.tensor([max(len(ids) - 1, 0)])])[0]}

    return row_by_row(one_text)
