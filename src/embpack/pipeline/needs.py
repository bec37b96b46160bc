"""What a plan will take in time, memory and disk, from the shapes of its weights."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

import torch

from embpack.errors import InputError, option
from embpack.pipeline.allocate import siblings
from embpack.pipeline.fisher import SPILLED_WEIGHTS
from embpack.pipeline.fit import FITTING, corrects_drift
from embpack.pipeline.measure import CALIBRATING, sampling_for
from embpack.pipeline.plan import Plan
from embpack.sizes import format_bytes
from embpack.storage.paths import nearest_existing
from embpack.tasks.base import Task
from embpack.tasks.running import free_memory, is_widened, rough_products
from embpack.tasks.sampling import SAMPLING

WRITING = "Writing and checking"

# Work is counted in the float operations of a large product that take as long.
_SAMPLING, _MEASURING = 1.6, 5.0  # for each weight and token
_ROUNDING, _WRITING = 4000, 5000  # for each weight
_SEARCHED_SIZES = 3
_ACTIVE_EXPERTS = 4
_PROBE = 1024
_CALL_TOKENS = 512
IDLE_BYTES = 400_000_000  # of Python and the libraries
_OWN_BYTES = 300_000_000  # that a run adds to those, whatever the model


@dataclass(frozen=True, kw_only=True)
class Needs:
    tasks: list[tuple[str, float]]  # in order, each with its work
    memory: int  # beside the mapped files and what this process already has
    result: int  # the bytes of the result, which lie in the work folder too
    scratch: int

    def seconds(self) -> float:
        """On this CPU, by the speed of one product."""
        x, times = torch.ones(_PROBE, _PROBE), []
        with rough_products():
            for _ in range(3):
                start = time.perf_counter()
                torch.mm(x, x)
                times.append(time.perf_counter() - start)
        return sum(work for _, work in self.tasks) * min(times) / (2 * _PROBE**3)


def needs_of(task: Task, plan: Plan, *, measured: bool) -> Needs:
    request, sampling = plan.request, sampling_for(task, plan)
    tokens, weights = sampling.count * sampling.length, plan.weights
    every = sum(weight.shape.numel() for weight in weights)
    stacks = siblings([weight for weight in weights if weight.is_multiplied])
    used = [w.shape for stack in stacks for w in stack[:_ACTIVE_EXPERTS]]  # by one token
    active = sum(shape.numel() for shape in used)
    layers = [w.shape for w in weights if w.is_sequential and not request.fast]
    fitting = _ROUNDING * every + sum(width**3 // 2 + rows * width**2 for rows, width in layers)
    if layers:  # a forward pass and the Hessians; with drift correction, two more such products
        passes = 3 if corrects_drift(plan, tokens) else 1
        fitting += tokens * sum(2 * passes * rows * width + width**2 for rows, width in used)
    tasks = [(SAMPLING, _SAMPLING * active * tokens), (CALIBRATING, _MEASURING * active * tokens)]
    tasks = [] if measured or (plan.budget and not plan.needs_fisher) else tasks
    tasks += [(FITTING, fitting * (_SEARCHED_SIZES if request.goal else 1))]

    widest = max((width for _, width in layers), default=0)
    largest = max((w.shape.numel() for w in weights if w.role == "layer"), default=0)
    head = max((rows for rows, _ in used), default=0)
    memory = 4 * max(
        3 * widest**2 + 6 * largest * bool(layers) + 2 * tokens * widest,  # in the fit
        3 * head * min(tokens, _CALL_TOKENS) + 128 * sum(map(sum, used)),  # in the backward pass
    )
    memory += 4 * every * (is_widened(task.model) and request.is_whole)
    spilled = 6 * _CALL_TOKENS * sum(map(sum, used)) * (active >= SPILLED_WEIGHTS and not measured)
    return Needs(
        tasks=[*tasks, (WRITING, _WRITING * every)],
        memory=memory + _OWN_BYTES,
        result=plan.budget.limit if plan.budget else every,
        scratch=spilled if plan.budget else 0,
    )


def together(needs: Sequence[Needs]) -> Needs:
    """Of several sizes in turn. A third of each one's tables are written again, with new scales."""
    result = sum(each.result for each in needs)
    return Needs(
        tasks=[task for each in needs for task in each.tasks],
        memory=max(each.memory for each in needs),
        result=result,
        scratch=max(result * 4 // 3, *(each.scratch for each in needs)),
    )


def refuse_if_short(
    needs: Needs, plan: Plan, work: Path | None, outputs: Sequence[Path] = ()
) -> None:
    device = plan.request.device or torch.device("cpu")
    if needs.memory > (free := free_memory(device)):
        lighter = f"{option('fast', True)} needs less" if not plan.request.fast else "free some"
        raise InputError(
            f"this needs about {format_bytes(needs.memory)} of memory on the {device.type}, and "
            f"{format_bytes(free)} is free: {lighter}"
        )
    wanted = [(work or Path(gettempdir()), needs.scratch if work else 0)]
    wanted += [(path, needs.result // len(outputs)) for path in outputs]
    places = [(nearest_existing(path), size) for path, size in wanted]
    for place, _ in places:
        total = sum(n for other, n in places if other.stat().st_dev == place.stat().st_dev)
        if total > (free := shutil.disk_usage(place).free):
            raise InputError(
                f"this needs about {format_bytes(total)} of disk at {place}, and "
                f"{format_bytes(free)} is free: make room, or name another {option('work')} folder"
            )
