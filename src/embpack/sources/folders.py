"""Saves a model as a folder, atomically: with its tokenizer, its processor and its trimming."""

import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from torch import nn

from embpack.errors import InputError, refusing
from embpack.integrations.sentence_transformers import (
    check_reloadable,
    is_sentence_transformer,
    owners_of_tables,
)
from embpack.integrations.transformers.internals import has_loaded_adapter
from embpack.integrations.transformers.provenance import (
    concealed,
    fingerprint_of,
    inherit_fingerprint,
    revealed,
    revision_of,
)
from embpack.integrations.transformers.structure import outermost_models, vocabulary_size
from embpack.nn.swap import packed_tables
from embpack.sources import hub
from embpack.sources.published import (
    as_published,
    load_tokenizer,
    processor_as_published,
)
from embpack.storage import MODEL_FILE, staged_folder
from embpack.storage.header import tidy_file
from embpack.storage.paths import listed_files
from embpack.storage.saving import INDEX_FILE
from embpack.texts import FilePath

MAP_FILE = "vocabulary_map.json"

_GENERATION_FILE = "generation_config.json"
# Files of an earlier model or tokenizer that would be read together with the new one's.
_MODEL_FILES = (MODEL_FILE, INDEX_FILE, _GENERATION_FILE, "modules.json")
_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", *hub.TEMPLATE_FILES)


@dataclass(frozen=True, kw_only=True)
class VocabularyMap:
    """What a trimmed model remembers of the whole one: each new id's old id."""

    source: str | None  # the whole model's folder or hub name
    source_revision: str | None
    source_fingerprint: str | None
    source_rows: int
    old_ids: Sequence[int]  # rising

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            read = cls(**json.loads(path.read_text(encoding="utf-8-sig")))
            numbers = (-1, *read.old_ids, read.source_rows)
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        names = read.source, read.source_revision, read.source_fingerprint
        if not all(isinstance(name, str | None) for name in names):
            raise InputError(f"{path} is damaged: its source must be text")
        if not all(type(b) is int and a < b for a, b in pairwise(numbers)):
            raise InputError(f"{path} is damaged: old_ids must rise from 0 to below source_rows")
        return replace(read, source=revealed(read.source))

    def write(self, folder: Path) -> None:
        fields = asdict(self) | {"source": concealed(self.source)}
        (folder / MAP_FILE).write_text(json.dumps(fields, separators=(",", ":")) + "\n")


def vocabulary_map(model: Any) -> VocabularyMap | None:
    """None unless the model was trimmed, or was loaded from a folder that was."""
    if "vocabulary_map" in vars(model):
        return model.vocabulary_map
    for reader in owners_of_tables(model)[:1]:
        with suppress(FileNotFoundError):
            if (name := getattr(reader, "name_or_path", None)) and not Path(name).is_file():
                path = hub.find_file(name, MAP_FILE, revision=revision_of(reader))
                return VocabularyMap.read(path) if path else None
    return None


def mark_trimmed(trimmed: Any, tokenizer: Any, whole: Any, old_ids: list[int], rows: int) -> None:
    """Its name still leads to the whole vocabulary, so it carries its own tokenizer and map."""
    (reader,), (new_reader,) = map(owners_of_tables, (whole, trimmed))
    inherit_fingerprint(new_reader, fingerprint := fingerprint_of(reader))
    if not hasattr(type(trimmed), "tokenizer"):
        trimmed.tokenizer = tokenizer
    if (earlier := vocabulary_map(whole)) is not None:  # the map leads to the first model
        trimmed.vocabulary_map = replace(earlier, old_ids=[earlier.old_ids[i] for i in old_ids])
        return
    name = getattr(reader, "name_or_path", None) or None
    trimmed.vocabulary_map = VocabularyMap(
        source=str(Path(name).resolve()) if name and Path(name).exists() else name,
        source_revision=revision_of(reader),
        source_fingerprint=fingerprint,
        source_rows=rows,
        old_ids=old_ids,
    )


def _stale_files(folder: Path, *, new_tokenizer: bool, trimmed: bool) -> Iterator[str]:
    """Those of a model that another program saved there. Ours are listed."""
    if (folder / "config.json").exists():
        yield from _MODEL_FILES
        yield from (file.name for file in folder.glob("model-*-of-*.safetensors"))
        if new_tokenizer and (_is_users(folder, "config.json") or _has_users_tokenizer(folder)):
            yield from _TOKENIZER_FILES
        if trimmed:
            yield from set(hub.companion_files(folder)).difference(hub.PROCESSOR_FILES)


