"""Finding the row that names a table's columns. Where that row could be a case, the file is refused."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.columns import candidates, known_keys, likely_input, no_column
from evalfleet_orchestrator.cases.naming import Naming, folded
from evalfleet_orchestrator.cases.reading import Unreadable

Grid = Iterable[tuple[int, list[str]]]
"""Each row's number and cells. Blank rows are among them."""

HEADER_ROWS = 30

_JSON_MARK = re.compile(r"\(json\)$", re.IGNORECASE)
_SENTENCE = re.compile(r"\w\s+\S.*[?.!？。！]\s*$|\w[?!？。！]\s*$", re.DOTALL)  # noqa: RUF001
_NUMBER = re.compile(r"\s*-?[0-9][0-9.,]*\s*")
_POSITION = re.compile(r"0|[1-9][0-9]{0,4}")
_MAX_NAME_WORDS = 4


class Row(NamedTuple):
    """One of a table's first rows."""

    number: int
    cells: list[str]
    after_a_blank: bool = False


class Header(NamedTuple):
    """The names of a table's columns."""

    number: int
    """The header's row, or 0 where there is none, and the columns go by their positions."""
    cells: list[str]


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def column_name(cell: str) -> str:
    return _JSON_MARK.sub("", cell.strip()).rstrip()


def top(grid: Grid) -> Iterator[Row]:
    """Return the rows among which the header must be, with no more text than a header has."""

    def rows() -> Iterator[Row]:
        blank = False
        for number, cells in grid:
            if filled(cells):
                yield Row(number, [cell[:1000] for cell in cells], blank)
            blank = not filled(cells)

    return islice(rows(), HEADER_ROWS)


def names_positions(naming: Naming) -> bool:
    """Tell whether `fields` may mean positions. A flag's digits could also be a column's name."""
    digits = naming.as_flags and bool(naming.all_names) and all(map(_POSITION.fullmatch, naming.all_names))
    return naming.by_position or digits


def by_position(rows: Sequence[Row], naming: Naming) -> Header | None:
    """Return the names of a table with no header, if `fields` gives positions that it has."""
    if not (rows and names_positions(naming)):
        return None
    first, width = rows[0], max(len(row.cells) for row in rows)
    positions = list(map(str, range(width)))
    if (last := max(map(int, naming.all_names))) >= width:
        if not naming.by_position:
            return None
        cause = f"fields names position {last}, but the last column of {quote(first.cells)} is {width - 1}"
        raise Unreadable(first.number, f"{cause}. Positions start at 0")
    if "input" not in naming.names:
        raise Unreadable(None, f"the input needs a position too, as in {naming.advice(input=0)}")
    usual, names = Naming({}), _names(first)
    counted = not naming.by_position and names == positions[: len(names)]
    if counted or (_names_input(first, usual) and not _is_a_case(first, rows[1:], usual)):
        raise Unreadable(
            first.number,
            f"fields names columns by position, but the row {quote(first.cells)} could be a header. "
            "If it is, name the columns as it does, or delete it. If it is a case, move it down",
        )
    return Header(0, positions)


def find_header(rows: Sequence[Row], naming: Naming) -> Header | None:
    """Return the first row that names an input column, and has only a title above it."""
    found = [
        row
        for index, row in enumerate(rows)
        if _names_input(row, naming)
        and _below_a_title(row, rows[:index], naming)
        and not _is_a_case(row, rows[index + 1 :], naming)
    ]
    # One cell alone may be a title such as "Prompt", and so may "Problem" with a value beside it.
    best = min(found, key=lambda row: (len(_names(row)) == 1, _is_weak(row, naming)), default=None)
    return Header(best.number, best.cells) if best else None


