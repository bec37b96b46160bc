"""Size against quality for whole language models: embpack's `size=` beside its peers.

    python benchmarks/whole_models.py                    # both models, then the plot
    python benchmarks/whole_models.py --only '76MB'      # some methods
    python benchmarks/whole_models.py --folder smol      # a model that is already quantized

Texts come from EMBPACK_DATA. Figures gather in the --results file, so a run can be done in parts.
AutoRound needs `pip install auto-round`.
"""

import argparse
import copy
import json
import math
import re
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import whole_models_peers as peers
from quality import DATA, ROOT, WINDOW, report_texts, windows_of
from quality_plot import plot
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import embpack
from embpack.api.models import make_request, sized
from embpack.evaluation.divergence import Divergence
from embpack.pipeline.allocate import allocate
from embpack.pipeline.apply import swap_in
from embpack.pipeline.fit import fit
from embpack.pipeline.measure import Measurement, measure
from embpack.pipeline.plan import Plan, plan
from embpack.tasks import task_of
from embpack.tasks.base import Task
from embpack.tasks.sampling import sample_ids

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
WIKIPEDIA_WINDOWS, OTHER_WINDOWS, MOST_CHARACTERS = 32, 4, 400_000
OURS = {
    SMOL: [
        *({"megabytes": size} for size in (76, 72, 62)),
        {"megabytes": 76, "fast": True},
        {"megabytes": 92, "target": "gguf"},
        {"megabytes": 80, "recipe": "16a4w"},
    ],
    GPT2: [{"megabytes": 69}],
}
LLAMA_CPP = {
    SMOL: ["Q4_K_M", "IQ4_XS", "IQ4_NL, IQ4_NL table"],
    GPT2: ["Q4_K_M", "IQ4_XS, IQ4_XS table"],
}

_SERIES = (
    ("embpack size", "embpack", "#1f5fbf", "o-"),
    ("embpack fast", "embpack, fast", "#7fa8e6", "o"),
    ("embpack gguf", "embpack, for gguf", "#1f5fbf", "s"),
    ("embpack 16a4w", "embpack, 16a4w", "#7b3fa0", "v"),
    ("llama.cpp", "llama.cpp, imatrix (weights only)", "#d95f02", "D"),
    ("AutoRound", "AutoRound", "#2a9d55", "^"),
)

Method = Callable[[], tuple[Any, int]]  # gives a model, and the bytes that it takes


def five_texts(tokenizer: Any) -> dict[str, list[Tensor]]:
    texts = {name: text[:MOST_CHARACTERS] for name, text in report_texts().items()}
    ids = torch.tensor(tokenizer.encode(texts.pop("Wikipedia"), verbose=False))
    others = {n: windows_of(text, tokenizer, OTHER_WINDOWS * WINDOW) for n, text in texts.items()}
    return {"Wikipedia": list(ids.split(WINDOW)[:WIKIPEDIA_WINDOWS])} | others


