"""The bytes of the file that a size bounds: what each format takes there, and what is left."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor, nn

from embpack.errors import InputError, naming, option
from embpack.formats import TIER_BITS, AnyFormat, Transform
from embpack.formats.targets import TargetFormats
from embpack.nn import module_kind
from embpack.pipeline.recipes import Spec
from embpack.pipeline.report import SizeEntry, model_bytes
from embpack.pipeline.request import Request
from embpack.pipeline.weights import PlannedWeight, float_parameter
from embpack.quantizers import Settings
from embpack.quantizers.adaptive import transform_for
from embpack.quantizers.allocation import with_tier_rows
from embpack.quantizers.survey import row_chunks, survey
from embpack.quantizers.trellis import adaptive_format
from embpack.sizes import Size, in_words
from embpack.storage.manifest import Manifest, TableRecord
from embpack.storage.work import release_freed_memory
from embpack.tables import Table
from embpack.tasks.base import Task
from embpack.torch_internals import own_parameters

# What "auto" gives a table that is only looked up. Most of a large vocabulary is seldom used.
_LOOKUP_BITS, _LARGE_LOOKUP_BITS, _LARGE_ROWS = 4.25, 2.55, 100_000
_USUAL_BITS = 4.5  # and any other matrix, unless the target says
_FILE_BYTES = 192  # a header's length, its padding, and the keys that transformers adds
_ENTRY = '"":{"data_offsets":[,],"dtype":"BF16","shape":},'
_RECIPE_BYTES, _RANGE_BYTES, _CHANNEL_RANGE_BYTES = 96, 136, 30  # as JSON, in that header


class SizeError(InputError):
    """The model cannot be made as small as was asked."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What one weight may become: a packed format, or with `transform` a tier for each row."""

    settings: tuple[Settings, ...]  # one for each packed format, or the adaptive table's
    bits: tuple[int, ...]  # of each format or tier
    sizes: tuple[int, ...]  # the weight's bytes, with all its rows in that format or tier
    longest: AnyFormat  # its description is as long as that of any that the weight may take
    transform: Transform | None = None


@dataclass(frozen=True, kw_only=True)
class Budget:
    limit: int  # the most bytes, of the saved weights or of the target's file
    rest: int  # the bytes of what stays float, and of metadata
    choices: Mapping[str, Choices]
    parameters: int
    request: Request

    @property
    def least(self) -> int:
        """The smallest limit that works."""
        return self.rest + sum(min(each.sizes) for each in self.choices.values())

    def entry(self, weights: Iterable[PlannedWeight], tables: Mapping[str, Table]) -> SizeEntry:
        """What the fitted tables came to."""
        sizes = (_file_bytes(w, tables[w.name].format, self.request) for w in weights)
        if (used := self.rest + sum(sizes)) > self.limit:  # some rows needed a wider scale type
            raise SizeError(
                f"the fitted model needs {option('size', in_words(used, up=True))}, "
                f"more than {in_words(self.limit, up=False)}"
            )
        target = _exported_to(self.request)
        return SizeEntry(
            limit=self.limit,
            used=used,
            bits_per_weight=8 * used / self.parameters,
            auto=(self.request.size or Size()).is_auto,
            target=target.name if target else None,
        )


def make_budget(
    task: Task,
    request: Request,
    weights: Sequence[PlannedWeight],
    activations: Mapping[str, Mapping[str, Spec]],
) -> Budget:
    """Raises SizeError for a size that is too small."""
    is_encoder, choices = not any(w.is_table and w.is_multiplied for w in weights), {}
    for weight in weights:
        with naming(weight.name):
            choices[weight.name] = _choices(weight, request, is_encoder=is_encoder)
    floats = _float_tensors(task.model, weights)
    if contents := request.contents:
        packed = {module for weight in weights for module in weight.modules}
        rest = contents.overhead + sum(n for m, n in contents.matrices.items() if m not in packed)
    elif target := _exported_to(request):
        rest = (request.export_overhead or 0) + _exported_bytes(floats, target)
    else:
        rest = _range_bytes(task.model, activations) + sum(
            tensor.numel() * 4 if request.widens and tensor.is_floating_point() else tensor.nbytes
            for tensor in floats.values()
        )
        most = rest + sum(max(each.sizes) for each in choices.values())
        rest += _header_bytes(floats, {w: choices[w.name].longest for w in weights}, most)
    parameters = contents.weights if contents else sum(p.numel() for p in task.model.parameters())
    limit = (request.size or Size()).in_bytes(parameters, model_bytes(task.model))
    if limit is None:
        limit = rest + sum(_usual_bytes(w, choices[w.name], is_encoder, request) for w in weights)
    budget = Budget(limit=limit, rest=rest, choices=choices, parameters=parameters, request=request)
    if limit < budget.least:
        bits = math.ceil(800 * budget.least / parameters) / 100
        where = f" for target {request.settings.target}" if request.settings.target else ""
        raise SizeError(
            f"{in_words(limit, up=False)} is too small for this model{where}: the least "
            f"that works is {option('size', in_words(budget.least, up=True))} ({bits:g}bpw), "
            f"of which {in_words(rest, up=True)} is what stays float, and metadata"
        )
    return budget


def _exported_to(request: Request) -> TargetFormats | None:
    return None if request.export_overhead is None else request.settings.target


def _file_bytes(weight: PlannedWeight, fmt: AnyFormat, request: Request) -> int:
    rows = weight.shape[0]
    if (target := _exported_to(request)) is None:
        return fmt.bytes_for(rows)
    # An encoder and a decoder are a graph each, and both hold a table that they share.
    is_shared = sum(module_kind(module) != "linear" for module in weight.modules) > 1
    is_twice = request.portable or bool(request.contents and request.contents.has_tied_twice)
    is_shared |= is_twice and weight.role == "tied"
    beside = target.table_bytes(fmt, rows, "lookup") if is_shared else 0
    return target.table_bytes(fmt, rows, weight.role) + beside


