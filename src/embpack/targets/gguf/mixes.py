"""The types in llama-quantize's usual mixes, such as Q4_K_M, given an importance matrix."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from embpack.targets.gguf.tables import type_block


class _Place(NamedTuple):
    """A tensor is the one at `rank` of the `total` that have its role."""

    rank: int
    total: int
    groups: int  # query heads to a key head, in the first layer
    experts: int


_WHEN: dict[str, Callable[[_Place], bool]] = {
    "grouped": lambda at: at.groups >= 4,
    "mixture": lambda at: at.experts >= 4,
    "eight": lambda at: at.experts == 8,
    "first_2": lambda at: at.rank < 2,
    "first_4": lambda at: at.rank < 4,
    "first_8th": lambda at: at.rank < at.total // 8,
    "first_16th": lambda at: at.rank < at.total // 16,
    "middle": lambda at: at.total // 8 <= at.rank < 7 * at.total // 8,
    "spread": lambda at: not _WHEN["middle"](at) or (at.rank - at.total // 8) % 3 == 2,
}
_ROLES = {
    "v": r"attn_(v|qkv|kv_b)\.",
    "k": r"attn_k\.",
    "q": r"attn_q\.",
    "o": r"attn_output\.",
    "up": "ffn_(up|gate)",
    "down": "ffn_down",
    "table": r"token_embd\.",
    "head": r"^output\.",
}
# Each mix's usual type, and then its rules as `role:type:when:when`. The last that holds wins.
_EIGHT = "v:Q8_0:eight k:Q8_0:eight"
_EIGHT_O = f"{_EIGHT} o:Q5_K:eight"
_IQ2 = "head:Q5_K v:Q4_K:grouped v:Q4_K:mixture k:Q4_K:eight o:Q5_K:eight"
_IQ2_XS = f"table:Q2_K v:Q2_K down:Q2_K:first_8th {_IQ2}"
_IQ2_S = f"table:IQ3_S v:IQ3_S down:IQ3_S:first_8th o:IQ3_S {_IQ2}"
_MIXES = {
    "IQ2_XXS": f"IQ2_XXS {_IQ2_XS}",
    "IQ2_XS": f"IQ2_XS {_IQ2_XS}",
    "IQ2_S": f"IQ2_XS {_IQ2_S}",
    "IQ2_M": f"IQ2_S {_IQ2_S}",
    "Q2_K_S": f"Q2_K v:Q4_K:grouped down:Q4_K:first_8th {_EIGHT}",
    "Q2_K": f"Q2_K v:Q3_K v:Q4_K:grouped down:Q3_K o:Q3_K {_EIGHT_O}",
    "IQ3_XXS": f"IQ3_XXS head:Q5_K table:IQ3_S v:Q4_K:grouped k:IQ2_S q:IQ2_S o:IQ3_S {_EIGHT_O}",
    "IQ3_XS": f"IQ3_S v:Q4_K:grouped k:IQ3_XXS q:IQ3_XXS up:IQ3_XXS:middle {_EIGHT_O}",
    "IQ3_S": f"IQ3_S v:Q4_K:grouped {_EIGHT_O}",
    "IQ3_M": f"IQ3_S v:Q4_K down:Q4_K:first_8th down:Q4_K:eight:spread o:Q4_K {_EIGHT_O}",
    "Q3_K_S": f"Q3_K {_EIGHT_O}",
    "Q3_K_M": f"Q3_K v:Q4_K v:Q5_K:first_2 down:Q4_K down:Q5_K:first_16th o:Q4_K {_EIGHT_O}",
    "Q3_K_L": f"Q3_K v:Q5_K down:Q5_K o:Q5_K o:Q3_K:eight {_EIGHT}",
    "IQ4_XS": f"IQ4_XS v:Q5_K:grouped {_EIGHT_O}",
    "IQ4_NL": f"IQ4_NL v:Q5_K:grouped {_EIGHT_O}",
    "Q4_0": f"Q4_0 down:Q4_1:first_8th {_EIGHT}",
    "Q4_1": f"Q4_1 {_EIGHT}",
    "Q4_K_S": f"Q4_K v:Q5_K:first_4 down:Q5_K:first_8th {_EIGHT_O}",
    "Q4_K_M": f"Q4_K v:Q6_K:spread down:Q6_K:spread {_EIGHT_O}",
    "Q5_0": f"Q5_0 down:Q5_1:first_8th {_EIGHT}",
    "Q5_1": f"Q5_1 {_EIGHT}",
    "Q5_K_S": f"Q5_K {_EIGHT}",
    "Q5_K_M": f"Q5_K v:Q6_K:spread down:Q6_K:spread {_EIGHT}",
    "Q6_K": f"Q6_K {_EIGHT}",
    "Q8_0": "Q8_0 head:Q8_0",
}
# Where a width does not divide by 256. The other IQ types become IQ4_NL.
_NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_KEPT = re.compile(
    r"_norm\.|gate_inp\.|altup|laurel|per_layer_model_proj|position_embd|token_types|conv(1d)?\.w"
)


def _type_of(mix: str, role: str, at: _Place, width: int) -> str:
    kind, *rules = _MIXES[mix].split()
    for rule in ("head:Q6_K", *rules):
        whose, other, *conditions = rule.split(":")
        if whose == role and all(_WHEN[condition](at) for condition in conditions):
            kind = other
    if width % type_block(kind)[0]:
        kind = "Q8_0" if role == "head" else _NARROW.get(kind, "IQ4_NL")
    return "F16" if width % type_block(kind)[0] else kind


def mix_types(
    mix: str, shapes: Mapping[str, Sequence[int]], *, blocks: int, groups: int, experts: int
) -> dict[str, str]:
    """For the tensors that llama-quantize does not leave as they are."""

    def layer(name: str) -> int:
        return int(name.split(".")[1]) if name.startswith("blk.") else -1

    roles = {}
    for name in sorted(shapes, key=lambda name: (layer(name), name)):
        if name.endswith("weight") and math.prod(shapes[name][:-1]) > 1 and not _KEPT.search(name):
            role = next((role for role, named in _ROLES.items() if re.search(named, name)), "")
            roles[name] = "head" if role == "table" and "output.weight" not in shapes else role
    types, seen, values = {}, Counter[str](), [*roles.values()].count("v")
    for name, role in roles.items():
        is_counted = role == "v" or (role == "down" and mix.startswith("IQ2"))
        index = seen[role] if is_counted else layer(name)
        at = _Place(index, values if role == "v" else blocks, groups, experts)
        types[name] = _type_of(mix, role, at, shapes[name][-1])
        if role == "v" and blocks == 80 and groups > 1 and types[name] in ("Q3_K", "Q4_K"):
            types[name] = "Q5_K"  # its rule for a model of 70 billion weights
        seen[role] += 1
    return types
