"""The most that each tensor of a program can hold, for ExecuTorch's memory plan."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from embpack.targets.executorch.runtime import executorch_module
from embpack.torch_internals import tree_leaves


def _free_sizes(program: ExportedProgram) -> list[torch.SymInt]:
    values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    sizes = (size for value in values for size in getattr(value, "shape", ()))
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def sizing_pass(programs: Iterable[ExportedProgram]) -> Any:
    """Takes the place of ExecuTorch's own pass, which bounds a size by interval arithmetic.

    That gives far too much for a quotient, as `reshape(-1, ...)` makes. It gives too little for a
    difference, since it takes every size to be at least 2, and a cache starts empty. So a size is
    evaluated with every input at its longest, and then with each of them empty.
    """
    passes = executorch_module("exir.passes.sym_shape_eval_pass")
    # Read now, since lowering narrows a range to suit the branches that the example takes.
    envs = {size.node.shape_env for program in programs for size in _free_sizes(program)}
    ranges = {shape_env: dict(shape_env.var_to_range) for shape_env in envs}

    @cache
    def largest(expression: Any, shape_env: Any) -> int:
        known = shape_env.var_to_range | ranges[shape_env]
        longest = {name: known[name].upper for name in expression.free_symbols}
        found = [expression.subs(longest)]
        for name in longest:
            with suppress(ZeroDivisionError):
                found.append(expression.subs(longest | {name: 0}))
        return max(int(value) for value in found if value.is_Integer)

    def bound(size: Any) -> Any:
        is_free = isinstance(size, torch.SymInt)
        return largest(size.node.expr, size.node.shape_env) if is_free else size

    class Sizing(passes.ConstraintBasedSymShapeEvalPass):  # type: ignore[name-defined]
        def call(self, module: GraphModule) -> Any:
            for spec in tree_leaves([node.meta.get("spec") for node in module.graph.nodes]):
                if hasattr(spec, "shape"):
                    spec.shape = list(map(bound, spec.shape))
                    spec.stride = list(map(bound, spec.stride))
            return super().call(module)

    return Sizing()
