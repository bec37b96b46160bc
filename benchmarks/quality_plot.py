"""Draws size against KL from the figures that a benchmark stored."""

from pathlib import Path
from typing import Any

from embpack.extras import require

# The start of a method's name, then its legend, colour and marker.
_SERIES = (
    ("embpack budget", "embpack, adaptive", "#1f5fbf", "o-"),
    ("embpack trellis", "embpack, trellis codes", "#1f5fbf", "*"),
    ("embpack tiers", "embpack, tiers 2, 4, 8", "#7fa8e6", "o"),
    ("embpack bits", "embpack, packed", "#1f5fbf", "s"),
    ("llama.cpp IQ4_NL", "llama.cpp IQ4_NL, imatrix", "#d95f02", "D"),
    ("llama.cpp Q4_0", "llama.cpp Q4_0, imatrix", "#e6a100", "^"),
    ("torchao", "torchao int4", "#7b3fa0", "v"),
    ("PyTorch", "PyTorch rowwise", "#666666", "X"),
)


def plot(
    results: dict[str, dict[str, Any]],
    path: Path,
    series: Any = _SERIES,
    *,
    x: str = "bits",
    x_label: str = "bits a weight, scales included",
) -> None:
    figure = require("matplotlib.figure", "plots").Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for axes, (model, methods) in zip(panels, results.items(), strict=True):
        for prefix, label, colour, marker in series:
            points = sorted((m[x], m["mean"]) for n, m in methods.items() if n.startswith(prefix))
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        for point in (each for each in methods.values() if each.get("label")):
            place = point[x], point["mean"]
            axes.annotate(point["label"], place, (6, 4), textcoords="offset points", fontsize=8)
        axes.set(title=model.split("/")[-1], xlabel=x_label, yscale="log")
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("KL from the float model, nats (lower is better)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
