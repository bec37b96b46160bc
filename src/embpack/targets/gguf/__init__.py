"""Target `gguf`: a file that llama.cpp runs, written whole or into a copy of another."""

import shlex
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from embpack.errors import InputError, MissingExtraError
from embpack.formats.targets import Contents
from embpack.integrations.sentence_transformers import is_cross_encoder, is_sentence_transformer
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn import QuantizedModule, module_kind
from embpack.nn.swap import packed_tables
from embpack.quantizers.observers import round_blocks
from embpack.sources.opening import Origin, open_tokenizer
from embpack.targets.base import ExportJob, Runnable, Target
from embpack.targets.checks import (
    ROUNDED_DB,
    RUNTIME_ERROR,
    SAME_FUNCTION_DB,
    Check,
    compared,
    judge,
    least_agreement,
    not_run,
    round_input,
)
from embpack.targets.files import ExportRecord, Matrix
from embpack.targets.gguf.blocks import FORMATS
from embpack.targets.gguf.into import FileMatcher, read_file, write_copy
from embpack.targets.gguf.ollama import write_modelfile
from embpack.targets.gguf.publishing import stored_matrices
from embpack.targets.gguf.runtime import (
    RUNTIME,
    LlamaCpp,
    LlamaCppEncoder,
    LlamaCppError,
    LlamaCppReranker,
    LlamaCppRunner,
    require_architecture,
)
from embpack.targets.gguf.sizing import contents_of, header_bytes
from embpack.targets.gguf.tables import Weight, stored_sample
from embpack.targets.gguf.tokenizing import token_check
from embpack.targets.gguf.whole import answer_ids, metadata, ranks, weights_of, write_whole
from embpack.tasks import task_of
from embpack.tasks.causal import Generation, centred
from embpack.tasks.encoder import TextEncoding, Vectors
from embpack.tasks.heads import Scores
from embpack.tasks.interface import TRIAL_TEXTS, TRIAL_TOKENS, Comparison
from embpack.tasks.sentence import default_prompt

# llama.cpp sets its cache aside at the start. The check's is no longer than its trial needs,
# since that length chooses between LongRoPE's two sets of factors.
_EVAL_CONTEXT, _CHECK_CONTEXT = 2048, 256


def normalizes(model: Any) -> bool:
    return is_sentence_transformer(model) and type(model[-1]).__name__ == "Normalize"


def _logits_trial(job: ExportJob, file: LlamaCpp) -> Comparison:
    """Only on the rows that the file has: a converter may drop spare tokens."""
    interface = cast(Generation, job.interface)
    trial = interface.trial_on(interface.trial_ids(interface.trial_tokens(file.tokens)) % file.rows)

    def expected(model: Any) -> list[Tensor]:
        return [centred(logits[:, : file.rows]) for logits in trial.expected(model)]

    return trial._replace(expected=expected)


def _vectors_trial(job: ExportJob, file: LlamaCpp) -> Comparison:
    """From the texts on, since the file has its own tokenizer."""
    is_pipeline = is_sentence_transformer(job.packed)
    prompt = default_prompt(job.packed) if is_pipeline else ""
    room = min(job.interface.task.token_limit, file.tokens) - len(prompt) - 3
    texts = [text[: max(room, 1)] for text in TRIAL_TEXTS]

    def expected(model: Any) -> list[Tensor]:
        if is_pipeline:
            return [model.encode(texts, convert_to_tensor=True, show_progress_bar=False)]
        inputs = (job.tokenizer(text, return_tensors="pt")["input_ids"] for text in texts)
        return [torch.cat([model.base_model(input_ids=ids)[0].mean(1) for ids in inputs])]

    def found(runner: Any) -> list[Tensor]:
        vectors = runner.embed([prompt + text for text in texts])
        return [nn.functional.normalize(vectors) if normalizes(job.packed) else vectors]

    return Comparison(f"vectors of {len(texts)} texts", expected, found)


