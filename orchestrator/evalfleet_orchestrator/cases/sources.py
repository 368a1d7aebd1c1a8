"""Where rows come from: a file in one of the known formats, or the user's own code."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import user_traceback
from evalfleet_orchestrator.cases.csv_files import read_csv
from evalfleet_orchestrator.cases.json_files import read_json, read_json_lines
from evalfleet_orchestrator.cases.parquet_files import read_parquet
from evalfleet_orchestrator.cases.reading import DataFile, Rows, Unreadable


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


class CaseRows(NamedTuple):
    name: str
    unit: str
    """What the rows' numbers count, from 1."""
    rows: Rows
    hint_if_empty: str = ""


def file_source(data: DataFile) -> CaseRows:
    unit = "row" if data.path.suffix.lower() in (".xlsx", ".parquet") else "line"
    return CaseRows(str(data.path), unit, _file_rows(data, unit))


def python_source(data: Any) -> CaseRows:
    hint = " An iterator can be read only once: pass a list, or the function that makes it."
    return CaseRows("data", "item", _python_rows(data), hint if isinstance(data, Iterator) else "")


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
        raise InputError(f"{place}: {fault}.") from None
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
