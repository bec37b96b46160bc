"""Puts a fit into a model, all or nothing, and reports on it."""

from dataclasses import replace

import torch
from torch import nn

from embpack.formats import dtype_name
from embpack.integrations.transformers.blocks import divided
from embpack.nn.activations import ActivationQuantizer, attach
from embpack.nn.swap import RECIPE_ATTRIBUTE, swap_tables
from embpack.pipeline.fit import Fit
from embpack.pipeline.measure import Measurement
from embpack.pipeline.plan import Plan
from embpack.pipeline.report import QuantizedEntry, Report, attach_report, model_bytes
from embpack.pipeline.weights import PlannedWeight, float_parameter
from embpack.quantizers import Settings
from embpack.tables import PackedTable, Table
from embpack.tasks.base import Task
from embpack.tasks.calls import ancestors


def apply(task: Task, plan: Plan, fit: Fit, measured: Measurement) -> Report:
    model, recipe = task.model, plan.request.recipe
    entries = tuple(_entry(weight, plan, fit, measured) for weight in plan.weights)
    size = plan.budget.entry(plan.weights, fit.tables) if plan.budget else None
    quantizers = activation_quantizers(plan, fit, measured)
    task.record_source()
    swap_in(model, plan, fit)
    for name, own in quantizers.items():
        module = model.get_submodule(name)
        for place, quantizer in own.items():
            attach(module, place, quantizer.train(module.training))
    for module in ancestors(model, plan.activations) if recipe else ():
        vars(module)[RECIPE_ATTRIBUTE] = recipe and recipe.name  # a part may be saved on its own
    task.adopt_tables()
    report = Report(
        tables=entries,
        size=size,
        skipped=plan.skipped,
        bytes_before=plan.model_bytes,
        bytes_after=model_bytes(model),
        layers=tuple(weight.names[0] for weight in plan.weights if not weight.is_table),
        recipe=recipe.name if recipe else None,
        activations=sum(map(len, quantizers.values())),
    )
    attach_report(model, report)
    return report


@torch.inference_mode(False)  # or no gradient would pass a divided norm later
@torch.no_grad()
def swap_in(model: nn.Module, plan: Plan, fit: Fit) -> None:
    """The tables and their scales. `model` may be a float copy of the one that was fitted."""
    tables: dict[str, Table] = {}
    for weight in plan.weights:
        dtype = float_parameter(model.get_submodule(weight.names[0])).dtype
        tables |= dict.fromkeys(weight.names, fit.tables[weight.name].to(dtype))
    swap_tables(model, tables)
    for producer, divisors in fit.divisors.items():
        module = model.get_submodule(producer)
        # New Parameters, since a float copy of the model may share the old ones' memory.
        for name, old in list(module.named_parameters(recurse=False)):
            offset = plan.norm_offsets.get(producer, 0.0) if name == "weight" else 0.0
            new = divided(old, divisors.to(old.device), offset)
            setattr(module, name, nn.Parameter(new, old.requires_grad))


def activation_quantizers(
    plan: Plan, fit: Fit, measured: Measurement
) -> dict[str, dict[str, ActivationQuantizer]]:
    """By module and place. A static activation that calibration never saw stays float."""
    scales = {name: fit.scales_of(weight) for weight in plan.weights for name in weight.names}
    found: dict[str, dict[str, ActivationQuantizer]] = {name: {} for name in plan.activations}
    for name, specs in plan.activations.items():
        columns, rows = scales.get(name, (None, None))
        for place, spec in specs.items():
            if place == "act_in" and name in measured.wide_inputs:
                continue
            if (seen := measured.ranges.get((name, place))) is not None or not spec.is_static:
                found[name][place] = spec.quantizer(seen, columns if place == "act_in" else rows)
    return found


def _entry(weight: PlannedWeight, plan: Plan, fit: Fit, measured: Measurement) -> QuantizedEntry:
    table, settings, notes = fit.tables[weight.name], weight.settings, []
    if weight.fallback is not None and isinstance(table, PackedTable):
        notes = [f"too small for the default budget of {settings.budget}, so packed instead"]
        settings = weight.fallback
    elif weight.candidates and isinstance(table, PackedTable):
        fmt = table.format
        settings = replace(settings, bits=fmt.bits, group_size=fmt.group_size, grid=fmt.grid)
    if measured.wide_inputs.intersection(weight.names):
        notes.append("its input stays float, since a few huge channels would ruin 8 bits")
    return QuantizedEntry(
        names=weight.names,
        shape=(table.rows, table.width),
        format=table.format,
        bytes_before=plan.float_bytes[weight.name],
        bytes_after=table.nbytes,
        notes=(*notes, *_scale_notes(table, settings)),
        lost_to_rounding=weight.name in fit.rounded,
    )


def _scale_notes(table: Table, settings: Settings) -> list[str]:
    usual = torch.float16
    if not settings.wants_adaptive:
        usual = settings.packed_format(table.width).scale_dtype
    if settings.scale_dtype is not None or table.format.scale_dtype == usual:
        return []
    wider = dtype_name(table.format.scale_dtype)
    return [f"{wider} scales, since some rows are too large or too small for {dtype_name(usual)}"]