def _scores_trial(job: ExportJob, file: LlamaCpp) -> Comparison:
    """From the texts on, joined as llama-server joins them."""
    room = max(min(job.interface.task.token_limit, file.tokens) // 2 - 3, 1)
    pairs = list(product([text[:room] for text in TRIAL_TEXTS], repeat=2))

    def expected(model: Any) -> list[Tensor]:
        if is_cross_encoder(model):
            runner = task_of(model).runner()
            return [torch.cat([cast(Any, runner).answer(*pair).scores for pair in pairs])]
        network = outermost_models(model)[0]
        inputs = (job.tokenizer(*pair, return_tensors="pt")["input_ids"] for pair in pairs)
        return [torch.cat([network(input_ids=ids).logits for ids in inputs])]

    def found(runner: Any) -> list[Tensor]:
        return [torch.stack([runner.file.score(*pair) for pair in pairs])]

    return Comparison(f"scores of {len(pairs)} pairs", expected, found)


def _trial(job: ExportJob, file: LlamaCpp) -> Comparison:
    trial = _logits_trial if job.is_causal else _scores_trial if file.ranks else _vectors_trial
    return trial(job, file)


def _other_ids(job: ExportJob, path: Path) -> str:
    """For the file to say of itself. Whatever else is wrong, the check reports."""
    with suppress(MissingExtraError, LlamaCppError), closing(LlamaCpp(path, TRIAL_TOKENS)) as file:
        if (check := token_check(job, file)).status == "passed":
            return check.cause
    return ""


class Gguf(Target):
    formats = FORMATS
    runtime = RUNTIME
    suffix = ".gguf"
    carries = (Generation, Vectors, Scores)
    options = ("into", "all_tensors")
    recorded = False  # the file holds its tokenizer, and says what it computes
    takes_examples = False

    def interface_refusal(self, job: ExportJob) -> str | None:
        return None if answer_ids(job) else job.interface.refusal()  # the file holds its template

    def refusal(self, job: ExportJob) -> str | None:
        try:
            if job.into is None:
                architecture = metadata(job)[0].architecture
                if job.check:
                    require_architecture(architecture)
            elif not packed_tables(job.packed):  # before the fit; after it, `write` tells
                FileMatcher(job.packed, read_file(job.into), job.into).require_same_model()
        except InputError as error:
            return str(error)
        return None

    def overhead(self, job: ExportJob) -> int:
        return header_bytes(job)

    def contents(self, job: ExportJob) -> Contents:
        return contents_of(job)

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        if job.into is None:
            weights = weights_of(job)
            write_whole(job, weights, path)
            if job.check and (other_ids := _other_ids(job, path)):
                write_whole(job, weights, path, description=f"llama.cpp gives {other_ids}.")
        else:
            reader = read_file(job.into)
            matcher = FileMatcher(job.packed, reader, job.into)
            weights = matcher.replacements(all_tensors=job.all_tensors)
            write_copy(reader, weights, path, relabel=job.all_tensors)
        tokens = job.interface.trial_tokens(job.interface.task.token_limit)
        return {"weights": weights, "max_seq_len": max(tokens, _CHECK_CONTEXT)}

    def write_beside(self, job: ExportJob, path: Path) -> list[str]:
        return write_modelfile(job, path)

    def matrices(self, path: Path) -> list[Matrix]:
        return list(stored_matrices(read_file(path)))

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        if ranks(job):
            command = ["llama-server", "-m", str(path), "--reranking"]
        elif isinstance(job.interface, TextEncoding):
            norm = [] if normalizes(job.packed) else ["--embd-normalize", "-1"]
            command = ["llama-embedding", "-m", str(path), *norm, "-p", "A sentence"]
        elif getattr(job.tokenizer, "chat_template", None):
            command = ["llama-cli", "-m", str(path)]
        else:
            command = ["llama-completion", "-m", str(path), "-p", "Once upon a time", "-n", "40"]
        return [shlex.join(command)]

    def open(self, path: Path, record: ExportRecord) -> Any:
        file = LlamaCpp(path, record.details["max_seq_len"])
        if file.ranks:
            return LlamaCppReranker(file)
        return LlamaCppEncoder(file) if file.pools else LlamaCppRunner(file)

    def load(self, path: Path, tokenizer: Any) -> Runnable:
        """Any GGUF file will do. Ours name their source if that is on the hub."""
        record = ExportRecord(target=self.name, details={"max_seq_len": _EVAL_CONTEXT})
        runner = self.open(path, record)
        if (source := runner.file.source) and tokenizer is None:
            tokenizer = open_tokenizer(source)
        if isinstance(runner, LlamaCppEncoder) and tokenizer is not None:
            runner.max_seq_len = min(runner.max_seq_len, tokenizer.model_max_length)
        return Runnable(runner, tokenizer, Origin(source) if source else None)

    def check(self, job: ExportJob, path: Path, record: ExportRecord) -> list[Check]:
        is_encoder = isinstance(job.interface, TextEncoding) and job.tokenizer is not None
        why_not: object = "there is no whole model to compare it with"
        if job.is_causal or is_encoder:
            try:
                return self._run(job, path, record, self._least_db(job, record))
            except MissingExtraError as error:
                why_not = error
            except LlamaCppError as error:
                why_not = f"nor does {job.into}: {error}"
        return [*self.read_back(path, record), not_run(RUNTIME, why_not)]

    def round_like_runtime(self, job: ExportJob, model: nn.Module, record: ExportRecord) -> None:
        """A float matrix may be stored in 16 bits, and then takes its input in as many."""
        block_of: Any = FORMATS.input_block
        for layer in (module for module in model.modules() if module_kind(module) == "linear"):
            if isinstance(layer, QuantizedModule) and FORMATS.takes(fmt := layer.table.format):
                round_input(layer, partial(round_blocks, block=block_of(fmt)))
            else:
                round_input(layer, lambda x: x.bfloat16().float())

    @torch.no_grad()
    def _least_db(self, job: ExportJob, record: ExportRecord) -> float:
        """A copy keeps some of its source's rounding, so it need only be about as near as that."""
        if job.into is None:
            return ROUNDED_DB
        with closing((runner := self.open(job.into, record)).file):
            trial = _trial(job, runner.file)
            db = least_agreement(trial.expected(job.packed), trial.found(runner))
        return min(ROUNDED_DB, db - 6)

    def _run(
        self, job: ExportJob, path: Path, record: ExportRecord, least_db: float
    ) -> list[Check]:
        try:
            with closing((runner := self.open(path, record)).file):
                checks = [] if job.into else [token_check(job, runner.file)]
                trial, reference = _trial(job, runner.file), self.reference(job, record)
                check = judge(job.packed, RUNTIME, trial, runner, least_db, reference=reference)
        except LlamaCppError as error:
            return [Check(RUNTIME, RUNTIME_ERROR, "failed", str(error))]
        return [*checks, check]

    def read_back(self, path: Path, record: ExportRecord) -> list[Check]:
        weights: dict[str, Weight] = record.details["weights"]
        stored = {tensor.name: tensor for tensor in read_file(path).tensors}
        samples = {name: stored_sample(stored[name]) for name in weights}
        expected = [weights[name].values(places) for name, (places, _) in samples.items()]
        found = [values for _, values in samples.values()]
        what = f"rows of {len(weights)} tensors, read back"
        return [compared(what, expected, found, SAME_FUNCTION_DB)]
