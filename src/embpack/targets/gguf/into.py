"""`into`: copies another program's GGUF file with our tensors, and keeps every other byte.

llama.cpp's converter reorders the rows of some tensors and scales others, and the file does not
say so. The values tell, and they also tell the file of another model.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from embpack.errors import InputError, MissingFileError, option
from embpack.extras import require
from embpack.integrations.transformers.structure import outermost_models
from embpack.nn import QuantizedEmbedding, QuantizedModule, module_kind
from embpack.nn.swap import packed_tables
from embpack.targets.gguf.families import head_width
from embpack.targets.gguf.layout import by_gguf_name, paired_halves
from embpack.targets.gguf.tables import (
    HEAD,
    TABLE,
    Weight,
    are_tied,
    own_weights,
    stored_sample,
)
from embpack.targets.gguf.whole import file_type
from embpack.tasks import task_of

# Two roundings of one matrix agree by 0.8 or more even at 2 bits, and two matrices by about 0.
_LEAST_AGREEMENT = 0.6
# The most that a type of so many bits a weight loses of a matrix's energy is this times 4 ** -bits.
_ROUNDING_NOISE, _MOST_BITS = 32, 10.5  # bfloat16 has the fewest among the floats
# The config's constants that the converter multiplies a tensor by.
_MULTIPLIERS = {"falcon-h1": {TABLE: "embedding_multiplier", HEAD: "lm_head_multiplier"}}


def read_file(source: Path) -> Any:
    gguf = require("gguf", "gguf")
    if not source.is_file():
        raise MissingFileError(f"no such file: {source}")
    try:
        reader = gguf.GGUFReader(source)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{source} is not a whole GGUF file: {error}") from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise InputError(f"{source} is big-endian; only little-endian GGUF files are supported")
    if "split.count" in reader.fields and (parts := reader.fields["split.count"].contents()) > 1:
        raise InputError(
            f"{source} is one of {parts} parts; join them first: "
            "llama-gguf-split --merge FIRST_PART.gguf WHOLE.gguf"
        )
    if "general.architecture" not in reader.fields:
        raise InputError(f"{source} is a GGUF file, but not of a model")
    return reader


def _agreement(ours: Tensor, theirs: Tensor) -> float:
    """How well the signs agree, from -1 to 1. Scales that the fit folded in change no sign."""
    both = (ours * theirs).double()
    both = both.sign() * both.abs().sqrt()
    return float(both.sum() / both.abs().sum().clamp(min=1e-300))


def _noise(ours: Tensor, theirs: Tensor) -> float:
    """The share of one's energy that no multiple of the other has."""
    ours, theirs = ours.flatten().double(), theirs.flatten().double()
    return 1 - float(torch.cosine_similarity(ours, theirs, dim=0, eps=1e-300)) ** 2


def _is_same_norm(ours: Tensor, theirs: Tensor) -> bool:
    """But for a cast to 16 bits on either side, and the 1 that some norms add."""
    return any(
        torch.allclose(ours.to(dtype).float(), (theirs - shift).to(dtype).float(), 1e-6, 2e-7)
        for shift in (0, 1)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        if any(torch.equal(each.to(dtype).float(), each) for each in (ours, theirs - shift))
    )


