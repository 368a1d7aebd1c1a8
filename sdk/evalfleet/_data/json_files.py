"""JSON and JSON Lines files, streamed as values with the line on which each starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from evalfleet.errors import InputError

_CHUNK_CHARS = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
_decoder = json.JSONDecoder()


def read_json_lines(path: Path) -> Iterator[tuple[int, object]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode().removeprefix("\ufeff").strip():
                    yield number, _decoder.decode(text)
            except (ValueError, RecursionError) as error:
                raise _unreadable(path, number, error) from None


def read_json(path: Path) -> Iterator[tuple[int, object]]:
    """The items of an array, or else one value after another, which covers JSON Lines."""
    with path.open(encoding="utf-8-sig") as file:
        scanner = _Scanner(file)
        try:
            if scanner.peek() == "[":
                yield from scanner.items()
            else:
                while scanner.peek():
                    yield scanner.line, scanner.value()
        except UnicodeDecodeError as error:
            lines_ahead = scanner.text.count("\n", scanner.at) + error.object.count(b"\n", 0, error.start)
            raise _unreadable(path, scanner.line + lines_ahead, error) from None
        except json.JSONDecodeError as error:
            # An unclosed brace is noticed only in a later line, so both ends are named.
            noticed = scanner.line + scanner.text.count("\n", scanner.at, error.pos)
            raise _unreadable(path, scanner.line, error, noticed) from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(path, scanner.line, error) from None


def _unreadable(path: Path, line: int, error: Exception, noticed: int | None = None) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        cause = "the text is not UTF-8. Save the file as UTF-8"
    elif isinstance(error, json.JSONDecodeError):
        later = "" if noticed in (None, line) else f", on line {noticed}"
        cause = f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}{later})"
    elif isinstance(error, RecursionError):
        cause = "the value is nested too deeply. Flatten it"
    else:
        cause = "an integer is too long. Write it as text"
    return InputError(f"{path}, line {line}: {cause}.")


class _Scanner:
    """Reads JSON values from a file while holding little more than one of them."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.at = 0
        self.line = 1

    def items(self) -> Iterator[tuple[int, object]]:
        self._take("[")
        first = True
        while self.peek() != "]":
            if not first:
                self._take(",")
                self.peek()
            first = False
            yield self.line, self.value()
        self._take("]")
        if self.peek():
            raise json.JSONDecodeError("Text after the end of the array", self.text, self.at)

    def peek(self) -> str:
        """Skip white space and give the next character, or nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self.text, self.at):
                self._advance(space.end())
            if self.at < len(self.text) or not self._refill():
                return self.text[self.at : self.at + 1]

    def value(self) -> object:
        while True:
            try:
                value, end = _decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # More text can mend only a fault in the last token, so a broken file is not read whole.
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated string")
                if not (cut_short and self._refill()):
                    raise
            else:
                self._advance(end)
                return value

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise json.JSONDecodeError("Expecting ',' or ']'", self.text, self.at)
        self.at += 1

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _refill(self) -> bool:
        if more := self.file.read(max(_CHUNK_CHARS, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
