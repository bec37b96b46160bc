"""HTML in which every plain string is escaped, so that tokens and prompts stay text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In an attribute's name, "_" stands for "-", and a last one is dropped."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: str = "") -> Markup:
    """`right` names the columns of numbers, split by "|"."""
    classes = ["number" if name and name in right.split("|") else "" for name in header]

    def line(cell: str, values: Sequence[object]) -> Markup:
        return tag("tr", *(tag(cell, v, class_=c) for v, c in zip(values, classes, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), class_="scroll")


def bar(share: float) -> Markup:
    return tag("div", tag("span", style=f"width:{100 * share:.2f}%"), class_="bar")


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")
