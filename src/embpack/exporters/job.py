"""What a target's `write(job, path)` is given."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import nn

# "module" is any model with example inputs. The others get a standard interface from `wrappers`.
Kind = Literal["causal", "encoder", "module"]


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """A checked request. An option is None unless the target's entry in EXPORTERS lists it."""

    model: nn.Module  # a float32 copy in eval mode that shares the tables; free to change
    kind: Kind
    inputs: tuple[Any, ...] = ()
    input_names: list[str] | None = None  # where the inputs were given by keyword
    tokenizer: Any = None
    dynamic_shapes: Any = None
    max_seq_len: int | None = None
    soc: str | None = None
    calibration: Iterable[Any] | None = None
    into: Path | None = None
