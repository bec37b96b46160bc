"""`Target`: what embpack must know of a runtime, and the job that its methods are given."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

from torch import nn

from embpack.errors import InputError, MissingExtraError, first_line, options
from embpack.formats import AdaptiveFormat
from embpack.formats.targets import Contents, TargetFormats
from embpack.nn import module_kind
from embpack.quantizers.settings import Settings
from embpack.sources.opening import Origin
from embpack.sources.published import (
    load_tokenizer,
)
from embpack.tables import Table
from embpack.targets.checks import (
    RUNTIME_ERROR,
    SAME_FUNCTION_DB,
    Check,
    Reference,
    not_run,
    run_trials,
)
from embpack.targets.files import ExportRecord, Matrix, companion_folder, read_record
from embpack.tasks import task_of
from embpack.tasks.causal import Generation
from embpack.tasks.examples import ExampleInputs, FlatCall
from embpack.tasks.interface import TRIAL_TOKENS, ExportedGraphs, Interface, RunGraph
from embpack.tasks.runners import Runner
from embpack.tasks.tracing import untraced_copy

# What `Target.open` gives: the interface's graphs, or a module's flat call, or else a runner where
# the runtime has an interface of its own, such as its own cache.
Opened = RunGraph | FlatCall | Runner


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """A checked request. An option is unset unless the target's `options` list it.

    For `refusal` and `overhead`, both models are the user's own, which may still be float.
    """

    model: nn.Module  # a float32 copy in eval mode that shares the tables; free to change
    packed: nn.Module  # another, which nothing changes: what checks compare with
    interface_class: type[Interface] = ExampleInputs
    folder: bool = False  # the output is a folder
    inputs: tuple[Any, ...] = ()
    input_names: list[str] | None = None  # where the inputs were given by keyword
    tokenizer: Any = None
    dynamic_shapes: Any = None
    max_seq_len: int | None = None
    soc: str | None = None
    calibration: Iterable[Any] | None = None
    portable: bool = False
    into: Path | None = None
    all_tensors: bool = False
    check: bool = False  # the result is to be run in its runtime
    for_check: dict[str, Any] = field(default_factory=dict)  # what `write` leaves for `check`

    @cached_property
    def interface(self) -> Interface:
        """Each of its fields but the task is the job's field of that name."""
        names = {each.name for each in fields(self.interface_class)} - {"task"}
        given = {name: getattr(self, name) for name in names}
        return self.interface_class(task=task_of(self.packed, self.tokenizer), **given)

    @property
    def is_module(self) -> bool:
        """Whether the model comes with example inputs, and has no standard interface."""
        return self.interface_class is ExampleInputs

    @property
    def is_causal(self) -> bool:
        return issubclass(self.interface_class, Generation)


class Runnable(NamedTuple):
    """An export that is open for `embpack eval`."""

    runner: Runner
    tokenizer: Any
    origin: Origin | None


