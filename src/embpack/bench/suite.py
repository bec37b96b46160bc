"""The cases, by name, and the run through them."""

import platform
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib.metadata import version
from itertools import product

import torch

from embpack import kernels
from embpack.bench import bags, cuda, peers, search, tokens
from embpack.bench.timer import Case, Result, measure
from embpack.errors import InputError, option

_HEADS = ((49_152, 576), (262_144, 640))
_VECTORS = (1_000_000, 384)


def all_cases() -> dict[str, Callable[[], Case]]:
    cases: dict[str, Callable[[], Case]] = {}
    for (kind, (rows, zipf)), bits, width in product(bags.KINDS.items(), (4, 2, 8), bags.WIDTHS):
        cases[f"bag/{kind}/{bits}bit/{width}"] = partial(bags.one_table, bits, width, rows, zipf)
    for batch, size in product((32, 2048), (1, 20)):
        cases[f"tables/batch{batch}/{size}ids"] = partial(bags.many_tables, batch, size)
    for method, bits in ("minmax", 8), ("minmax", 4), ("minmax", 2), ("search", 4), ("search", 2):
        cases[f"quantize/{method}/{bits}bit"] = partial(bags.quantizing, bits, method == "search")
    for count in 1, 512:
        cases[f"lookup/{count}ids"] = partial(tokens.lookup, *_HEADS[0], count)
    for (rows, width), count in [*product(_HEADS[:1], (1, 8, 32, 512)), (_HEADS[1], 1)]:
        cases[f"head/{rows}x{width}/{count}tokens"] = partial(tokens.head, rows, width, count)
    for bits, count in product((4, 2), (1, 64)):
        cases[f"topk/{bits}bit/{count}queries"] = partial(search.top_rows, *_VECTORS, bits, count)
    return cases


def _check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise InputError(f"the device must be cpu or cuda, got {device!r}")
    if device == "cuda" and not (torch.cuda.is_available() and peers.installed("triton")):
        needs = "a GPU that torch can use, and Triton: pip install 'embpack[triton]'"
        raise InputError(f"{option('device', device)} needs {needs}")


def describe_machine(*, device: str = "cpu") -> dict[str, object]:
    _check_device(device)
    if device == "cuda":
        gpu = torch.cuda.get_device_name()
        return {"gpu": gpu, "torch": torch.__version__, "triton": version("triton")}
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "instruction_set": kernels.instruction_set(),
        "torch": torch.__version__,
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "absent_peers": [name for name in peers.OPTIONAL if not peers.installed(name)],
    }


def _chosen(
    cases: dict[str, Callable[[], Case]], only: Sequence[str]
) -> dict[str, Callable[[], Case]]:
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in cases):
            kinds = ", ".join(dict.fromkeys(f"{name.split('/')[0]}/*" for name in cases))
            raise InputError(f"no case matches {pattern!r}; try one of {kinds}")
    return {
        name: build
        for name, build in cases.items()
        if not only or any(fnmatchcase(name, pattern) for pattern in only)
    }


def run_suite(
    only: Sequence[str], threads: Sequence[int], rounds: int, *, device: str = "cpu"
) -> Iterator[Result]:
    """Results of the cases whose names match a glob of `only`, or of all, as they come.

    A case runs at each thread count on the CPU. On a GPU it runs eagerly, then in a CUDA graph.
    """
    _check_device(device)
    if device == "cuda":
        for name, build in _chosen(cuda.all_cases(), only).items():
            torch.manual_seed(0)
            case = build()
            yield measure(name, case, rounds, "eager")
            yield measure(name, case, rounds, "graph")
        return
    previous = torch.get_num_threads()
    try:
        for (name, build), count in product(_chosen(all_cases(), only).items(), threads):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            yield measure(name, build(), rounds)
    finally:
        torch.set_num_threads(previous)
