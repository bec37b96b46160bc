"""The model's continuation of a prompt, beside the reference's."""

import time
from itertools import islice

from torch import Tensor

from embpack.evaluation.generation import generate, stop_ids
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import Run
from embpack.evaluation.runners import InfillRunner, LogitsRunner

CHAT_PROMPT = "Why is the sky blue?"
PLAIN_PROMPT = "Once upon a time"


@register_method("prompt", runner=(LogitsRunner, InfillRunner), needs_reference=False)
def prompt(run: Run) -> Figures:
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
    """The text, and the speed of the steps after the prompt's if there were any."""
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
