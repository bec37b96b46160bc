"""Chooses the implementation that serves a device, and the CPU's instruction set."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from torch import Tensor

from embpack.errors import InputError
from embpack.kernels import _core, cpu, reference

REFERENCE = "reference"
_ACTIVATIONS: dict[str, cpu.Activations] = {"8": 8, "16": 16, "exact": "exact"}

_cpu_backend: ModuleType = cpu


def available_instruction_sets() -> list[str]:
    """The native paths that this CPU has, the best first, and then "reference"."""
    return [*_core.available(), REFERENCE]


def instruction_set() -> str:
    """The path that CPU tensors take."""
    return REFERENCE if _cpu_backend is reference else _core.selected()


def _select(name: str) -> None:
    global _cpu_backend
    if name not in available_instruction_sets():
        raise InputError(
            f"the instruction set (EMBPACK_ISA) must be one that this CPU has: "
            f"{', '.join(available_instruction_sets())}; got {name!r}"
        )
    _cpu_backend = reference if name == REFERENCE else cpu
    if name != REFERENCE:
        _core.select(name)


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Force a path for the whole process within the block, as EMBPACK_ISA does from the start."""
    previous = instruction_set()
    _select(name)
    try:
        yield
    finally:
        _select(previous)


def _force_activations(precision: object) -> None:
    if precision is not None and str(precision) not in _ACTIVATIONS:
        raise InputError(
            f"the activations (EMBPACK_ACTIVATIONS) must be 8, 16 or exact, got {precision!r}"
        )
    cpu.forced_activations = _ACTIVATIONS.get(str(precision))


@contextmanager
def use_activations(precision: cpu.Activations | None) -> Iterator[None]:
    """Round the CPU's `linear` inputs to 8 or 16 bits, or multiply in float32 with "exact".

    It holds for the whole process within the block, as EMBPACK_ACTIVATIONS does from the start.
    None is the default: 8 bits inside a language model, and 16 elsewhere.
    """
    previous = cpu.forced_activations
    _force_activations(precision)
    try:
        yield
    finally:
        _force_activations(previous)


def exact_activations(enabled: bool = True) -> AbstractContextManager[None]:
    """`use_activations("exact")`, which EMBPACK_EXACT=1 also sets; or 16 if not `enabled`."""
    return use_activations("exact" if enabled else 16)


@cache
def _cuda_backend() -> ModuleType:
    return import_module("embpack.kernels.triton") if find_spec("triton") else reference


def backend_for(data: Tensor) -> ModuleType:
    if data.is_cpu:
        return _cpu_backend
    return _cuda_backend() if data.is_cuda else reference


if forced := os.environ.get("EMBPACK_ISA"):
    _select(forced)
if forced := os.environ.get("EMBPACK_ACTIVATIONS"):
    _force_activations(forced)
elif os.environ.get("EMBPACK_EXACT", "") not in ("", "0"):
    _force_activations("exact")
