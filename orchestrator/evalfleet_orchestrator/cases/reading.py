"""The types and messages that the readers of every format share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_core.base.values import MAX_DEPTH
from evalfleet_orchestrator.cases.columns import Fields

Rows = Iterator[tuple[int, object]]
"""Each row, after the number of the line or row where it starts."""

TOO_LARGE = (
    f"the case is larger than the limit of {MAX_CASE_BYTES // 1_000_000} MB. "
    "Keep large content in a file, and put its path in the case"
)
TOO_DEEP = f"the value is nested too deeply, past the limit of {MAX_DEPTH} levels. Flatten it"
TOO_LONG = "an integer is too long. Write it as text"


class Unreadable(Exception):
    """A fault in a data file, at a line or row if it has one."""

    def __init__(self, number: int | None, cause: str, argument: str = "") -> None:
        super().__init__(cause)
        self.number, self.argument = number, argument


class DataFile(NamedTuple):
    """A file of cases, with what the user said about its columns and encoding."""

    path: Path
    fields: Fields
    encoding: str | None

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Open the text after any byte-order mark, with every line ending read as `\\n`."""
        try:
            file: TextIO = self.path.open(encoding="utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            cause = f'encoding={quote(self.encoding)} names no text encoding. Try "cp1252" or "utf-16"'
            raise Unreadable(None, cause, "encoding") from None
        with file:
            try:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
            except UnicodeError as error:
                # The error holds only the last bytes read.
                unread = len(error.object) - error.start if isinstance(error, UnicodeDecodeError) else 0
                raise Unreadable(
                    self._line_at(file.buffer.tell() - unread) if unread else None,
                    f"the text is not {self.encoding or 'UTF-8'}. Save the file as UTF-8, "
                    'or name its encoding, as in encoding="cp1252" or encoding="utf-16"',
                    "encoding",
                ) from None

    def _line_at(self, offset: int) -> int:
        with self.path.open("rb") as file:
            chunks = (file.read(min(1 << 20, offset - start)) for start in range(0, offset, 1 << 20))
            return 1 + sum(chunk.count(b"\n") for chunk in chunks)
