"""`evaluate`: every method asked for, on one model and its reference."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any

from torch import nn

from embpack.errors import InputError, InputTypeError, option
from embpack.evaluation.gates import Gates
from embpack.evaluation.heldout import CONTEXTS, SENTENCES
from embpack.evaluation.run import (
    EvalMethod,
    Figures,
    Options,
    Progress,
    Results,
    Run,
    get_method,
    is_built_in,
)
from embpack.evaluation.subjects import Model, Subject, kept_tokens, narrowed, open_subjects
from embpack.nn.swap import packed_tables
from embpack.progress import Lines, Listener, listening, note, status
from embpack.tasks.base import no_tokenizer
from embpack.tasks.runners import LogitsRunner, VectorRunner, searches
from embpack.tasks.running import is_widened, running
from embpack.trimming.vocabulary import Vocabulary

SUMMARY_TOKENS, SUMMARY_TEXTS = 24, 256
# These read one of `pairs`, `text` and `prompt`: the first that is given.
_OF_TEXTS = {"similarity", "answers", "vocabulary"}
# The built-in methods that read each option. The other options hold whatever is measured.
_READERS = {
    "pairs": _OF_TEXTS,
    "text": {"perplexity", "retrieval", *_OF_TEXTS},
    "queries": {"retrieval"},
    "top_k": {"retrieval"},
    "prompt": {"prompt", "sqnr", "layers", *_OF_TEXTS},
    "temperature": {"prompt"},
    "max_tokens": {"perplexity", "vocabulary"},
    "media": {"media", "images"},
    "limit": {"sqnr", "tasks", "retrieval", "media", "images", *_OF_TEXTS},
    "tasks": {"tasks"},
    "num_fewshot": {"tasks"},
    "include_path": {"tasks"},
}


def _no_reference(needer: str, subject: Subject) -> InputError:
    return InputError(
        f"{needer} compares with a float model, and {subject.why_no_reference}: "
        f"name one with {option('reference')}"
    )


@dataclass(frozen=True)
class Evaluation:
    model: Subject
    reference: Subject | None
    results: Results
    against: str  # a line that names the reference


def evaluate(
    model: Model,
    reference: Model | None = None,
    *,
    methods: Sequence[str] | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    """Measure what quantization cost. Returns each method's figures under its name.

    Neither model is changed: both run in eval mode and in float32, unless `dtype` says otherwise.

    Args:
        model: A module, a runner, a hub name, a folder or an exported file.
        reference: The float model, in any of those forms. For a folder or file, it defaults to
            the model that this was made from.
        methods: "prompt", "sqnr", "perplexity", "tasks", "similarity", "retrieval", "answers",
            "media", "images", "layers", "vocabulary", or your own. By default those for the
            model's kind and the options.
        tokenizer: A transformers tokenizer or its name. A folder or file brings its own.
        progress: Called now and then with a line about the work in hand.
        options: prompt, chat_template, temperature, seed, max_new_tokens, text, max_tokens, pairs,
            queries, top_k, media, tasks, limit, num_fewshot, include_path, model_mode,
            max_seq_len, dtype, extra.
    """
    known = [each.name for each in fields(Options)]
    for name in options.keys() - known:
        raise InputTypeError(f"evaluate has no option {name!r}; it has {', '.join(known)}")
    with listening(progress and Lines(progress)):
        done = run_methods(model, reference, methods, Options(**options), tokenizer=tokenizer)
        note(done.against)
    return done.results


def summarize(
    model: Model, reference: Model, *, tokenizer: Any = None, sample: bool = True
) -> Results:
    """The few quick figures to show after quantizing, on text that no calibration uses."""
    return Baseline(reference).summarize(model, tokenizer, sample=sample)


@dataclass(frozen=True)
class Baseline:
    """What a result is compared with: the float model, as it was before any trimming.

    Attributes:
        given: The user's `text` and `queries` for an encoder, in place of built-in ones.
    """

    model: Any
    is_trimmed: bool = False
    given: Options = field(default_factory=Options)

    def summarize(self, model: Model, tokenizer: Any, *, sample: bool = True) -> Results:
        options, reference = replace(self.given, max_new_tokens=SUMMARY_TOKENS), self.model
        is_large = isinstance(reference, nn.Module) and not is_widened(reference)
        if is_large:  # a float32 copy would take twice its memory again
            options = replace(options, dtype=next(reference.parameters()).dtype)
        subject, other = open_subjects(model, reference, tokenizer, options)
        names = [name for name in subject.compared_by if sample or name != "prompt"]
        names += ["retrieval"] * searches(subject.runner)
        if other and (kept := kept_tokens(subject.tokenizer, other.tokenizer)):
            texts = CONTEXTS if getattr(subject.runner, "takes_pairs", False) else SENTENCES
            if options.text or Vocabulary(subject.tokenizer).in_main_scripts(texts):
                names.append("vocabulary")
            else:
                note("No built-in text is in the kept scripts: eval measures trimming on yours")
                other = narrowed(other, kept, subject.tokenizer, options)
        references = _references(names, subject, other, options) | {"prompt": None}
        chosen = _prepared(names, options)
        for method, _ in chosen.values():
            _require_servable(method, subject, other)
        if options.text:  # `retrieval` has read it all, and for the others a part will do
            options = replace(options, limit=SUMMARY_TEXTS)
        with listening(Listener()), running(reference) if is_large else nullcontext():
            return {
                name: _measure(method, subject, references[name], options, prepared)
                for name, (method, prepared) in chosen.items()
            }


def run_methods(
    model: Model,
    reference: Model | None,
    names: Sequence[str] | None,
    options: Options,
    *,
    tokenizer: Any = None,
    gates: Gates | None = None,
) -> Evaluation:
    """As `evaluate`, keeping the runners. The methods must give the figures of any `gates`."""
    if names is not None and not names:
        raise InputError("methods is empty: name at least one")
    gates = gates or Gates()
    wanted = [names] if isinstance(names, str) else names or gates.methods()
    gates.require_measured_by(wanted)
    # Check the inputs before the slow load. The default methods depend on the model, so wait.
    chosen = _prepared(wanted, options)
    subject, other = open_subjects(model, reference, tokenizer, options)
    if gates.limits and other is None:
        raise _no_reference("a gate", subject)
    kept = other and kept_tokens(subject.tokenizer, other.tokenizer)
    if names is None:
        defaults = _default_methods(subject, other is not None, options)
        defaults += ["vocabulary"] if kept else []
        wanted = list(dict.fromkeys([*defaults, *gates.methods(subject.compared_by)]))
        chosen |= _prepared([name for name in wanted if name not in chosen], options)
        chosen = {name: chosen[name] for name in wanted}
    references = _references(list(chosen), subject, other, options)
    if other is None and "similarity" in chosen and options.pairs is None and subject.origin:
        raise _no_reference("method similarity", subject)
    for method, _ in chosen.values():
        _require_servable(method, subject, other)
    _refuse_unread(options, set(chosen), subject)
    results = {
        name: _measure(method, subject, references[name], options, prepared)
        for name, (method, prepared) in chosen.items()
    }
    return Evaluation(subject, other, results, _reference_line(subject, reference, other))


def _refuse_unread(options: Options, methods: set[str], subject: Subject) -> None:
    if options.model_mode == "kv" and not isinstance(subject.runner, LogitsRunner):
        raise InputError(f"{option('model_mode', 'kv')} is for a causal language model")
    if not all(map(is_built_in, methods)):  # the user's own may read anything
        return
    if options.extra:
        raise InputError(f"only a method of your own reads {', '.join(options.extra)}")
    if options.temperature and not isinstance(subject.runner, LogitsRunner):
        raise InputError(f"{option('temperature')} is for a causal language model")
    given = [name for name in _READERS if getattr(options, name) not in (None, (), [])]
    texts = [name for name in given if name in ("pairs", "text", "prompt")]
    for name in given:
        readers = _READERS[name] - _OF_TEXTS if name in texts[1:] else _READERS[name]
        if not methods & readers and (name != "temperature" or options.temperature):
            raise InputError(
                f"{option(name)} would have no effect: here it needs the method "
                f"{' or '.join(sorted(readers))}"
            )


def _reference_line(subject: Subject, named: Model | None, opened: Subject | None) -> str:
    if opened is None:
        is_float = subject.task is not None and not packed_tables(subject.task.model)
        cause = "this model is float" if is_float else subject.why_no_reference
        return f"Reference: none, since {cause}"
    if named is None:
        revision = subject.origin and subject.origin.revision
        return f"Reference: {subject.source}" + (f" at {revision:.8}" if revision else "")
    is_name = isinstance(named, str | PathLike)
    return f"Reference: {named if is_name else f'the given {type(named).__name__}'}"


def _references(
    names: Sequence[str], subject: Subject, whole: Subject | None, options: Options
) -> dict[str, Subject | None]:
    """By method. Those that compare a trimmed model token by token get a trimmed reference."""
    references: dict[str, Subject | None] = dict.fromkeys(names, whole)
    if whole is None or not (kept := kept_tokens(subject.tokenizer, whole.tokenizer)):
        _require_same_vocabulary(subject, whole)
    elif by_token := [name for name in names if not _reads_texts(name, subject)]:
        references |= dict.fromkeys(by_token, narrowed(whole, kept, subject.tokenizer, options))
    return references


def _reads_texts(method: str, subject: Subject) -> bool:
    """Whether the method lets each model tokenize for itself, so that trimming's cost shows."""
    if method == "answers":  # a tagger's or a span's scores are for each token
        return getattr(subject.runner, "finds", None) == "labels"
    gives_vectors = isinstance(subject.runner, VectorRunner)
    return method == "vocabulary" or (gives_vectors and method not in ("layers", "sqnr", "prompt"))


