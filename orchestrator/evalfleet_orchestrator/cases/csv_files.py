"""Reading CSV and TSV files. The header decides the delimiter."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_orchestrator.cases.reading import TOO_LARGE, DataFile, Rows, Unreadable
from evalfleet_orchestrator.cases.tables import Grid, Header, filled, find_header, no_header, table_rows, top

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\n', re.IGNORECASE)
_MAX_COLUMNS = 16_384
_QUOTING = (
    "Put a cell in double quotes if it holds a delimiter, a line break or a quote, and double its own quotes"
)


def read_csv(data: DataFile) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CASE_BYTES))
    with data.text() as file:
        hint = _EXCEL_HINT.match(file.readline(10))
    usual = "\t" if data.path.suffix.lower() == ".tsv" else ","
    tops = {each: _top(data, each) for each in (hint[1] if hint else dict.fromkeys(usual + _DELIMITERS))}
    headers = {each: header for each, rows in tops.items() if (header := find_header(rows, data.fields))}
    if not headers:
        with data.text() as file:
            if any(top(_grid(file, usual))):  # Broken quoting may be what hides the header.
                raise no_header([row for rows in tops.values() for row in rows], data.fields)
        return
    delimiter = max(headers, key=lambda each: _rank(headers[each]))
    header = headers[delimiter]
    # A header typed as `id, input, expected` shows that the space belongs to the delimiter.
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    with data.text() as file:
        grid = _grid(file, delimiter, start=header.number, spaced=spaced)
        header = Header(*next(grid))
        yield from table_rows(header, _aligned(header, grid), data.fields)


def _rank(header: Header) -> tuple[bool, int, int]:
    """Rank a delimiter by its header. A wrong one can find a header within a quoted cell, below the real one."""
    width = len(filled(header.cells))
    return width > 1, -header.number, width


def _top(data: DataFile, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the first rows, as far as this delimiter can read them, with no more text than a header has."""
    rows = []
    with data.text() as file, suppress(Unreadable):
        for number, cells in top(_grid(file, delimiter, strict=False)):
            rows.append((number, [cell[:1000] for cell in cells]))
    return rows


def _grid(
    file: TextIO, delimiter: str, *, start: int = 1, spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    first, last, room, at_end = start, 0, MAX_CASE_BYTES, False

    def lines() -> Iterator[str]:
        nonlocal last, room, at_end
        while line := file.readline(room + 1):
            last += 1
            if len(line) > room:
                raise Unreadable(
                    first, TOO_LARGE if last <= first else f"a quote is left open, or {TOO_LARGE}"
                )
            if last >= start:
                room -= len(line)
                yield line
        at_end = True

    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=strict):
            if len(cells) > _MAX_COLUMNS:
                raise Unreadable(first, f"the row has more than the limit of {_MAX_COLUMNS:,} cells")
            yield first, cells
            first, room = last + 1, MAX_CASE_BYTES
    except csv.Error:
        fault = "is never closed" if at_end else f"has text after its end, on line {last}"
        raise Unreadable(first, f"a cell that starts with a quote {fault}. {_QUOTING}") from None


def _aligned(header: Header, grid: Grid) -> Grid:
    """Yield the rows, refusing one whose cells may have slipped into other columns."""
    named = max(index for index, cell in enumerate(header.cells, 1) if cell.strip())
    usual = 0
    for number, cells in grid:
        if not filled(cells):
            continue
        # Some programs end every row with a delimiter. In just one row, it is a sign of an unquoted one.
        usual = usual or len(cells)
        if len(cells) < named or filled(cells[named:]):
            found, other = len(cells), f"the header names {named}"
        elif len(cells) != usual:
            found, other = len(cells), f"the first case has {usual}"
        else:
            yield number, cells
            continue
        raise Unreadable(
            number,
            f"the row {quote(cells)} has {found} cell{'s' * (found > 1)}, but {other}. "
            f"Give every row one cell for each column. {_QUOTING}",
        )
