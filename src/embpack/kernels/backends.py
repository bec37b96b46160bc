"""Chooses the implementation that serves a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch import Tensor

from embpack.kernels import reference


def available_instruction_sets() -> list[str]:
    return ["reference"]


def instruction_set() -> str:
    return "reference"


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    yield


@contextmanager
def exact_activations(enabled: bool = True) -> Iterator[None]:
    yield


def backend_for(data: Tensor) -> ModuleType:
    return reference