def _prepared(names: Sequence[str], options: Options) -> dict[str, tuple[EvalMethod, Any]]:
    methods = {name: get_method(name) for name in names}
    return {name: (m, m.prepare(options) if m.prepare else None) for name, m in methods.items()}


def _default_methods(subject: Subject, has_reference: bool, options: Options) -> list[str]:
    causal, usual = isinstance(subject.runner, LogitsRunner), subject.compared_by[0]
    has_texts = options.pairs is not None or (not causal and options.text is not None)
    wanted = {name: has_reference for name in subject.compared_by if name != "prompt"} | {
        "perplexity": causal and options.text is not None,
        "prompt": causal and options.temperature > 0,
        "tasks": bool(options.tasks),
        "similarity": usual == "similarity" or (has_texts and usual != "answers"),
        "retrieval": options.queries is not None or options.top_k is not None,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted] or [usual]


def _require_servable(method: EvalMethod, subject: Subject, reference: Subject | None) -> None:
    method.require_served_by(subject.runner, "model")
    if reference is not None:
        method.require_served_by(reference.runner, "reference")
        if isinstance(subject.runner, LogitsRunner) != isinstance(reference.runner, LogitsRunner):
            raise InputError("one of the model and its reference is causal and the other is not")
    elif method.needs_reference:
        raise _no_reference(f"method {method.name}", subject)