class Target:
    """One runtime. A subclass sets the first few attributes, and has `write` and `open`."""

    formats: ClassVar[TargetFormats]  # all that the pipeline knows of it
    runtime: ClassVar[str]  # as the checks name it
    suffix: ClassVar[str] = ""  # of its file, if it writes one
    folder: ClassVar[bool] = False  # it writes a folder at any path that lacks the suffix
    carries: ClassVar[tuple[type[Interface], ...]] = ()  # these interfaces, and their subclasses
    options: ClassVar[tuple[str, ...]] = ()  # the keywords of `export` that it takes
    recorded: ClassVar[bool] = True  # its details and the tokenizer go with it, for `embpack eval`
    takes_examples: ClassVar[bool] = True  # it traces a module on example inputs
    bounds_examples: ClassVar[bool] = False  # `max_seq_len` bounds their free sizes
    pools_tables: ClassVar[bool] = False  # a bare table becomes a bag, and not a lookup
    bytes_per_layer: ClassVar[int] = 0  # at most, of the graph around a Linear or a table

    @property
    def name(self) -> str:
        return self.formats.name

    def writes_folder(self, path: Path) -> bool:
        return self.folder and not (self.suffix and path.suffix.lower() == self.suffix)

    # Before any work

    def interface_refusal(self, job: ExportJob) -> str | None:
        """Why the interface does not cover this model, unless the runtime supplies the rest."""
        return job.interface.refusal()

    def refusal(self, job: ExportJob) -> str | None:
        """Why this model cannot go, whatever its tables' formats."""
        return None

    def suits(self, model: nn.Module) -> bool:
        """Whether a quantized model could go as it is, given that its formats are taken."""
        return True

    def overhead(self, job: ExportJob) -> int:
        """At most how many bytes of the export are not weights: its graph and its constants."""
        modules = list(job.model.modules())
        layers = sum(module_kind(module) is not None for module in modules)
        others = (
            m for m in modules if not isinstance(m, nn.Linear | nn.Embedding | nn.EmbeddingBag)
        )
        constants = sum(x.nbytes for module in others for x in module.buffers(recurse=False))
        return (layers + 8) * self.bytes_per_layer + constants

    def contents(self, job: ExportJob) -> Contents | None:
        """In place of `overhead`, for a file that leaves weights out or limits their formats."""
        return None

    # Writing

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        """Write the file, or fill the empty folder. Returns what `open` must know, for the record.

        An export with a standard interface records `max_seq_len`, the most tokens that it takes.
        """
        raise NotImplementedError

    def write_beside(self, job: ExportJob, path: Path) -> list[str]:
        """Add to the companion folder what other programs need. Returns notes on that."""
        return []

    def holds_model(self, file: Path, path: Path) -> bool:
        """Whether a file of the export at `path` has weights or a graph to ship, and so counts."""
        return file.suffix == ".safetensors" or (
            bool(self.suffix) and self.suffix in file.name.lower()
        )

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        """Code that loads the export from its final place."""
        raise NotImplementedError

    def matrices(self, path: Path) -> list[Matrix]:
        """For `embpack inspect`. A traced graph does not keep their names, so the record does."""
        return read_record(path).matrices if companion_folder(path).is_dir() else []

    # Running

    def open(self, path: Path, record: ExportRecord) -> Opened:
        """The export in its runtime, for `check` and for `load`."""
        raise NotImplementedError

    def load(self, path: Path, tokenizer: Any) -> Runnable:
        if not self.recorded:
            raise InputError(
                f"cannot run {path}: embpack does not evaluate exports for {self.name}"
            )
        record, folder = read_record(path), companion_folder(path)
        if record.is_module:
            raise InputError(f"cannot run {path}: it was exported for example inputs")
        tokenizer = load_tokenizer(str(folder)) or tokenizer
        interface, runner = record.interface, self.open(path, record)
        if not isinstance(runner, Runner):
            run = cast(RunGraph, runner)
            runner = interface.runner(ExportedGraphs(run, record.details, folder, tokenizer))
        return Runnable(runner, tokenizer, Origin(**record.origin) if record.origin else None)

    def check(self, job: ExportJob, path: Path, record: ExportRecord) -> list[Check]:
        """Run the interface's trials on what was written, before it takes its place."""
        try:
            opened = self.open_for_check(path, record)
        except MissingExtraError as error:
            return [*self.read_back(path, record), not_run(self.runtime, error)]
        except Exception as error:  # no runtime's errors have a narrower base
            return [Check(self.runtime, RUNTIME_ERROR, "failed", first_line(error))]
        return run_trials(
            *(job.interface, self.runtime, opened, self.least_db(job)),
            tokens=self.trial_tokens(job, record),
            reference=self.reference(job, record),
            twin=self.in_pytorch(job),
        )

    def open_for_check(self, path: Path, record: ExportRecord) -> Opened:
        return self.open(path, record)

    def least_db(self, job: ExportJob) -> float:
        """The agreement that the check demands, unless `round_like_runtime` costs more."""
        return SAME_FUNCTION_DB

    def round_like_runtime(self, job: ExportJob, model: nn.Module, record: ExportRecord) -> None:
        """Make `model`, a float32 copy of the packed one, round as the runtime does.

        The check compares the export with it, and allows about as much as this rounding changes.
        """

    def reference(self, job: ExportJob, record: ExportRecord) -> Reference:
        self.round_like_runtime(job, model := untraced_copy(job.packed), record)
        return lambda trial: trial.expected(model)

    def trial_tokens(self, job: ExportJob, record: ExportRecord) -> int:
        return job.interface.trial_tokens(record.details.get("max_seq_len", TRIAL_TOKENS))

    def in_pytorch(self, job: ExportJob) -> Opened | None:
        """What was traced, as `open` would give it. It tells another function from rounding."""
        return None if job.is_module else job.interface.run

    def read_back(self, path: Path, record: ExportRecord) -> list[Check]:
        """What can be checked where the runtime is not installed."""
        return []


def _nearest_settings(table: Table, target: TargetFormats) -> dict[str, object] | None:
    """The settings nearest to the table's own that the quantizer accepts for `target`."""
    fmt = table.format
    if isinstance(fmt, AdaptiveFormat) and target.tiers:
        return {"budget": min(max(round(table.bits_per_weight, 2), 2.5), 8.5)}
    size = table.bits_per_weight if isinstance(fmt, AdaptiveFormat) else fmt.bits
    own = None if isinstance(fmt, AdaptiveFormat) else fmt.group_size
    for bits in sorted((4, 8, 2), key=lambda bits: abs(bits - size)):
        for group_size in (own, None):
            try:
                found = Settings(bits=bits, group_size=group_size, target=target)
                return {"bits": bits, "group_size": found.packed_format(table.width).group_size}
            except ValueError:
                continue
    return None


def require_supported(name: str, table: Table, target: TargetFormats) -> None:
    """Refuse a table that `target` does not take, and name the settings that would work."""
    if target.takes(table.format):
        return
    problem = f"{target} does not take {name} ({table.format}; width {table.width}). "
    settings = _nearest_settings(table, target)
    remedy = "No format of that width suits it."
    if settings is not None:
        remedy = f"Quantize the float model again with {options(**settings, target=target.name)}."
    raise InputError(f"{problem}It takes {target.summary}. {remedy}")
