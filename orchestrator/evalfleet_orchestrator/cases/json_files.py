"""Reading JSON and JSON Lines files, as a stream of values with the line on which each starts."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_orchestrator.cases.reading import TOO_DEEP, TOO_LARGE, TOO_LONG, DataFile, Rows, Unreadable

_CHUNK_CHARS = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
_OPEN_STRING = re.compile(r'"(?:[^"\\\n]++|\\.?)*+\Z')


class _Refused(ValueError):
    """Valid JSON that cannot be a case."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _Refused(f"the key {quote(key)} occurs twice in one object. Keep one")
    return value


_decoder = json.JSONDecoder(object_pairs_hook=_object)


def parse(text: str, number: int) -> object:
    try:
        return _decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise _unreadable(number, error) from None


def read_json_lines(data: DataFile) -> Rows:
    with _scanning(data) as scanner:
        is_array = scanner.peek() == "["
    if is_array:
        yield from read_json(data)
        return
    with data.text() as file:
        number = 0
        while line := file.readline(MAX_CASE_BYTES + 2):
            number += 1
            if len(line) > MAX_CASE_BYTES + 1:
                raise Unreadable(number, TOO_LARGE)
            # Files that were joined end to end have a byte-order mark at each joint.
            if text := line.removeprefix("\ufeff").strip():
                yield number, parse(text, number)


def read_json(data: DataFile) -> Rows:
    """Yield the items of an array or of an object's `cases`, or else one value after another."""
    with _scanning(data) as scanner:
        if scanner.peek() == "[":
            yield from _items(scanner)
            scanner.end("Text after the end of the array")
            return
        wrapped = False
        for _ in scanner.members("{}") if scanner.peek() == "{" else ():
            key = scanner.key()
            if key != "cases" or scanner.peek() != "[":
                scanner.value()
            elif wrapped:
                raise _Refused("the key 'cases' occurs twice in one object. Keep one")
            else:
                wrapped = True
                yield from _items(scanner)
        if wrapped:
            scanner.end("Text after the object that holds the cases; JSON Lines belongs in a .jsonl file")
            return
    with _scanning(data) as scanner:
        while scanner.peek():
            yield scanner.line, scanner.value()


def _items(scanner: "_Scanner") -> Rows:
    for _ in scanner.members("[]"):
        yield scanner.line, scanner.value()


@contextmanager
def _scanning(data: DataFile) -> Iterator["_Scanner"]:
    with data.text() as file:
        scanner = _Scanner(file)
        try:
            yield scanner
        except UnicodeError:
            raise
        except json.JSONDecodeError as error:
            # An unclosed brace is noticed only in a later line, so both ends are named.
            noticed = scanner.line + scanner.text.count("\n", scanner.at, error.pos)
            raise _unreadable(scanner.line, error, noticed) from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(scanner.line, error) from None


def _unreadable(line: int, error: Exception, noticed: int | None = None) -> Unreadable:
    if isinstance(error, json.JSONDecodeError):
        later = "" if noticed in (None, line) else f", on line {noticed}"
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        fault = error.msg.removesuffix(" at").removesuffix(" starting")
        cause = f"not valid JSON ({fault}, at {repr(found) if found else 'the end'}{later})"
        if found.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
            cause += ". Remove the comma before it"
        elif found.startswith(("//", "/*", "#", "```")):
            cause += ". Remove it: JSON has no comments or code fences"
    elif isinstance(error, _Refused):
        cause = str(error)
    else:
        cause = TOO_DEEP if isinstance(error, RecursionError) else TOO_LONG
    return Unreadable(line, cause)


class _Scanner:
    """A reader of JSON values from a file, which holds little more than one of them at a time."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.at = 0
        self.line = 1

    def members(self, brackets: str) -> Iterator[None]:
        """Stop at the start of each member of an array or object, for the caller to read it."""
        opening, closing = brackets[0], brackets[1]
        self._take(opening, f"'{opening}'")
        first = True
        while self.peek() != closing:
            if not first:
                self._take(",", f"',' or '{closing}'")
                self.peek()
            first = False
            yield
        self.at += 1

    def key(self) -> object:
        if self.peek() != '"':
            raise json.JSONDecodeError("Expecting a name in double quotes", self.text, self.at)
        key = self.value()
        self._take(":", "':'")
        self.peek()
        return key

    def end(self, otherwise: str) -> None:
        if self.peek():
            raise json.JSONDecodeError(otherwise, self.text, self.at)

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
                cut_short = error.pos > len(self.text) - 16 or _OPEN_STRING.match(self.text, error.pos)
                if not (cut_short and self._refill()):
                    raise
            else:
                # A number may go on in the next chunk.
                if end < len(self.text) - 2 or not self._refill():
                    self._advance(end)
                    return value

    def _take(self, character: str, expected: str) -> None:
        if self.peek() != character:
            raise json.JSONDecodeError(f"Expecting {expected}", self.text, self.at)
        self.at += 1

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _refill(self) -> bool:
        if (held := len(self.text) - self.at) > MAX_CASE_BYTES:
            raise _Refused(TOO_LARGE)
        if more := self.file.read(max(_CHUNK_CHARS, min(held, MAX_CASE_BYTES - held))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
