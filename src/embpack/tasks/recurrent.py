"""The recurrence of Mamba 2 and of the gated delta rule, as one operator on any number of tokens.

For each head and token, with a state `S` of `[key width, value width]`:

    S = exp(decay) * S
    S = S + outer(k, beta * (v - k @ S))     or, with no beta, S + outer(k, v)
    output = q @ S

transformers loops over chunks of tokens, which would fix their number in a traced graph.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from embpack.integrations.transformers.internals import calling_instead, names_called


def _unit_lower_inverse(lower: Tensor, most: int) -> Tensor:
    """`(I + lower)^-1` for strictly lower triangles of at most `most` rows.

    Each step joins pairs of inverted diagonal blocks. A power series would lose all precision.
    """
    index = torch.arange(lower.shape[-1])
    # The step at which two rows first share a block.
    step = ((index[:, None] ^ index) + 0.5).log2().floor()
    inverse = (step == -1).float() - lower * (step == 0)
    for each in range(1, (most - 1).bit_length()):
        inverse = inverse - inverse.bmm(lower * (step == each)).bmm(inverse)
    return inverse


def in_closed_form(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None, most: int
) -> tuple[Tensor, Tensor]:
    """`linear_attention` on at most `most` tokens, as matrix products with no loop over them."""
    heads = state.shape[:2]
    q, k, v, decay = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v, decay[..., None]))
    index, total, state = torch.arange(q.shape[1]), decay.cumsum(1), state.flatten(0, 1)
    # What is left of each token's write by the time of each other token, and of the state.
    left, kept = (total - total.mT).clamp(max=0).exp() * (index[:, None] >= index), total.exp()
    if beta is not None:
        beta = beta.transpose(1, 2).flatten(0, 1)[..., None]
        overlaps = beta * k.bmm(k.mT) * left * (index[:, None] > index)
        v = _unit_lower_inverse(overlaps, most).bmm(beta * (v - kept * k.bmm(state)))
    output = kept * q.bmm(state) + (q.bmm(k.mT) * left).bmm(v)
    last = total[:, -1:]
    state = last.exp() * state + (k * (last - total).exp()).mT.bmm(v)
    return output.unflatten(0, heads).transpose(1, 2).contiguous(), state.unflatten(0, heads)


@torch.library.custom_op("embpack::linear_attention", mutates_args=())
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. All but the state begin with `[batch, tokens, heads]`."""
    return in_closed_form(q, k, v, state, decay, beta, q.shape[1])


@linear_attention.register_fake
def _shapes(q: Tensor, k: Tensor, v: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape)


def replace_linear_attention(module: torch.fx.GraphModule, function: Any) -> None:
    """Put a target's `function` in the operator's place. Capture the module again."""
    operator = torch.ops.embpack.linear_attention.default
    for node in module.graph.find_nodes(op="call_function", target=operator):
        node.target = function
    module.recompile()


def _in_groups(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Several heads of values may share a query and a key. No state means zeros."""
    batch, _, heads, width = v.shape
    if (shared := heads // k.shape[2]) > 1:
        q, k = (x[:, :, :, None].expand(-1, -1, -1, shared, -1).flatten(2, 3) for x in (q, k))
    state = v.new_zeros(batch, heads, k.shape[3], width) if state is None else state
    return linear_attention(q, k, v, state, decay, beta)


def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, initial_state: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return _in_groups(q * q.shape[-1] ** -0.5, k, v, initial_state, g, beta)


def _mamba2_scan(
    layer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **_: Any
) -> Tensor:
    dt = softplus(dt + layer.dt_bias).clamp(*layer.time_step_limit)
    x = x.unflatten(2, (layer.num_heads, layer.head_dim))
    q, k = (each.unflatten(2, (layer.n_groups, layer.ssm_state_size)) for each in (c, b))
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)
    output, state = _in_groups(q, k, x * dt[..., None], state, -layer.A_log.exp() * dt)
    if cache is not None:
        cache.update_recurrent_state(state, layer.layer_idx)
    return (output + layer.D[:, None] * x).flatten(2)


# By the name that transformers.js has for the state: transformers' functions, and ours for each.
_SCANS: dict[str, dict[str, Any]] = {
    "ssm": {"mamba2_scan_forward": _mamba2_scan},
    "recurrent": {
        "torch_chunk_gated_delta_rule": _gated_delta_rule,
        "torch_recurrent_gated_delta_rule": _gated_delta_rule,
    },
}


def recurrence_of(model: nn.Module) -> str | None:
    """The name of the model's recurrent state, if it has one that the operator computes."""
    called = set().union(*map(names_called, {type(module) for module in model.modules()}))
    return next((name for name, scans in _SCANS.items() if scans.keys() <= called), None)


def use_linear_attention(model: nn.Module) -> None:
    """Make the model's recurrent layers call the operator."""
    for scans in _SCANS.values():
        for module in model.modules():
            if scans.keys() <= names_called(type(module)):
                calling_instead(module, scans)
