"""`quantize --export`: exports the fresh model, and measures the file in its own runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from embpack import evaluation, exporters
from embpack.errors import Error, InputError
from embpack.evaluation.wording import describe
from embpack.exporters.request import check_options
from embpack.model import Kind
from embpack.progress import note


class Shipped(NamedTuple):
    exported: exporters.Exported
    results: dict[str, Any]  # empty if the runtime could not give them


@dataclass(frozen=True, kw_only=True)
class Shipment:
    path: Path
    target: str
    check: bool
    force: bool
    options: Mapping[str, Any]  # of `export`

    def check_destination(self, *models: str | Path | None) -> None:
        check_options(self.target, self.options)
        exporters.check_destination(self.target, self.path, force=self.force, models=models)

    def check_model(self, kind: Kind) -> None:
        """Refuse a model that the target cannot carry, while it is still float."""
        folder, task = (
            exporters.EXPORTERS[self.target].writes_folder(self.path),
            self.options["task"],
        )
        if refusal := exporters.refusal_of(
            kind.model, self.target, task=task, folder=folder, tokenizer=kind.tokenizer
        ):
            raise InputError(refusal)

    def ship(self, kind: Kind, reference: Any) -> Shipped:
        results: dict[str, Any] = {}

        def measure(draft: Path) -> dict[str, str]:
            note("Comparing the export with the float model")
            sample = exporters.EXPORTERS[self.target].evaluated
            try:
                results.update(
                    evaluation.summarize(draft, reference, tokenizer=kind.tokenizer, sample=sample)
                )
            except Error as error:
                note(f"Not measured in its runtime: {error}".replace(str(draft), str(self.path)))
            rows = (
                row for name in results if name != "prompt" for row in describe(name, results[name])
            )
            return {label: text for label, text in rows if label}

        note(f"Exporting to {self.path}")
        exported = exporters.run_export(
            kind.model,
            None,
            self.path,
            target=self.target,
            tokenizer=kind.tokenizer,
            check=self.check,
            force=self.force,
            measure=measure if self.check else None,
            **self.options,
        )
        return Shipped(exported, results)
