"""The Fisher information, from one backward pass: what an error in each weight costs the model.

With `g` the gradient at a Linear's output and `x` its input, an error `e` in row `i` costs about

    F[i] / sum(F) * e @ H @ e / 2,  with  F[i] = sum(g[i]²)  and  H = sum(|g|² x xᵀ)

over all tokens. This is the Kronecker factoring of K-FAC (Martens and Grosse, 2015), with a
diagonal output side. The fit also uses that side's diagonal blocks, `G = sum(g gᵀ)`.
For a table that is looked up, `H` is `sum(g gᵀ)` over its rows' gradients.

Runtimes round a Linear's input to 8 bits, in blocks with a `step` each. With `d` the gradient at
that input, this costs `sum(min(step² / 12, x²) d²) / 2`. One huge channel makes its block coarse.
"""

import operator
import weakref
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.nn.functional import pad

from embpack.errors import InputError, option
from embpack.nn import module_kind
from embpack.nn.activations import map_input
from embpack.pipeline.awq import balancing_scales
from embpack.pipeline.heldout import Holder
from embpack.pipeline.plan import Plan
from embpack.pipeline.weights import PlannedWeight
from embpack.quantizers.hessian import Hessian, shrinkage_for
from embpack.quantizers.survey import CHUNK_VALUES
from embpack.quantizers.yaqa import trusted
from embpack.storage.work import MappedZeros, Spill
from embpack.tasks.base import Reading, Task
from embpack.tasks.calls import Call, Forward, Intercept, Padding, intercepting

# All layers' Hessians would not fit in memory, so only diagonal blocks are kept, and the fit makes
# each whole one when it gets there. Tables are fitted before the layers, so they keep theirs whole.
_LAYER_BLOCK, _TABLE_BLOCK = 128, 4096
_GRAM_BLOCK = 576  # rows; the measurement grows with it
SPILLED_WEIGHTS = 1 << 26  # from so many, the activations and the layers' sums lie on disk
INPUT_BLOCKS = (32, 64, 128, 256)  # each is twice the last
TEMPERING = 0.75  # the tokens' weights are noisy, and a few have nearly all, so they get this power

Kept = Callable[[], Tensor]  # gives an activation back


@dataclass(frozen=True, kw_only=True)
class Fisher:
    """Of one weight that the gradient reached."""

    tokens: int  # that it multiplied
    rows: Tensor  # `F`; zeros for a table that is only looked up
    diagonal: Tensor  # of `H`: each column's cost under round to nearest
    pivots: Tensor  # of its LDL factor: each column's cost under GPTQ
    hessian: Tensor | None  # a table's `H`, if it was kept whole
    held_out: Tensor | None  # weighted inputs that are not in that `H`
    gram: Tensor | None  # a layer's `G`, in any unit, as far as it can be trusted
    rounding: Tensor  # twice the cost of 8-bit inputs: in each of INPUT_BLOCKS, then by token

    def rounding_cost(self, block: int) -> float:
        """In the units of `e @ H @ e`, where so many columns share a scale."""
        return float(self.rounding[bisect_left(INPUT_BLOCKS, block)])


