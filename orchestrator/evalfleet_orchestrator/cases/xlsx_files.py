"""Reading Excel workbooks. Every cell is read as text, as it would be from the sheet saved as CSV.

`_Parser` is the only code that depends on openpyxl's internals, and the reason for that library's version cap.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from evalfleet_core.base.checks import quote
from evalfleet_core.base.values import describe_error
from evalfleet_orchestrator.cases.headers import Header, by_position, find_header, no_header, top
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable
from evalfleet_orchestrator.cases.tables import table_rows

_MAX_UNPACKED_BYTES = 250_000_000
_MAX_STYLES_BYTES = 20_000_000
_RETYPE = "Format the column as Text, and type the value again"
# Quoted and escaped text, padding, colours and locales.
_DECORATION = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]')
_TO_CALCULATE = re.compile(rb'fullCalcOnLoad="(1|true)"')
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_xlsx(data: DataFile) -> Rows:
    with data.seekable() as file:
        try:
            _check_size(zipfile.ZipFile(file))
            with warnings.catch_warnings(action="ignore"):  # About features that saving would lose.
                book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
            with closing(book):
                sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                if chosen := _choose(sheets, data.naming):
                    yield from _rows(*chosen, data.naming)
        except Unreadable:
            raise
        except Exception as error:  # A damaged workbook can fail in openpyxl in any way.
            raise Unreadable(
                None,
                f"not a readable workbook ({describe_error(error)}). Save it again as .xlsx, with no password",
            ) from None


def _check_size(archive: zipfile.ZipFile) -> None:
    parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
    # These are parsed whole, into many times their size.
    whole = ("styles.xml", "workbook.xml", "[Content_Types].xml", ".rels", "core.xml", "custom.xml")
    for what, limit, size in [
        ("workbook unpacks", _MAX_UNPACKED_BYTES, sum(part.file_size for part in parts)),
        ("styles unpack", _MAX_STYLES_BYTES, sum(p.file_size for p in parts if p.filename.endswith(whole))),
    ]:
        if size > limit:
            raise Unreadable(
                None, f"the {what} to more than the limit of {limit // 1_000_000} MB. Save the sheet as CSV"
            )


def _choose(sheets: list[Any], naming: Naming) -> tuple[Any, Header] | None:
    sheets = [sheet for sheet in sheets if sheet.title.strip().lower() == "cases"] or sheets
    tops = [list(top(_Parser(sheet).grid(strict=False))) for sheet in sheets]
    headers = [by_position(rows, naming) or find_header(rows, naming) for rows in tops]
    found = [(sheet, header) for sheet, header in zip(sheets, headers, strict=True) if header]
    if len(found) > 1:
        titles = quote([sheet.title for sheet, _ in found])
        raise Unreadable(
            None, f"the sheets {titles} all hold cases. Name the one to read 'cases', or join them"
        )
    if not found and any(tops):
        raise no_header(max(tops, key=lambda rows: max((len(row.cells) for row in rows), default=0)), naming)
    return found[0] if found else None


def _rows(sheet: Any, header: Header, naming: Naming) -> Rows:
    parser = _Parser(sheet)
    last = header.number
    for last, row in table_rows(header, parser.grid(start=header.number + 1), naming):
        yield last, row
    # The file lists merged cells after the rows.
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if header.number < merged.min_row <= last:
            raise Unreadable(
                merged.min_row,
                f"the cells {merged.ref} are merged, so only the first has a value. Unmerge and fill them",
            )


class _Parser(WorkSheetParser):
    """openpyxl's private streaming parser. The public reader hides merged cells and formulas without a value."""

    merged_cells: Any

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        self._sheet = sheet
        # XlsxWriter, which pandas uses, saves 0 as each formula's result, and asks the spreadsheet to calculate them.
        self._is_uncalculated = any(
            _TO_CALCULATE.search(book._archive.read(name))
            for name in book._archive.namelist()
            if name.endswith("workbook.xml")
        )
        self._stream = sheet._get_source()
        super().__init__(
            self._stream, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )

    def parse_cell(self, element: Any) -> Any:
        cell: Any = super().parse_cell(element)
        lacks_value = cell["value"] is None and element.get("t") != "str"
        if (lacks_value or (cell["value"] == 0 and self._is_uncalculated)) and element.find(
            FORMULA_TAG
        ) is not None:
            cell |= {"value": "=", "data_type": "f"}
        return cell

    def parse_extensions(self, element: Any) -> None:
        """Skip the extensions, about which openpyxl only warns that saving would lose them."""

    def grid(self, *, start: int = 1, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        with self._stream:
            last = 0
            for number, found in self.parse():
                self.row_dimensions.clear()
                cells = [ReadOnlyCell(self._sheet, **cell) for cell in found if cell["value"] is not None]
                if number < start or not cells:
                    continue
                if number > last + 1:
                    yield number - 1, []
                last = number
                texts = [""] * max(cell.column for cell in cells)
                for cell in cells:
                    try:
                        texts[cell.column - 1] = _cell_text(cell.value, cell.data_type, cell.number_format)
                    except _UnclearCell as fault:
                        if strict:
                            place = f"cell {cell.coordinate} of {quote(self._sheet.title)}"
                            raise Unreadable(number, f"{place} {fault}") from None
                yield number, texts


class _UnclearCell(Exception):
    """A cell whose text cannot be known. The message gives the cause, as words that follow the cell's name."""


def _cell_text(value: object, kind: str, number_format: str | None) -> str:
    """Return a cell's text, from the value that it stores and the format in which it shows it."""
    if kind == "f":
        raise _UnclearCell(
            "has a formula that was never calculated. Open the file in a spreadsheet and save it"
        )
    if kind == "e":
        raise _UnclearCell(f"shows the error {value}. Correct it")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format or "General")
    if isinstance(value, date | time | timedelta):
        return _moment(value, _DECORATION.sub("", number_format or "").lower())
    return re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))


