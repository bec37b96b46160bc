"""Shares one budget of bytes among a plan's weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from embpack.errors import InputError, naming, option
from embpack.formats import AnyFormat
from embpack.formats.targets import get_target
from embpack.model.budget import ledger
from embpack.model.budget.choices import AdaptiveChoice, Choice, PackedChoice, Pinned, Stakes
from embpack.model.budget.planning import role_of
from embpack.model.budget.sensitivity import BackwardPass
from embpack.model.budget.size import Size, in_words
from embpack.model.intercept import Call
from embpack.model.kind import Kind
from embpack.model.planning import Plan
from embpack.model.report import SizeEntry
from embpack.model.request import Request
from embpack.model.weights import WeightFit
from embpack.nn import module_kind
from embpack.quantizers.ladders import Ladder, climb

# The samples are few, so each row also gets this share of its matrix's mean.
_LAYER_FLOOR, _TABLE_FLOOR = 0.1, 0.25
# What "auto" gives a table that is only looked up. Most of a large vocabulary is seldom used.
_LOOKUP_BITS, _LARGE_LOOKUP_BITS, _LARGE_ROWS = 4.25, 2.55, 100_000
_USUAL_BITS = 4.5  # and any other matrix, unless the target says


class SizeError(InputError):
    """The model cannot be made as small as was asked."""


class Budget:
    """Refuses a size that is too small at once, and picks the formats once the model has run.

    Attributes:
        limit: The most bytes, of the saved weights or of the target's file.
        least: The smallest limit that works.
    """

    def __init__(self, kind: Kind, request: Request, plan: Plan, overhead: int | None) -> None:
        """`overhead` is an export's bytes that are not weights, or None for our own files."""
        self._kind, self._request, self._size = kind, request, request.size or Size()
        self._target = request.settings.target and get_target(request.settings.target)
        self._folded = {m for fold in kind.structure().folds for m in fold.consumers}
        self._is_encoder = not any(w.is_table and w.multiplied for w in plan.weights)
        self.parameters = sum(parameter.numel() for parameter in kind.model.parameters())
        self._exported = overhead is not None
        self._choices = []
        for weight in plan.weights:
            with naming(weight.name):
                self._choices.append(self._choice(weight, plan))
        floats = ledger.float_tensors(kind.model, plan.weights)
        if self._target and overhead is not None:
            self._rest = overhead + ledger.exported_bytes(floats, self._target)
        else:
            widened = request.in_float32 and request.recipe is not None
            self._rest = plan.other_bytes + sum(
                tensor.numel() * 4 if widened and tensor.is_floating_point() else tensor.nbytes
                for tensor in floats.values()
            )
            most = self._rest + sum(choice.most for choice in self._choices)
            formats = {choice.weight: choice.longest for choice in self._choices}
            self._rest += ledger.header_bytes(floats, formats, most)
        self.least = self._rest + sum(choice.least for choice in self._choices)
        asked = self._size.in_bytes(self.parameters)
        self.limit = self._usual() if asked is None else asked
        self._refuse_too_small()
        self._backward = BackwardPass(kind, plan.weights, request.settings.seed)
        self._ladders: list[Ladder] = []

    def _choice(self, weight: WeightFit, plan: Plan) -> Choice:
        price, offered = partial(self._price, weight), plan.offers.get(weight)
        if offered is None:
            return Pinned(weight, price)
        if offered[0].wants_adaptive:
            return AdaptiveChoice(weight, offered[0], price, fast=self._request.fast)
        pinned = self._target and self._is_encoder and self._target.encoder_rung
        if pinned and self._size.is_auto and not self._size.is_searched and not weight.is_table:
            layout = pinned.bits, pinned.group_size
            offered = [
                each for each in offered if (each.bits, each.group_size) == layout
            ] or offered
        return PackedChoice(weight, offered, price, is_folded=weight.modules[0] in self._folded)

    def _price(self, weight: WeightFit, fmt: AnyFormat, rows: int) -> int:
        if not (self._target and self._exported):
            return fmt.bytes_for(rows)
        # An encoder and a decoder are a graph each, and both hold a table that they share.
        is_shared = sum(module_kind(module) != "linear" for module in weight.modules) > 1
        is_shared |= self._request.portable and role_of(weight) == "tied"
        beside = self._target.table_bytes(fmt, rows, "lookup") if is_shared else 0
        return self._target.table_bytes(fmt, rows, role_of(weight)) + beside

    def _usual(self) -> int:
        total = self._rest
        for choice in self._choices:
            (rows, width), bits = choice.weight.shape, _USUAL_BITS
            if role_of(choice.weight) == "lookup" and self._is_encoder:
                bits = _LARGE_LOOKUP_BITS if rows >= _LARGE_ROWS else _LOOKUP_BITS
            elif self._target:
                bits = self._target.usual_bits
            # A small matrix spends much on its scales, and must still get its codes.
            usual = max(rows * width * bits / 8, choice.bytes_at(math.floor(bits)))
            total += int(min(max(usual, choice.least), choice.most))
        return total

    def _refuse_too_small(self) -> None:
        if self.limit >= self.least:
            return
        bits = math.ceil(800 * self.least / self.parameters) / 100
        where = f" for target {self._target.name}" if self._target else ""
        raise SizeError(
            f"{in_words(self.limit, up=False)} is too small for this model{where}: the least "
            f"that works is {option('size', in_words(self.least, up=True))} ({bits:g}bpw), "
            f"of which {in_words(self._rest, up=True)} is what stays float, and metadata"
        )

    def weigh(self, call: Call, recorded: Callable[[], Call | None]) -> None:
        """Run a calibration call, and backward. `recorded` gives the copy that the fit may run."""
        tokens = self._backward.run(call)
        if (copy := recorded()) is not None:
            for weight, each in tokens.items():
                weight.token_weights[id(copy)] = copy, each

    def allot(self) -> None:
        """Give each weight its format, within the limit."""
        if not self._ladders:
            self._backward.check()
            stakes = self._stakes()
            for choice in self._choices:
                with naming(choice.weight.name):
                    self._ladders.append(choice.ladder(stakes[choice.weight]))
        taken = climb(self._ladders, self.limit - self.least)
        for choice, ladder, steps in zip(self._choices, self._ladders, taken, strict=True):
            choice.take(ladder, steps)
            if self._request.fast and choice.weight.settings.method is None:
                choice.weight.settings = replace(choice.weight.settings, method="search")

    def _stakes(self) -> dict[WeightFit, Stakes]:
        stakes, worths = {}, []
        for weight, found in self._backward.found.items():
            if found.is_known:
                if weight.is_table or weight.looked_up:
                    weight.moment, weight.holder = found.moment, found.holder
                shares, kept = self._shares(weight, found.rows)
                stakes[weight] = Stakes(shares, found.pivots(), found.power, kept)
                worths.append(stakes[weight].pivots.mean() * _mean_square(weight) / len(shares))
        # What calibration never reached, such as a tower for images, is taken to be ordinary.
        usual = torch.stack(worths).median()
        for weight, found in self._backward.found.items():
            if not found.is_known:
                shares, kept = self._shares(weight, found.rows)
                costs = (usual * len(shares) / _mean_square(weight)).expand(found.width)
                stakes[weight] = Stakes(shares, costs, costs, kept)
        self._backward.found.clear()
        return stakes

    def _shares(self, weight: WeightFit, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        kept, floor = None, _LAYER_FLOOR
        if weight.is_table or weight.looked_up:
            seen = weight.statistics(self._kind.with_prior)
            kept, floor = seen.kept, _TABLE_FLOOR
            rows = rows if seen.importance is None else seen.importance
        shares = rows.double() / rows.sum() if rows.any() else rows.double()
        shares = shares + floor / len(shares)
        if weight.settings.prune and weight.importance is not None:
            shares *= weight.importance > 0
        return shares / shares.sum(), kept

    def entry(self) -> SizeEntry:
        tables = {choice.weight: choice.weight.current_table() for choice in self._choices}
        used = self._rest + sum(self._price(w, t.format, t.rows) for w, t in tables.items())
        if used > self.limit:  # the fit found rows that need a wider scale type
            raise SizeError(
                f"the fitted model needs {option('size', in_words(used, up=True))}, "
                f"more than {in_words(self.limit, up=False)}"
            )
        return SizeEntry(
            limit=self.limit,
            used=used,
            bits_per_weight=8 * used / self.parameters,
            auto=self._size.is_auto,
            target=self._target.name if self._target and self._exported else None,
        )


def _mean_square(weight: WeightFit) -> float:
    matrix = weight.matrix
    return max(float(matrix[:: max(1, len(matrix) // 256)].float().square().mean()), 1e-30)