class _Sums:
    def __init__(self, weight: PlannedWeight, with_gram: bool, zeros: MappedZeros | None) -> None:
        (rows, width), self._is_layer = weight.shape, weight.role == "layer"
        self.rows, self.holder, self.tokens = torch.zeros(rows), Holder(), 0
        self.rounding = torch.zeros(len(INPUT_BLOCKS) + 1, dtype=torch.float64)
        self.gram = Hessian(rows, block=_GRAM_BLOCK, zeros=zeros) if with_gram else None
        self.half_gram = self.gram and Hessian(self.gram.size, zeros=zeros)
        self.hessian = (
            Hessian(width, block=_LAYER_BLOCK, zeros=zeros)
            if self._is_layer
            else Hessian(width, block=_TABLE_BLOCK, dtype=torch.float64)
        )

    def result(self) -> Fisher | None:
        blocks = self.hessian.blocks().to(torch.float64, copy=True)
        if not blocks.isfinite().all():
            raise InputError("the model gave NaN or infinity when it ran backward")
        if not blocks.any():
            return None
        is_kept = self.hessian.is_whole and not self._is_layer
        shrinkage = shrinkage_for(self.hessian.width, self.hessian.count)
        diagonal = blocks.diagonal(dim1=1, dim2=2)
        if self._is_layer:
            blocks.lerp_(diagonal.diag_embed(), shrinkage)
        else:  # a head's few huge channels are no noise, and would swamp a diagonal prior
            diagonal += shrinkage * diagonal[diagonal > 0].median()
        gram = None
        if self.gram and self.half_gram:
            gram = trusted(self.gram.blocks(), self.half_gram.blocks()[0])
        return Fisher(
            tokens=self.tokens,
            rows=self.rows.clone(),
            diagonal=self.hessian.diagonal().double(),
            pivots=_pivots(blocks)[: self.hessian.width],
            hessian=blocks[0] if is_kept else None,
            held_out=self.holder.held_out(),
            gram=None if gram is None else (gram / gram.max().clamp(min=1e-37)).bfloat16(),
            rounding=self.rounding.clone(),
        )


def _has_gram(weight: PlannedWeight) -> bool:
    """A gate makes the gradients of a wide layer's rows unrelated, and an expert sees too few."""
    rows, width = weight.shape
    is_layer = weight.is_sequential and weight.role == "layer" and ".experts." not in weight.name
    return is_layer and (rows <= 2 * width or rows == 3 * width)  # q, k and v may be one matrix


def _pivots(blocks: Tensor) -> Tensor:
    diagonal = blocks.diagonal(dim1=1, dim2=2)
    blocks = blocks + (0.01 * diagonal[diagonal > 0].median() + 1e-3 * diagonal).diag_embed()
    order = diagonal.argsort(dim=1, stable=True)  # the reverse of the order of rounding
    blocks = blocks.take_along_dim(order[:, None], 2).take_along_dim(order[:, :, None], 1)
    ranked = torch.linalg.cholesky(blocks).diagonal(dim1=1, dim2=2).square()
    return torch.empty_like(ranked).scatter_(1, order, ranked).flatten()


