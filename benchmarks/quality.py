"""Size against quality, with only the token table quantized, beside other libraries.

    python benchmarks/quality.py                       # both LMs, then docs/images/quality.png
    python benchmarks/quality.py --only 'budget 3'     # some methods
    python benchmarks/quality.py --text ru=FILE        # a further text, outside the mean
    python benchmarks/quality.py --encoder             # STS-B for a sentence encoder

Texts come from EMBPACK_DATA. llama.cpp's types need libggml-base, on the loader's path or named
by GGML_BASE_LIBRARY. Figures gather in the --results file, so a run can be done in parts.
"""

import argparse
import copy
import inspect
import json
import os
import re
import tarfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import quality_peers as peers
import torch
from quality_plot import plot
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import embpack
from embpack.api.models import make_request
from embpack.evaluation.divergence import Divergence
from embpack.pipeline.measure import measure
from embpack.pipeline.plan import plan
from embpack.quantizers import Settings, Statistics, fit
from embpack.sources.opening import open_model
from embpack.tasks import task_of

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("EMBPACK_DATA", ROOT.parent / "shared" / "data"))
MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BUDGETS = (4.25, 3.0, 2.5, 2.0)
WINDOW = 512


def report_texts(*, tuning: bool = False) -> dict[str, str]:
    """WikiText's test set and the second half of each other text: nothing was tuned on these.

    For `tuning`, its validation set and the first halves.
    """
    files = {"English": "en_alice", "German": "de_verwandlung", "Chinese": "zh_wiki_sentences"}
    whole = {n: (DATA / "text" / f"{file}.txt").read_text("utf-8-sig") for n, file in files.items()}
    whole["Python"] = inspect.getsource(tarfile)
    wikipedia = DATA / "wikitext2" / f"wiki.{'valid' if tuning else 'test'}.raw"
    halves = {n: t[: len(t) // 2] if tuning else t[len(t) // 2 :] for n, t in whole.items()}
    return {"Wikipedia": wikipedia.read_text("utf-8")} | halves


def windows_of(text: str, tokenizer: Any, tokens: int) -> list[Tensor]:
    """Windows spread evenly over the text."""
    windows = torch.tensor(tokenizer.encode(text, verbose=False)).split(WINDOW)
    whole = [window for window in windows if len(window) == WINDOW] or list(windows)
    count = min(len(whole), -(-tokens // WINDOW))
    return [whole[index * len(whole) // count] for index in range(count)]


def methods_for(model: Any) -> dict[str, Callable[[], peers.Result]]:
    weight = model.get_input_embeddings().weight.detach().clone()

    @cache
    def statistics() -> Statistics:
        """What `quantize_model(model)` learns by itself. llama.cpp is given the same."""
        planned = plan(task := task_of(model), make_request({}))
        return measure(task, planned).statistics(planned.weights[0])

    def ours(**settings: Any) -> peers.Result:
        table = fit(weight, Settings(**settings), statistics())
        return table.dequantize(), table.bits_per_weight

    def llama_cpp(kind: str) -> peers.Result:
        return peers.llama_cpp(weight, kind, statistics().hessian.diagonal())

    return {
        **{f"embpack budget {budget}": partial(ours, budget=budget) for budget in BUDGETS},
        "embpack trellis, budget 2.0": partial(ours, budget=2.0, codes="trellis"),
        "embpack tiers 2, 4, 8": partial(ours, budget=4.25, tiers=(2, 4, 8)),
        "embpack bits 4, groups of 32": partial(ours, bits=4, group_size=32),
        "llama.cpp IQ4_NL, imatrix": partial(llama_cpp, "IQ4_NL"),
        "llama.cpp Q4_0, imatrix": partial(llama_cpp, "Q4_0"),
        "torchao int4, groups of 32": partial(peers.torchao_int4, weight),
        **{f"PyTorch rowwise {b}-bit": partial(peers.pytorch_rows, weight, b) for b in (8, 4, 2)},
    }


def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    return model(ids[None], use_cache=False).logits[0].log_softmax(1)


def mean_kl(model: Any, windows: list[tuple[Tensor, Tensor]]) -> float:
    """KL(float ‖ model) a position, from each window's ids and the float log-probabilities."""
    divergence = Divergence()
    for ids, reference in windows:
        divergence.add(log_probabilities(model, ids), reference)
    return divergence.kl


def score(name: str, options: argparse.Namespace, record: Callable[..., None]) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer, changed, standard = (
        AutoTokenizer.from_pretrained(name),
        copy.deepcopy(model),
        report_texts(),
    )
    further = {label: Path(file).read_text("utf-8-sig") for label, file in options.text}
    texts = {
        label: [
            (w, log_probabilities(model, w)) for w in windows_of(text, tokenizer, options.tokens)
        ]
        for label, text in (standard | further).items()
    }
    for method, quantize in methods_for(model).items():
        if not re.search(options.only, method):
            continue
        try:
            weight, bits = quantize()
        except ImportError as error:
            print(f"{method}: skipped. {error}")
            continue
        changed.get_input_embeddings().weight.copy_(weight)  # and so the tied head
        kl = {label: mean_kl(changed, windows) for label, windows in texts.items()}
        mean = sum(kl[label] for label in standard) / len(standard)
        each = ", ".join(f"{label} {value:.4f}" for label, value in kl.items())
        print(f"{name}, {method}: {bits:.2f} bits, mean KL {mean:.4f} ({each})", flush=True)
        record(name, method, {"bits": bits, "mean": mean, "texts": kl})


def measure_encoder(budget: float, size: str) -> None:
    def show(label: str, model: Any) -> None:
        for language in ("en", "zh"):
            pairs = DATA / "stsb" / f"stsb-{language}-test.csv"
            figures = embpack.evaluate(model, None, methods=["similarity"], pairs=pairs)
            spearman = 100 * figures["similarity"]["spearman"]
            print(f"{label}, STS-B {language}: Spearman {spearman:.2f}", flush=True)

    show("float", open_model(ENCODER, dtype=torch.float32).model)
    for name, value in {"budget": budget, "size": size}.items():
        model = open_model(ENCODER, dtype=torch.float32).model
        embpack.quantize_model(model, **{name: value})
        show(f"{name} {value}", model)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS, help="causal LMs with a tied head")
    parser.add_argument("--only", default="", help="a regular expression for the methods")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--text", action="append", default=[], type=lambda s: s.split("=", 1))
    parser.add_argument("--encoder", nargs="?", type=float, const=2.25, metavar="BUDGET")
    parser.add_argument("--size", default="40MB", help="of the whole encoder")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "quality.json")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "images" / "quality.png")
    options = parser.parse_args()
    if not DATA.is_dir():
        parser.error(f"no data folder at {DATA}; set EMBPACK_DATA")
    torch.set_grad_enabled(False)
    if options.encoder:
        return measure_encoder(options.encoder, options.size)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}

    def record(model: str, method: str, figures: dict[str, Any]) -> None:
        results.setdefault(model, {})[method] = figures
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(results, indent=1))

    for name in options.models:
        score(name, options, record)
    if results:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
