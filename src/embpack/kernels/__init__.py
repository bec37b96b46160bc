"""Lookup, bag and linear on stored bytes: a reference, the native core, Triton, and operators."""

from embpack.kernels.backends import (
    available_instruction_sets,
    instruction_set,
    use_instruction_set,
)
from embpack.kernels.calls import bag, linear, lookup, many_bags, topk
from embpack.kernels.precision import exact_activations, use_activations

__all__ = [
    "available_instruction_sets",
    "bag",
    "exact_activations",
    "instruction_set",
    "linear",
    "lookup",
    "many_bags",
    "topk",
    "use_activations",
    "use_instruction_set",
]