def _is_users(folder: Path, name: str) -> bool:
    return (folder / name).exists() and name not in listed_files(folder)


def _has_users_tokenizer(folder: Path) -> bool:
    return _is_users(folder, "tokenizer_config.json")


def _source_name(model: Any) -> str | None:
    name = model.name_or_path
    return name if name and not Path(name).is_file() else None


def own_tokenizer(model: Any) -> Any:
    """The tokenizer of the folder or hub model that this one was loaded from, if there is one."""
    with suppress(FileNotFoundError):
        if name := _source_name(model):
            return load_tokenizer(name, revision=revision_of(model))
    return None


def own_processor(model: Any, auto_class: str) -> Any:
    """The source's processor for images or sound, opened by that class of transformers."""
    import transformers

    if not own_processor_files(model).keys() & set(hub.PROCESSOR_FILES):
        return None
    with refusing(f"cannot read the processor of {model.name_or_path}"):
        processor = getattr(transformers, auto_class).from_pretrained(
            model.name_or_path, revision=revision_of(model), trust_remote_code=False
        )
    return processor_as_published(processor)


def own_processor_files(model: Any) -> dict[str, Path]:
    """What the model's source has for images, sound and generation, by name in its folder.

    They are copied, since opening a processor can take libraries that saving it does not need.
    """
    with suppress(FileNotFoundError):
        if name := _source_name(model):
            revision = revision_of(model)
            generation = hub.find_files(name, [_GENERATION_FILE], revision=revision)
            if found := hub.find_files(name, hub.PROCESSOR_FILES, revision=revision):
                parts = (*hub.TEMPLATE_FILES, *hub.NESTED_FILES)
                found |= hub.find_files(name, parts, revision=revision)
            return generation | found
    return {}


def check_savable(model: Any, tables: Collection[nn.Module]) -> None:
    """Raise unless a folder can hold the model with these of its modules quantized."""
    vocabulary_map(model)  # what a save needs from the hub is fetched now, before any long work
    if is_sentence_transformer(model):
        check_reloadable(model, tables)
    for inner in outermost_models(model):
        own_processor_files(inner)
        method = getattr(getattr(inner, "hf_quantizer", None), "quantization_config", None)
        if method is not None and method.quant_method != "embpack" and tables:
            raise InputError(
                f"this model is also quantized with {method.quant_method}, and a folder records "
                "one method: save it without tables, and call quantize_model after loading it"
            )
        if has_loaded_adapter(inner):
            raise InputError("this model has an adapter: save that with save_pretrained")


def _trimmed_tokenizer(model: Any, given: Any) -> Any:
    if given is not None and given.vocab_size > vocabulary_size(model):
        raise InputError("this model was trimmed: save it with the tokenizer that trim returned")
    return given or getattr(model, "tokenizer", None) or own_tokenizer(model)


def save_folder(model: Any, path: FilePath, *, tokenizer: Any = None) -> None:
    """Replace the model in `path`, and keep whatever else the folder holds."""
    check_savable(model, [model.get_submodule(names[0]) for names in packed_tables(model)])
    is_pipeline = is_sentence_transformer(model)  # it saves its own tokenizer
    target, stale = Path(path), list[str]()
    if (ids := vocabulary_map(model)) is not None and not is_pipeline:
        tokenizer = _trimmed_tokenizer(model, tokenizer)
    with staged_folder(path, stale=stale) as folder:
        if tokenizer is None and not is_pipeline and not _has_users_tokenizer(target):
            tokenizer = own_tokenizer(model)
        has_tokenizer = is_pipeline or tokenizer is not None
        stale += _stale_files(target, new_tokenizer=has_tokenizer, trimmed=ids is not None)
        if is_pipeline:
            # A card is written by running the model, and the source's own is of the float one.
            model.save(str(folder), create_model_card=False)
        else:
            model.save_pretrained(folder)
        if tokenizer is not None:
            as_published(tokenizer).save_pretrained(folder)
        for file in sorted(folder.rglob("*.safetensors")):
            tidy_file(file)
        copied = {} if is_pipeline else own_processor_files(model)
        if ids is not None:
            ids.write(folder)
            copied.pop(_GENERATION_FILE, None)  # it holds the old ids
        for name, file in copied.items():
            # Beside another program's model, such a file is that model's and not the user's.
            is_kept = _is_users(target, name) and not _is_users(target, "config.json")
            if not (folder / name).exists() and (name in stale or not is_kept):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
