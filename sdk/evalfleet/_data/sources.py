"""Where rows come from: a file in one of the known formats, or the user's own code."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evalfleet._checks import quote
from evalfleet._data.json_files import read_json, read_json_lines
from evalfleet._values import user_traceback
from evalfleet.errors import InputError

Rows = Iterator[tuple[int, object]]

_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
}


class Source(NamedTuple):
    name: str
    unit: str
    """What the rows' numbers count, from 1."""
    rows: Rows
    hint_if_empty: str = ""


def file_source(path: Path) -> Source:
    return Source(str(path), "line", _file_rows(path))


def python_source(data: Any) -> Source:
    hint = " An iterator can be read only once: pass a list, or the function that makes it."
    return Source("data", "item", _python_rows(data), hint if isinstance(data, Iterator) else "")


def _file_rows(path: Path) -> Rows:
    try:
        if not path.exists():
            raise InputError(f"The data file {path} does not exist. A relative path starts at the eval file.")
        if (reader := _READERS.get(path.suffix.lower())) is None:
            raise InputError(
                f"Cannot read {path}: a data file's name ends in one of {', '.join(_READERS)}. "
                "For anything else, pass a function that yields the cases."
            )
        yield from reader(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _python_rows(data: Any) -> Rows:
    try:
        rows = data if isinstance(data, Iterable) else data()
        if isinstance(rows, Iterable) and not isinstance(rows, str | bytes | Mapping):
            yield from enumerate(rows, 1)
            return
    except (Exception, SystemExit) as error:
        raise InputError(f"Reading data failed:\n{user_traceback(error).rstrip()}") from error
    raise InputError(f"The data function must return or yield cases, but it returned {quote(rows)}.")
