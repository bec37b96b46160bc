"""The quantized counterparts of `nn.Embedding`, `nn.EmbeddingBag` and `nn.Linear`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from embpack import kernels
from embpack.errors import InputError
from embpack.kernels.arguments import MODES
from embpack.kernels.calls import routed_linear
from embpack.nn.activations import ActivationQuantizer
from embpack.nn.base import BUFFER, QuantizedModule
from embpack.tables import Table
from embpack.tables.base import checked_padding
from embpack.torch_internals import has_forward_hooks, own_parameters


def _start_lookup(module: QuantizedModule, table: Table, padding_idx: int | None) -> None:
    """The float modules' own constructors would allocate a float table."""
    nn.Module.__init__(module)
    module._hold(table)
    vars(module).update(
        num_embeddings=table.rows,
        embedding_dim=table.width,
        padding_idx=checked_padding(padding_idx, table.rows),
        max_norm=None,
        norm_type=2.0,
        scale_grad_by_freq=False,
        sparse=False,
    )


class QuantizedEmbedding(QuantizedModule, nn.Embedding):
    """`nn.Embedding` on a table."""

    def __init__(self, table: Table, *, padding_idx: int | None = None) -> None:
        _start_lookup(self, table, padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        # A one-id lookup is all overhead, so this does not go through `self.table`.
        layout = self._layout
        return kernels.lookup(self._buffers[BUFFER], layout.spec, input, None, layout.dtype)


class QuantizedEmbeddingBag(QuantizedModule, nn.EmbeddingBag):
    """`nn.EmbeddingBag` on a table, with the same defaults."""

    def __init__(
        self,
        table: Table,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        if mode not in MODES:
            raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
        _start_lookup(self, table, padding_idx)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self.table.bag(
            input,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


class QuantizedLinear(QuantizedModule, nn.Linear):
    """`nn.Linear` on a table. With the table of a `QuantizedEmbedding`, it is a tied head."""

    _role = ""  # in a language model; see `set_roles`

    def __init__(self, table: Table, *, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self._hold(table)
        self.out_features, self.in_features = table.shape
        if bias is not None and bias.shape != (table.rows,):
            raise InputError(f"bias must have shape [{table.rows}], got {list(bias.shape)}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        own = own_parameters(self)  # `self.bias` would take nn.Module's slow `__getattr__`
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        return kernels.linear(self._buffers[BUFFER], self._layout.spec, input, bias, self._role)


def are_routable(linears: Sequence[nn.Module]) -> bool:
    """Whether `routed` does all that calling each would."""
    plain = (type(m) is QuantizedLinear and m.bias is None for m in linears)
    return all(plain) and not any(map(has_forward_hooks, linears))


def routed(linears: Sequence[Any], x: Tensor, chosen: Tensor) -> Tensor:
    """Row `i` of `x` through Linear `chosen[i]`, as one operator that a compiler can keep."""
    datas, specs = [m._buffers[BUFFER] for m in linears], [m._layout.spec for m in linears]
    return routed_linear(datas, " ".join(specs), x, chosen, linears[0]._role)


def set_roles(decoder: nn.Module, head: nn.Module | None) -> None:
    """Mark a language model's layers and head, whose kernels may use 8-bit activations.

    A recipe that quantizes activations has chosen their precision, and keeps it.
    """
    layers = {*decoder.modules(), *(() if head is None else head.modules())}
    chosen = any(isinstance(layer, ActivationQuantizer) for layer in layers)
    for layer in layers:
        if isinstance(layer, QuantizedLinear):
            layer._role = "" if chosen else "head" if layer is head else "layer"
