"""`measure`: runs the model on samples, and learns how its weights are used.

With a size, the result depends on neither the size nor the target, so one serves them all.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from embpack import progress
from embpack.errors import InputError, naming, option
from embpack.integrations.transformers.experts import has_experts
from embpack.integrations.transformers.structure import is_further_table
from embpack.nn import module_kind
from embpack.pipeline.fisher import BackwardPass, Fisher
from embpack.pipeline.plan import Plan
from embpack.pipeline.recording import Recorder, Sample, Usage, predicted_shares
from embpack.pipeline.request import DEFAULT_FIT_TOKENS
from embpack.pipeline.weights import PlannedWeight, float_parameter
from embpack.quantizers import Statistics
from embpack.quantizers.hessian import blend
from embpack.quantizers.observers import Observer, Range, needs_wide_input
from embpack.tasks.base import MOST_RUN_TOKENS, Sampling, Task
from embpack.tasks.calls import Call, Forward, Intercept, Padding, entrances, intercepting
from embpack.tasks.media import WithMedia
from embpack.tasks.running import CastingMatmul, in_float32, on_device, running, unfused
from embpack.torch_internals import has_native_bfloat16, own_parameters

FOR_TABLES = Sampling(count=160, length=80)
FOR_SMALL_TABLES = Sampling(count=64, length=32)  # a small vocabulary has little to estimate
FOR_FAST = Sampling(count=24, length=24, chat_share=1 / 8, written_share=5 / 8)
# At most. Every prompt of a chat model begins with its template.
FOR_LAYERS = Sampling(count=128, length=128, chat_share=1 / 6, written_share=5 / 8)
# A Hessian needs tokens in proportion to its width. Ranges and experts need more, whatever that is.
_TOKENS_A_COLUMN, _LEAST_TOKENS = 2, 3072
_CHEAP_WORK = 12 * 10**11  # weights times tokens: a small model can afford more of them
CALIBRATING = "Calibrating"
_SMALL_ROWS = 8192
_KEPT_INPUTS = 64  # tokens, on which the rounding of a module's input is judged

Draw = Callable[[Sampling], list[Call]]


@dataclass(frozen=True, kw_only=True)
class MeasuredWeight:
    statistics: Statistics  # a sequential weight's Hessian is only its diagonal
    held_out: Tensor | None = None  # inputs that are not in that Hessian
    fisher: Fisher | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    weights: Mapping[str, MeasuredWeight]
    samples: tuple[Sample, ...]  # the calls that the fit runs again
    ranges: Mapping[tuple[str, str], Range]  # of static activations, by module and place
    wide_inputs: frozenset[str]  # the modules of `Plan.may_widen` whose input must stay float

    def statistics(self, weight: PlannedWeight) -> Statistics:
        """With the user's counts in the place of calibration's."""
        seen = self.weights[weight.name].statistics
        return seen if weight.importance is None else replace(seen, importance=weight.importance)


def measure(
    task: Task, plan: Plan, *, draw: Draw | None = None, scratch: Path | None = None
) -> Measurement:
    """`draw` stands in for `task.sample`. Large activations wait in the folder `scratch`."""
    meter = Meter(task, plan, scratch)
    with intercepting(meter.intercepts):
        meter.calibrate(draw)
    meter.warn_of_uncalibrated()
    return meter.result()


def sampling_for(task: Task, plan: Plan) -> Sampling:
    """What the layers are measured and fitted on, the user's data included."""
    request, shapes = plan.request, [w.shape for w in plan.weights if w.is_multiplied]
    has_media = any(isinstance(each, WithMedia) for each in (task, *task.parts))
    text_only = request.contents is not None or not has_media
    own: Any = {"seed": request.settings.seed, "text_only": text_only}
    if request.fast:
        return replace(FOR_FAST, **own)
    tokens = max(
        _TOKENS_A_COLUMN * median_low([width for _, width in shapes] or [0]), _LEAST_TOKENS
    )
    tokens = max(tokens, _CHEAP_WORK // max(sum(shape.numel() for shape in shapes), 1))
    count = min(tokens // FOR_LAYERS.length, FOR_LAYERS.count)
    if any(spec.is_static for each in plan.activations.values() for spec in each.values()):
        count = FOR_LAYERS.count
    elif request.fit_tokens is not DEFAULT_FIT_TOKENS:
        count = max(2, request.fit_tokens // FOR_LAYERS.length)
    elif has_experts(task.model):
        count = FOR_LAYERS.count
    return replace(FOR_LAYERS, count=count, **own)


@contextmanager
def placed(task: Task, plan: Plan, *, runs: bool = True) -> Iterator[None]:
    """The model on the request's device and, if it `runs`, in the type that it is to run in."""
    request = plan.request
    layers = [own_parameters(w.modules[0])["weight"] for w in plan.weights if not w.is_looked_up]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(task.undisturbed())
        if runs and (request.to_ship or request.size is not None):
            stack.enter_context(in_float32(task.model))
        if runs and request.size is not None and has_native_bfloat16():
            stack.enter_context(CastingMatmul(rough=True))
        if request.device is not None:
            stack.enter_context(on_device(task.model, request.device, layers))
        yield


class Meter:
    """Sees whatever the model is given while its `intercepts` are installed and it `is_on`.

    Attributes:
        watches_weights: Off once they are fitted, when only activation ranges can still change.
        has_run: Whether it has seen any values since the ranges were last reset.
    """

    def __init__(self, task: Task, plan: Plan, scratch: Path | None = None) -> None:
        self._task, self._plan, seed = task, plan, plan.request.settings.seed
        self.is_on, self.watches_weights = False, True
        self._padding = Padding()  # of the call in hand
        self._recorder = Recorder(plan.request.fit_tokens, seed, task.without_state)
        self._tokens: Counter[str] = Counter()
        self._is_sized = plan.needs_fisher
        self._has_layers = any(weight.is_sequential for weight in plan.weights)
        watched = [w for w in plan.weights if w.wants_inputs or self._has_row_widths(w)]
        self._own, self._given = ({w: Usage(w) for w in watched} for _ in range(2))
        self._usage = self._own  # what is being counted now
        self._backward = BackwardPass(task, plan, scratch) if self._is_sized else None
        self._inputs: dict[str, list[Tensor]] = {name: [] for name in plan.may_widen}
        self.reset_ranges()
        model = task.model
        self.intercepts = [
            *(Intercept(m, partial(self._see_weight, w)) for w in watched for m in w.modules),
            *(
                Intercept(model.get_submodule(name), partial(self._see_activations, name))
                for name in plan.activations
            ),
            *entrances(model, (n for n, m in model.named_modules() if module_kind(m)), self._see),
        ]

    def _has_row_widths(self, weight: PlannedWeight) -> bool:
        """Whether its rows' importance counts. With a size it may, whatever the target."""
        return weight.settings.wants_adaptive or self._is_sized

    def reset_ranges(self) -> None:
        self.has_run = False
        self._observers: dict[tuple[str, str], Observer] = {
            (name, place): spec.new_observer()
            for name, specs in self._plan.activations.items()
            for place, spec in specs.items()
            if spec.is_static
        }

    def uncalibrated(self) -> list[str]:
        """The modules of a recipe that need calibration, and that no call has reached."""
        names = {name for (name, _), each in self._observers.items() if not each.has_observed}
        for weight, usage in self._own.items() if self.watches_weights else ():
            if weight.wants_inputs and not (usage.inputs or self._given[weight].inputs):
                names.update(weight.names)
        return [name for name in self._plan.activations if name in names]

    def warn_of_uncalibrated(self) -> None:
        if names := self.uncalibrated():
            warnings.warn(
                f"calibration never called {len(names)} modules ({', '.join(names[:5])}"
                f"{', ...' * (len(names) > 5)}): their weights are rounded without it, "
                "and their activations stay float",
                stacklevel=5,
            )

    def calibrate(self, draw: Draw | None = None) -> None:
        """Run the user's data and the model's own samples. Each counts for half."""
        task, request = self._task, self._plan.request
        has_data = request.calibration is not None
        wants_inputs = request.recipe and any(weight.wants_inputs for weight in self._own)
        runs_layers = bool(self._is_sized or self._observers or wants_inputs)
        if not (runs_layers or self._own):
            if has_data:
                raise InputError(
                    f"{option('calibration')} would have no effect: it serves adaptive tables, "
                    f"activations, and heads or layers with {option('method', 'calibrated')}"
                )
            return
        with placed(task, self._plan), running(task.model), self._switched(False):
            sampling = sampling_for(task, self._plan)
            sampling = replace(sampling, count=sampling.count // (1 + has_data))
            if has_data:  # first, so that bad data is refused before the long part
                self._run_given(sampling.count * sampling.length if runs_layers else None)
            if runs_layers:
                self._run_samples((draw or task.sample)(sampling))
            else:
                self._watch_sampling()

    def result(self) -> Measurement:
        """What it has seen so far."""
        samples, fishers = tuple(self._recorder.samples()), dict[str, Fisher | None]()
        if self._backward is not None:
            if unweighed := [sample for sample in samples if sample.token_weights is None]:
                task, device = self._task, self._plan.request.device
                with placed(task, self._plan), running(task.model), self._switched(False):
                    for sample in unweighed:  # the user's own calls, after `prepare`
                        sample.token_weights = self._backward.run(sample.call.to(device))
            fishers = self._backward.results()
        with self._task.undisturbed():
            weights = {w.name: self._measured(w, fishers.get(w.name)) for w in self._plan.weights}
        wide = frozenset(filter(self._needs_wide_input, self._inputs))
        return Measurement(weights=weights, samples=samples, ranges=self.ranges(), wide_inputs=wide)

    def _needs_wide_input(self, name: str) -> bool:
        matrix = float_parameter(self._task.model.get_submodule(name)).detach()
        return bool(self._inputs[name]) and needs_wide_input(torch.cat(self._inputs[name]), matrix)

    def ranges(self) -> dict[tuple[str, str], Range]:
        seen = self._observers.items()
        return {key: observer.channel_range() for key, observer in seen if observer.has_observed}

    def _measured(self, weight: PlannedWeight, fisher: Fisher | None) -> MeasuredWeight:
        if weight not in self._own:
            return MeasuredWeight(statistics=Statistics())
        own, given = self._own[weight], self._given[weight]
        statistics = replace(own.statistics(), looked_up=weight.is_looked_up)
        if weight.role != "layer" and self._has_row_widths(weight):
            statistics = self._task.with_prior(weight.modules[0], statistics)
        statistics, held_out = blend(statistics, given.statistics()), own.holder.held_out()
        if fisher is not None and fisher.hessian is not None:
            statistics, held_out = replace(statistics, hessian=fisher.hessian), fisher.held_out
        statistics = replace(statistics, gram=fisher.gram if fisher else None)
        return MeasuredWeight(statistics=statistics, held_out=held_out, fisher=fisher)

    @contextmanager
    def _switched(self, is_on: bool) -> Iterator[None]:
        before, self.is_on = self.is_on, is_on
        try:
            yield
        finally:
            self.is_on = before

    def _run_given(self, for_layers: int | None) -> None:
        """`for_layers` is about how many of a text's tokens the layers are to see, if any."""
        progress.note("Calibrating on the given data")
        request, tokens = self._plan.request, self._task.token_tables()
        calls, ids = self._task.given(request.calibration, request.settings.seed)
        # A text's tokens are all counted, though the model runs on only a sample of it.
        counted = [w for w in self._given if ids is not None and any(map(tokens.get, w.modules))]
        if for_layers and ids is not None:
            calls = list(calls)[:: max(1, round(min(len(ids), MOST_RUN_TOKENS) / for_layers))]
        self._usage = self._given
        try:
            if for_layers or not counted or any(w.is_multiplied for w in self._plan.weights):
                self._run(calls)
        finally:
            self._usage = self._own
        for weight in counted:
            self._given[weight].count_all(ids)

    def _run_samples(self, calls: list[Call]) -> None:
        if not calls and self._plan.request.calibration is None:
            raise InputError(
                f"{type(self._task.model).__name__} cannot make its own calibration data: in "
                "Python, pass its inputs as calibration=, or run them between prepare and convert"
            )
        self._run(progress.track(CALIBRATING, calls))

    def _run(self, calls: Iterable[Call]) -> None:
        for call in (call.to(self._plan.request.device) for call in calls):
            with self._switched(True):
                token_weights = self._backward.run(call) if self._backward else call.run()
            if self._backward and self._recorder.latest:
                self._recorder.latest.token_weights = token_weights

    def _watch_sampling(self) -> None:
        """Tables learn all that they need while the samples are drawn."""
        is_small = max(weight.shape[0] for weight in self._plan.weights) < _SMALL_ROWS
        sampling = FOR_SMALL_TABLES if is_small else FOR_TABLES
        progress.note(CALIBRATING)
        with self._switched(True):
            self._task.sample(replace(sampling, seed=self._plan.request.settings.seed))
        for usage in self._own.values():
            usage.lookup_share = 0.0  # the ids were only drawn from the predictions

    def _see(self, call: Call, forward: Forward) -> Any:
        """Around the outermost call."""
        if not self.is_on:
            return forward(*call.args, **call.kwargs)
        if recording := (self._is_sized or self._has_layers) and self.watches_weights:
            self._recorder.begin(call)
        self._padding, self._tokens = Padding(call), Counter()
        try:
            with unfused():
                output = forward(*call.args, **call.kwargs)
            if self.watches_weights:
                self._see_logits(output)
        finally:
            self._padding = Padding()
        if recording:
            self._recorder.count(max(self._tokens.values(), default=0))
        return output

    def _see_weight(self, weight: PlannedWeight, call: Call, forward: Forward) -> Any:
        output, x = forward(*call.args, **call.kwargs), call.input
        if not (self.is_on and self.watches_weights and isinstance(x, Tensor)):
            return output
        if not self._has_layers:  # so that the record of its calls is bounded all the same
            self._tokens[weight.name] += len(torch.atleast_1d(x))
        if module_kind(call.module) != "linear":
            if not x.is_floating_point():
                self._usage[weight].add_ids(self._padding.drop(x))
        elif weight.wants_inputs and x.shape[-1] == weight.shape[1]:
            rows = self._padding.drop(x).reshape(-1, x.shape[-1])
            if weight.is_sequential:
                self._tokens[weight.name] += x.shape[:-1].numel()
            else:
                rows = self._own[weight].holder.without_held(rows)
            self._usage[weight].add_inputs(rows)
        return output

    def _see_activations(self, name: str, call: Call, forward: Forward) -> Any:
        output = forward(*call.args, **call.kwargs)
        if self.is_on:
            self.has_run |= output.numel() > 0
            if name in self._inputs and sum(map(len, self._inputs[name])) < _KEPT_INPUTS:
                rows = self._padding.drop(call.input).detach().reshape(-1, call.input.shape[-1])
                self._inputs[name].append(rows[:: len(rows) // _KEPT_INPUTS | 1].cpu().clone())
            for place, values in (("act_in", call.input), ("act_out", output)):
                if (name, place) in self._observers:
                    with naming(f"{name}.{place}"):
                        self._observers[name, place].observe(self._padding.drop(values))
        return output

    def _see_logits(self, output: Any) -> None:
        """Logits are what has that name, or a plain output as wide as a head has rows."""
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() < 2 or not logits.is_floating_point():
            return
        classes = logits.shape[-1]
        least = classes if logits is output else 0.99 * classes  # a head may have spare rows
        alike = [w for w in self._usage if w.is_table and w.shape[0] <= classes]
        alike = [w for w in alike if w.shape[0] >= least or is_further_table(w.name)]
        tables = list(filter(self._has_row_widths, alike))
        if tables and (logits is not output or any(weight.is_multiplied for weight in alike)):
            shares = predicted_shares(self._padding.drop(logits))
            for weight in tables:
                self._usage[weight].add_predicted(shares[: weight.shape[0]])