class FileMatcher:
    """Finds a model's weights in the file, by their names and their values."""

    def __init__(self, model: nn.Module, reader: Any, source: Path) -> None:
        self._source, self._stored = source, {tensor.name: tensor for tensor in reader.tensors}
        self._architecture = reader.fields["general.architecture"].contents()
        self._model: Any = next(iter(outermost_models(model)), model)
        config: Any = self._model.config if outermost_models(model) else None
        self._config: Any = config and config.get_text_config()
        folds = task_of(self._model).structure().folds if packed_tables(model) else ()
        self._folds = [  # those that the fit may have used
            fold
            for fold in folds
            if all(isinstance(consumer, QuantizedModule) for consumer in fold.consumers)
        ]
        self._folded = {end for fold in self._folds for end in (fold.producer, *fold.consumers)}
        named = by_gguf_name(self._model, self._config, self._architecture, self._stored)
        self._named = [pair for pair in named if "pooler." not in pair[1].name]  # no file has it

    def replaceable(self) -> dict[str, Weight]:
        """The matrices of a float model that `replacements` will place, once they are fitted."""
        self.require_same_model()
        placed: dict[str, Weight] = {}
        refused: set[nn.Module] = set()
        for name, weight in self._named:
            if weight.is_matrix and name is not None and name in self._stored:
                try:
                    placed[name] = self._place(name, weight, {})
                except InputError:
                    if name == TABLE:
                        raise
            if weight.is_matrix and name not in placed:
                refused.update(weight.modules)
        return {name: weight for name, weight in placed.items() if weight.module not in refused}

    def replacements(self, *, all_tensors: bool) -> dict[str, Weight]:
        """The weights for the file, as it arranges them. Raises unless it is this model's."""
        chosen: list[tuple[str | None, Weight]] = [*self._token_tables().items()]
        if all_tensors:
            tables = {weight.module for _, weight in chosen}
            fitted = (pair for pair in self._named if self._was_fitted(pair[1]))
            chosen += [(n, w) for n, w in fitted if not (w.is_packed and w.module in tables)]
        if not chosen:
            raise InputError(
                "the model's token table is not quantized; quantize it with "
                + option("target", "gguf")
            )
        self.require_same_model()
        placed: dict[str, Weight] = {}
        for name, weight in chosen:
            if name is None or name not in self._stored:
                if name == HEAD and TABLE in placed and are_tied(weight, placed[TABLE]):
                    continue
                raise InputError(
                    f"{self._source} has no tensor {name or 'that is known'} for {weight.name}: if "
                    f"it is this model's, quantize again with {option('skip')} for that module"
                )
            placed[name] = self._place(name, weight, placed)
        return placed

    def _token_tables(self) -> dict[str, Weight]:
        model = self._model
        if hasattr(model, "get_input_embeddings"):
            head = getattr(model, "get_output_embeddings", lambda: None)()
            modules = {TABLE: model.get_input_embeddings(), HEAD: head}
        else:
            found = [module for module in model.modules() if isinstance(module, QuantizedEmbedding)]
            if len(found) > 1:
                raise InputError(
                    f"the model has {len(found)} tables; export the token table's module"
                )
            modules = dict(zip([TABLE], found, strict=False))
        packed = {weight.module: weight for weight in own_weights(model) if weight.is_packed}
        return {name: packed[module] for name, module in modules.items() if module in packed}

    def _was_fitted(self, weight: Weight) -> bool:
        return weight.is_packed or any(
            fold.producer is weight.module
            and (module_kind(fold.producer) is None or isinstance(fold.producer, QuantizedModule))
            for fold in self._folds
        )

    def _shape(self, name: str) -> list[int]:
        return self._stored[name].shape.tolist()[::-1]

    def _orders(self, weight: Weight, rows: int) -> Iterator[Tensor | None]:
        own = weight.rows
        if 0 < len(own) - rows <= 2 + len(own) // 100:  # spare tokens, or RoBERTa's first positions
            yield from (own[:rows], own[-rows:])
        if len(own) == rows:
            yield weight.order
        heads = getattr(self._config, "num_attention_heads", None)
        if len(own) != rows or not isinstance(heads, int) or not heads:
            return
        if (width := head_width(self._config)) % 2 == 0 and rows % width == 0:
            yield own[paired_halves(rows, width)]
        groups = (rows // width - heads) // 2
        if groups > 0 and heads % groups == 0 and rows == (heads + 2 * groups) * width:
            # Queries, keys and values in one matrix, which the model keeps head by head.
            parts = own.view(groups, -1, width).split([heads // groups, 1, 1], dim=1)
            yield torch.cat([part.flatten() for part in parts])

    def _nearest(self, name: str, weight: Weight) -> tuple[float, Weight | None]:
        """The order of rows that agrees best with the file's matrix; None if no shape does."""
        shape = self._shape(name)
        if len(shape) < 2 or [*shape[:-2], shape[-1]] != [*weight.shape[:-2], weight.shape[-1]]:
            return 0.0, None
        places, theirs = stored_sample(self._stored[name])
        options = (replace(weight, order=order) for order in self._orders(weight, shape[-2]))
        scored = ((_agreement(option.values(places), theirs), option) for option in options)
        return max(scored, key=lambda pair: pair[0], default=(0.0, None))

    def require_same_model(self) -> None:
        """Norms are stored exactly, so they tell even a fine-tuned model from its base.

        Most of them must agree, not all: the converter may rewrite some.
        """
        norms, matrices = {}, {}
        for name, weight in self._named:
            if name is None or name not in self._stored:
                continue
            if weight.is_matrix and not weight.is_packed and name.endswith("weight"):
                agreement, nearest = self._nearest(name, weight)
                matrices[name] = agreement >= _LEAST_AGREEMENT
                if nearest and matrices[name] and self._is_tuned(name, nearest):
                    raise self._other_model(name)
            elif name.endswith("norm.weight") and weight.module not in self._folded:
                theirs = stored_sample(self._stored[name])[1]
                same_shape = list(theirs.shape) == weight.shape
                norms[name] = same_shape and _is_same_norm(
                    replace(weight, shift=0).values(), theirs
                )
        for agrees in (norms, matrices):
            if 2 * sum(agrees.values()) < len(agrees):
                raise self._other_model(next(name for name, same in agrees.items() if not same))

    def _is_tuned(self, name: str, weight: Weight) -> bool:
        """Whether a matrix that the fit left alone is further from the file's than by rounding."""
        stored = self._stored[name]
        bits = min(8 * int(stored.n_bytes) / int(stored.n_elements), _MOST_BITS)
        places, theirs = stored_sample(stored)
        return _noise(weight.values(places), theirs) > _ROUNDING_NOISE * 4**-bits

    def _other_model(self, name: str) -> InputError:
        return InputError(
            f"{self._source} is not a file of this model: its {name} holds other values. A base "
            "model and its fine-tuned versions each need their own file"
        )

    def _place(self, name: str, weight: Weight, placed: dict[str, Weight]) -> Weight:
        if not weight.is_matrix:  # a folded norm, or a bias that follows its matrix
            matrix = placed.get(name.replace(".bias", ".weight"))
            offsets = (fold.offset for fold in self._folds if fold.producer is weight.module)
            shift = next(offsets) if name.endswith(".weight") else 0.0  # the converter adds it
            found = replace(weight, order=matrix.order if matrix else None, shift=shift)
            agreement, nearest = 1.0, found if found.shape == self._shape(name) else None
        else:
            agreement, nearest = self._nearest(name, weight)
        if nearest is None:
            raise InputError(
                f"{name} is {self._shape(name)} in {self._source}, "
                f"but this model's is {weight.shape}"
            )
        if agreement < _LEAST_AGREEMENT:
            raise self._other_model(name)
        return nearest if weight.module in self._folded else self._scaled(name, nearest)

    def _scaled(self, name: str, weight: Weight) -> Weight:
        """With the constant that the converter applied, if it is a known one."""
        places, theirs = stored_sample(self._stored[name])
        ours = weight.values(places)
        ratio, noise = float(theirs.double().norm() / ours.double().norm()), _noise(ours, theirs)
        constant = getattr(
            self._config, _MULTIPLIERS.get(self._architecture, {}).get(name, ""), 1.0
        )
        for factor in (constant, 1.0):
            if abs(ratio / factor - 1) < 0.03 + noise:
                return replace(weight, factor=factor)
        raise InputError(
            f"{name} in {self._source} is {ratio:.3g} times this model's: llama.cpp's converter "
            f"scales it for {self._architecture}, by a constant that embpack does not know"
        )


def _pad(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(-file.tell() % alignment))


def write_copy(reader: Any, weights: dict[str, Weight], path: Path, *, relabel: bool) -> None:
    """With `relabel`, the file's label for its usual type becomes that of the new tensors."""
    types = require("gguf", "gguf").GGMLQuantizationType
    new = {name: weight.outline(name) for name, weight in weights.items()}
    alignment, offset = int(reader.alignment), 0
    with path.open("wb") as file:
        file.write(reader.data[: reader.tensors[0].field.offset])
        for tensor in reader.tensors:
            ours = new.get(tensor.name)
            nbytes = ours.data.numel() if ours else int(tensor.n_bytes)
            # A tensor's record is its name and shape, then its type and its place in the data.
            file.writelines(part.tobytes() for part in tensor.field.parts[:-2])
            file.write(struct.pack("<IQ", types[ours.type] if ours else tensor.tensor_type, offset))
            offset += nbytes + -nbytes % alignment
        _pad(file, alignment)
        for tensor in reader.tensors:  # one at a time in memory
            ours = new.get(tensor.name)
            data = weights[tensor.name].encoded(ours.type).numpy() if ours else tensor.data
            file.write(data.reshape(-1).view(np.uint8).data)
            _pad(file, alignment)
        if relabel and (label := reader.fields.get("general.file_type")):
            file.seek(label.offset + sum(part.nbytes for part in label.parts[:-1]))
            file.write(np.array(file_type(new.values()), label.parts[-1].dtype).tobytes())
