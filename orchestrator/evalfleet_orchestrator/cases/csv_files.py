"""Reading CSV and TSV files. The header, if there is one, decides the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_orchestrator.cases.headers import (
    Grid,
    Header,
    Row,
    by_position,
    filled,
    find_header,
    names_positions,
    no_header,
    top,
)
from evalfleet_orchestrator.cases.reading import TOO_LARGE, DataFile, Rows, Unreadable
from evalfleet_orchestrator.cases.tables import table_rows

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
    usual = "\t" if data.suffix == ".tsv" else ","
    start = 2 if hint else 1
    tops = {
        each: _top(data, each, start) for each in (hint[1] if hint else dict.fromkeys(usual + _DELIMITERS))
    }
    if names_positions(data.naming):
        delimiter = _evenest(tops, strict=True)
        if header := by_position(tops[delimiter], data.naming):
            with data.text() as file:
                spaced = all(_is_spaced(row.cells) for row in tops[delimiter])
                grid = _grid(file, delimiter, start=start, spaced=spaced)
                yield from table_rows(header, _aligned(header, grid), data.naming)
            return
    headers = {each: header for each, rows in tops.items() if (header := find_header(rows, data.naming))}
    if not headers:
        delimiter = _evenest(tops, strict=False)
        with data.text() as file:
            # Broken quoting may be what hides the header.
            if any(top(_grid(file, delimiter, start=start))):
                raise no_header(tops[delimiter], data.naming)
        return
    delimiter = max(headers, key=lambda each: _rank(headers[each]))
    header = headers[delimiter]
    with data.text() as file:
        grid = _grid(file, delimiter, start=header.number, spaced=_is_spaced(header.cells))
        header = Header(*next(grid))
        yield from table_rows(header, _aligned(header, grid), data.naming)


def _is_spaced(cells: list[str]) -> bool:
    """Tell whether a row is typed as `id, input, expected`, which shows that the space belongs to the delimiter."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _evenest(tops: dict[str, list[Row]], *, strict: bool) -> str:
    """Return the delimiter that gives most rows the same number of cells, for want of a header to go by."""

    def evenness(delimiter: str) -> float:
        rows = tops[delimiter]
        whole = (row for row in rows if not any(_is_torn(cell) for cell in row.cells))
        widths = Counter(len(row.cells) for row in whole if len(row.cells) > 1)
        return max(widths.values(), default=0) / max(1, len(rows))

    best = max(map(evenness, tops))
    tied = [each for each in tops if evenness(each) == best]
    if best < 0.5:
        return next(iter(tops))
    if "\t" in tied:
        return "\t"
    if strict and {",", ";"} <= set(tied):
        raise Unreadable(
            None,
            "the file has no header to show whether commas or semicolons divide its cells. "
            "Put `sep=,` or `sep=;` on a line of its own at the top",
        )
    return tied[0]


def _is_torn(cell: str) -> bool:
    """Tell whether a cell ends in a quote that another delimiter would have taken for a quoted cell's end."""
    return cell.endswith('"') and (cell.count('"') == 1 or any(f'{each}"' in cell for each in _DELIMITERS))


def _rank(header: Header) -> tuple[bool, int, int]:
    """Rank a delimiter by its header. A wrong one can find a header within a quoted cell, below the real one."""
    width = len(filled(header.cells))
    return width > 1, -header.number, width


def _top(data: DataFile, delimiter: str, start: int) -> list[Row]:
    """Return the first rows, as far as this delimiter can read them."""
    rows: list[Row] = []
    with data.text() as file, suppress(Unreadable):
        rows.extend(top(_grid(file, delimiter, start=start, strict=False)))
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
                raise Unreadable(
                    first, f"the row has more than the limit of {_MAX_COLUMNS:,} cells. Join some"
                )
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
            found, other = (
                len(cells),
                f"the header names {named}" if header.number else f"others have {named}",
            )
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