def _number(value: float, number_format: str) -> str:
    if abs(value) >= 1e15:
        raise _UnclearCell(f"holds {value}, but a spreadsheet keeps only 15 digits of a number. {_RETYPE}")
    number = Decimal(f"{value:.15g}")
    shown = number_format.split(";")[0]
    code = _DECORATION.sub("", shown)
    percent = "%" if "%" in code else ""
    whole, _, fraction = f"{abs(number * 100 if percent else number).normalize():f}".partition(".")
    if digits := _DIGITS.fullmatch(shown.removesuffix("%")):
        whole, fraction = whole.zfill(len(digits[1])), fraction.ljust(len(digits[2] or ""), "0")
    elif "/" in code or "00" in re.split("[.Ee]", code)[0].replace(",", ""):
        raise _UnclearCell(f"holds {value}, but shows it in the format {quote(number_format)}. {_RETYPE}")
    return f"{'-' * (value < 0)}{whole}{'.' * bool(fraction)}{fraction}{percent}"


def _moment(value: date | time | timedelta, code: str) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
        clock = f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}"
        return f"{clock}:{seconds:02}" if seconds or "s" in code else clock
    if isinstance(value, time):
        if value.microsecond:
            return value.isoformat("milliseconds")
        return value.isoformat("seconds" if value.second or "s" in code else "minutes")
    if ("d" in code) != ("y" in code):
        # These are the formats that a spreadsheet gives to 1/2, 3-4 or MARCH1 as it makes dates of them.
        raise _UnclearCell(f"holds the date {value:%Y-%m-%d}, but shows only a part of it. {_RETYPE}")
    if isinstance(value, datetime) and (value.time() != time() or "h" in code):
        return f"{value.date()} {_moment(value.time(), code)}"
    return value.isoformat()[:10]
