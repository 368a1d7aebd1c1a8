"""Reading an eval's `data`. Each format's reader yields rows, and `cases` turns rows into cases."""

import gzip
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from evalfleet._declare.fields import Fields
from evalfleet._eval import Eval
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import user_traceback
from evalfleet_core.model.experiments import Selection
from evalfleet_orchestrator.cases.cases import Origin, to_cases
from evalfleet_orchestrator.cases.csv_files import read_csv
from evalfleet_orchestrator.cases.json_files import read_json, read_json_lines
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.parquet_files import read_parquet
from evalfleet_orchestrator.cases.reading import DataFile, NoCases, Rows, Unreadable

_ROWS_FOR_COLUMNS = 100


def read_cases(
    ev: Eval, selection: Selection | None = None, variables: set[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Yield each case's id, and the case as it is stored, in order and in flat memory.

    A selection that is only a limit ends the reading. Bad data raises `InputError`, possibly after earlier cases have
    been yielded. A secret in a case becomes a reference, and the name of its variable is added to `variables`.
    """
    limit = selection["limit"] if selection and selection.keys() == {"limit"} else None
    variables = set() if variables is None else variables
    if data := _file_of(ev):
        if not os.path.exists(data.path):  # noqa: PTH110 (unlike Path.exists, it never raises)
            raise NoCases(
                f"The data file {data.path} does not exist. A relative path starts at the eval file."
            )
        yield from _file_cases(data, limit, variables)
        return
    origin = Origin("data", "item", finite=isinstance(ev.data, Collection))
    if isinstance(ev.data, Iterator):
        once = "An iterator can be read only once: pass a list, or the function that makes it."
        origin = origin._replace(if_empty=once)
    yield from to_cases(_python_rows(ev.data), Naming(ev.fields), origin, limit, variables)


def read_file(
    path: str | os.PathLike[str],
    fields: Fields | None = None,
    encoding: str | None = None,
    as_flags: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield the cases of a data file, as `read_cases` does, but refuse one that holds a secret.

    With `as_flags`, a refusal advises `--field`.
    """
    return _file_cases(DataFile(Path(path), Naming(fields or {}, as_flags=as_flags), encoding), None, None)


def columns_of(ev: Eval) -> list[str]:
    """Return the names of the data file's columns, as its first cases spell them. Python data has none."""
    rows = islice(_file_rows(data), _ROWS_FOR_COLUMNS) if (data := _file_of(ev)) else ()
    return list(dict.fromkeys(column for _, row in rows if isinstance(row, Mapping) for column in row))


def _file_of(ev: Eval) -> DataFile | None:
    if not isinstance(ev.data, str | os.PathLike):
        return None
    return DataFile(ev.folder / Path(os.fspath(ev.data)).expanduser(), Naming(ev.fields), ev.encoding)


def _file_cases(data: DataFile, limit: int | None, variables: set[str] | None) -> Iterator[tuple[str, str]]:
    return to_cases(_file_rows(data), data.naming, Origin(str(data.path), _unit(data)), limit, variables)


def _unit(data: DataFile) -> str:
    return "row" if data.suffix in (".xlsx", ".parquet") else "line"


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


def _file_rows(data: DataFile) -> Rows:
    path = data.path
    try:
        if not path.exists():
            raise InputError(f"The data file {path} does not exist.")
        if (reader := _READERS.get(data.suffix)) is None:
            raise InputError(
                f"Cannot read {path}: a data file's name ends in one of {', '.join(_READERS)}, with or "
                "without .gz after it. Rename it if it is in one of those formats, or else save it in one."
            )
        yield from reader(data)
    except Unreadable as fault:
        place = f"{path}, {_unit(data)} {fault.number}" if fault.number else path
        raise InputError(f"{place}: {fault}.", argument=fault.argument) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        remedy = "If it is not packed, take .gz off its name. Otherwise pack or download it again"
        raise InputError(f"Cannot read {path} as gzip: {error}. {remedy}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _python_rows(data: Any) -> Rows:
    try:
        rows = data if isinstance(data, Iterable) else data()
        if isinstance(rows, Iterable) and not isinstance(rows, str | bytes | Mapping):
            yield from enumerate(rows, 1)
            return
    except (Exception, SystemExit) as error:
        raise NoCases(f"Reading data failed:\n{user_traceback(error).rstrip()}") from error
    raise InputError(f"The data function must return or yield cases, but it returned {quote(rows)}.")