class BackwardPass:
    """Hooks the gradient at each weight's outputs. No parameter's own gradient is touched."""

    @torch.inference_mode(False)
    def __init__(self, task: Task, plan: Plan, scratch: Path | None) -> None:
        weights, seed, self._scratch = plan.weights, plan.request.settings.seed, scratch
        self._spills = sum(w.shape.numel() for w in weights if w.is_multiplied) >= SPILLED_WEIGHTS
        zeros = MappedZeros(scratch) if self._spills else None
        self._sums = {w: _Sums(w, _has_gram(w) and not plan.request.fast, zeros) for w in weights}
        self._scaled = plan.scaled
        self._keep: Callable[[Tensor], Kept] = _in_memory
        self._latest: tuple[Tensor, Kept] | None = None
        self._task, self._generator = task, torch.Generator().manual_seed(seed)
        self._intercepts = [
            Intercept(module, partial(self._tap, weight))
            for weight in weights
            for module in weight.modules
        ]
        self._mean_squares = {w: mean_square(w.matrix, 64) for w in weights if w.is_sequential}
        self._anchor = torch.zeros((), requires_grad=True)  # what the backward pass is asked for
        self._padding = Padding()
        self._tokens: dict[str, Tensor] = {}
        self._by_input: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def run(self, call: Call) -> dict[str, Tensor]:
        """By the name of each sequential weight: how much each token of its first use matters."""
        with ExitStack() as stack:
            if self._task.works_in_place:
                stack.enter_context(allow_mutation_on_saved_tensors())
            elif self._spills:
                spill = stack.enter_context(closing(Spill(self._scratch)))
                stored = {x.untyped_storage().data_ptr() for x in self._task.model.parameters()}
                self._keep = partial(_spilled, spill, stored)
                stack.enter_context(saved_tensors_hooks(self._keep, operator.call))
            return self._run(call)

    def results(self) -> dict[str, Fisher | None]:
        found = {weight.name: sums.result() for weight, sums in self._sums.items()}
        if not any(found.values()):
            raise InputError(
                f"{_needs_backward()}, but no gradient leads from its output to its weights"
            )
        return found

    def _run(self, call: Call) -> dict[str, Tensor]:
        self._padding, self._tokens = Padding(call), {}
        try:
            with torch.enable_grad(), intercepting(self._intercepts):
                scalar = _probe(self._task.read(call.run()), self._padding, self._generator)
        finally:
            self._by_input, self._latest = {}, None
        try:
            if scalar.requires_grad:
                torch.autograd.grad(scalar, self._anchor, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(f"{_needs_backward()}, and this one failed: {error}") from error
        return self._tokens

    def _tap(self, weight: PlannedWeight, call: Call, forward: Forward) -> Any:
        (_, args, kwargs), x = call, call.input
        if isinstance(x, Tensor) and x.requires_grad and x.numel() and weight.is_multiplied:
            own = x.view_as(x)  # whose gradient comes from this Linear alone
            own.register_hook(partial(self._see_input, weight, self._kept(x)))
            args, kwargs = map_input(lambda _: own, args, kwargs)
        output = forward(*args, **kwargs)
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
            see = partial(self._see_product, weight, self._kept(x), self._shared_tokens(weight, x))
        else:
            return output
        output = output + self._anchor
        output.register_hook(see)
        return output

    def _kept(self, x: Tensor) -> Kept:
        """Once for all the Linears that share it."""
        if self._latest is None or self._latest[0] is not x:
            self._latest = x, self._keep(x)
        return self._latest[1]

    def _shared_tokens(self, weight: PlannedWeight, x: Tensor) -> Tensor | None:
        """Linears with the same input share one Hessian, and so one weight for each token."""
        if not weight.is_sequential or weight.name in self._tokens:
            return None
        if id(x) not in self._by_input or self._by_input[id(x)][0]() is not x:
            count = self._padding.drop(x).shape[:-1].numel()
            self._by_input[id(x)] = weakref.ref(x), torch.zeros(count)
        self._tokens[weight.name] = self._by_input[id(x)][1]
        return self._tokens[weight.name]

    def _rows(self, values: Tensor) -> Tensor:
        return self._padding.drop(values).reshape(-1, values.shape[-1])

    def _see_product(
        self, weight: PlannedWeight, x: Kept, tokens: Tensor | None, gradient: Tensor
    ) -> None:
        sums, rows, energies = self._sums[weight], self._rows(gradient), []
        step = max(1, CHUNK_VALUES // rows.shape[1])
        for start in range(0, len(rows), step):
            squared = (chunk := rows[start : start + step].float()).square()
            energies.append(squared.sum(1))
            sums.rows += squared.sum(0).cpu()
            if sums.gram and sums.half_gram:
                chunk = chunk * energies[-1][:, None].clamp(min=1e-30) ** ((TEMPERING - 1) / 2)
                sums.gram.add(chunk)
                sums.half_gram.add(chunk[: max(0, len(rows) // 2 - start), : sums.gram.size])
        sums.tokens += len(each_token := torch.cat(energies))
        inputs = self._rows(x()) * each_token.sqrt()[:, None]
        sums.hessian.add(inputs if weight.is_sequential else sums.holder.without_held(inputs))
        if tokens is not None:
            tokens += each_token.cpu() * self._mean_squares[weight]

    def _see_input(self, weight: PlannedWeight, x: Kept, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        energies, slopes = (self._rows(each).float().square() for each in (x(), gradient))
        if weight.name in self._scaled:  # about as the activation-aware scales will leave them
            costs = slopes.sum(1) @ energies
            squared = balancing_scales(costs, torch.ones_like(costs)).square()
            energies, slopes = energies.div_(squared), slopes.mul_(squared)
        self._sums[weight].rounding += _rounding_costs(energies, slopes)

    def _see_lookup(self, weight: PlannedWeight, factor: float, gradient: Tensor) -> None:
        self._sums[weight].hessian.add(self._rows(gradient).float() * factor)


def _in_memory(tensor: Tensor) -> Kept:
    return tensor.detach().detach


def _spilled(spill: Spill, weights: Container[int], tensor: Tensor) -> Kept:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_activation = is_plain and tensor.untyped_storage().data_ptr() not in weights
    return spill.put(tensor) if is_activation else _in_memory(tensor)


def _rounding_costs(energies: Tensor, slopes: Tensor) -> Tensor:
    """From the squares of the inputs, and of their gradients."""
    spare, costs = (0, -energies.shape[1] % INPUT_BLOCKS[-1]), []
    energies, slopes = pad(energies, spare), pad(slopes, spare)
    noise = energies / (127**2 * 12)
    for joined in (INPUT_BLOCKS[0], 2, 2, 2, noise.shape[1] // INPUT_BLOCKS[-1]):
        noise = noise.unflatten(1, (-1, joined)).amax(2)
        errors = energies.unflatten(1, (noise.shape[1], -1)).minimum(noise[..., None])
        costs.append(errors.flatten() @ slopes.flatten())
    return torch.stack(costs).cpu()


def _needs_backward() -> str:
    return f"{option('size')} needs a model that can run backward"


def mean_square(matrix: Tensor, rows: int) -> float:
    """Of about so many rows, evenly spread."""
    return float(matrix[:: max(1, len(matrix) // rows)].float().square().mean())


def _pooling(module: nn.Module, ids: Tensor, output: Tensor) -> float:
    """How much a bag magnifies the independent errors of its rows."""
    length = max(ids.numel() / output.shape[:-1].numel(), 1)
    return float(length ** {"sum": 0.5, "mean": -0.5}.get(getattr(module, "mode", ""), 0))


def _probe(readings: Sequence[Reading], padding: Padding, generator: torch.Generator) -> Tensor:
    """A random scalar of the output. Its mean squared change under an error is twice the loss."""
    total = torch.zeros(())
    for values, are_logits in readings:
        rows = padding.drop(values).reshape(-1, values.shape[-1] if values.dim() > 1 else 1)
        if rows.numel():
            of_rows = _of_logits if are_logits and rows.shape[1] > 1 else _of_vectors
            total = total + of_rows(rows, generator).cpu()
    return total


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random signs, as windows of one draw: a draw for each logit takes as long as the model."""
    rows, width = like.shape
    drawn = torch.randint(2, (2 * width,), generator=generator).mul_(2).sub_(1).to(like)
    starts = torch.randint(width, (rows,), generator=generator)
    return drawn.unfold(0, width, 1)[starts.to(like.device)]


def _of_logits(rows: Tensor, generator: torch.Generator) -> Tensor:
    """For KL, summed over the positions.

    Its gradient has the covariance of cross-entropy's on labels that the model draws itself,
    `diag(p) - p p^T`, with far less noise: every class takes part at every position.
    """
    direction = torch.empty_like(rows)
    step = max(1, CHUNK_VALUES // 16 // rows.shape[1])
    for chunk, out in zip(rows.detach().split(step), direction.split(step), strict=True):
        shares = chunk.softmax(1, dtype=torch.float32)
        noise = shares.sqrt().mul_(_signs(shares, generator))
        out.copy_(noise.addcmul_(shares, noise.sum(1, keepdim=True), value=-1))
    return (rows.flatten() @ direction.flatten()).float()


def _of_vectors(rows: Tensor, generator: torch.Generator) -> Tensor:
    """For half the squared error of each vector, as a share of the mean squared length."""
    rows = rows.float()
    length = rows.detach().square().sum(1).mean().sqrt().clamp(min=1e-20)
    signs = torch.randint(2, rows.shape, generator=generator).mul_(2).sub_(1)
    return (rows * signs.to(rows)).sum() / length
