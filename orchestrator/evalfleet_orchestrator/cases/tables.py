"""Turning a grid of text cells into rows: finding the header, and reading cells that hold more than text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.columns import Fields, candidates, known_keys, no_input
from evalfleet_orchestrator.cases.json_files import parse
from evalfleet_orchestrator.cases.reading import Rows, Unreadable

Grid = Iterable[tuple[int, list[str]]]

HEADER_ROWS = 30

_JSON_MARK = re.compile(r"\(json\)$", re.IGNORECASE)


class Header(NamedTuple):
    """The row that names a table's columns."""

    number: int
    cells: list[str]


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def top(grid: Grid) -> Iterator[tuple[int, list[str]]]:
    """Return the rows among which the header must be."""
    return islice(((number, cells) for number, cells in grid if filled(cells)), HEADER_ROWS)


def _name(cell: str) -> str:
    return _JSON_MARK.sub("", cell.strip()).rstrip()


def find_header(rows: Grid, fields: Fields) -> Header | None:
    """Return the first row that names an input column. What is above it is a title."""
    lone = None
    widest = 0
    for number, cells in rows:
        names = [_name(cell) for cell in filled(cells)]
        keys = known_keys(names, fields)
        if "input" in keys and len(names) > 1 and (len(keys) > 1 or len(names) > widest):
            # The last test tells a header from a case that has "question" in a cell, below an unknown header.
            return Header(number, cells)
        if "input" in keys and widest <= 1:
            lone = lone or Header(number, cells)  # A table of one column, or a title such as "Prompt".
        widest = max(widest, len(names))
    return lone


def no_header(rows: Grid, fields: Fields) -> Unreadable:
    number, cells = max(rows, key=lambda row: len(filled(row[1])))
    return Unreadable(number, f"the file needs a header, and {no_input(filled(cells), fields)}", "fields")


def table_rows(header: Header, below: Grid, fields: Fields) -> Rows:
    names = [_name(cell) for cell in header.cells]
    [(commonest, count)] = Counter(filled(names)).most_common(1)
    if count > 1:
        raise Unreadable(header.number, f"two columns are named {quote(commonest)}. Rename one")
    as_json = {name for name, cell in zip(names, header.cells, strict=True) if name != cell.strip()}
    as_json.update(candidates("metadata", names, fields))
    tags, ids, inputs = (candidates(key, names, fields) for key in ("tags", "id", "input"))
    # These are present in every row, so that an empty `id` does not hand its place to `name`.
    absent = dict.fromkeys([*tags, *ids, *inputs, *candidates("expected", names, fields)])
    for number, cells in below:
        if not filled(cells) or (cells == header.cells and len(cells) > 1):
            continue
        row: dict[str, object] = dict(absent)
        for index, cell in enumerate(cells):
            if not cell:
                continue
            name = (names[index] if index < len(names) else "") or f"column {index + 1}"
            if name in as_json or (name in tags and cell.lstrip().startswith("[")):
                row[name] = _json(cell, name, number)
            elif name in tags:
                row[name] = [tag.strip() for tag in filled(re.split(r"[,;\n]", cell))]
            elif name in ids:
                row[name] = cell.strip() or None
            else:
                row[name] = cell
        if all(row[name] is None for name in inputs):
            raise Unreadable(
                number, f"the cell under {quote(inputs[0])} is empty. Fill it, or delete the row"
            )
        yield number, row


def _json(cell: str, name: str, number: int) -> object:
    try:
        # A spreadsheet puts `true` and `false` in capitals.
        return parse(cell.lower() if cell in ("TRUE", "FALSE") else cell.strip() or "null", number)
    except Unreadable as fault:
        raise Unreadable(number, f"in {quote(cell)}, under {quote(name)}: {fault}") from None