def no_header(rows: Sequence[Row], naming: Naming) -> Unreadable:
    """Refuse a table in which `find_header` found nothing, with a remedy for each thing that it may be."""
    first = max(rows, key=lambda row: len(filled(row.cells)))
    below = [row for row in rows if row.number > first.number]
    names = _names(first)
    sample = dict(zip(map(column_name, first.cells), below[0].cells, strict=False)) if below else {}
    named = next(iter(candidates("input", names, naming)), None) or likely_input(sample, naming)
    lengths = {len(cell): index for index, cell in reversed(list(enumerate(first.cells)))}
    remedies = [
        f"If the file has no header, name columns by position, as in {naming.only(input=lengths[max(lengths)])}"
    ]
    if named and below:
        remedy = f"If that row is the header, name the input's column, as in {naming.advice(input=named)}"
        like_names = all(len(name.split()) <= _MAX_NAME_WORDS and not _is_a_value(name) for name in names)
        remedies.insert(0 if like_names else 1, remedy)
    if lower := next((row for row in below if _names_input(row, naming)), None):
        remedies.append(f"If the row {quote(lower.cells)} is the header, delete what is above it")
    if _names_input(first, naming):
        cause = f"the row {quote(first.cells)} could be the header, or a case"
    else:
        cause = f"the file needs a header, and {no_column(naming.input_name(), names)}"
    return Unreadable(first.number, ". ".join([cause, *remedies]))


def _names(row: Row) -> list[str]:
    return [column_name(cell) for cell in filled(row.cells)]


def _names_input(row: Row, naming: Naming) -> bool:
    return "input" in known_keys(_names(row), naming)


def _is_weak(row: Row, naming: Naming) -> bool:
    names = _names(row)
    return len(known_keys(names, naming)) == 1 and list(map(folded, candidates("input", names, naming))) == [
        "problem"
    ]


def _is_sure(row: Row, naming: Naming) -> bool:
    """Tell whether the row holds more of our names than a case ever would."""
    names = _names(row)
    keys = known_keys(names, naming)
    return len(keys) == len(names) > 2 or any(
        folded(name) in ("expected", "expectedoutput") for name in names
    )


def _below_a_title(row: Row, above: Sequence[Row], naming: Naming) -> bool:
    """Tell whether the rows above are a title, and not the start of a table with another header or none."""
    width = len(filled(row.cells))
    if not above or _is_sure(row, naming):
        return True
    if width == 1:
        return (
            row.after_a_blank
            and all(len(filled(other.cells)) == 1 for other in above)
            and not any(other.after_a_blank for other in above[1:])
        )
    if row.after_a_blank and ("input" in naming.names or "expected" in known_keys(_names(row), naming)):
        return not all(other.after_a_blank for other in above[1:]) or len(above) == 1 or _narrower(row, above)
    return _narrower(row, above)


def _narrower(row: Row, above: Sequence[Row]) -> bool:
    width, end = len(filled(row.cells)), _end(row)
    widths = ((len(filled(other.cells)), _end(other)) for other in above)
    return all(own < width and (own < max(2, width - 1) or own_end < end) for own, own_end in widths)


def _end(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells) if cell.strip())


def _is_a_case(row: Row, below: Sequence[Row], naming: Naming) -> bool:
    """Tell whether a row that has "question" or the like in a cell looks as the rows below it do."""
    if "input" in naming.names or _is_sure(row, naming):
        return False
    others = [other.cells for other in below if other.cells != row.cells]
    inputs = candidates("input", _names(row), naming)
    for index, cell in enumerate(row.cells):
        column = [cells[index] for cells in others if index < len(cells) and cells[index].strip()]
        if column_name(cell) in inputs and cell in column:
            return True
        shapes = (_SENTENCE.search, _NUMBER.fullmatch) if index == 0 else (_SENTENCE.search,)
        for shape in shapes:
            if shape(cell) and (index == 0 or 2 * sum(1 for text in column if shape(text)) > len(column)):
                return True
    return False


def _is_a_value(cell: str) -> bool:
    return bool(_SENTENCE.search(cell) or _NUMBER.fullmatch(cell))
