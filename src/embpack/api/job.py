"""The long part of `ship`: every size is planned, and then each is fitted, written and judged."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from embpack import progress
from embpack.api.delivery import (
    Delivery,
    Limit,
    compare,
    keeping_the_fit,
    refuse_unmeasurable,
    refuse_unsearchable,
)
from embpack.api.models import planning, run_pipeline
from embpack.api.shipped import DryRun, Shipped, Sizes
from embpack.errors import GoalMissedError
from embpack.evaluation.flow import Baseline
from embpack.pipeline.needs import WRITING, needs_of, refuse_if_short, together
from embpack.pipeline.plan import Plan
from embpack.pipeline.request import Goal, Request
from embpack.pipeline.search import Judge
from embpack.pipeline.work import OwnOutputs, WorkFolder
from embpack.sources.opening import StoredModel
from embpack.storage import Destination
from embpack.tasks import task_of
from embpack.tasks.base import Task
from embpack.tasks.running import twin
from embpack.trimming.flow import Trimmed


class Order(NamedTuple):
    """One size, and where its result goes."""

    label: str
    request: Request
    goal: Goal | None
    saving: Destination | None
    delivery: Delivery | None

    @property
    def path(self) -> Path:
        return cast(Delivery | Destination, self.delivery or self.saving).path


class _Planned(NamedTuple):
    task: Task
    plan: Plan
    judge: Judge | None
    ready: ExitStack  # keeps the model ready for the pipeline


class Job:
    """Making one refuses whatever can be known to fail, for any of the sizes.

    Attributes:
        misses: The error of each size that missed its limit on quality. The others go on.
    """

    def __init__(
        self,
        source: StoredModel,
        reference: Baseline,
        orders: list[Order],
        work: WorkFolder,
        stack: ExitStack,
    ) -> None:
        self._orders, self._work, self._tokenizer = orders, work, source.tokenizer
        self.reference, self.misses = reference, list[GoalMissedError]()
        models = [source.model, *(twin(source.model) for _ in orders[1:])]
        self._planned = [
            _plan(
                task_of(model, source.tokenizer), order, reference, stack.enter_context(ExitStack())
            )
            for model, order in zip(models, orders, strict=True)
        ]
        first = self._planned[0]
        self._is_measured = work.has_measured(first.task, first.plan)
        self._needs = together(
            [
                needs_of(each.task, each.plan, measured=self._is_measured or each is not first)
                for each in self._planned
            ]
        )
        refuse_if_short(self._needs, first.plan, work.folder, [order.path for order in orders])

    def dry_run(self) -> DryRun:
        plans = {o.path: each.plan for o, each in zip(self._orders, self._planned, strict=True)}
        return DryRun.of(plans, self._needs, self._work.folder, self._is_measured)

    def run(self, own: OwnOutputs, trimmed: Trimmed | None) -> Sizes:
        """After any other failure than a miss, the work stays for the same command to go on."""
        results = Sizes()
        try:
            with progress.job(self._needs.tasks):
                for order, planned in zip(self._orders, self._planned, strict=True):
                    try:
                        results[order.label] = self._make(order, planned, own, trimmed)
                    except GoalMissedError as miss:
                        self.misses.append(miss)
        except BaseException:
            if not self._work.lasting:
                self._work.finish()
            raise
        self._work.finish()
        return results

    def _make(
        self, order: Order, planned: _Planned, own: OwnOutputs, trimmed: Trimmed | None
    ) -> Shipped:
        task, saving, delivery = planned.task, order.saving, order.delivery
        with planned.ready:
            quantized = run_pipeline(task, planned.plan, planned.judge, self._work)
        limit = Limit(order.goal, quantized.report, is_confirmed=quantized.search is not None)
        progress.advance(WRITING, 0, 1)
        saved = saving.path if saving else None
        if saving is not None:
            progress.note(f"Saving to {saving}")
            with keeping_the_fit(task, saving.path):
                task.save(saving, self._tokenizer)
            own.add(saving.path)
        if delivery:
            with keeping_the_fit(task, delivery.path, saved=saved, delivery=delivery):
                exported, quality, in_runtime = delivery.export(task, self.reference, limit)
            own.add(delivery.path)
        else:
            exported, quality, in_runtime = None, compare(task, self.reference), False
            limit.enforce(quality)
        progress.advance(WRITING, 1, 1)
        return Shipped(
            model=task.model,
            tokenizer=task.tokenizer,
            report=quantized.report,
            quality=quality,
            in_runtime=in_runtime,
            exported=exported,
            saved=saved,
            search=quantized.search,
            trimmed=trimmed,
        )


def _plan(task: Task, order: Order, reference: Baseline, ready: ExitStack) -> _Planned:
    delivery = order.delivery
    if delivery:
        delivery.refuse_model(task)
    if reference.given.text:
        refuse_unsearchable(task)
    if order.goal and not (order.request.goal or order.goal.min_overlap):
        refuse_unmeasurable(task, order.goal)
    trial = partial(delivery.trial, task.tokenizer) if delivery and delivery.check else None
    return _Planned(
        task, *ready.enter_context(planning(task, order.request, reference, trial)), ready
    )
