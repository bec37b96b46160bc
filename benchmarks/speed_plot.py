"""Draws the speed-ups in a result of `embpack bench --json`.

python benchmarks/speed_plot.py speed.json docs/images/speed.png
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {1: "#1f5fa8", 2: "#e08a1e"}


def label(case, contender):
    """Bags of every width share a line."""
    kind, *rest = case.split("/")
    variant = contender.removeprefix("embpack").strip()
    return ", ".join(filter(None, [kind, *(rest[:-1] if kind == "bag" else rest), variant]))


def main(source, destination):
    report, lines = json.loads(Path(source).read_text()), defaultdict(list)
    for result in report["results"]:
        for contender, speedup in result["speedups"].items():
            if contender in ("embpack", "embpack adaptive 4.25") and "search" not in result["case"]:
                lines[label(result["case"], contender)].append((result["threads"], speedup))
    figure, axes = plt.subplots(figsize=(8, 0.24 * len(lines) + 1.3), layout="constrained")
    for threads, colour in COLOURS.items():
        points = [
            (speedup, row + 0.3 * (threads - 1.5))
            for row, found in enumerate(lines.values())
            for count, speedup in found
            if count == threads
        ]
        name = f"{threads} thread{'s' * (threads > 1)}"
        axes.scatter(*zip(*points, strict=True), s=14, color=colour, label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.25, 0.5, 1, 2, 4, 8]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(lines)), lines, fontsize=8)
    axes.set_ylim(len(lines) - 0.3, -0.7)
    axes.grid(alpha=0.25)
    axes.set_title(f"Speed over each case's fastest peer ({report['machine']['cpu']})", fontsize=10)
    axes.legend(loc="upper right", fontsize=8)
    figure.savefig(destination, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
