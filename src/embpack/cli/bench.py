"""`embpack bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from embpack.cli.printing import note, say, say_json

if TYPE_CHECKING:
    from embpack.bench import Result


def _title(result: "Result") -> str:
    threads = f"{result.threads} thread{'s' * (result.threads > 1)}"
    return f"{result.case}, {result.launch or threads}"


def _say_result(result: "Result") -> None:
    say(f"\n{_title(result)}")
    for name, milliseconds in (result.ours | result.limits | result.peers).items():
        ratio = result.speedups.get(name)
        against = f"  {ratio:.2f}x the speed of {result.fastest_peer}" if ratio else ""
        say(f"  {name:<24}{milliseconds:>10.4f} ms{against}")


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only these cases, such as 'head/*' or 'bag/cached/*'."),
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(min=1, max=1024, help="A thread count; repeat for several. Default: 1 and 2."),
    ] = None,
    device: Annotated[
        str, typer.Option(help="cpu, or cuda: eagerly and in a CUDA graph, with no thread counts.")
    ] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contender.")] = 11,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Time the kernels beside every installed peer. All cases take minutes and 8 GB of memory."""
    from embpack.bench import describe_machine, run_suite

    machine, results = describe_machine(device=device), []
    note(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in machine.items() if value))
    for result in run_suite(only or [], threads or [1, 2], rounds, device=device):
        results.append(asdict(result) | {"speedups": result.speedups})
        if as_json:
            note(f"timed {_title(result)}")
        else:
            _say_result(result)
    if as_json:
        say_json({"machine": machine, "unit": "ms", "results": results})
