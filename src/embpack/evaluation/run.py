"""What a method is made of: the options, the `Run` that it is given, and its registration."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch
from torch import Tensor

from embpack.errors import InputError, InputTypeError, MissingExtraError, option
from embpack.tasks.runners import (
    AnswerRunner,
    ImageRunner,
    InfillRunner,
    LogitsRunner,
    MediaRunner,
    VectorRunner,
)
from embpack.texts import FilePath
from embpack.trimming.vocabulary import Vocabulary

MODES = ("hybrid", "kv")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST = {"max_seq_len": 2, "max_new_tokens": 1, "max_tokens": 2, "limit": 1, "num_fewshot": 0}
_LEAST |= {"top_k": 1}
BLOCK = 256  # tokens whose logits are held at once
WINDOW = 512  # tokens of a long text that are scored together
ENTRY_POINT_GROUP = "embpack.methods"
MOST_ITEMS = 20  # that are printed of a list; JSON has them all
RUNNER_NAMES: dict[type, str] = {
    LogitsRunner: "a causal language model",
    InfillRunner: "a masked or encoder-decoder language model",
    VectorRunner: "an encoder",
    AnswerRunner: "a model with a task head",
    MediaRunner: "a language model that takes sounds or images",
    ImageRunner: "a dual encoder",
}

Progress = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `evaluate`; docs/reference/evaluation.md says what reads each."""

    prompt: str | None = None
    chat_template: bool = True
    temperature: float = 0.0
    seed: int = 0
    max_new_tokens: int = 48
    text: FilePath | None = None
    max_tokens: int | None = None
    pairs: FilePath | None = None
    queries: FilePath | None = None
    top_k: int | None = None
    media: FilePath | None = None
    tasks: Sequence[str | dict[str, Any]] = ()
    limit: int | None = None
    num_fewshot: int | None = None
    include_path: FilePath | None = None
    model_mode: str = "hybrid"
    max_seq_len: int | None = None
    dtype: torch.dtype | str = "float32"
    extra: Mapping[str, Any] = field(default_factory=dict)  # for users' own methods

    def __post_init__(self) -> None:
        if self.model_mode not in MODES:
            raise InputError(f"model_mode must be hybrid or kv, got {self.model_mode!r}")
        if self.dtype not in (*DTYPES, *DTYPES.values()):
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, got {self.temperature}")
        if self.prompt == "":
            raise InputError("the prompt is empty")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise InputError(f"{name} must be a whole number from {least} up, got {value!r}")
        if isinstance(self.tasks, str):
            object.__setattr__(self, "tasks", [self.tasks])

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype] if isinstance(self.dtype, str) else self.dtype