def _require_same_vocabulary(subject: Subject, reference: Subject | None) -> None:
    if reference is None or not isinstance(subject.runner, LogitsRunner):
        return
    ours, theirs = subject.tokenizer, reference.tokenizer
    if ours is not None and ours is not theirs and ours.get_vocab() != theirs.get_vocab():
        raise InputError("the reference has another vocabulary, so its logits mean other tokens")


def _measure(
    method: EvalMethod,
    subject: Subject,
    reference: Subject | None,
    options: Options,
    prepared: Any = None,
) -> Figures:
    tokenizer = subject.tokenizer
    if tokenizer is None and reference is not None:
        tokenizer = reference.tokenizer
    if tokenizer is None and isinstance(subject.runner, LogitsRunner):
        raise no_tokenizer()
    status(f"Measuring {method.name}")
    figures = method.measure(
        Run(
            model=subject.runner,
            reference=None if reference is None else reference.runner,
            tokenizer=tokenizer,
            options=options,
            prepared=prepared,
            reference_tokenizer=reference and reference.tokenizer,
            is_trimmed=bool(reference and kept_tokens(tokenizer, reference.tokenizer)),
            progress=status,
        )
    )
    if not isinstance(figures, Mapping):
        raise InputTypeError(
            f"method {method.name} must return a dict, got {type(figures).__name__}"
        )
    return dict(figures)