def _choices(weight: PlannedWeight, request: Request, *, is_encoder: bool) -> Choices:
    if weight.settings.wants_adaptive:
        return _adaptive_choices(weight, request)
    offered, target = weight.candidates or (weight.settings,), request.settings.target
    fastest = target.encoder_candidate if target and is_encoder and not weight.is_table else None
    if fastest and (request.size or Size()).is_auto and request.goal is None:
        layout = fastest.bits, fastest.group_size
        offered = tuple(s for s in offered if (s.bits, s.group_size) == layout) or offered
    peaks = survey(weight.matrix)
    formats = [settings.packed_format(weight.shape[1], peaks) for settings in offered]
    return Choices(
        settings=offered,
        bits=tuple(fmt.bits for fmt in formats),
        sizes=tuple(_file_bytes(weight, fmt, request) for fmt in formats),
        longest=max(formats, key=lambda fmt: len(fmt.spec)),
    )


def _adaptive_choices(weight: PlannedWeight, request: Request) -> Choices:
    settings, (rows, width) = weight.settings, weight.shape
    transform = transform_for(weight.matrix, settings.seed)
    release_freed_memory(rows * width)
    if weight.role == "layer":  # a mean costs a layer more than it saves
        transform = transform._replace(mean=torch.zeros(width))
    like = adaptive_format(transform, settings.scale_dtype or torch.bfloat16, settings.codes)
    if not weight.candidates:  # the user gave its budget
        longest = with_tier_rows(replace(like, has_mean=True), dict.fromkeys(TIER_BITS, rows))
        size = math.ceil((settings.budget or 0) * rows * width / 8)
        size += _file_bytes(weight, longest, request) - longest.nbytes
        return Choices(settings=(settings,), bits=(0,), sizes=(size,), longest=longest)
    stored = sum(int(chunk.any(dim=1).sum()) for _, chunk in row_chunks(weight.matrix))
    tiers, zeros = settings.allowed_tiers, {0: rows - stored}
    uniform = (with_tier_rows(like, zeros | {bits: stored}) for bits in tiers)
    return Choices(
        settings=(settings,),
        bits=tiers,
        sizes=tuple(_file_bytes(weight, fmt, request) for fmt in uniform),
        longest=with_tier_rows(like, zeros | dict.fromkeys(tiers, rows)),
        transform=transform,
    )


def _usual_bytes(weight: PlannedWeight, own: Choices, is_encoder: bool, request: Request) -> int:
    """What "auto" adds to the size for this weight."""
    (rows, width), target = weight.shape, request.settings.target
    bits = target.usual_bits if target else _USUAL_BITS
    if weight.role == "lookup" and is_encoder:
        bits = _LARGE_LOOKUP_BITS if rows >= _LARGE_ROWS else _LOOKUP_BITS
    # A small matrix spends much on its scales, and must still get codes of that width.
    wide = (size for each, size in zip(own.bits, own.sizes, strict=True) if each >= int(bits))
    # Some files hold a tied table twice, and each copy is to have those bits.
    copies = _file_bytes(weight, own.longest, request) // own.longest.bytes_for(rows)
    most = max(own.sizes)
    return int(min(max(copies * rows * width * bits / 8, min(wide, default=most)), most))


def _range_bytes(model: nn.Module, activations: Mapping[str, Mapping[str, Spec]]) -> int:
    """At least what a recipe's name and its activations' ranges take in a saved file."""
    total = _RECIPE_BYTES * bool(activations)
    for name, specs in activations.items():
        for spec in specs.values():
            channels = max(float_parameter(model.get_submodule(name)).shape)
            total += len(json.dumps(name)) + _RANGE_BYTES
            total += _CHANNEL_RANGE_BYTES * channels * (spec.granularity == "channel")
    return total


def _float_tensors(model: nn.Module, weights: Iterable[PlannedWeight]) -> dict[str, Tensor]:
    """What is saved beside the tables, each tensor once."""
    seen = {id(own_parameters(module)["weight"]) for weight in weights for module in weight.modules}
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach()
    return tensors


def _exported_bytes(tensors: Mapping[str, Tensor], target: TargetFormats) -> int:
    """An export has float32, or 16 bits for a matrix that they hold exactly."""

    def size(tensor: Tensor) -> int:
        if not tensor.is_floating_point():
            return tensor.nbytes
        exact = (tensor.to(half).to(tensor.dtype).equal(tensor) for half in target.halves)
        return tensor.numel() * (2 if tensor.dim() > 1 and any(exact) else 4)

    return sum(map(size, tensors.values()))


def _header_bytes(
    tensors: Mapping[str, Tensor], formats: Mapping[PlannedWeight, AnyFormat], most: int
) -> int:
    """At least the header of a saved model that has at most `most` bytes."""
    records = tuple(TableRecord(w.names, fmt, torch.bfloat16) for w, fmt in formats.items())
    metadata = Manifest(contents="model", tables=records).to_metadata()
    shapes = chain(
        ((name, tensor.shape) for name, tensor in tensors.items()),
        ((f"{weight.names[0]}.weight", [most]) for weight in formats),
    )
    entries = (
        len(_ENTRY) + len(json.dumps(name)) + len(str(list(shape))) + 2 * len(str(most))
        for name, shape in shapes
    )
    return _FILE_BYTES + len(json.dumps(metadata)) + sum(entries)
