"""Loads ExecuTorch's operators and kernels, in the order that they need."""

from types import ModuleType

from embpack.exporters.quiet import quiet
from embpack.extras import require


def executorch_module(name: str) -> ModuleType:
    with quiet():
        return require(f"executorch.{name}", "executorch")


def load_runtime() -> ModuleType:
    """`executorch.runtime`, with the quantized and attention operators registered."""
    runtime = executorch_module("runtime")
    executorch_module("exir.passes._quant_patterns_and_replacements")
    executorch_module("kernels.quantized")
    executorch_module("extension.llm.custom_ops.custom_ops")
    return runtime
