"""Finds a model's files, in a folder or on the hub, and opens them without running their code."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError

from embpack.errors import HubError, InputError, MissingFileError, first_line, refusing
from embpack.integrations.sentence_transformers import load_pipeline, owners_of_tables
from embpack.integrations.transformers.provenance import record_revision
from embpack.sizes import format_bytes, host_memory
from embpack.storage import read_header, settle
from embpack.storage.header import describe_file

DECODED_METHOD = "mxfp4"  # gpt-oss is published in this form alone, so it counts as its float model
_TOKENIZER_FILES = (
    "tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt",
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)  # fmt: skip
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
NESTED_FILES = ("additional_chat_templates/*.jinja", "*_tokenizer/*")
_VOCABULARY_PARTS = (
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "normalizer.json",
)
_SETTINGS_FILES = (
    "generation_config.json", "sentence_bert_config.json", "tokenizer_config.json",
    "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip


def companion_files(folder: Path) -> list[str]:
    """The files there that a tokenizer or a processor would read."""
    patterns = (*_TOKENIZER_FILES, *_VOCABULARY_PARTS, *PROCESSOR_FILES, *TEMPLATE_FILES)
    found = (file for pattern in (*patterns, NESTED_FILES[0]) for file in folder.glob(pattern))
    return [file.relative_to(folder).as_posix() for file in found]


@contextmanager
def _asking_the_hub(name: str, what: str) -> Iterator[None]:
    """A 404 for something in the model ends the block quietly. Any other failure is an error."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise HubError(
            f"{name} is gated: accept its terms on its hub page, and log in with `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError as error:
        raise MissingFileError(f"{name} has no such revision: {first_line(error)}") from None
    except errors.RepositoryNotFoundError as error:
        raise MissingFileError(
            f"found no model {name}, as a folder or on the hub (a private one needs "
            f"`hf auth login`): {first_line(error)}"
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return
        raise HubError(
            f"the hub did not give {what} of {name}: {first_line(cause or error)}. "
            "Try again, or set HF_HUB_OFFLINE=1 to make do with the cache"
        ) from None


def _download(name: str, file: str, revision: str | None) -> Path | None:
    """None if there is none. Offline, the cache has what there is."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)  # no text after an earlier 404
    if is_offline_mode() or (cached is not None and re.fullmatch("[0-9a-f]{40}", revision or "")):
        return Path(cached) if isinstance(cached, str) else None
    with _asking_the_hub(name, file):
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except errors.LocalEntryNotFoundError:
            if cached is None:
                raise
    return None


def find_file(name: str, file: str, *, revision: str | None = None) -> Path | None:
    """A file of a folder or of a hub model, if it has one."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    if Path(name).is_dir():
        settle(name)
        return Path(name, file) if Path(name, file).is_file() else None
    if Path(name).exists():
        raise InputError(f"{name} is a file; a model is a folder or a hub name")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise MissingFileError(f"no such model folder: {name}") from None
    return _download(name, file, revision)


def find_files(
    name: str, patterns: Sequence[str], *, revision: str | None = None
) -> dict[str, Path]:
    """The files of a folder or of a hub model that match, by their names in it."""
    from huggingface_hub import is_offline_mode, snapshot_download

    config = find_file(name, "config.json", revision=revision)
    if config is None:
        return {}
    globs = [pattern for pattern in patterns if "*" in pattern]
    for file in set(patterns).difference(globs):
        find_file(name, file, revision=revision)
    if globs and not (Path(name).is_dir() or is_offline_mode()):
        with _asking_the_hub(name, "the files"):
            snapshot_download(name, revision=revision, allow_patterns=globs)
    found = (file for pattern in patterns for file in config.parent.glob(pattern) if file.is_file())
    return {file.relative_to(config.parent).as_posix(): file for file in found}


def _why_no_model(name: str, revision: str | None) -> str:
    """What stands under a name that has no config.json."""
    from huggingface_hub import is_offline_mode, try_to_load_from_cache

    if adapter := find_file(name, "adapter_config.json", revision=revision):
        with refusing(f"cannot read {adapter}", AttributeError):
            base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or "a model"
        return (
            f"{name} is a peft adapter for {base}, and not a whole model: merge it with "
            "merge_and_unload, and save the result"
        )
    if Path(name).is_dir():
        files = (file for file in sorted(Path(name).iterdir()) if file.suffix != ".json")
        held = (f"; {file} is {kind}" for file in files if (kind := describe_file(file)))
        return f"found no model {name}: there is no config.json{next(held, '')}"
    cause = "there is no config.json"
    if is_offline_mode() and not try_to_load_from_cache(name, "config.json", revision=revision):
        cause = "it is not in the cache, and HF_HUB_OFFLINE forbids a download"
    return f"found no model {name}, as a folder or on the hub: {cause}"


def load_config(name: str, *, revision: str | None = None) -> Any:
    from transformers import AutoConfig

    if find_file(name, "config.json", revision=revision) is None:
        raise MissingFileError(_why_no_model(name, revision))
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # a wrong field raises whatever its validator likes
        raise InputError(f"cannot read the config.json of {name}: {first_line(error)}") from None


def model_class(config: Any) -> Any:
    """The class that the model was saved from, so that its head is kept."""
    import transformers

    architecture = (config.architectures or [""])[0]
    saved = getattr(transformers, architecture, None)
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    # An old or a user's class. The config knows which stock class has the same kind of head.
    if getattr(config, "is_encoder_decoder", False):
        heads = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    elif architecture.endswith("MaskedLM"):
        heads = transformers.MODEL_FOR_MASKED_LM_MAPPING
    elif architecture.endswith(("CausalLM", "LMHeadModel")):
        heads = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    else:
        heads = {}
    return heads.get(type(config)) or transformers.AutoModel


def float_skeleton(name: str) -> Any:
    """A float model's shapes and ties, with no weights fetched; None if config.json lacks them."""
    if find_file(name, "config.json") is None and find_file(name, "modules.json") is not None:
        return None
    config = load_config(name)
    return None if hasattr(config, "quantization_config") else _skeleton(config)


def _skeleton(config: Any) -> Any:
    saved = model_class(config)
    with torch.device("meta"):
        model = saved.from_config(config) if hasattr(saved, "from_config") else saved(config)
    return model.to(config.dtype or torch.float32)


def _decode_on_loading(name: str, config: Any, dtype: torch.dtype | None) -> None:
    """The floats cannot stay mapped from the file, so they must all fit in memory."""
    config.quantization_config["dequantize"] = True
    needed = _skeleton(config).num_parameters() * (dtype or torch.bfloat16).itemsize
    if needed > (free := host_memory()):
        raise InputError(
            f"{name} is decoded to floats first, which needs {format_bytes(needed)} of memory, "
            f"and {format_bytes(free)} is free"
        )


def _stamps(name: str) -> list[tuple[int, int]]:
    """Every save replaces these files."""
    files = (Path(name, file) for file in ("config.json", "modules.json"))
    return [(file.stat().st_ino, file.stat().st_mtime_ns) for file in files if file.is_file()]


@contextmanager
def reading_weights_of(name: str) -> Iterator[None]:
    """Say which file is damaged, which the libraries do not; and refuse a mix of two saves."""
    settle(name)
    before = _stamps(name)
    try:
        yield
    except (SafetensorError, UnpicklingError, EOFError) as error:
        for file in sorted(Path(name).rglob("*.safetensors")):
            read_header(file)
        cause = "it is damaged, or holds code, which is never run"
        raise InputError(f"cannot read a weights file of {name}: {cause}") from error
    finally:
        if _stamps(name) != before:
            raise InputError(f"{name} was saved anew while it was being read: load it again")


def load_model(name: str, dtype: torch.dtype | None = None, *, revision: str | None = None) -> Any:
    """A float or quantized model, with no weight left random."""
    import_module("embpack.integrations.transformers.quantizer")  # registers the method
    with reading_weights_of(name):
        config = load_config(name, revision=revision)
        if quantization_method(name, revision) == DECODED_METHOD:
            _decode_on_loading(name, config, dtype)
        model, loading = model_class(config).from_pretrained(
            name,
            config=config,
            revision=revision,
            dtype=dtype or "auto",
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # refused below, with the names
            output_loading_info=True,
        )
    for key, stored, expected in sorted(loading["mismatched_keys"]):
        raise InputError(f"{name}: {key} is {list(stored)}, but config.json gives {list(expected)}")
    # Sentence encoders are often published without the pooler, which they do not use.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise InputError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    record_revision(model, find_file(name, "config.json", revision=revision))
    return model


def _read_json(name: str, file: str, kind: type, revision: str | None) -> Any:
    path = find_file(name, file, revision=revision)
    try:
        return kind(json.loads(path.read_bytes()) if path else ())
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def fetch_settings(name: str, revision: str | None) -> None:
    """The libraries take any failure to fetch one of these for its absence, and use defaults."""
    modules = _read_json(name, "modules.json", list, revision)
    paths = (module.get("path") for module in modules if isinstance(module, dict))
    for file in (*_SETTINGS_FILES, *(f"{path}/config.json" for path in paths if path)):
        find_file(name, file, revision=revision)


def quantization_method(name: str, revision: str | None) -> str | None:
    """As config.json names it. Reading that needs none of the method's packages."""
    config = _read_json(name, "config.json", dict, revision)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and isinstance(record := part.get("quantization_config"), dict):
            return str(record.get("quant_method", "another method"))
    return None


def load_sentence_model(name: str, dtype: torch.dtype | None, *, revision: str | None) -> Any:
    """A float or quantized sentence-transformers model."""
    with reading_weights_of(name):
        settings = _read_json(name, "config_sentence_transformers.json", dict, revision)
        modules = _read_json(name, "modules.json", list, revision)
        model = load_pipeline(name, settings.get("model_type"), modules, revision)
    for inner in owners_of_tables(model):
        record_revision(inner, find_file(name, "modules.json", revision=revision))
    return model.eval() if dtype is None else model.eval().to(dtype)


def stock_tokenizer(name: str, revision: str | None = None) -> Any:
    """As transformers builds it. None where there is none, since it would make up an empty one."""
    from transformers import AutoTokenizer

    if not any(find_file(name, file, revision=revision) for file in _TOKENIZER_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises plain Exception for a damaged file
        raise InputError(f"cannot read the tokenizer of {name}: {first_line(error)}") from None


def load_tokenizer_file(path: Path) -> Any:
    """A tokenizer.json, with the special tokens that the settings beside it name."""
    from transformers import PreTrainedTokenizerFast

    if not path.is_file():
        raise MissingFileError(f"there is no tokenizer file {path}")
    if path.name in _TOKENIZER_FILES and path.with_name("tokenizer_config.json").is_file():
        return stock_tokenizer(str(path.parent))
    with refusing(f"cannot read {path} as a tokenizer.json", Exception):  # tokenizers has no others
        return PreTrainedTokenizerFast(tokenizer_file=str(path))


def public_name(source: str | None) -> str | None:
    """`source` if it is a hub name. A folder's path is private, and of no use to others."""
    is_public = source and re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not Path(source).exists()
    return source if is_public else None
