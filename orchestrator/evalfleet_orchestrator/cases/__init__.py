"""Reading an eval's `data`. Each format's reader yields rows, and `cases` turns rows into cases."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from evalfleet._eval import Eval
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import user_traceback
from evalfleet_core.model.experiments import Selection
from evalfleet_orchestrator.cases.cases import to_cases
from evalfleet_orchestrator.cases.columns import Fields
from evalfleet_orchestrator.cases.csv_files import read_csv
from evalfleet_orchestrator.cases.json_files import read_json, read_json_lines
from evalfleet_orchestrator.cases.parquet_files import read_parquet
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable


def read_cases(ev: Eval, selection: Selection | None = None) -> Iterator[tuple[str, str]]:
    """Yield each case's id, and its `CaseBody` as JSON text, in order and in flat memory.

    Bad data raises `InputError`, possibly after earlier cases have been yielded.
    """
    if isinstance(ev.data, str | os.PathLike):
        path = ev.folder / Path(os.fspath(ev.data)).expanduser()
        if not os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
            raise InputError(f"The data file {path} does not exist. A relative path starts at the eval file.")
        yield from read_file(path, ev.fields, ev.encoding)
    else:
        once = " An iterator can be read only once: pass a list, or the function that makes it."
        hint = once if isinstance(ev.data, Iterator) else ""
        yield from to_cases(_python_rows(ev.data), ev.fields, "data", "item", hint)


def read_file(
    path: str | os.PathLike[str], fields: Fields | None = None, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the cases of a data file, as `read_cases` does."""
    data = DataFile(Path(path), fields or {}, encoding)
    unit = "row" if data.path.suffix.lower() in (".xlsx", ".parquet") else "line"
    return to_cases(_file_rows(data, unit), data.fields, str(data.path), unit)


def _read_xlsx(data: DataFile) -> Rows:
    from evalfleet_orchestrator.cases.xlsx_files import read_xlsx

    return read_xlsx(data)


def _read_yaml(data: DataFile) -> Rows:
    from evalfleet_orchestrator.cases.yaml_files import read_yaml

    return read_yaml(data)


_READERS: dict[str, Callable[[DataFile], Rows]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": _read_xlsx,
    ".yaml": _read_yaml,
    ".yml": _read_yaml,
    ".parquet": read_parquet,
}


def _file_rows(data: DataFile, unit: str) -> Rows:
    path = data.path
    try:
        if not path.exists():
            raise InputError(f"The data file {path} does not exist.")
        if (reader := _READERS.get(path.suffix.lower())) is None:
            raise InputError(
                f"Cannot read {path}: a data file's name ends in one of {', '.join(_READERS)}. "
                "Save it as one of those, or pass a function that yields the cases."
            )
        yield from reader(data)
    except Unreadable as fault:
        place = f"{path}, {unit} {fault.number}" if fault.number else path
        raise InputError(f"{place}: {fault}.", argument=fault.argument) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _python_rows(data: Any) -> Rows:
    try:
        rows = data if isinstance(data, Iterable) else data()
        if isinstance(rows, Iterable) and not isinstance(rows, str | bytes | Mapping):
            yield from enumerate(rows, 1)
            return
    except (Exception, SystemExit) as error:
        raise InputError(f"Reading data failed:\n{user_traceback(error).rstrip()}") from error
    raise InputError(f"The data function must return or yield cases, but it returned {quote(rows)}.")


def columns_of(ev: Eval) -> list[str]:
    """Return the names of the data file's columns, as its first cases spell them. Python data has none."""
    if not isinstance(ev.data, str | os.PathLike):
        return []
    data = DataFile(ev.folder / Path(os.fspath(ev.data)).expanduser(), ev.fields, ev.encoding)
    rows = (row for _, row in islice(_file_rows(data, "line"), 100) if isinstance(row, Mapping))
    return list(dict.fromkeys(column for row in rows for column in row))