class Judge:
    """Keeps the float model's last hidden states, which are a hundredth the size of its logits."""

    def __init__(self, reference: Any, texts: dict[str, list[Tensor]]) -> None:
        self._head = reference.get_output_embeddings().weight.detach().clone()
        self._texts = {
            name: [(ids, reference.base_model(ids[None])[0][0]) for ids in windows]
            for name, windows in texts.items()
        }

    def figures(self, model: Any) -> dict[str, Any]:
        """KL(float ‖ model) a position for each text, and how far Wikipedia's perplexity rose."""
        sums = {
            name: torch.stack([self._window(model, *window) for window in windows]).mean(0)
            for name, windows in self._texts.items()
        }
        kl = {name: float(pair[0]) for name, pair in sums.items()}
        rise = math.expm1(sums["Wikipedia"][1])
        return {"mean": sum(kl.values()) / len(kl), "texts": kl, "perplexity": rise}

    def _window(self, model: Any, ids: Tensor, hidden: Tensor) -> Tensor:
        ours, theirs = model(ids[None], use_cache=False).logits[0], hidden @ self._head.T
        (divergence := Divergence()).add(ours, theirs)
        rise = cross_entropy(ours[:-1], ids[1:]) - cross_entropy(theirs[:-1], ids[1:])
        return torch.tensor([divergence.kl, rise])


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def methods_for(
    name: str, reference: Any, tokenizer: Any, folder: Path, programs: str | None
) -> dict[str, Method]:
    def stored() -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto")

    def planned(task: Task, **settings: Any) -> Plan:
        return plan(task, sized(task, make_request(settings)))

    @cache
    def measured(*, fast: bool) -> tuple[Task, Measurement]:
        """One serves every size and every target."""
        task = task_of(stored(), tokenizer)
        return task, measure(task, planned(task, size="auto", fast=fast))

    def quantized(megabytes: int, **settings: Any) -> Any:
        model = stored()
        if "recipe" in settings:  # in float32, as the command does it
            size = f"{megabytes}MB"
            embpack.quantize_model(model.float(), tokenizer=tokenizer, size=size, **settings)
            return model
        task, measurement = measured(fast=settings.get("fast", False))
        sized = planned(task, size=f"{megabytes}MB", **settings)
        swap_in(model, sized, fit(task, sized, allocate(sized, measurement), measurement))
        task_of(model).adopt_tables()
        return model

    def ours(settings: dict[str, Any]) -> tuple[Any, int]:
        model, path = quantized(**settings), folder / label(settings).replace(" ", "-")
        embpack.save(model, path, tokenizer=tokenizer, force=True)
        if settings.get("target") != "gguf":
            return embpack.load(path).float(), folder_bytes(path)
        embpack.export(model, None, path / "model.gguf", tokenizer=tokenizer, force=True)
        return model.float(), (path / "model.gguf").stat().st_size

    @cache
    def peer_files() -> tuple[Path, Path]:
        samples = sample_ids(reference, tokenizer, count=96, length=168, chat_share=1 / 4)
        peers.write_floats(reference, folder / "float.gguf")
        peers.write_importance(reference, samples.split(4), folder / "imatrix.dat")
        return folder / "float.gguf", folder / "imatrix.dat"

    def llama_cpp(kind: str) -> tuple[Any, int]:
        model = copy.deepcopy(reference)
        return model, peers.llama_cpp(model, kind, *peer_files(), programs)

    def auto_round() -> tuple[Any, int]:
        texts = (text[:MOST_CHARACTERS] for text in report_texts(tuning=True).values())
        windows = [ids for text in texts for ids in windows_of(text, tokenizer, 6 * WINDOW)]
        model = copy.deepcopy(reference)
        return model, peers.auto_round(model, tokenizer, windows)

    def label(settings: dict[str, Any]) -> str:
        way = settings.get("target") or settings.get("recipe") or "size"
        return f"{'fast' if settings.get('fast') else way} {settings['megabytes']}MB"

    return {
        **{f"embpack {label(each)}": partial(ours, each) for each in OURS[name]},
        **{f"llama.cpp {kind}": partial(llama_cpp, kind) for kind in LLAMA_CPP[name]},
        **({"AutoRound": auto_round} if name == SMOL else {}),
    }


def describe(figures: dict[str, Any]) -> str:
    each = ", ".join(f"{name} {kl:.4f}" for name, kl in figures["texts"].items())
    return f"KL {figures['mean']:.4f} ({each}), perplexity {figures['perplexity']:+.1%}"


def score(name: str, options: argparse.Namespace, record: Callable[..., None]) -> None:
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    judge = Judge(reference, five_texts(tokenizer))
    if options.folder:
        figures = judge.figures(embpack.load(options.folder).float())
        return print(f"{folder_bytes(options.folder) / 1e6:.2f} MB, {describe(figures)}")
    with tempfile.TemporaryDirectory() as folder:
        methods = methods_for(name, reference, tokenizer, Path(folder), options.llama_cpp)
        for method in filter(re.compile(options.only).search, methods):
            started = time.perf_counter()
            try:
                model, size = methods[method]()
            except ImportError as error:
                print(f"{method}: skipped. {error}")
                continue
            seconds = time.perf_counter() - started
            figures = judge.figures(model) | {"megabytes": size / 1e6}
            print(f"{method}: {size / 1e6:.2f} MB in {seconds:.0f} s, {describe(figures)}")
            record(name, method, figures)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=list(OURS), help="default: both")
    parser.add_argument("--only", default="", help="a regular expression for the methods")
    parser.add_argument("--folder", type=Path, help="measure this quantized --model, and no more")
    parser.add_argument("--llama-cpp", help="the folder of its programs (default: PATH)")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "whole_models.json")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "images" / "whole_models.png")
    options = parser.parse_args()
    if not DATA.is_dir():
        parser.error(f"no data folder at {DATA}; set EMBPACK_DATA")
    torch.set_grad_enabled(False)
    if options.folder:
        return score(options.model or SMOL, options, print)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}

    def record(model: str, method: str, figures: dict[str, Any]) -> None:
        results.setdefault(model, {})[method] = figures
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(results, indent=1))

    for name in [options.model] if options.model else OURS:
        score(name, options, record)
    if results:
        plot(results, options.plot, _SERIES, x="megabytes", x_label="MB of the model's file")


if __name__ == "__main__":
    main()
