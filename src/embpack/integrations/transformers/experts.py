"""Mixtures of experts keep each projection as one 3-D Parameter. Split, it is a list of Linears,
which are planned, fitted, saved and exported as any other."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from embpack.integrations.transformers import internals
from embpack.nn import QuantizedModule
from embpack.nn.modules import are_routable, routed

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class _Split(nn.Module):
    """Goes before a class of experts, whose `forward` would read the fused Parameters."""

    fused_class: type[nn.Module]
    stored_version = 2  # an older reader would leave the experts random

    def project(self: Any, name: str, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """All experts take one projection before any takes the next: the fit goes in that order."""
        linears, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
        outputs = {expert: linears[expert](x) for expert, x in inputs.items()}
        return outputs if bias is None else {e: y + bias[e] for e, y in outputs.items()}

    def __reduce_ex__(self, protocol: object) -> Any:
        return _blank, (self.fused_class,), self.__getstate__()  # this class has no importable name


class _Routed(_Split):
    """For the classes under transformers' `use_experts_implementation`."""

    def is_routable(self) -> bool:
        return all(map(are_routable, _projections(self).values()))

    def project_rows(self: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
        """With no branch on the choice, which would break a compiled graph."""
        y, bias = routed(getattr(self, name), x, chosen), getattr(self, f"{name}_bias", None)
        return y if bias is None else y + bias[chosen]

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        rows: dict[int, Any]
        first = "gate_up_proj" if self.has_gate else "up_proj"
        if is_graph := torch.compiler.is_exporting():  # it cannot choose, so every expert runs
            rows = dict.fromkeys(range(len(self.down_proj)), slice(None))
        elif torch.compiler.is_compiling() and not torch.is_grad_enabled() and self.is_routable():
            chosen = top_k_index.flatten()
            x = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0)
            x = internals.expert_activation(self, self.project_rows(first, x, chosen))
            y = internals.expert_output(self, self.project_rows("down_proj", x, chosen), chosen)
            y = (y.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).float()
            return y.sum(1).to(hidden_states.dtype)
        else:
            used = (e for e in top_k_index.unique().tolist() if e < len(self.down_proj))
            rows = {e: (top_k_index == e).any(1).nonzero()[:, 0] for e in used}
        inner = self.project(first, {e: hidden_states[at] for e, at in rows.items()})
        inner = {e: internals.expert_activation(self, x) for e, x in inner.items()}
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, y in self.project("down_proj", inner).items():
            shares = (top_k_weights * (top_k_index == expert)).sum(1, keepdim=True)
            y = (internals.expert_output(self, y, expert) * shares[rows[expert]]).float()
            total = total + y if is_graph else total.index_add_(0, rows[expert], y)
        return total.to(hidden_states.dtype)


class _Llama4(_Split):
    """Each expert is handed every token, as zeros unless it was chosen."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        inputs = dict(enumerate(hidden_states.chunk(len(self.down_proj))))
        if not (is_graph := torch.compiler.is_exporting()):
            chosen = hidden_states.view(len(inputs), -1, self.hidden_size).any(2)
            inputs = {e: x[chosen[e]] for e, x in inputs.items() if chosen[e].any()}
        halves = {e: x.chunk(2, -1) for e, x in self.project("gate_up_proj", inputs).items()}
        inner = {e: self.act_fn(gate) * up for e, (gate, up) in halves.items()}
        outputs = torch.cat([*self.project("down_proj", inner).values(), hidden_states[:0]])
        if is_graph:
            return outputs
        return outputs.new_zeros(hidden_states.shape).index_put_((chosen.flatten(),), outputs)


@cache
def _split_class(fused: type[nn.Module]) -> type[_Split]:
    forward = _Llama4 if fused.__name__ == "Llama4TextExperts" else _Routed
    return type(f"Split{fused.__name__}", (forward, fused), {"fused_class": fused})


def _blank(fused: type) -> nn.Module:
    return object.__new__(_split_class(fused))


def _projections(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name) for name in _PROJECTIONS if hasattr(module, name)}


def _can_split(module: nn.Module) -> bool:
    is_known = hasattr(module, "is_concatenated") or type(module).__name__ == "Llama4TextExperts"
    weights = _projections(module).values() if is_known else ()
    is_plain = all(type(w) is nn.Parameter and w.is_floating_point() for w in weights)
    return len(weights) == 2 and is_plain and "forward" not in vars(module)  # accelerate's hook


def _as_stored(module: nn.Module, weights: Tensor) -> Tensor:
    """Between `[experts, outputs, inputs]` and the module's own order, either way."""
    return weights.mT if getattr(module, "is_transposed", True) else weights


def _linear(weight: Tensor, requires_grad: bool) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad)
    return linear


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def has_fused_experts(model: nn.Module) -> bool:
    return any(map(_can_split, model.modules()))


def split_experts(
    model: nn.Module,
    *,
    keys: Collection[str] | None = None,
    rename: Callable[[str], str | None] = str,
) -> None:
    """Make Linears over the same memory: everywhere, or where a file of these `keys` has them.

    `rename` gives this model's name for a stored Parameter.
    """
    firsts = (key for key in keys or () if key.endswith("down_proj.0.weight"))
    stored = {rename(key.removesuffix(".0.weight")) for key in firsts}
    for path, module in list(model.named_modules()):
        if _can_split(module) and (keys is None or f"{path}.down_proj".lstrip(".") in stored):
            for name, fused in _projections(module).items():
                weights = _as_stored(module, fused.detach())
                linears = nn.ModuleList(_linear(each, fused.requires_grad) for each in weights)
                delattr(module, name)
                setattr(module, name, linears.train(module.training))
            fused_class: type = type(module)
            module.__class__ = _split_class(fused_class)
            internals.mark_initialized(module)


def _stacked(weights: list[Tensor]) -> Tensor:
    """With no copy, if they still lie in the Parameter that they came from."""
    first, storage = weights[0], weights[0].untyped_storage()
    if all(
        weight.untyped_storage() is storage and weight.storage_offset() == at * first.numel()
        for at, weight in enumerate(weights)
    ):
        return first.as_strided((len(weights), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(weights)


def join_experts(model: nn.Module) -> None:
    """Fuse again the experts in which nothing is quantized."""
    for module in [module for module in model.modules() if isinstance(module, _Split)]:
        lists = _projections(module)
        linears = [linear for each in lists.values() for linear in each]
        floats = [linear for linear in linears if not isinstance(linear, QuantizedModule)]
        rounds = any([*linear.children()] or "forward" in vars(linear) for linear in floats)
        if len(floats) < len(linears) or rounds:  # its activations, or will once it is converted
            for linear in floats:  # a view would keep all the experts' float weights in memory
                linear.weight.data = linear.weight.data.clone(memory_format=torch.contiguous_format)
            continue
        for name, each in lists.items():
            fused = _as_stored(module, _stacked([linear.weight.detach() for linear in each]))
            delattr(module, name)
            setattr(module, name, nn.Parameter(fused.contiguous(), each[0].weight.requires_grad))
        module.__class__ = module.fused_class  # type: ignore[assignment]


@contextmanager
def splitting_experts(model: nn.Module, *, keys: Collection[str] | None = None) -> Iterator[None]:
    """`split_experts`, undone if the block fails."""
    split_experts(model, keys=keys)
    try:
        yield
    except BaseException:
        join_experts(model)
        raise
