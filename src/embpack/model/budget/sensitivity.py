"""One backward pass over the calibration calls, which says what an error in each weight costs."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.nn.functional import pad

from embpack.errors import InputError, option
from embpack.model.budget.probes import probe
from embpack.model.heldout import Holder
from embpack.model.intercept import Call, Forward, Intercept, intercepting
from embpack.model.kind import Kind
from embpack.model.padding import Padding
from embpack.model.weights import WeightFit
from embpack.nn import module_kind

# A whole model's moments would not fit, so of a layer's only blocks along the diagonal are kept.
# The fit makes the whole of each when its turn comes. A table has no turn.
LAYER_BLOCK, TABLE_BLOCK = 128, 4096


class Sensitivity:
    """An error `e` in row `i` costs about `share[i] * e @ moment @ e / 2`, over all the calls.

    Attributes:
        rows: For a weight that multiplies, what each row's share is in proportion to.
        blocks: `[count, size, size]`, the moment's diagonal blocks, padded with zeros.
    """

    def __init__(self, weight: WeightFit) -> None:
        rows, self.width = weight.shape
        is_layer = not (weight.is_table or weight.looked_up)
        count = -(-self.width // (LAYER_BLOCK if is_layer else TABLE_BLOCK))
        size = -(-self.width // count)
        self.rows, self.holder = torch.zeros(rows), Holder()
        self.blocks = torch.zeros(
            count, size, size, dtype=torch.float32 if is_layer else torch.float64
        )

    @property
    def is_known(self) -> bool:
        return bool(self.blocks.any())

    @property
    def moment(self) -> Tensor | None:
        """If it was kept whole."""
        return self.blocks[0] if len(self.blocks) == 1 and self.is_known else None

    @property
    def power(self) -> Tensor:
        """The moment's diagonal."""
        return self.blocks.diagonal(dim1=1, dim2=2).flatten()[: self.width].double()

    def pivots(self) -> Tensor:
        """What each column's squared error costs once error feedback has done what it can."""
        blocks, power = self.blocks.double(), self.blocks.diagonal(dim1=1, dim2=2).double()
        blocks = blocks + (0.01 * power[power > 0].median() + 1e-3 * power).diag_embed()
        order = power.argsort(dim=1, stable=True)  # the costliest column is rounded first
        blocks = blocks.take_along_dim(order[:, None], 2).take_along_dim(order[:, :, None], 1)
        ranked = torch.linalg.cholesky(blocks).diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(ranked).scatter_(1, order, ranked).flatten()[: self.width]

    def add(self, vectors: Tensor) -> None:
        count, size, _ = self.blocks.shape
        vectors = pad(vectors.to(self.blocks.dtype), (0, count * size - self.width))
        pieces = vectors.view(-1, count, size).transpose(0, 1)
        self.blocks += (pieces.mT @ pieces).cpu()


class BackwardPass:
    """Taps each weight's outputs. No parameter's gradient is computed or touched."""

    @torch.inference_mode(False)
    def __init__(self, kind: Kind, weights: Sequence[WeightFit], seed: int) -> None:
        self.found = {weight: Sensitivity(weight) for weight in weights}
        self._kind, self._generator = kind, torch.Generator().manual_seed(seed)
        self._power = {w: _mean_square(w.matrix) for w in weights if w.in_turn}
        self._intercepts = [
            Intercept(module, partial(self._tap, weight))
            for weight in weights
            for module in weight.modules
        ]
        self._anchor = torch.zeros((), requires_grad=True)
        self._padding = Padding()
        self._tokens: dict[WeightFit, Tensor] = {}
        self._by_input: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, call: Call) -> dict[WeightFit, Tensor]:
        """For each Linear that has a turn: how much each input of its first use matters."""
        with allow_mutation_on_saved_tensors() if self._kind.works_in_place else nullcontext():
            return self._run(call)

    def _run(self, call: Call) -> dict[WeightFit, Tensor]:
        self._padding, self._tokens = Padding(call), {}
        try:
            with torch.enable_grad(), intercepting(self._intercepts):
                scalar = probe(self._kind.read(call.run()), self._padding, self._generator)
        finally:
            self._by_input = {}
        try:
            if scalar.requires_grad:
                torch.autograd.grad(scalar, self._anchor, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(f"{_needs_backward()}, and this one failed: {error}") from error
        return self._tokens

    def check(self) -> None:
        if not any(each.is_known for each in self.found.values()):
            raise InputError(
                f"{_needs_backward()}, but no gradient leads from its output to its weights"
            )
        if not all(each.blocks.isfinite().all() for each in self.found.values()):
            raise InputError("the model gave NaN or infinity when it ran backward")

    def _tap(self, weight: WeightFit, call: Call, forward: Forward) -> Any:
        output, x = forward(*call.args, **call.kwargs), call.input
        if not (isinstance(x, Tensor) and isinstance(output, Tensor) and torch.is_grad_enabled()):
            return output
        rows, width = weight.shape
        if not output.numel():
            return output
        if module_kind(call.module) != "linear":
            if output.shape[-1] != width:
                return output
            see = partial(self._see_lookup, weight, _pooling(call.module, x, output))
        elif (x.shape[-1], *output.shape) == (width, *x.shape[:-1], rows):
            see = partial(self._see_product, weight, x.detach(), self._shared_tokens(weight, x))
        else:
            return output
        output = output + self._anchor
        output.register_hook(see)
        return output

    def _shared_tokens(self, weight: WeightFit, x: Tensor) -> Tensor | None:
        """Linears that are given the same tensor share a moment, and so its tokens' weights."""
        if not weight.in_turn or weight in self._tokens:
            return None
        if id(x) not in self._by_input:
            self._by_input[id(x)] = x, torch.zeros(self._padding.drop(x).shape[:-1].numel())
        self._tokens[weight] = self._by_input[id(x)][1]
        return self._tokens[weight]

    def _rows(self, values: Tensor) -> Tensor:
        return self._padding.drop(values).reshape(-1, values.shape[-1])

    def _see_product(
        self, weight: WeightFit, x: Tensor, tokens: Tensor | None, gradient: Tensor
    ) -> None:
        found, squared = self.found[weight], self._rows(gradient).float().square()
        each_token = squared.sum(1)
        found.rows += squared.sum(0).cpu()
        inputs = self._rows(x) * each_token.sqrt()[:, None]
        found.add(inputs if weight.in_turn else found.holder.without_held(inputs))
        if tokens is not None:
            tokens += each_token.cpu() * self._power[weight]

    def _see_lookup(self, weight: WeightFit, factor: float, gradient: Tensor) -> None:
        self.found[weight].add(self._rows(gradient).float() * factor)


def _needs_backward() -> str:
    return f"{option('size')} needs a model that can run backward"


def _mean_square(matrix: Tensor) -> float:
    return float(matrix[:: max(1, len(matrix) // 64)].float().square().mean())


def _pooling(module: nn.Module, ids: Tensor, output: Tensor) -> float:
    """How much a bag magnifies the independent errors of its rows."""
    length = max(ids.numel() / output.shape[:-1].numel(), 1)
    return float(length ** {"sum": 0.5, "mean": -0.5}.get(getattr(module, "mode", ""), 0))
