"""Rewrites what PyTorch's exporter spells out, so that ONNX Runtime runs it as few operators.

Each rewrite is a rule for onnxscript's rewriter: a pattern, its replacement and a condition. The
rewriter passes a pattern's variables by name.
"""

from collections.abc import Callable
from typing import Any

from embpack.extras import require
from embpack.targets.onnx.nodes import Nodes

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def _rewrite(nodes: Nodes, *rule: Callable[..., Any]) -> None:
    """Matched nodes may have other users, so they go only once nothing reads them."""
    model = nodes.ir.Model(nodes.graph, ir_version=10)
    rewriter = require("onnxscript.rewriter", "onnx")
    rewriter.RewriteRule(*rule, remove_nodes=False).apply_to_model(model)
    require("onnx_ir.passes.common", "onnx").IdentityEliminationPass()(model)


def _reader(context: Any, operator: str, inputs: int) -> Any:
    """A node of this type that has the match's result among its first `inputs`, or None."""
    uses = context.output_values[0].uses()
    return next((node for node, at in uses if node.op_type == operator and at < inputs), None)


def _constant(value: Any) -> Any:
    return None if value.const_value is None else value.const_value.numpy().tolist()


def divide_by_norms(nodes: Nodes) -> None:
    """ONNX Runtime recognizes an RMS norm by its division, where PyTorch writes a reciprocal."""
    _rewrite(nodes, lambda op, x, rms: x * op.Reciprocal(rms), lambda op, x, rms: op.Div(x, rms))


def keep_norms_apart(nodes: Nodes) -> None:
    """ONNX Runtime fuses `Add` and a norm into a kernel that takes three times as long as both.

    A `Reshape` that changes nothing prevents that, and copies nothing.
    """
    for norm in [node for node in nodes.graph if node.op_type == "LayerNormalization"]:
        x = norm.inputs[0]
        if x.shape and (node := x.producer()) and node.op_type == "Add":
            norm.replace_input_with(0, nodes("Reshape", x, [0] * len(x.shape)))


def drop_round_trips(nodes: Nodes) -> None:
    """Of two reshapes that undo each other, neither is needed."""

    def is_undone(context: Any, x: Any, **_: Any) -> bool:
        after = context.output_values[0].shape
        return x.shape is not None and not x.shape.has_unknown_dim() and x.shape == after

    _rewrite(
        nodes,
        lambda op, x, there, back: op.Reshape(op.Reshape(x, there), back),
        lambda op, x, **_: op.Identity(x),
        is_undone,
    )


def _rotation(op: Any, by_head: Any, angles: Any, axis: Any, half: Any, middle: Any) -> Any:
    """`x * cos + (-x[half:], x[:half]) * sin` for each head, and then the heads side by side."""
    pattern = require("onnxscript.rewriter.pattern", "onnx")
    anything, twice = pattern.ANY_VALUE, op.Concat(angles, angles, axis=axis)

    def factor(name: str, wave: Any) -> Any:
        scaled = pattern.OrValue([wave * pattern.Var(f"{name}_scale"), wave])  # as by YaRN
        return op.Unsqueeze(pattern.OrValue([op.Cast(scaled), scaled], name=name), anything)

    x = op.Transpose(by_head, perm=_SWAP_HEADS_AND_TOKENS)
    first, second = op.Slice(x, [0], half, [3], [1]), op.Slice(x, middle, anything, [3], [1])
    turned = op.Concat(op.Neg(second), first)
    rotated = x * factor("cos", op.Cos(twice)) + turned * factor("sin", op.Sin(twice))
    return op.Reshape(op.Transpose(rotated, perm=_SWAP_HEADS_AND_TOKENS), anything)


def _is_rope(context: Any, axis: Any, half: Any, middle: Any, **bound: Any) -> bool:
    """Whether these are an attention's queries or keys, cut in the middle of each head."""
    attention = _reader(context, "GroupQueryAttention", 2)
    scales = (bound[name] for name in ("cos_scale", "sin_scale") if name in bound)
    return (
        attention is not None
        and axis.value in (-1, 2)
        and _constant(half) == _constant(middle) == [attention.inputs[3].shape[3] // 2]
        and all(isinstance(_constant(scale), float) for scale in scales)
    )


def _flat(op: Nodes, by_head: Any) -> Any:
    """`[batch, tokens, heads, width]` with its heads side by side, as it often was before."""
    if (node := by_head.producer()) and node.op_type == "Reshape":
        before = node.inputs[0]
        if before.shape is not None and before.shape[:-1] == by_head.shape[:2]:
            return before
    return op("Reshape", by_head, [0, 0, -1])


def fuse_rotations(nodes: Nodes) -> None:
    """Apply RoPE to queries and keys in one operator each, with no transposes around it.

    onnxscript's own rules for RoPE keep the transposes, and do not match a scaled sine and cosine.
    """

    def fused(op: Any, by_head: Any, cos: Any, sin: Any, half: Any, **_: Any) -> Any:
        # The operator reads angles from a table by position. Here each token has its own row.
        # `nodes` builds that table once, for all layers.
        (width,), shape = _constant(half), nodes("Shape", cos, end=2)
        count = nodes("ReduceProd", shape, keepdims=0)
        rows = nodes("Reshape", nodes("Range", 0, count, 1), shape)
        halves = (nodes.resized(wave, 2 * width, width) for wave in (cos, sin))
        tables = [nodes("Reshape", each, [-1, width]) for each in halves]
        flat = _flat(nodes, by_head)
        return op.Identity(nodes("com.microsoft::RotaryEmbedding", flat, rows, *tables))

    _rewrite(nodes, _rotation, fused, _is_rope)