def silent(message: str) -> None:
    """The progress callback of a caller that wants none."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """The model and its reference as runners, with the tokenizer and the options.

    The runners are of a kind that the method registered for. `reference` may be None, unless the
    method said that it needs one. A PyTorch runner keeps its module in `.model`.
    """

    model: Any
    reference: Any
    tokenizer: Any
    options: Options
    prepared: Any = None
    reference_tokenizer: Any = None  # differs from `tokenizer` if the model was trimmed
    is_trimmed: bool = False  # and the reference is not
    progress: Progress = silent

    @property
    def runners(self) -> list[Any]:
        """The model, then the reference if there is one."""
        return [self.model] if self.reference is None else [self.model, self.reference]

    @property
    def max_seq_len(self) -> int:
        """The longest sequence that both runners hold."""
        return min(runner.max_seq_len for runner in self.runners)

    @property
    def window(self) -> int:
        """How many tokens of a long text are scored together."""
        return min(WINDOW, self.max_seq_len)

    @property
    def chats(self) -> bool:
        """Whether prompts go into a chat template."""
        return self.options.chat_template and bool(getattr(self.tokenizer, "chat_template", None))

    @property
    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before every text."""
        return start_ids(self.tokenizer)

    def built_in(self, texts: Sequence[str]) -> Sequence[str]:
        """Of built-in texts, those in the scripts that trimming kept, if there are any."""
        return (self.is_trimmed and Vocabulary(self.tokenizer).in_main_scripts(texts)) or texts

    def encode_prompt(self, prompt: str) -> Tensor:
        """The prompt's ids, in the chat template if there is one. Refuses one that does not fit."""
        if self.chats:
            prompt = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
        ids = self.tokenizer.encode(prompt, add_special_tokens=not self.chats, verbose=False)
        if not ids:
            raise InputError(f"the prompt {prompt!r} has no tokens")
        if len(ids) > self.max_seq_len:
            raise InputError(
                f"the prompt has {len(ids)} tokens{' with its chat template' if self.chats else ''}"
                f", more than the {self.max_seq_len} that fit ({option('max_seq_len')})"
            )
        return torch.tensor(ids)

    def logits(self, ids: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Feed a new sequence to `runners`; yield their logits, a block of positions at a time."""
        for runner in self.runners:
            runner.reset()
        for block in ids.split(BLOCK):
            logits = tuple(runner.feed(block).float() for runner in self.runners)
            require_comparable(logits[0], logits[-1])
            yield logits


def start_ids(tokenizer: Any) -> list[int]:
    start = [tokenizer.bos_token_id]
    return start if tokenizer.encode("a")[:1] == start else []


def require_comparable(ours: Tensor, reference: Tensor) -> None:
    if ours.shape != reference.shape:
        raise InputError(
            f"the model gives outputs of shape {list(ours.shape)} and the reference "
            f"{list(reference.shape)}: the reference must be the model that it was made from"
        )


def stop_ids(tokenizer: Any, *runners: object) -> set[int]:
    """The tokens that end a text or a turn, as the tokenizer and the models name them."""
    stops = {tokenizer.eos_token_id}
    for runner in runners:
        config = getattr(getattr(runner, "model", None), "generation_config", None)
        ends = getattr(config, "eos_token_id", None)
        stops.update(ends if isinstance(ends, list) else [ends])
    return stops - {None}


def generate(
    runner: LogitsRunner, ids: Tensor, *, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Yield the tokens that follow `ids`, until the runner is full or the caller stops asking."""
    generator = torch.Generator().manual_seed(seed)
    runner.reset()
    for block in ids.split(BLOCK):
        logits = runner.feed(block)[-1]
    for _ in range(runner.max_seq_len - len(ids)):
        token = _pick(logits, temperature, generator)
        yield token
        logits = runner.feed(torch.tensor([token]))[-1]
    yield _pick(logits, temperature, generator)


def _pick(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    # The Gumbel-max trick: with one seed, two close models keep sampling the same tokens.
    noise = torch.empty(len(logits), dtype=torch.float64).exponential_(generator=generator)
    return int((logits.cpu().double() - temperature * noise.log()).argmax())


Figures = dict[str, Any]
Results = dict[str, Figures]  # by method
Row = tuple[str, str]  # a label and its text, as the terminal and the report show them
Describe = Callable[[Figures], Iterable[Row]]
Measure = Callable[[Run], Mapping[str, Any]]
F = TypeVar("F", bound=Measure)


@dataclass(frozen=True)
class EvalMethod:
    name: str
    measure: Measure
    runners: tuple[type, ...] = (object,)
    needs_reference: bool = True
    prepare: Callable[[Options], object] | None = None
    describe: Describe | None = None

    def require_served_by(self, runner: object, role: str) -> None:
        if not isinstance(runner, self.runners):
            needs = " or ".join(RUNNER_NAMES.get(kind, kind.__name__) for kind in self.runners)
            fitting = [name for name, m in _METHODS.items() if isinstance(runner, m.runners)]
            raise InputError(
                f"method {self.name} needs {needs}, which the {role} is not; "
                f"these fit it: {', '.join(sorted(fitting))}"
            )


_METHODS: dict[str, EvalMethod] = {}


def register_method(
    name: str,
    *,
    runner: type | tuple[type, ...] = object,
    needs_reference: bool = True,
    prepare: Callable[[Options], object] | None = None,
    describe: Describe | None = None,
) -> Callable[[F], F]:
    """Decorate a function from a `Run` to a dict of figures, to make it the method `name`.

    Args:
        runner: The kind or kinds of runner that can serve it, such as LogitsRunner.
        needs_reference: Whether to refuse a run without a reference.
        prepare: Called with the options before any model is loaded, so that bad input is refused
            quickly. Its result becomes `run.prepared`.
        describe: Words the figures as (label, text) rows. By default each figure is one row.
    """
    if not isinstance(name, str):
        raise InputTypeError('register_method takes a name, as in @register_method("entropy")')
    kinds = runner if isinstance(runner, tuple) else (runner,)

    def register(measure: F) -> F:
        taken = _METHODS.get(name)
        # A notebook cell that runs again may replace its own method.
        if taken is not None and taken.measure.__module__ != measure.__module__:
            raise InputError(f"method {name} is already defined, in {taken.measure.__module__}")
        _METHODS[name] = EvalMethod(name, measure, kinds, needs_reference, prepare, describe)
        return measure

    return register


def get_method(name: str) -> EvalMethod:
    if name in _METHODS:
        return _METHODS[name]
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known = ", ".join(sorted({*_METHODS, *installed.names}))
        raise InputError(f"unknown method {name!r}; choose from {known}")
    try:
        loaded = installed[name].load()  # a decorated function registers itself here
    except ImportError as error:
        raise MissingExtraError(f"method {name} cannot be imported: {error}") from error
    if name in _METHODS:
        return _METHODS[name]
    if not callable(loaded):
        raise InputTypeError(f"entry point {installed[name].value} defines no method {name}")
    return EvalMethod(name, loaded)


def is_built_in(name: str) -> bool:
    return get_method(name).measure.__module__.startswith("embpack.")


def describe(name: str, figures: Figures) -> list[Row]:
    """A method's figures in words."""
    own = _METHODS[name].describe if name in _METHODS else None
    return list((own or _describe_plainly)(figures))


def _describe_plainly(figures: Figures) -> Iterator[Row]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            value = [f"{key}: {_text(item)}" for key, item in value.items()]
        if isinstance(value, list | tuple):
            rest = [f"and {len(value) - MOST_ITEMS} more"] if len(value) > MOST_ITEMS else []
            yield str(name), "\n".join([*map(_text, value[:MOST_ITEMS]), *rest])
        else:
            yield str(name), _text(value)


def _text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    return f"{value:.5g}" if isinstance(value, float) else str(value)
