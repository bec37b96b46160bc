"""What `ship` returns: one result, several side by side, or the plan of a dry run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embpack import targets
from embpack.api.delivery import Quality
from embpack.evaluation.report import Compared, headlines
from embpack.evaluation.run import describe
from embpack.pipeline.needs import IDLE_BYTES, Needs
from embpack.pipeline.plan import Plan
from embpack.pipeline.report import Report
from embpack.pipeline.search import Search
from embpack.progress import in_time
from embpack.sizes import format_bytes
from embpack.trimming.flow import Trimmed

_BAR = 24  # characters, for the greatest loss


@dataclass(frozen=True, kw_only=True)
class Shipped:
    """What `ship` made, and what it cost.

    Attributes:
        model: The quantized model, in PyTorch.
        report: Each weight's size and format.
        quality: The figures against the float model, as `evaluate` gives them. It is empty for a
            model that cannot be compared, such as one without a tokenizer.
        in_runtime: Whether those are the export's own, and not the PyTorch model's.
        exported: The export's files, size, checks and loading lines.
        saved: The folder that holds the PyTorch model.
        search: The sizes that a limit on quality tried.
        trimmed: The trimming, if any. `quality` counts its cost too.
    """

    model: Any
    tokenizer: Any
    report: Report
    quality: Quality
    in_runtime: bool
    exported: targets.Exported | None
    saved: Path | None
    search: Search | None
    trimmed: Trimmed | None

    @property
    def checks(self) -> list[targets.Check]:
        """What the export's run in its runtime found."""
        return self.exported.checks if self.exported else []

    @property
    def nbytes(self) -> int:
        """Of the export's model files, or else of the weights."""
        return self.exported.size if self.exported else self.report.bytes_after

    def __repr__(self) -> str:
        rows = (row for name, figures in self.quality.items() for row in describe(name, figures))
        figures = (f"{label}: {text}" if label else text for label, text in rows)
        return "\n".join(map(str, [self.report, *figures, *self.checks]))


class Sizes(dict[str, Shipped]):
    """The results of several sizes, each under its size as it was given."""

    def compared(self) -> list[Compared]:
        rows = (Compared(label, each.nbytes, each.quality) for label, each in self.items())
        return sorted(rows, key=lambda row: row.nbytes)

    def __repr__(self) -> str:
        rows, lines = self.compared(), []
        most = max((row.loss for row in rows if math.isfinite(row.loss)), default=0) or 1
        for row in rows:
            figures = "".join(f"  {label} {value:>7}" for value, label in headlines(row.results))
            bar = "#" * math.ceil(_BAR * row.loss / most) if math.isfinite(row.loss) else ""
            name = row.label.ljust(max(map(len, self)))
            lines.append(f"{name}  {format_bytes(row.nbytes):>9}{figures}  {bar}".rstrip())
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What the job would do, and about what it would need.

    Attributes:
        plans: By the path that each size would be written to.
        memory: In bytes, beside the files that are mapped.
        disk: In bytes, for the results and the work folder together.
    """

    plans: dict[Path, Plan]
    work: Path
    is_measured: bool
    seconds: float
    memory: int
    disk: int

    @classmethod
    def of(cls, plans: dict[Path, Plan], needs: Needs, work: Path, is_measured: bool) -> "DryRun":
        return cls(
            plans=plans,
            work=work,
            is_measured=is_measured,
            seconds=needs.seconds(),
            memory=needs.memory + IDLE_BYTES,
            disk=needs.result + needs.scratch,
        )

    def __repr__(self) -> str:
        lines = []
        for path, plan in self.plans.items():
            weights = sum(weight.shape.numel() for weight in plan.weights)
            line = f"{path}: {len(plan.weights)} matrices of {weights:,} weights"
            if budget := plan.budget:
                bits = 8 * budget.limit / budget.parameters
                line += f", in {format_bytes(budget.limit)} ({bits:.2f} bits a weight)"
            lines.append(line + f"; {len(plan.skipped)} stay float" * bool(plan.skipped))
        earlier = ", which has this model's measurement" * self.is_measured
        return "\n".join(
            [
                *lines,
                f"Time: about {in_time(self.seconds)} on this CPU",
                f"Memory: about {format_bytes(self.memory)}, beside mapped files",
                f"Disk: about {format_bytes(self.disk)}",
                f"Work folder: {self.work}{earlier}",
            ]
        )
