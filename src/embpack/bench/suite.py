"""The cases, by name, and the run through them."""

import platform
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import product

import torch

from embpack import kernels
from embpack.bench import bags, peers, tokens
from embpack.bench.timer import Case, Result, measure
from embpack.errors import InputError

_HEADS = ((49_152, 576), (262_144, 640))
_WIDTHS = (32, 64, 128, 256)
_BAG_TABLES = {
    "cached": (bags.SMALL_ROWS, False),
    "uniform": (bags.LARGE_ROWS, False),
    "zipf": (bags.LARGE_ROWS, True),
}


def all_cases() -> dict[str, Callable[[], Case]]:
    cases: dict[str, Callable[[], Case]] = {}
    for (kind, (rows, zipf)), bits, width in product(_BAG_TABLES.items(), (4, 2, 8), _WIDTHS):
        cases[f"bag/{kind}/{bits}bit/{width}"] = partial(bags.one_table, bits, width, rows, zipf)
    for batch, size in product((32, 2048), (1, 20)):
        cases[f"tables/batch{batch}/{size}ids"] = partial(bags.many_tables, batch, size)
    for method, bits in ("minmax", 8), ("minmax", 4), ("minmax", 2), ("search", 4), ("search", 2):
        cases[f"quantize/{method}/{bits}bit"] = partial(bags.quantizing, bits, method == "search")
    for count in 1, 512:
        cases[f"lookup/{count}ids"] = partial(tokens.lookup, *_HEADS[0], count)
    for (rows, width), count in [*product(_HEADS[:1], (1, 8, 32, 512)), (_HEADS[1], 1)]:
        cases[f"head/{rows}x{width}/{count}tokens"] = partial(tokens.head, rows, width, count)
    return cases


def describe_machine() -> dict[str, object]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "instruction_set": kernels.instruction_set(),
        "torch": torch.__version__,
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "absent_peers": [name for name in peers.OPTIONAL if not peers.installed(name)],
    }


def run_suite(only: Sequence[str], threads: Sequence[int], rounds: int) -> Iterator[Result]:
    """Results of the cases whose names match a glob of `only`, or of all, as they come."""
    cases = all_cases()
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in cases):
            kinds = ", ".join(dict.fromkeys(f"{name.split('/')[0]}/*" for name in cases))
            raise InputError(f"no case matches {pattern!r}; try one of {kinds}")
    previous = torch.get_num_threads()
    try:
        for (name, build), count in product(cases.items(), threads):
            if not only or any(fnmatchcase(name, pattern) for pattern in only):
                torch.set_num_threads(count)
                torch.manual_seed(0)
                yield measure(name, build(), rounds)
    finally:
        torch.set_num_threads(previous)
