"""Reading JSON and JSON Lines files, as a stream of values with the line on which each starts."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TextIO

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.outlines import (
    CASES,
    MAX_OUTLINE_DEPTH,
    MAX_OUTLINE_KEYS,
    Keys,
    Listed,
    keys_of_cases,
)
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


def parse(text: str, number: int, *, advise: bool = True) -> object:
    try:
        return _decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise _unreadable(number, error, advise=advise) from None


def read_json_lines(data: DataFile) -> Rows:
    with _scanning(data) as scanner:
        is_array = scanner.peek() == "[" and not _holds_rows(scanner)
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
                if text == "{":
                    raise Unreadable(
                        number, "an object spans several lines, as JSON Lines forbids. Name the file .json"
                    )
                yield number, parse(text, number)


def _holds_rows(scanner: "_Scanner") -> bool:
    """Tell whether the array that starts here is one row's values, and not the list of all the rows."""
    for _ in scanner.members("[]"):
        return scanner.peek() not in "[{"
    return False


def read_json(data: DataFile) -> Rows:
    """Yield the items of an array or of the list of cases in an object, or else one value after another."""
    with _scanning(data) as scanner:
        if scanner.peek() == "[":
            yield from _items(scanner)
            scanner.end("Text after the end of the array; a list on each line belongs in a .jsonl file")
            return
        keys = _find_cases(scanner, data.naming) if scanner.peek() == "{" else None
    with _scanning(data) as scanner:
        if keys:
            yield from _items_under(scanner, keys)
            scanner.end("Text after the object that holds the cases; JSON Lines belongs in a .jsonl file")
        while scanner.peek():
            yield scanner.line, scanner.value()


def _find_cases(scanner: "_Scanner", naming: Naming) -> Keys | None:
    """Return the keys to the list of cases in the object that starts here, or None if it is a case itself."""
    outline, room = {}, iter(range(MAX_OUTLINE_KEYS))
    for _ in scanner.members("{}"):
        if ((key := scanner.key()),) == CASES and scanner.peek() == "[":
            return CASES
        value = _outline(scanner, MAX_OUTLINE_DEPTH, room)
        if next(room, None) is not None:
            outline[key] = value
    keys = CASES if scanner.peek() else keys_of_cases(outline, naming)
    return None if keys == CASES else keys


def _outline(scanner: "_Scanner", depth: int, room: Iterator[int]) -> object:
    if scanner.peek() == "[":
        items = (item for _, item in _items(scanner))
        head = list(islice(items, 1))
        return Listed(head[0] if head else None, len(head) + sum(1 for _ in items))
    if scanner.peek() != "{" or not depth:
        scanner.value()
        return None
    members = ((scanner.key(), _outline(scanner, depth - 1, room)) for _ in scanner.members("{}"))
    return {key: value for key, value in members if next(room, None) is not None}


def _items_under(scanner: "_Scanner", keys: Keys) -> Rows:
    found = False
    for _ in scanner.members("{}"):
        if scanner.key() != keys[0] or scanner.peek() != ("{" if keys[1:] else "["):
            _outline(scanner, MAX_OUTLINE_DEPTH, iter(()))
        elif found:
            raise _Refused(f"the key {quote(keys[0])} occurs twice in one object. Keep one")
        else:
            found = True
            yield from _items_under(scanner, keys[1:]) if keys[1:] else _items(scanner)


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


def _unreadable(line: int, error: Exception, noticed: int | None = None, advise: bool = True) -> Unreadable:
    if isinstance(error, json.JSONDecodeError):
        later = "" if noticed in (None, line) else f", on line {noticed}"
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        fault = error.msg.removesuffix(" at").removesuffix(" starting")
        cause = f"not valid JSON ({fault}, at {repr(found) if found else 'the end'}{later})"
        if found.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
            cause += ". Remove the comma before it"
        elif found.startswith(("//", "/*", "#", "```")):
            cause += ". Remove it: JSON has no comments or code fences"
        elif advise:
            cause += (
                ". Write text and names in double quotes" if found.startswith("'") else ". Correct it there"
            )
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

    def key(self) -> str:
        if self.peek() != '"':
            raise json.JSONDecodeError("Expecting a name in double quotes", self.text, self.at)
        key = str(self.value())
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
