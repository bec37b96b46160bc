"""A recurrent layer in ONNX: the runtime's `LinearAttention`, or the standard's `Scan`."""

from typing import Any

import torch
from torch import Tensor

from embpack.targets.onnx.nodes import Nodes


def runtime_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Stands in for `linear_attention` in a trace."""
    flat, heads = [x.flatten(2) for x in (q, k, v)], v.shape[2]
    rule, betas = ("gated", []) if beta is None else ("gated_delta", [beta])
    output, state = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::LinearAttention",
        [*flat, state, decay, *betas],
        {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": rule, "scale": 1.0},
        dtypes=[torch.float32] * 2,
        shapes=[flat[2].shape, state.shape],
        version=1,
    )
    return output.view(v.shape), state


def _one_token(ir: Any, names: list[str]) -> Any:
    """The body of the `Scan`. Each of a token's inputs is `[batch, heads, 1, width]`."""
    inputs = [ir.val(name, ir.DataType.FLOAT) for name in names]
    op = Nodes(ir.Graph(inputs, [], nodes=[], name="token"))
    state, q, k, v, decay, *beta = inputs
    state = op("Mul", state, op("Exp", decay))
    if beta:
        v = op("Mul", op("Sub", v, op("MatMul", k, state)), *beta)
    state = op("Add", state, op("Mul", op("Transpose", k, perm=[0, 1, 3, 2]), v))
    op.graph.outputs.extend([state, op("MatMul", q, state)])
    return op.graph


def use_standard_scans(op: Nodes) -> None:
    """Replace each `LinearAttention`."""
    for node in [node for node in op.graph if node.op_type == "LinearAttention"]:
        q, k, v, state, *gates = node.inputs
        by_head = [0, 0, node.attributes.get_int("kv_num_heads"), 1, -1]
        inputs = [op("Reshape", x, by_head) for x in (q, k, v, *gates)]
        state, output = op.outputs(
            2,
            "Scan",
            state,
            *inputs,
            body=_one_token(op.ir, [f"token_{index}" for index in range(len(node.inputs))]),
            num_scan_inputs=len(inputs),
            scan_input_axes=[1] * len(inputs),
            scan_output_axes=[1],
        )
        op.replace(node.outputs[0], op("Reshape", output, [0, 0, -1]))
        op.replace(node.outputs[1], state)
