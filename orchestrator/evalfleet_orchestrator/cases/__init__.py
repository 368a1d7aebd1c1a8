"""Reading an eval's `data`. A source yields rows, whatever its format; `cases` turns rows into cases."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import InputError
from evalfleet_orchestrator.cases.cases import to_cases
from evalfleet_orchestrator.cases.columns import Fields
from evalfleet_orchestrator.cases.reading import DataFile
from evalfleet_orchestrator.cases.sources import file_source, python_source

if TYPE_CHECKING:
    from evalfleet._eval import Eval


def read_cases(ev: "Eval") -> Iterator[tuple[str, str]]:
    """Each case's id, and its `CaseBody` as JSON text, in order and in flat memory.

    Bad data raises `InputError`, possibly after earlier cases have been yielded.
    """
    if isinstance(ev.data, str | os.PathLike):
        path = ev.folder / Path(os.fspath(ev.data)).expanduser()
        if not os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
            raise InputError(f"The data file {path} does not exist. A relative path starts at the eval file.")
        yield from read_file(path, ev.fields, ev.encoding)
    else:
        yield from to_cases(python_source(ev.data), ev.fields)


def read_file(
    path: str | os.PathLike[str], fields: Fields | None = None, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """The cases of a data file, as `read_cases` gives them."""
    data = DataFile(Path(path), fields or {}, encoding)
    return to_cases(file_source(data), data.fields)
