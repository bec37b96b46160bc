"""Tables and float tensors as GGUF stores them, with no value rounded."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from embpack.exporters.refusal import require_supported
from embpack.formats.packing import as_bytes
from embpack.tables import PackedTable, Table

BLOCK = 32
TABLE, HEAD = "token_embd.weight", "output.weight"


class Encoded(NamedTuple):
    data: Tensor  # uint8, with each row's bytes in the last dimension
    type: str  # a name in gguf.GGMLQuantizationType


def encode_table(name: str, table: Table) -> Encoded:
    """Each block is its float16 scale, then signed bytes (Q8_0) or codes j and j + 16 (Q4_0)."""
    require_supported(name, table, "gguf")
    packed = cast(PackedTable, table)
    bits, parts = packed.format.bits, packed.parts()
    codes = parts.codes.unflatten(1, (-1, BLOCK))
    codes = codes - 128 if bits == 8 else codes[..., :16] | codes[..., 16:] << 4
    blocks = torch.cat([as_bytes(parts.scales[..., None]), codes], dim=2)
    return Encoded(blocks.flatten(1), f"Q{bits}_0")


def encode_floats(values: Tensor) -> Encoded:
    """A matrix takes 16 bits where they hold it exactly. llama.cpp wants vectors in float32."""
    if values.dim() == 2:
        for dtype, name in ((torch.float16, "F16"), (torch.bfloat16, "BF16")):
            if torch.equal(values.to(dtype).float(), values):
                return Encoded(as_bytes(values.to(dtype)), name)
    return Encoded(as_bytes(values.float()), "F32")
