"""`embpack quantize --max-kl` and `--min-cosine`, as a way of quantizing for the workflow."""

from dataclasses import dataclass, replace

from embpack.api.workflow import Job, plan_job
from embpack.errors import InputError
from embpack.integrations.opening import OpenedModel
from embpack.model import Report
from embpack.quantizers.settings import MOST_BUDGET
from embpack.sizing import Goal, Search
from embpack.sizing.choosing import quantize_to_goal


@dataclass
class GoalQuantizer:
    """Searches for a budget, and keeps the search for the summary and the report."""

    goal: Goal
    search: Search | None = None

    def prepare(self, job: Job) -> Job:
        """The job with a budget for the search to vary. Refuses flags that also set a size."""
        if job.settings.wants_packed or job.settings.budget is not None:
            raise InputError(
                "--max-kl and --min-cosine choose the budget: "
                "leave out --budget, --bits, --group-size and --grid"
            )
        if self.goal.min_cosine is not None and job.calibration is None:
            raise InputError("--min-cosine needs texts to measure on: --calibration FILE")
        return replace(job, settings=replace(job.settings, budget=MOST_BUDGET))

    def __call__(self, job: Job, opened: OpenedModel) -> Report:
        report, self.search = quantize_to_goal(
            opened.model,
            plan_job(job, opened),
            self.goal,
            tokenizer=opened.tokenizer,
            calibration=job.calibration,
            seed=job.settings.seed,
            progress=job.progress,
        )
        return report
