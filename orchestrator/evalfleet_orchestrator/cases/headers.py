"""Finding the row that names a table's columns. Where that row could be a case, the file is refused."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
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
_LABEL = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+)?\s*")
_CAPTION = re.compile(r"#|[^,]*:,|[^,]*, |.*\b20[0-9]{2}\b")
"""What marks a line of several cells as a caption: a comment, a label, a comma in a phrase, or a year."""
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
    inputs = [
        column_name(first.cells[at])
        for at in map(int, naming.names["input"].values())
        if at < len(first.cells)
    ]
    named = len(known_keys(names, usual)) > 1 or "input" in known_keys(inputs, usual)
    if counted or (named and _names_input(first, usual) and not _is_a_case(first, rows[1:], usual)):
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
    # A row of headings over groups of columns may have "Inputs" in it.
    grouping = [
        row for row, under in pairwise(found) if under.number == row.number + 1 and _narrower(under, [row])
    ]
    # One cell alone may be a title such as "Prompt", and so may "Problem" with a value beside it.
    best = min(
        found, key=lambda row: (len(_names(row)) == 1, row in grouping, _is_weak(row, naming)), default=None
    )
    return Header(best.number, best.cells) if best else None


def no_header(rows: Sequence[Row], naming: Naming) -> Unreadable:
    """Refuse a table in which `find_header` found nothing, with a remedy for each thing that it may be."""
    first = max(rows, key=lambda row: len(filled(row.cells)))
    below = [row for row in rows if row.number > first.number]
    names = _names(first)
    sample = dict(zip(map(column_name, first.cells), below[0].cells, strict=False)) if below else {}
    named = next(iter(candidates("input", names, naming)), None) or likely_input(sample, naming)
    position = max(
        range(len(first.cells)), key=lambda at: _wordiness([row.cells[at : at + 1] for row in rows])
    )
    remedies = [f"If the file has no header, name columns by position, as in {naming.only(input=position)}"]
    if named and below:
        remedy = f"If that row is the header, name the input's column, as in {naming.advice(input=named)}"
        remedies.insert(1 if _has_a_value(first) or _names_input(first, naming) else 0, remedy)
    if lower := next((row for row in below if _names_input(row, naming) and not _has_a_value(row)), None):
        remedies.append(f"If the row {quote(lower.cells)} is the header, delete what is above it")
    if _names_input(first, naming):
        cause = f"the row {quote(first.cells)} could be the header, or a case"
    else:
        cause = f"the file needs a header, and {no_column(naming.input_name(), names)}"
    return Unreadable(first.number, ". ".join([cause, *remedies]))


def _wordiness(column: list[list[str]]) -> tuple[int, bool]:
    """Rank a column as the input: by the spaces in its cells, and then by holding more than numbers."""
    cells = [cell.strip() for row in column for cell in row]
    return sum(cell.count(" ") for cell in cells), not all(map(_NUMBER.fullmatch, filled(cells)))


def _names(row: Row) -> list[str]:
    return [column_name(cell) for cell in filled(row.cells)]


def _names_input(row: Row, naming: Naming) -> bool:
    return "input" in known_keys(_names(row), naming)


def _is_weak(row: Row, naming: Naming) -> bool:
    names = _names(row)
    inputs = [folded(name) for name in candidates("input", names, naming)]
    return len(known_keys(names, naming)) == 1 and inputs == ["problem"]


def _is_all_known(row: Row, naming: Naming) -> bool:
    return len(known_keys(_names(row), naming)) == len(_names(row))


def _is_sure(row: Row, naming: Naming) -> bool:
    """Tell whether the row holds more of our names than a case ever would."""
    names = set(map(folded, _names(row)))
    has_expected = bool(names & {"expected", "expectedoutput"})
    return (has_expected and "input" in names) or (
        _is_all_known(row, naming) and (has_expected or len(names) > 2)
    )


def _below_a_title(row: Row, above: Sequence[Row], naming: Naming) -> bool:
    """Tell whether the rows above are a title, and not the start of a table with another header or none."""
    width = len(filled(row.cells))
    if not above or _is_sure(row, naming):
        return True
    if width == 1:
        heading = len(above) == 1 and " " in _names(above[0])[0] and not _SENTENCE.search(_names(above[0])[0])
        return (
            (row.after_a_blank or heading)
            and all(len(filled(other.cells)) == 1 for other in above)
            and not any(other.after_a_blank for other in above[1:])
        )
    if "expected" in known_keys(_names(row), naming) and not _has_a_value(row):
        above = [other for other in above if not _CAPTION.match(",".join(other.cells))]
    if row.after_a_blank and ("input" in naming.names or "expected" in known_keys(_names(row), naming)):
        return not all(other.after_a_blank for other in above[1:]) or len(above) <= 1 or _narrower(row, above)
    return _narrower(row, above)


def _narrower(row: Row, above: Sequence[Row]) -> bool:
    width, end = len(filled(row.cells)), _end(row)
    widths = ((len(filled(other.cells)), _end(other)) for other in above)
    return all(own < width and (own < max(2, width - 1) or own_end < end) for own, own_end in widths)


def _end(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells) if cell.strip())


def _is_a_case(row: Row, below: Sequence[Row], naming: Naming) -> bool:
    """Tell whether "question" or the like is a label in this row, as the cells below it are in theirs."""
    if "input" in naming.names or _is_sure(row, naming) or _is_all_known(row, naming):
        return False
    names = _names(row)
    at = list(map(column_name, row.cells)).index(candidates("input", names, naming)[0])
    labels = filled(
        [other.cells[at] for other in below if at < len(other.cells) and other.cells != row.cells]
    )
    if not all(map(_LABEL.fullmatch, labels)):
        return False
    phrases = [name for name in names if len(name.split()) > 2]
    if "expected" in known_keys(names, naming):
        return any(map(_SENTENCE.search, phrases))
    return bool(phrases) or _has_a_value(row) or row.cells[at] in labels


def _has_a_value(row: Row) -> bool:
    """Tell whether a cell is a sentence or a number, as the name of a column seldom is."""
    return any(
        _SENTENCE.search(name) or _NUMBER.fullmatch(name) or len(name.split()) > _MAX_NAME_WORDS
        for name in _names(row)
    )
