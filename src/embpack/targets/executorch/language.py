"""A causal language model with the inputs, cache and constants of ExecuTorch's LLM runner."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import pad

from embpack.errors import InputError, option
from embpack.integrations.transformers.internals import attending_with, takes_other_attention
from embpack.tasks.cache import STATE_LAYERS, cache_over, empty_cache, has_state, state_refusal
from embpack.tasks.causal import one_way_refusal
from embpack.tasks.interface import Interface
from embpack.tasks.recurrent import in_closed_form
from embpack.tasks.runners import CachedRunner
from embpack.tasks.tracing import PAST, Graph, make_traceable
from embpack.torch_internals import assume

LEAST_POSITIONS, DEFAULT_POSITIONS = 4, 2048
# Memory is planned for the longest call, logits included, so longer prompts go in pieces.
TOKENS_PER_CALL = 128
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "dummy", *STATE_LAYERS}


class LayerCache(nn.Module):
    """The keys and values of one layer. They start empty, so the file does not store them."""

    keys: Tensor
    values: Tensor

    def __init__(self, positions: int, heads: int, head_width: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, positions, heads, head_width))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, start: int, scale: Any) -> Tensor:
        """The operator takes one width, so narrower values (DeepSeek's) are filled with zeros."""
        width, value_width = self.keys.shape[-1], value.shape[-1]
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key, value = (
            (x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])))
            .transpose(1, 2)
            .contiguous()
            for x in (query, key, value)
        )
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value, self.values, start)
        mixed = torch.ops.llama.custom_sdpa(
            query, self.keys, self.values, start, None, 0.0, True, scale
        )
        return mixed if value_width == width else mixed[..., :value_width]


class LayerState(nn.Module):
    """A state of fixed size. The file does not store it, so position 0 reads zeros instead."""

    def __init__(self, zeros: Tensor) -> None:
        super().__init__()
        self.held = nn.Buffer(zeros)

    def forward(self, input_pos: Tensor) -> Tensor:
        return torch.where(input_pos == 0, 0.0, self.held)


def bounded_linear_attention(*inputs: Any) -> tuple[Tensor, Tensor]:
    return in_closed_form(*inputs, most=TOKENS_PER_CALL)  # type: ignore[misc]


@torch.no_grad()
def _shapes(model: Any) -> list[tuple[int, int]]:
    """The heads and the width of the cache for each use of attention, in turn."""
    shapes = []

    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> Any:
        shapes.append((key.shape[1], max(key.shape[-1], value.shape[-1])))
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1]), None

    with attending_with(model.config.get_text_config(), attend):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)
    return shapes


class CachedLanguageModel(nn.Module):
    """`forward(tokens [1, n], input_pos [1])` gives the logits `[1, n, vocabulary]`."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        make_traceable(model := interface.model)
        self.model, self.positions = model, _positions(interface)
        self.tokens_per_call = min(TOKENS_PER_CALL, self.positions - 1)
        self.caches = nn.ModuleList(LayerCache(self.positions, *shape) for shape in _shapes(model))
        past = empty_cache(model, 1, 0) if has_state(model) else {}
        self.state_names = [name for name in past if not name.startswith(PAST)]
        self.states = nn.ModuleList(LayerState(past[name]) for name in self.state_names)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        start, count = input_pos[0].item(), tokens.shape[1]
        assume(start >= 0)
        assume(start < self.positions)
        assume(start + count <= self.positions)

        caches = iter(self.caches)

        def attend(_: Any, *tensors: Any, scaling: Any = None, **__: Any) -> tuple[Tensor, None]:
            return next(caches)(*tensors[:3], start, scaling), None

        positions = (input_pos + torch.arange(count))[None]
        past = {n: state(input_pos) for n, state in zip(self.state_names, self.states, strict=True)}
        cache = cache_over(past)
        kept = {"cache": cache, "use_cache": True} if past else {"use_cache": False}
        with attending_with(self.model.config.get_text_config(), attend):
            logits = self.model(input_ids=tokens, position_ids=positions, **kept).logits
        for held, new in zip(self.states.buffers(), cache.present(), strict=True):
            held.copy_(new)
        return logits

    def graph(self) -> Graph:
        inputs = torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, dtype=torch.long)
        shapes = {1: Dim.DYNAMIC(max=self.tokens_per_call)}, None
        return Graph(module=self, inputs=inputs, given_shapes=shapes)

    def constants(self) -> dict[str, Any]:
        """The methods from which the runner learns how to call this model."""
        config = self.model.config.get_text_config()
        generation = getattr(self.model, "generation_config", None) or config
        constants = {
            "get_max_context_len": self.positions,
            "get_max_seq_len": self.tokens_per_call,
            "get_vocab_size": config.vocab_size,
            "get_bos_id": generation.bos_token_id,
            "get_eos_ids": generation.eos_token_id,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": True,
            "enable_dynamic_shape": True,
        }
        return {name: value for name, value in constants.items() if value is not None}


class StatefulRunner(CachedRunner):
    """The cache is inside `forward`. Position 0 reads nothing of it, so it is never reset."""

    def __init__(self, forward: Callable[..., Tensor], constant: Callable[[str], Any]) -> None:
        super().__init__(
            max_seq_len=constant("get_max_context_len"),
            vocab_size=constant("get_vocab_size"),
            block=constant("get_max_seq_len"),
        )
        self._forward = forward

    def step(self, ids: Tensor, position: int) -> Tensor:
        return self._forward(ids[None], torch.tensor([position]))[0]


def attention_refusal(model: Any) -> str | None:
    """ExecuTorch's operator replaces the model's attention, so that must be of the plain sort."""
    if refusal := state_refusal(model) or one_way_refusal(model):
        return refusal
    config = model.config.get_text_config()
    unusual = {
        "its own attention code": not takes_other_attention(model),
        "capped attention logits": getattr(config, "attn_logit_softcapping", None),
        "attention sinks": any(name.endswith(".sinks") for name, _ in model.named_parameters()),
        "layers that are not plain attention": (
            set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS
        ),
    }
    for feature, present in unusual.items():
        if present:
            return (
                f"ExecuTorch's attention operator cannot stand in for a {config.model_type} model, "
                f"which has {feature}; use {option('target', 'onnx')}"
            )
    return None


def _positions(interface: Interface) -> int:
    """The cache's length. It stays within a sliding window, where that changes nothing."""
    window = getattr(interface.model.config.get_text_config(), "sliding_window", None) or math.inf
    positions = interface.planned_tokens(int(min(DEFAULT_POSITIONS, window)))
    if positions > window:
        raise InputError(
            f"{option('max_seq_len', positions)} exceeds the model's sliding window of {window}"
        )
    if positions < LEAST_POSITIONS:
        raise InputError(f"max_seq_len must be at least {LEAST_POSITIONS}, got {positions}")
    return positions
