"""What a GGUF file says of itself: its source, its licence, how to sample it, and its types."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from embpack.sources.credits import credits_of
from embpack.targets.base import ExportJob
from embpack.targets.files import Matrix
from embpack.targets.gguf.runtime import SOURCE_KEY
from embpack.targets.gguf.tables import type_block

# By transformers' names: the name in GGUF, and what `generate` takes if the model states none.
_SAMPLING = {
    "temperature": ("temp", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("penalty_repeat", 1.0),
}
_LEAST_SHARE = 0.9  # of the matrices' weights, for one type to name the file


def sampling_of(model: Any) -> dict[str, Any]:
    """By transformers' names. A model that says nothing of sampling leaves it to the runtime."""
    config, found = getattr(model, "generation_config", None), {}
    samples = getattr(config, "do_sample", None)
    for name, (_, default) in _SAMPLING.items():
        if (value := getattr(config, name, None)) is not None or samples:
            found[name] = default if value is None else type(default)(value)
    return found | ({"temperature": 0.0} if samples is False else {})


def published_keys(job: ExportJob) -> dict[str, Any]:
    """By the names of `gguf.GGUFWriter`'s `add_` methods."""
    credits, sampling = credits_of(job.packed), sampling_of(job.packed) if job.is_causal else {}
    return {
        "license": credits.license,
        "license_name": credits.license_name,
        "license_link": credits.license_link,
        "languages": credits.language or None,
        "tags": ["embpack", job.interface.tag],
    } | {f"sampling_{_SAMPLING[name][0]}": value for name, value in sampling.items()}


def named_by_types(
    keys: dict[str, Any], tensors: Iterable[tuple[Any, str]], remark: str
) -> dict[str, Any]:
    """A file of mixed types gets no `file_type`, since each stands for a recipe of llama.cpp's."""
    weights, nbytes = Counter[str](), 0
    for data, kind in (tensor for tensor in tensors if tensor[0].dim() > 1):
        block, block_bytes = type_block(kind)
        weights[kind] += data.numel() * block // block_bytes
        nbytes += data.numel()
    shares = {kind: count / weights.total() for kind, count in weights.most_common()}
    bits = f"{8 * nbytes / weights.total():.2f} bits a weight"
    listed = ", ".join(f"{share:.1%} {kind}" for kind, share in shares.items())
    keys = keys | {"description": f"Quantized with embpack to {bits}: {listed}. {remark}".strip()}
    if max(shares.values()) < _LEAST_SHARE:
        keys["name"] = f"{keys['name']} (mixed types, {bits})"
        del keys["file_type"]
    return keys


def add_source(writer: Any, job: ExportJob) -> None:
    if not (credits := credits_of(job.packed)).name:
        return
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, credits.name)
    if hub_name := credits.base_model:
        writer.add_base_model_organization(0, hub_name.partition("/")[0])
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{hub_name}")
        writer.add_string(SOURCE_KEY, hub_name)


def stored_matrices(reader: Any) -> Iterator[Matrix]:
    """Of any GGUF file. A layer's experts are one."""
    for tensor in (tensor for tensor in reader.tensors if len(tensor.shape) > 1):
        width, count = int(tensor.shape[0]), int(tensor.n_elements)
        kind = tensor.tensor_type.name
        yield Matrix([tensor.name], count // max(width, 1), width, int(tensor.n_bytes), kind)
