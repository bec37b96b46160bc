"""A sentence-transformers model, which has a prompt before its encoder and modules after it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from embpack.integrations.sentence_transformers import (
    is_cross_encoder,
    is_sentence_transformer,
    load_later_modules,
    owners_of_tables,
)
from embpack.integrations.transformers.internals import leave_prompt_out_with
from embpack.nn import QuantizedEmbedding, QuantizedModule, float_matrix
from embpack.quantizers import Statistics
from embpack.quantizers.hessian import blend
from embpack.sources.folders import save_folder
from embpack.tasks.base import UNLIMITED_TOKENS, Sampling, Task, even_sample
from embpack.tasks.calls import Call
from embpack.tasks.encoder import ExportedVectors, TextEncoding, Vectors, tokenized
from embpack.tasks.heads import ClassifierRunner, Scores, classified
from embpack.tasks.interface import (
    TRIAL_TEXTS,
    TRIAL_TOKENS,
    Comparison,
    ExportedGraphs,
    Interface,
    RunGraph,
)
from embpack.tasks.masked import Fills
from embpack.tasks.runners import BATCH, Answer, Runner
from embpack.tasks.running import twin
from embpack.tasks.sampling import OPENERS, token_prior
from embpack.tasks.tracing import BATCH_AXES, TOKEN_AXES, Axes, Named
from embpack.texts import FilePath
from embpack.torch_internals import tree_map_only

_STATIC_PRIOR_SHARE = 0.9  # its few samples reach few of its rows


class Prompt(NamedTuple):
    """What a model puts before the texts of one side of a search."""

    is_query: bool
    text: str
    length: int  # in tokens, if the pooling is to know


class SentenceRunner:
    """A sentence-transformers model, with its own pooling."""

    def __init__(self, model: Any):
        self.model = model

    def embed(self, texts: Sequence[str]) -> Tensor:
        return _encoded(self.model.encode, texts)

    def embed_with(self, prompt: Prompt, texts: Sequence[str]) -> Tensor:
        encode = self.model.encode_query if prompt.is_query else self.model.encode_document
        return _encoded(partial(encode, prompt=prompt.text), texts)


def _encoded(encode: Any, texts: Sequence[str]) -> Tensor:
    vectors = encode(list(texts), batch_size=BATCH, convert_to_tensor=True, show_progress_bar=False)
    return vectors.to_dense().float().cpu()


class TokenVectorsRunner(SentenceRunner):
    """A text's vectors end to end, so that a cosine is the mean of its tokens' cosines."""

    is_by_token = True

    def embed(self, texts: Sequence[str]) -> Tensor:
        each = self.model.encode(list(texts), batch_size=BATCH, show_progress_bar=False)
        flat = [torch.as_tensor(vectors).flatten().float().cpu() for vectors in each]
        return nn.utils.rnn.pad_sequence(flat, batch_first=True)


class CrossEncoderRunner:
    finds = "labels"
    takes_pairs = True

    def __init__(self, model: Any, config: Any) -> None:
        self.model, self._config = model, config

    def answer(self, text: str, second: str | None = None) -> Answer:
        scores = self.model.predict(
            [(text, second or "")],
            activation_fn=nn.Identity(),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return classified(scores.flatten(), self._config)


def default_prompt(model: Any) -> str:
    return model.prompts.get(model.default_prompt_name) or ""


def search_prompts(model: Any) -> tuple[Prompt | None, Prompt | None]:
    """Those of `encode_query` and `encode_document`. Other kinds of model have none."""

    def prompt(*names: str) -> Prompt:
        text = next((model.prompts[n] for n in names if n in model.prompts), default_prompt(model))
        return Prompt("query" in names, text or "", _prompt_length(model, text or ""))

    if not is_sentence_transformer(model):
        return None, None
    return prompt("query"), prompt("document", "passage", "corpus")


def output_limits(model: Any) -> dict[str, int | None]:
    """The keywords of `limited`."""
    return {key: getattr(model, key, None) for key in ("truncate_dim", "max_active_dims")}


def limited(
    vectors: Tensor, *, truncate_dim: int | None = None, max_active_dims: int | None = None
) -> Tensor:
    if max_active_dims:
        kept = vectors.abs().topk(min(max_active_dims, vectors.shape[1])).indices
        return torch.zeros_like(vectors).scatter(1, kept, vectors.gather(1, kept))
    return vectors[:, :truncate_dim] if truncate_dim else vectors


def _prompt_length(model: Any, prompt: str | None = None) -> int:
    """In tokens, if the pooling is to know. By default, of the default prompt."""
    prompt = default_prompt(model) if prompt is None else prompt
    if not prompt or is_cross_encoder(model):
        return 0
    return model.preprocess(["a"], prompt=prompt).get("prompt_length", 0)


def _is(module: nn.Module, name: str) -> bool:
    return any(base.__name__ == name for base in type(module).__mro__)


class _MaskedBag(nn.Module):
    """A static model's mean, over a padded batch."""

    def __init__(self, bag: Any) -> None:
        super().__init__()
        if isinstance(bag, QuantizedModule):
            self.rows: nn.Module = QuantizedEmbedding(bag.table)
        else:
            self.rows = nn.Embedding.from_pretrained(bag.weight)

    def forward(self, features: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        weights = features["attention_mask"][..., None].float()
        # Divided first, so that the sum stays within the table's range, as a fixed grid needs.
        shares = weights / weights.sum(1, keepdim=True).clamp(min=1)
        return features | {"sentence_embedding": (self.rows(features["input_ids"]) * shares).sum(1)}


class _Splade(nn.Module):
    """SPLADE's pooling. The library's own loops over the tokens, which would fix their number."""

    def __init__(self, pooling: Any) -> None:
        super().__init__()
        self.is_max = pooling.pooling_strategy == "max"
        self.twice = pooling.activation_function == "log1p_relu"

    def forward(self, features: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        logits = features["token_embeddings"] * features["attention_mask"][..., None]
        weights = logits.relu().log1p().log1p() if self.twice else logits.relu().log1p()
        return features | {"sentence_embedding": weights.amax(1) if self.is_max else weights.sum(1)}


def _after_prompt(mask: Tensor, length: int) -> Tensor:
    return mask * (mask.cumsum(1) > length)


def _make_pooling_traceable(model: Any) -> None:
    for module in list(model.modules()):
        if _is(module, "Pooling"):
            leave_prompt_out_with(module, _after_prompt)
        elif _is(module, "StaticEmbedding") and not hasattr(module, "masked"):
            module.masked = _MaskedBag(module.embedding)
            module.forward = module.masked.forward
        elif _is(module, "SpladePooling"):
            module.forward = _Splade(module).forward


def _scores(model: Any, **features: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(features)["scores"]
    return logits, model.activation_fn(logits)


class _PromptedVectors(ExportedVectors):
    """With the recorded prompt. A folder's own modules pool the tokens' states."""

    def __init__(self, graphs: ExportedGraphs) -> None:
        super().__init__(graphs)
        self._later, self._length = load_later_modules(graphs.folder), graphs.details["max_seq_len"]

    def embed(self, texts: Sequence[str]) -> Tensor:
        details = self._graphs.details
        return self.embed_with(Prompt(False, details["prompt"], details["prompt_length"]), texts)

    def embed_with(self, prompt: Prompt, texts: Sequence[str]) -> Tensor:
        self._prompt_length = prompt.length
        return super().embed([prompt.text + text for text in texts])

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        if not self._later:
            return super()._pool(states, mask)
        features = {"token_embeddings": states, "attention_mask": mask}
        features = nn.Sequential(*self._later)(features | {"prompt_length": self._prompt_length})
        return limited(features["sentence_embedding"], **self._graphs.details["limits"])


class _PromptedPairs(ClassifierRunner):
    takes_pairs = True
    prompt = ""

    def answer(self, text: str, second: str | None = None) -> Answer:
        return super().answer(self.prompt + text, second or "")


class _Prompted(TextEncoding):
    """The host puts the model's prompt before each text."""

    @classmethod
    def recognizes(cls, details: Mapping[str, Any]) -> bool:
        return "prompt" in details

    def record(self) -> dict[str, Any]:
        model = self.task.model
        return super().record() | {
            "max_seq_len": self.task.token_limit,
            "prompt": default_prompt(model),
            "prompt_length": _prompt_length(model),
            "limits": output_limits(model),
        }

    def refusal(self) -> str | None:
        modalities = (getattr(module, "modality_config", ()) for module in self.model.modules())
        if self.folder or not any("message" in each for each in modalities):
            return None
        return (
            f"this {type(self.model).__name__} puts each text into a chat template, which a single "
            "file does not hold; export it as an ONNX folder"
        )

    def notes(self) -> list[str]:
        prompt = default_prompt(self.task.model)
        note = f"Put the model's prompt {prompt!r} before each text, as its own encode does."
        return [note] if prompt else []

    def trial_on_texts(self, tokens: int, output: str) -> Comparison:
        """For a graph of the whole model: prompts and cutting are part of what it computes."""
        tokenizer, own_limit = self.tokenizer, self.task.token_limit
        is_long = tokens > TRIAL_TOKENS
        drawn = (self.trial_ids((tokens if is_long else tokens // 2) - n, row=n) for n in range(3))
        texts = [*TRIAL_TEXTS, *(tokenizer.decode(ids, skip_special_tokens=True) for ids in drawn)]
        seconds = texts[::-1] if is_cross_encoder(self.model) else None
        limit = min(own_limit, self.max_seq_len or own_limit, tokens if is_long else own_limit)

        def expected(model: Any) -> list[Tensor]:
            options: dict[str, Any] = {"convert_to_tensor": True, "show_progress_bar": False}
            if limit < own_limit and not self.task.parts:  # a static model takes no such option
                model = twin(model)
                model[0].tokenizer = copy.deepcopy(model.tokenizer)
                model.tokenizer.enable_truncation(limit)
            elif limit < own_limit:
                options["processing_kwargs"] = {"text": {"max_length": limit}}
            if seconds is None:
                return [model.encode(texts, **options).to_dense()]
            pairs = list(zip(texts, seconds, strict=True))
            return [model.predict(pairs, **options).view(len(texts), -1)]

        def found(run: RunGraph) -> list[Tensor]:
            prompted = [default_prompt(self.model) + text for text in texts]
            feeds = tokenized(tokenizer, prompted, limit, seconds)
            return [run("model", {"token_type_ids": feeds["input_ids"] * 0} | feeds)[output]]

        what = f"{output} of {len(texts)} {'pairs' if seconds else 'texts'}"
        return Comparison(what, expected, found)


class EncoderVectors(_Prompted, Vectors):
    """Those of the transformer alone, without the modules after it."""

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        return _PromptedVectors(graphs)


class SentenceVectors(EncoderVectors):
    """All of `encode`. A folder gives the tokens' states first, for the loaders that pool."""

    @property
    def is_pooled(self) -> bool:
        return not (self.folder and self.task.parts)  # a static model has no states to pool

    @property
    def _gives_logits(self) -> bool:
        """A sparse model's loader pools the logits of a masked language model."""
        return not self.is_pooled and getattr(self.model[0], "transformer_task", "") == Fills.tag

    @property
    def outputs(self) -> dict[str, Axes]:
        if self._gives_logits:
            return {"logits": TOKEN_AXES}
        return super().outputs | {"sentence_embedding": BATCH_AXES}

    def own_call(self, model: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
        if self._gives_logits:
            return TextEncoding.own_call(self, model, **inputs)
        return self._encode(_prompt_length(model), model, **inputs)

    def _encode(self, prompt_length: int, model: Any, **inputs: Tensor) -> tuple[Tensor, ...]:
        features = model(inputs | ({"prompt_length": prompt_length} if prompt_length else {}))
        vectors = limited(features["sentence_embedding"], **output_limits(model))
        return (vectors,) if self.is_pooled else (features["token_embeddings"], vectors)

    def traced_module(self) -> nn.Module:
        if self._gives_logits:
            return super().traced_module()
        _make_pooling_traceable(self.model)
        encode = partial(self._encode, _prompt_length(self.model))
        return Named(self.model, self.input_names, encode)

    def trials(self, tokens: int) -> list[Comparison]:
        if self.is_pooled:
            return [self.trial_on_texts(tokens, "sentence_embedding")]
        return super().trials(tokens)


class PairScores(_Prompted, Scores):
    """A file also gives the scores after the activation. A folder's loader applies that itself."""

    @property
    def outputs(self) -> dict[str, Axes]:
        return super().outputs if self.folder else {"logits": BATCH_AXES, "scores": BATCH_AXES}

    def traced_module(self) -> nn.Module:
        return Named(self.model, self.input_names, self.own_call if self.folder else _scores)

    def trials(self, tokens: int) -> list[Comparison]:
        return super().trials(tokens) if self.folder else [self.trial_on_texts(tokens, "scores")]

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        runner = _PromptedPairs.over(graphs)
        runner.prompt = graphs.details["prompt"]
        return runner


class SentenceModel(Task):
    name = "sentence"
    cuts_its_inputs = True
    interfaces: ClassVar[tuple[type[Interface], ...]] = (SentenceVectors,)
    library_class: ClassVar[str | None] = None  # None stands for any of them

    @classmethod
    def matches(cls, model: Any) -> bool:
        return is_sentence_transformer(model, cls.library_class)

    def save(self, path: FilePath, tokenizer: Any = None) -> None:
        is_own = tokenizer is getattr(self.model, "tokenizer", None)  # which it saves itself
        save_folder(self.model, path, tokenizer=None if is_own else tokenizer)

    def unsavable(self) -> Collection[nn.Module]:
        inside = {module for owner in owners_of_tables(self.core) for module in owner.modules()}
        return {m for m in self.core.modules() if isinstance(m, nn.Linear)} - inside

    @cached_property
    def tokenizer(self) -> Any:
        """A static model has a bare one of the tokenizers library."""
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        own = super().tokenizer
        return PreTrainedTokenizerFast(tokenizer_object=own) if isinstance(own, Tokenizer) else own

    def call(self, batch: Any) -> Call:
        if self.parts:
            return self._whole(self.parts[0].call(batch))
        return super().call((dict(batch),) if isinstance(batch, Mapping) else batch)

    def sample(self, sampling: Sampling) -> list[Call]:
        if not self.parts:
            return [self._on_texts(OPENERS), *self._on_extreme_rows()]
        return list(map(self._whole, super().sample(sampling)))

    def text_calls(self, windows: list[Tensor], seed: int) -> list[Call]:
        if not self.parts:
            texts = self.tokenizer.batch_decode(even_sample(windows), skip_special_tokens=True)
            return [self._on_texts(texts)]
        return list(map(self._whole, super().text_calls(windows, seed)))

    def _on_extreme_rows(self) -> Iterator[Call]:
        """A one-token text's vector is its row, so these set the range of a recipe's output."""
        if isinstance(bag := getattr(self.model[0], "embedding", None), nn.EmbeddingBag):
            rows = float_matrix(bag)
            ids = torch.stack([rows.amin(1).argmin(), rows.amax(1).argmax()])
            yield self.call({"input_ids": ids, "offsets": torch.arange(2, device=ids.device)})

    def _on_texts(self, texts: Sequence[str]) -> Call:
        features = self.model.preprocess(list(texts))
        return self.call(tree_map_only(Tensor, lambda x: x.to(self.model.device), dict(features)))

    def with_prior(self, table: nn.Module, observed: Statistics) -> Statistics:
        if self.parts:
            return super().with_prior(table, observed)
        prior = token_prior(self.tokenizer, len(float_matrix(table)))
        return blend(observed, Statistics(importance=prior), _STATIC_PRIOR_SHARE)

    def _whole(self, call: Call) -> Call:
        """The encoder's call as one of the whole model, unless a router picks among several."""
        if len(self.parts) != 1 or "input_ids" not in call.kwargs:
            return call
        mask = torch.ones_like(call.kwargs["input_ids"])
        return Call(self.model, ({"attention_mask": mask} | call.kwargs,), {})

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return SentenceRunner(self.model)

    @property
    def export_tokenizer(self) -> Any:
        """A static model reads its own bare tokenizer's ids, without special tokens."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        if not isinstance(own := self.model.tokenizer, tokenizers.Tokenizer):
            return self.tokenizer
        plain = tokenizers.Tokenizer.from_str(own.to_str())
        plain.post_processor = tokenizers.processors.Sequence([])
        # Any special token will do for padding, and a new one would change how text splits.
        special = (token for token in plain.get_added_tokens_decoder().values() if token.special)
        pad = next((token.content for token in special), None)
        return PreTrainedTokenizerFast(tokenizer_object=plain, pad_token=pad)

    @property
    def token_limit(self) -> int:
        cutting = getattr(self.model.tokenizer, "truncation", None)  # a static model's own
        limit = cutting["max_length"] if cutting else self.model.max_seq_length
        return limit if limit and limit < 2**20 else UNLIMITED_TOKENS

    @property
    def vocabulary(self) -> int:
        return self.parts[0].vocabulary if self.parts else self.model.tokenizer.get_vocab_size()


class SparseEncoder(SentenceModel):
    name, library_class = "sparse", "SparseEncoder"
    works_in_place = True


class MultiVectorEncoder(SentenceModel):
    name, library_class = "multi-vector", "MultiVectorEncoder"
    interfaces = ()

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return TokenVectorsRunner(self.model)


class CrossEncoder(SentenceModel):
    name, library_class = "cross-encoder", "CrossEncoder"
    interfaces = (PairScores, EncoderVectors)

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return CrossEncoderRunner(self.model, self.parts[0].core.config)
