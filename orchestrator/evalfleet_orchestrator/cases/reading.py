"""The types and messages that the readers of every format share."""

import gzip
import io
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO, cast

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import MAX_DEPTH
from evalfleet_orchestrator.cases.naming import Naming

Rows = Iterator[tuple[int, object]]
"""Each row, after the number of the line or row where it starts."""

TOO_LARGE = (
    f"the case is larger than the limit of {MAX_CASE_BYTES // 1_000_000} MB. "
    "Keep large content in a file, and put its path in the case"
)
TOO_DEEP = f"the value is nested too deeply, past the limit of {MAX_DEPTH} levels. Flatten it"
TOO_LONG = "an integer is too long. Write it as text"

_MAX_UNPACKED_MB = 2000
_NOT_TEXT = {
    b"\x1f\x8b": "the file is packed with gzip. Add .gz to its name",
    b"PK\x03\x04": "the file is a workbook or a zip archive. Name it .xlsx, or unpack it",
    b"PAR1": "the file is Parquet. Name it .parquet",
}


class NoCases(InputError):
    """The data is missing or empty, or its function failed, as opposed to holding a faulty case."""


class Unreadable(Exception):
    """A fault in a data file, at a line or row if it has one."""

    def __init__(self, number: int | None, cause: str, argument: str = "") -> None:
        super().__init__(cause)
        self.number, self.argument = number, argument


class TableRow(dict[str, Any]):
    """A row of a table, whose cells have no types."""

    __slots__ = ("empty", "texts")
    texts: Collection[str]
    """The columns that are read as text, and not as JSON."""
    empty: Collection[str]
    """The columns that are None here only because their cells are empty."""


class DataFile(NamedTuple):
    """A file of cases, with what the user said about its columns and encoding."""

    path: Path
    naming: Naming
    encoding: str | None

    @property
    def packed(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @property
    def suffix(self) -> str:
        """The suffix that gives the format."""
        return (self.path.with_suffix("") if self.packed else self.path).suffix.lower()

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Open the text after any byte-order mark, with every line ending read as `\\n`."""
        with self._bytes() as raw:
            try:
                file = io.TextIOWrapper(raw, "utf-8" if self.encoding is None else self.encoding)
            except (LookupError, TypeError, ValueError):
                cause = f'encoding={quote(self.encoding)} names no text encoding. Try "cp1252" or "utf-16"'
                raise Unreadable(None, cause, "encoding") from None
            try:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
            except UnicodeError as error:
                # The error holds only the last bytes read.
                unread = len(error.object) - error.start if isinstance(error, UnicodeDecodeError) else 0
                raise self._undecodable(raw.tell() - unread if unread else None) from None

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Open the bytes for a reader that jumps about in them, as gzip does only by starting again."""
        with self._bytes() as file:
            if not self.packed:
                yield file
                return
            with tempfile.TemporaryFile() as unpacked:
                while chunk := file.read(1 << 20):
                    if unpacked.tell() + unpacked.write(chunk) > _MAX_UNPACKED_MB * 1_000_000:
                        cause = (
                            f"it unpacks to more than the limit of {_MAX_UNPACKED_MB:,} MB. Unpack it first"
                        )
                        raise Unreadable(None, cause)
                unpacked.seek(0)
                yield unpacked

    def _bytes(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.packed else self.path.open("rb")

    def _undecodable(self, offset: int | None) -> Unreadable:
        with self._bytes() as file:
            start = file.read(4)
            if cause := next((cause for magic, cause in _NOT_TEXT.items() if start.startswith(magic)), None):
                return Unreadable(None, "it is packed twice. Unpack it first" if self.packed else cause)
            file.seek(0)
            end = offset or 0
            chunks = (file.read(min(1 << 20, end - at)) for at in range(0, end, 1 << 20))
            return Unreadable(
                None if offset is None else 1 + sum(chunk.count(b"\n") for chunk in chunks),
                f"the text is not {self.encoding or 'UTF-8'}. Save the file as UTF-8, "
                'or name its encoding, as in encoding="cp1252" or encoding="utf-16"',
                "encoding",
            )
