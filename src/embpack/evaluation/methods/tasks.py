"""lm-eval's tasks, on the model and on the reference."""

from typing import Any

from embpack.errors import InputError, option, refusing
from embpack.evaluation.harness.loading import load_tasks
from embpack.evaluation.options import Options
from embpack.evaluation.registry import Figures, register_method
from embpack.evaluation.run import Run
from embpack.evaluation.runners import LogitsRunner

FEWSHOT_SEED = 1234  # lm-eval's default
BOOTSTRAP_ITERATIONS = 1000


def _load(options: Options) -> Any:
    if not options.tasks:
        raise InputError(f"method tasks needs the names of some: {option('tasks', ['wikitext'])}")
    with refusing("lm-eval cannot load the tasks", KeyError):
        loaded = load_tasks(options.tasks, options.include_path)
    for task in loaded["tasks"].values():
        own = task.get_config("num_fewshot")
        # As in lm-eval, a task that asks for no examples gets none.
        if own is None or (own != 0 and options.num_fewshot is not None):
            task.set_config("num_fewshot", options.num_fewshot or 0)
    return loaded


@register_method("tasks", runner=LogitsRunner, needs_reference=False, prepare=_load)
def tasks(run: Run) -> Figures:
    ours, *theirs = (_scores(run, runner) for runner in run.runners)
    return {
        task: {**scores, "reference": theirs[0][task] if theirs else None}
        for task, scores in ours.items()
    }


def _scores(run: Run, runner: LogitsRunner) -> dict[str, dict[str, float]]:
    from lm_eval import evaluate

    from embpack.evaluation.harness.model import RunnerLM

    for task in run.prepared["tasks"].values():
        task.set_fewshot_seed(FEWSHOT_SEED)  # both models must see the same examples
    with refusing("lm-eval cannot run the tasks"):
        output = evaluate(
            RunnerLM(runner, run),
            run.prepared,
            limit=run.options.limit,
            bootstrap_iters=BOOTSTRAP_ITERATIONS,
            log_samples=False,
        )
    # lm-eval names a figure "metric,filter", and the filter is usually "none".
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in figures.items()
            if "," in name and not isinstance(value, str)
        }
        for task, figures in output["results"].items()
    }
