"""Reads scored text pairs from CSV or TSV, as people and spreadsheets save them."""

import csv
import io
import re
from dataclasses import dataclass
from typing import NamedTuple

from embpack.errors import InputError
from embpack.texts import FilePath, numbered_lines

MOST_CHARACTERS = 64_000_000
# Tab-separated files often hold bare quotes, so that dialect is also tried with quoting off.
_DIALECTS = (("\t", True), ("\t", False), (";", True), (",", True), ("|", True))
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_NO_VALUE = re.compile(r"[\W\d]*|#?n/?a|nan|null|none|inf", re.IGNORECASE)
_NOT_A_NAME = re.compile(r"^#\w|[.!?。]$|\d[.,]\d|(\S+\s+){4}")
_SCORE_NAME = re.compile("score|label|similarity|gold|rating|relatedness", re.IGNORECASE)
_TEXT_NAME = re.compile("sent|text|question|query|phrase", re.IGNORECASE)

Rows = dict[int, list[str]]  # cells, by line number


class Pair(NamedTuple):
    first: str
    second: str
    score: float


@dataclass
class _Sheet:
    """The rows that are not blank, as far as one dialect could read."""

    rows: Rows
    error: str | None

    def fitness(self) -> tuple[int, ...]:
        filled = [[cell for cell in cells if cell] for cells in self.rows.values()]
        scored = [cells for cells in filled if len(cells) >= 3 and any(map(_is_number, cells))]
        exact = sum(len(cells) == 3 for cells in scored)
        return exact, len(scored), sum(len(cells) > 1 for cells in filled)


def read_pairs(path: FilePath) -> list[Pair]:
    """Two texts and a score a row, under an optional title and header."""
    text = _read(path)
    sheet = max((_split(text, *dialect) for dialect in _DIALECTS), key=_Sheet.fitness)
    try:
        if sheet.error:
            raise InputError(sheet.error)
        header, rows = _part_header(sheet.rows)
        pairs = _parse(_named_columns(header, rows))
    except ValueError as error:
        raise InputError(f"{path}, {error}") from None
    if len({pair.score for pair in pairs}) < 2:
        raise InputError(f"{path} needs at least two pairs with different scores, to rank them")
    return pairs


def _read(path: FilePath) -> str:
    text = io.StringIO()
    for _, line in numbered_lines(path):
        text.write(line)
        if text.tell() > MOST_CHARACTERS:
            raise InputError(f"{path} is too large: the limit is {MOST_CHARACTERS:,} characters")
    return text.getvalue()


def _split(text: str, delimiter: str, quoted: bool) -> _Sheet:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, line = {}, 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        return _Sheet(rows, f"line {line}: a quote is misplaced or never closed ({error})")
    return _Sheet(rows, None)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_header(cells: list[str]) -> bool:
    """Names only. A pair whose score is missing or misspelt must not pass for a header."""
    names = [cell for cell in cells if cell]
    if len(names) < 3 or any(map(_NO_VALUE.fullmatch, names)):
        return False
    return bool(_SCORE_NAME.search(names[-1])) or not any(map(_NOT_A_NAME.search, names))


def _part_header(rows: Rows) -> tuple[list[str], Rows]:
    """The header, if there is one, and the rows below it and below any title."""
    header: list[str] = []
    start = 0
    for index, cells in enumerate(rows.values()):
        filled = [cell for cell in cells if cell]
        if len(filled) >= 3 and any(map(_is_number, filled)):
            return header, dict(list(rows.items())[start:])
        if not header and _is_header(cells):
            header, start = cells, index + 1
        elif len(filled) == 1 and start == index:
            start += 1
    line = next(iter(rows), 1)
    raise InputError(
        f"line {line}: neither this row nor any below it holds two texts and a numeric score, "
        "separated by commas, semicolons or tabs"
    )


def _named_columns(header: list[str], rows: Rows) -> Rows:
    """Blank out any further columns, where the header says which three are meant."""
    if sum(map(bool, header)) < 3 or len(header) == 3:
        return rows
    scores = [index for index, name in enumerate(header) if _SCORE_NAME.search(name)]
    texts = [i for i, name in enumerate(header) if _TEXT_NAME.search(name) and i not in scores]
    if (len(scores), len(texts)) != (1, 2):
        return rows
    others = set(range(len(header))) - {*scores, *texts}
    return {
        line: _without(cells, others) if len(cells) <= len(header) else cells
        for line, cells in rows.items()
    }


def _without(cells: list[str], columns: set[int]) -> list[str]:
    return ["" if index in columns else cell for index, cell in enumerate(cells)]


def _parse(rows: Rows) -> list[Pair]:
    columns = _columns(rows)
    pairs = []
    marks: dict[str, int] = {}
    for line, cells in rows.items():
        if [index for index, cell in enumerate(cells) if cell] != sorted(columns):
            raise InputError(f"line {line}: {_misshapen(cells)}")
        first, second, score = (cells[index] for index in columns)
        if not _is_number(score):
            raise InputError(f"line {line}: the score {score[:40]!r} is not a plain number")
        for mark in set(score) & set(".,"):
            marks.setdefault(mark, line)
        if len(marks) > 1:
            raise InputError(
                f"line {line}: the score {score!r} has another decimal mark than the one on line "
                f"{min(marks.values())}; use one of them, and no thousands separator"
            )
        pairs.append(Pair(first, second, float(score.replace(",", "."))))
    return pairs


def _columns(rows: Rows) -> list[int]:
    """Where the two texts and the score are: it is the last of the most numeric columns."""
    filled = ([index for index, cell in enumerate(cells) if cell] for cells in rows.values())
    columns = next((each for each in filled if len(each) == 3), [0, 1, 2])

    def numbers_in(column: int) -> int:
        return sum(_is_number(cells[column]) for cells in rows.values() if column < len(cells))

    score = max(reversed(columns), key=numbers_in)
    return [*(column for column in columns if column != score), score]


def _misshapen(cells: list[str]) -> str:
    count = sum(map(bool, cells))
    found = f"expected two texts and a score, found {count} value{'s' * (count != 1)}"
    if count > 3:
        return (
            f"{found}; quote a value that holds the separator, and remove other columns or name "
            "these three text1, text2 and score"
        )
    return found if count < 3 else "the values are in other columns than on the lines above"
