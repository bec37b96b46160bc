"""The pipeline after `plan`, from top to bottom. The model stays float until `apply`."""

from typing import NamedTuple

from embpack.pipeline.apply import apply
from embpack.pipeline.plan import Plan
from embpack.pipeline.report import Report
from embpack.pipeline.search import Judge, Search, search
from embpack.pipeline.work import Work
from embpack.tasks.base import Task
from embpack.tasks.running import is_widened


class Quantized(NamedTuple):
    report: Report
    search: Search | None


def quantize(task: Task, planned: Plan, work: Work, judge: Judge | None = None) -> Quantized:
    """`judge` scores the candidates of a request that has a goal."""
    if is_widened(task.model):  # a large model waits until its matrices are tables
        widen(task, planned)
    measured = work.measure(task, planned)
    if judge is None:
        fitted, found = work.fit(task, planned, measured), None
    else:
        planned, fitted, found = search(task, planned, measured, judge, work)
    report = apply(task, planned, fitted, measured)
    widen(task, planned)
    return Quantized(report, found)


def widen(task: Task, plan: Plan) -> None:
    if plan.request.widens:
        task.record_source()  # by the weights as they are stored
        task.model.float()
