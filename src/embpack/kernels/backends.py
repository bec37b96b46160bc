"""Chooses the implementation that serves a device, and the CPU's instruction set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from torch import Tensor

from embpack.errors import InputError
from embpack.kernels import _core, cpu, reference, rounding
from embpack.kernels.rounding import Candidates, Ldl, Levels, Rounded

REFERENCE = "reference"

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


@cache
def _cuda_backend() -> ModuleType:
    return import_module("embpack.kernels.triton") if find_spec("triton") else reference


def backend_for(data: Tensor) -> ModuleType:
    if data.is_cpu:
        return _cpu_backend
    return _cuda_backend() if data.is_cuda else reference


def multiply(data: Tensor, spec: str, x: Tensor, bias: Tensor | None, role: str) -> Tensor:
    """The backend's `linear`. Only the native core rounds activations, and so needs the role."""
    if _cpu_backend is cpu and data.is_cpu:
        return cpu.linear(data, spec, x, bias, role)
    return backend_for(data).linear(data, spec, x, bias)


def round_with_feedback(
    values: Tensor, grid: Levels, ldl: Ldl | None = None, candidates: Candidates | None = None
) -> Rounded:
    """`rounding.round_with_feedback`, by the native core where the rows are on the CPU."""
    backend = cpu if values.is_cpu else rounding
    return backend.round_with_feedback(values, grid, ldl or Ldl(), candidates)


if forced := os.environ.get("EMBPACK_ISA"):
    _select(forced)
