"""The small commands: `trim`, `inspect` and `bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embpack.cli.printing import note, quiet_libraries, say, say_json, say_table
from embpack.errors import InputError
from embpack.sizes import format_bytes

TEXT_HELP = "UTF-8 text that must keep its tokens. Repeatable."
SCRIPTS_HELP = "Unicode scripts to serve beside the text's, such as Latin,Han."
KEEP_HELP = "The most tokens to keep. By default about 40,000."
if TYPE_CHECKING:
    from embpack.api.inspection import Inspection, Listed
if TYPE_CHECKING:
    from embpack.bench import Result


def trim(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to save the result.")
    ],
    text: Annotated[list[Path] | None, typer.Option(metavar="FILE", help=TEXT_HELP)] = None,
    scripts: Annotated[list[str] | None, typer.Option(metavar="LIST", help=SCRIPTS_HELP)] = None,
    keep: Annotated[int | None, typer.Option(metavar="N", help=KEEP_HELP)] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A hub name, folder or file, if MODEL has no tokenizer."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the model in DIR.")] = False,
) -> None:
    """Drop the tokens that your texts never use, and save a plain float model."""
    from embpack.api.ship import trim_and_save
    from embpack.trimming.flow import Wanted

    wanted = Wanted.of(text=text, scripts=scripts, keep=keep)
    quiet_libraries()
    say(trim_and_save(model, output, wanted, tokenizer=tokenizer, force=force))
    size = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
    say(f"Saved: {output} ({format_bytes(size)} of weights)")


def _say_tiers(table: "Listed") -> None:
    say(f"\nTiers of {table.names[0] or 'the table'}")
    rows = [
        [t.bits or "zeros", f"{t.rows:,}", f"{t.rows / table.rows:.1%}", format_bytes(t.bytes)]
        for t in table.tiers
    ]
    rest = table.bytes - sum(tier.bytes for tier in table.tiers)
    rows.append(["map, transform", "", "", format_bytes(rest)])
    say_table(["bits", "rows", "share", "size"], rows, right="rows|share|size")


def _say_tables(found: "Inspection") -> None:
    rows: list[list[str]] = []
    for table in found.tables:
        rows.append(
            [
                table.names[0] or "(the module)",
                f"{table.rows:,} x {table.width:,}",
                format_bytes(table.bytes),
                f"{table.bytes / max(found.bytes, 1):.1%}",
                f"{table.bits_per_weight:.2f}",
                table.description,
            ]
        )
        rows += [[f"  tied: {name}", *[""] * 5] for name in table.names[1:]]
    header = ["table", "shape", "size", "share", "bits", "format"]
    say_table(header, rows, right="shape|size|share|bits")


def _say_parts(found: "Inspection") -> None:
    say("\nWhere the bits went")
    rows = [
        [
            part.name,
            part.matrices,
            format_bytes(part.nbytes),
            f"{part.nbytes / max(found.bytes, 1):.1%}",
            *(f"{bits:.2f}" for bits in (part.bits, part.least_bits, part.most_bits)),
        ]
        for part in found.parts
    ]
    header = ["part", "matrices", "size", "share", "bits", "least", "most"]
    say_table(header, rows, right="|".join(header[1:]))


def inspect(
    path: Annotated[
        str,
        typer.Argument(metavar="PATH", help="A model's folder or hub name, a file or an export."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the tables of a float or quantized model or file, with their ties, sizes and tiers."""
    from embpack.api import inspection

    quiet_libraries()
    found = inspection.inspect(path)
    if as_json:
        say_json(asdict(found))
        return
    say(f"{path}: {found.contents}, {format_bytes(found.bytes)}")
    facts = {
        "Made from": found.source,
        "Licence": found.license,
        "Made by": found.command,
        "Recipe": found.recipe,
        "Export targets": ", ".join(found.targets),
    }
    for label, value in facts.items():
        if value:
            say(f"{label}: {value}")
    say()
    if not found.tables:
        say("No export.json lists its tables." if found.is_export else "It holds no table.")
        return
    _say_tables(found)
    alone = {part.name for part in found.parts if part.matrices == 1}
    for table in found.tables:
        if table.tiers and (table.names[0] in alone or not table.names[0]):
            _say_tiers(table)
    if len(found.parts) < len(found.tables):
        _say_parts(found)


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

    if threads and device != "cpu":
        raise InputError("--threads is for --device cpu")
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
