"""The report's plot of size against loss, for a size search."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from embpack.evaluation.report.markup import Markup, note, section, table, tag
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.sizing import Search

WIDTH, HEIGHT = 800, 320
LEFT, RIGHT, TOP, BOTTOM = 70, 20, 15, 50
FLOOR = 1e-9  # a logarithmic axis cannot show zero


def curve_section(search: Search) -> Markup:
    goal, trials = search.goal, sorted(search.trials, key=lambda trial: trial.budget)
    rows = [
        [
            f"{trial.budget:.2f}",
            format_bytes(trial.nbytes),
            goal.show(trial.loss),
            "" if trial.unseen_loss is None else goal.show(trial.unseen_loss),
            "chosen" if trial is search.chosen else "",
        ]
        for trial in trials
    ]
    header = ["Budget", "Tables", f"{goal.figure}, search", f"{goal.figure}, unseen samples", ""]
    return section(
        f"Size against {goal.figure}",
        note(f"The search asked for {goal}. The dashed line is that limit."),
        _plot(search),
        table(header, rows, right="|".join(header)),
    )


def _plot(search: Search) -> Markup:
    trials = [trial for trial in search.trials if math.isfinite(trial.loss)]
    trials.sort(key=lambda trial: trial.budget)
    budgets = [trial.budget for trial in trials]
    logs = [math.log10(max(loss, FLOOR)) for loss in (search.goal.loss, *(t.loss for t in trials))]
    first, last, low, high = budgets[0] - 0.2, budgets[-1] + 0.2, min(logs) - 0.2, max(logs) + 0.2

    def x(budget: float) -> float:
        return round(LEFT + (budget - first) / (last - first) * (WIDTH - LEFT - RIGHT), 1)

    def y(loss: float) -> float:
        share = (high - math.log10(max(loss, FLOOR))) / (high - low)
        return round(TOP + share * (HEIGHT - TOP - BOTTOM), 1)

    def rule(loss: float, style: str = "") -> Markup:
        return tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(loss), y2=y(loss), class_=style)

    shapes = []
    for loss in _round_numbers(low, high):
        shapes += [rule(loss), _label(f"{loss:g}", LEFT - 8, y(loss) + 4, "end")]
    step = 0.25 if last - first < 3 else 1
    for tick in range(math.ceil(first / step), math.floor(last / step) + 1):
        shapes.append(_label(f"{tick * step:g}", x(tick * step), HEIGHT - BOTTOM + 20, "middle"))
    caption = f"{search.goal.loss_name} against bits a weight"
    shapes += [
        _label(caption, (LEFT + WIDTH) / 2, HEIGHT - 6, "middle"),
        rule(search.goal.loss, "limit"),
        tag("polyline", points=" ".join(f"{x(t.budget)},{y(t.loss)}" for t in trials)),
    ]
    for trial in trials:
        style = "chosen" if trial is search.chosen else ""
        shapes.append(tag("circle", cx=x(trial.budget), cy=y(trial.loss), r=5, class_=style))
    return tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=caption)


def _label(text: str, x: float, y: float, anchor: str) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _round_numbers(low: float, high: float) -> Iterator[float]:
    for power in range(math.floor(low), math.ceil(high)):
        for digit in (1, 2, 5) if high - low < 3 else (1,):
            if low <= power + math.log10(digit) <= high:
                yield digit * 10.0**power
