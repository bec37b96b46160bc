"""`embpack inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from embpack.cli.printing import quiet_libraries, say, say_json, say_table
from embpack.sizes import format_bytes

if TYPE_CHECKING:
    from embpack.api.inspection import Inspection, Listed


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
        str, typer.Argument(metavar="PATH", help="A model's folder or hub name, or a file.")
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
        "Recipe": found.recipe,
        "Export targets": ", ".join(found.targets),
    }
    for label, value in facts.items():
        if value:
            say(f"{label}: {value}")
    say()
    if not found.tables:
        say("It holds no table.")
        return
    _say_tables(found)
    alone = {part.name for part in found.parts if part.matrices == 1}
    for table in found.tables:
        if table.tiers and (table.names[0] in alone or not table.names[0]):
            _say_tiers(table)
    if len(found.parts) < len(found.tables):
        _say_parts(found)
