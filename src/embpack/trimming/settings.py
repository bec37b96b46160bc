"""The token ids and vocabulary sizes that a model's configs hold."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

_ID_KEY = re.compile(
    r"(.*_)?token_(id|ids|index)|(bos|eos|pad|unk|mask)_index|(begin_)?suppress_tokens"
    r"|(bad|force)_words_ids|sequence_bias|forced_decoder_ids"
    r"|(image|im|slice)_\w+_id|newline_id"
)
# Each counts the ids below some boundary.
_BOUNDARY_KEYS = ("vocab_size_per_layer_input", "unpadded_vocab_size", "vocab_offset")


def _mapped(value: Any, new_id: Callable[[int], int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(each, new_id) for each in value)
    if isinstance(value, dict):  # a sequence bias, keyed by ids
        return {_mapped(ids, new_id): bias for ids, bias in value.items()}
    return new_id(value) if type(value) is int and value >= 0 else value


def _map_ids(fields: dict[str, Any], new_id: Callable[[int], int]) -> dict[str, Any]:
    """The fields that hold ids, with each id replaced."""
    mapped = {}
    for key, value in fields.items():
        if value is None or not _ID_KEY.fullmatch(key):
            continue
        if key == "forced_decoder_ids":
            mapped[key] = [[position, _mapped(index, new_id)] for position, index in value]
        elif key == "sequence_bias" and isinstance(value, list):
            mapped[key] = [[_mapped(ids, new_id), bias] for ids, bias in value]
        else:
            mapped[key] = _mapped(value, new_id)
    return mapped


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from _nested(inner)


def _holders(model: nn.Module) -> list[Any]:
    """Every config, once. A sentence-transformers module is its own config."""
    found = []
    for module in model.modules():
        found += [module] if hasattr(module, "config_keys") else []
        for name in ("config", "generation_config"):
            if hasattr(vars(module).get(name), "to_dict"):
                found += _nested(vars(module)[name])
    return list({id(holder): holder for holder in found}.values())


def _is_of_text(holder: Any, size: int) -> bool:
    """A model of images or sound may have a second vocabulary, with ids of its own."""
    return vars(holder).get("vocab_size") in (None, size)


def configured_ids(model: nn.Module, size: int) -> set[int]:
    """The ids that the configs name. `size` is the text's `vocab_size`."""
    ids: set[int] = set()

    def noted(index: int) -> int:
        ids.add(index)
        return index

    for holder in _holders(model):
        if _is_of_text(holder, size):
            _map_ids(vars(holder), noted)
        elif (first := vars(holder).get("vocab_offset")) is not None:  # read as `id - offset`
            ids.update(range(first, first + holder.vocab_size))
    return ids


def renumber_settings(model: nn.Module, old_ids: Sequence[int], *, size: int, rows: int) -> None:
    def new_id(old: int) -> int:
        return bisect_left(old_ids, old) + max(0, old - rows)  # what was past the table stays so

    for holder in _holders(model):
        fields = vars(holder)
        changes = _map_ids(fields, new_id) if _is_of_text(holder, size) else {}
        for key, value in fields.items():
            is_size = key.endswith("vocab_size") and value == size
            if type(value) is int and (is_size or key in _BOUNDARY_KEYS):
                changes[key] = new_id(value)
        fields.update(changes)
