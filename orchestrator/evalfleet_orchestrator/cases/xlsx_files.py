"""Excel workbooks. Every cell is read as text, as it would be from the sheet saved as CSV."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from evalfleet_core.base.checks import quote
from evalfleet_core.base.values import describe_error
from evalfleet_orchestrator.cases.columns import Fields
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable
from evalfleet_orchestrator.cases.tables import Header, find_header, no_header, table_rows, top
from evalfleet_orchestrator.cases.xlsx_cells import UnclearCell, cell_text

_MAX_UNPACKED_BYTES = 250_000_000
_MAX_STYLES_BYTES = 20_000_000


def read_xlsx(data: DataFile) -> Rows:
    with data.path.open("rb") as file:
        try:
            _check_size(zipfile.ZipFile(file))
            with warnings.catch_warnings(action="ignore"):  # About features that saving would lose.
                book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
            with closing(book):
                sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                if chosen := _choose(sheets, data.fields):
                    yield from _rows(*chosen, data.fields)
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


def _choose(sheets: list[Any], fields: Fields) -> tuple[Any, Header] | None:
    sheets = [sheet for sheet in sheets if sheet.title.strip().lower() == "cases"] or sheets
    tops = [list(top(_Parser(sheet).grid(strict=False))) for sheet in sheets]
    found = [
        (sheet, head) for sheet, rows in zip(sheets, tops, strict=True) if (head := find_header(rows, fields))
    ]
    if len(found) > 1:
        titles = quote([sheet.title for sheet, _ in found])
        raise Unreadable(
            None, f"the sheets {titles} all hold cases. Name the one to read 'cases', or join them"
        )
    if not found and any(tops):
        raise no_header([row for rows in tops for row in rows], fields)
    return found[0] if found else None


def _rows(sheet: Any, header: Header, fields: Fields) -> Rows:
    parser = _Parser(sheet)
    last = header.number
    for last, row in table_rows(header, parser.grid(start=header.number + 1), fields):
        yield last, row
    # The file lists merged cells after the rows.
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if header.number < merged.min_row <= last:
            raise Unreadable(
                merged.min_row,
                f"the cells {merged.ref} are merged, so only the first has a value. Unmerge and fill them",
            )


class _Parser(WorkSheetParser):
    """openpyxl's own streaming parser. Its public face hides merged cells and formulas without a value."""

    merged_cells: Any

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        self._sheet = sheet
        self._stream = sheet._get_source()
        super().__init__(
            self._stream, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )

    def parse_cell(self, element: Any) -> Any:
        cell: Any = super().parse_cell(element)
        if cell["value"] is None and element.get("t") != "str" and element.find(FORMULA_TAG) is not None:
            cell |= {"value": "=", "data_type": "f"}
        return cell

    def parse_extensions(self, element: Any) -> None:
        """Skipped, as all it does is to warn that saving would lose them."""

    def grid(self, *, start: int = 1, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        with self._stream:
            for number, found in self.parse():
                self.row_dimensions.clear()
                cells = [ReadOnlyCell(self._sheet, **cell) for cell in found if cell["value"] is not None]
                if number < start or not cells:
                    continue
                texts = [""] * max(cell.column for cell in cells)
                for cell in cells:
                    try:
                        texts[cell.column - 1] = cell_text(cell.value, cell.data_type, cell.number_format)
                    except UnclearCell as fault:
                        if strict:
                            place = f"cell {cell.coordinate} of {quote(self._sheet.title)}"
                            raise Unreadable(number, f"{place} {fault}") from None
                yield number, texts
