"""Reading an eval's `data`. A source yields rows, whatever its format; `cases` turns rows into cases."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from evalfleet._data.cases import to_cases
from evalfleet._data.sources import file_source, python_source

if TYPE_CHECKING:
    from evalfleet._eval import Eval


def read_cases(ev: "Eval") -> Iterator[tuple[str, str]]:
    """Each case's id, and its `CaseBody` as JSON text, in order and in flat memory.

    Bad data raises `InputError`, possibly after earlier cases have been yielded.
    """
    if isinstance(ev.data, str | os.PathLike):
        source = file_source(ev.folder / Path(os.fspath(ev.data)).expanduser())
    else:
        source = python_source(ev.data)
    yield from to_cases(source, ev.fields)


def read_file(
    path: Path, fields: Mapping[str, str] | None = None, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """The cases of a data file, as `read_cases` gives them."""
    return to_cases(file_source(path), fields or {})
