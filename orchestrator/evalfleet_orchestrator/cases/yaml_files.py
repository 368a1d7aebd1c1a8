"""Reading YAML files. Values are built from the parser's events, so cases stream and are measured as they grow."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TextIO

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_core.base.values import MAX_DEPTH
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

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
# An exponent needs its sign or a point, because 12e45 is more often part of a hash.
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)")
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_MENDING = (
    "Indent with spaces, and put text in single quotes if it holds `: ` or a backslash, or starts with a sign"
)
# A comment has a space after its mark, and is set off by two if it starts with a number. Anything else may be text.
_DOUBTFUL_COMMENT = re.compile(r"(?<![ \t])(?:[ \t]++#++(?=\S)|[ \t]#(?= [0-9]))")
_MERGE = "\0<<"
"""The merge key, kept apart from a quoted "<<", which is an ordinary key."""


def read_yaml(data: DataFile) -> Rows:
    """Yield, for each document, the items of its list or of its list of cases, or else the document as one case."""
    with _building(data) as builder:
        keys = builder.find_cases(data.naming)
    with _building(data) as builder:
        yield from builder.rows(keys)


@contextmanager
def _building(data: DataFile) -> Iterator["_Builder"]:
    with data.text() as file:
        builder = _Builder(file)
        try:
            yield builder
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            since = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            raise Unreadable(mark.line + 1, f"not valid YAML ({error.problem}{since}). {_MENDING}") from None
        except ReaderError as error:
            line = builder.lines_read + 1 + builder.chunk.partition(chr(error.character))[0].count("\n")
            raise Unreadable(
                line, f"YAML allows {chr(error.character)!r} only as an escape. Remove it"
            ) from None
        except UnicodeError:
            raise
        except (AssertionError, ValueError, OverflowError) as error:  # An unknown version, or a bad escape.
            raise Unreadable(builder.line, f"not valid YAML ({error}). {_MENDING}") from None


class _Anchored(NamedTuple):
    """The value that an anchor names, with the size that each alias of it adds."""

    value: object
    size: int
    doubt: Unreadable | None


class _Builder:
    """A builder of rows from the parser's events. It is also the parser's input, to see how much is read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._anchors: dict[str, _Anchored] = {}
        self._events = YAML(typ="safe", pure=True).parse(self)
        self._size = self._chars_read = self.lines_read = 0
        self.line = 1
        self.chunk = ""
        self._offset = 0
        self._indent = 0
        """The column of the last key."""
        self._comments: deque[tuple[int, str]] = deque()
        """The doubtful comments that lie ahead: where the space before each starts, and its text from there."""
        self._doubt: Unreadable | None = None
        """Why a value of this case may have been cut short. That is of no concern outside the cases."""

    def read(self, size: int) -> str:
        """Give the parser more text, refusing a scalar that is too large."""
        self.lines_read += self.chunk.count("\n")
        # The parser copies its buffer at each read, so a long scalar is read in growing chunks.
        self.chunk = self._file.read(max(size, self._chars_read // 8))
        if not self.chunk.endswith("\n"):
            self.chunk += self._file.readline(MAX_CASE_BYTES)
        for comment in _DOUBTFUL_COMMENT.finditer(self.chunk) if "#" in self.chunk else ():
            text = self.chunk[comment.start() :][:200].partition("\n")[0]
            self._comments.append((self._offset + comment.start(), text))
        self._offset += len(self.chunk)
        if self._chars_read > MAX_CASE_BYTES:
            raise Unreadable(self.line, TOO_LARGE)
        self._chars_read += len(self.chunk)
        return self.chunk

    def find_cases(self, naming: Naming) -> Keys:
        """Return the keys to the list of cases, in a file that is one mapping."""
        nodes = (event for event in self._events if isinstance(event, events.NodeEvent))
        if not isinstance(start := next(nodes, None), events.MappingStartEvent):
            return CASES
        outline: dict[str, Any] = {}
        room = iter(range(MAX_OUTLINE_KEYS))
        for key, event in self._entries(start, outline):
            if (key,) == CASES and isinstance(event, events.SequenceStartEvent):
                return CASES
            value = self._outline(event, MAX_OUTLINE_DEPTH, room)
            if next(room, None) is not None:
                outline[key] = value
        more = any(not isinstance(event, events.ScalarEvent) or event.value for event in islice(nodes, 1))
        return CASES if more else keys_of_cases(self._merged(outline), naming)

    def _outline(self, event: Any, depth: int, room: Iterator[int]) -> object:
        # What has an anchor is built whole, for its aliases.
        if isinstance(event, events.SequenceStartEvent) and not event.anchor:
            items = (self._case(item) for item in self._items(event))
            head = list(islice(items, 1))
            return Listed(head[0] if head else None, len(head) + sum(1 for _ in items))
        if not isinstance(event, events.MappingStartEvent) or event.anchor or not depth:
            value = self._case(event)
            return Listed(value[0], len(value)) if isinstance(value, list) and value else value
        outline: dict[str, Any] = {}
        for key, item in self._entries(event, outline):
            value = self._outline(item, depth - 1, room)
            if next(room, None) is not None:
                outline[key] = value
        return outline

    def rows(self, keys: Keys) -> Rows:
        for event in self._events:
            if isinstance(event, events.SequenceStartEvent):
                yield from self._cases(event)
            elif isinstance(event, events.MappingStartEvent):
                yield from self._document(event, keys)
            elif isinstance(event, events.NodeEvent) and (value := self._case(event)) is not None:
                yield self.line, value

    def _document(self, start: Any, keys: Keys) -> Rows:
        self._begin(start)
        entries: dict[str, Any] = {}
        wrapped = False
        for key, event in self._entries(start, entries):
            if key == keys[0] and isinstance(
                event, events.MappingStartEvent if keys[1:] else events.SequenceStartEvent
            ):
                wrapped, entries[key] = True, None
                yield from self._document(event, keys[1:]) if keys[1:] else self._cases(event)
            elif keys == CASES:
                entries[key] = self._value(event, 1)
            else:
                entries[key] = self._outline(event, MAX_OUTLINE_DEPTH, iter(()))
        if not wrapped and keys == CASES:
            yield self.line, self._checked(self._merged(entries))

    def _cases(self, start: Any) -> Rows:
        for event in self._items(start):
            case = self._checked(self._case(event))
            if isinstance(case, str) and ":\xa0" in case:
                raise Unreadable(self.line, "a no-break space follows a colon. Type a plain space there")
            yield self.line, case

    def _checked(self, case: object) -> object:
        if self._doubt:
            raise self._doubt
        return case

    def _items(self, start: Any) -> Iterator[Any]:
        """Yield the first event of each item of a sequence, for the caller to read the item."""
        self._check_tag(start)
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            yield event

    def _entries(self, start: Any, entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield each key of a mapping, and the first event of its value, for the caller to read the value."""
        while not isinstance(named := next(self._events), events.MappingEndEvent):
            key, event = self._key(named, entries), next(self._events)
            self._indent = named.start_mark.column
            if _is_plain(event):
                self._watch_for_a_cut(named, named.end_mark.index + 1, "")
                if start.flow_style and not event.value and event.end_mark.index == named.end_mark.index:
                    cause = f"a comma inside braces cuts a value short, before {quote(named.value)}"
                    self._doubt = self._doubt or _fault(named, f"{cause}. Put the value in quotes")
            yield key, event

    def _watch_for_a_cut(self, event: Any, end: int, text: str) -> None:
        """Doubt an unquoted value that ends, or would start, where a doubtful comment does."""
        while self._comments and self._comments[0][0] < end:
            self._comments.popleft()
        if not self._comments or self._doubt:
            return
        start, spaced = self._comments[0]
        comment = spaced.strip()[:60]
        # The value may also go on in the next line, further in than its key.
        wrapped = start == end + 1 and spaced.index("#") > self._indent and comment[1].isdigit()
        if wrapped or (start == end and (comment[1] != " " or not text or isinstance(_scalar(event), str))):
            self._doubt = Unreadable(
                event.end_mark.line + 1,
                f"YAML takes {quote(comment)} for a comment, which cuts the value short. Put the value in "
                "quotes, or if this is a comment, write two spaces before its # and one after",
            )

    def _begin(self, event: Any) -> None:
        self.line = event.start_mark.line + 1
        self._size = self._chars_read = 0
        self._doubt = None

    def _case(self, event: Any) -> object:
        self._begin(event)
        return self._value(event, 0)

    def _value(self, event: Any, depth: int) -> object:
        if depth > MAX_DEPTH + 1:
            raise Unreadable(self.line, TOO_DEEP)
        if isinstance(event, events.AliasEvent):
            if (anchored := self._anchors.get(event.anchor)) is None:
                raise _fault(event, f"*{event.anchor} refers to no finished anchor. If it is text, quote it")
            self._grow(anchored.size)
            self._doubt = self._doubt or anchored.doubt
            return anchored.value
        self._check_tag(event)
        before, earlier_doubt = self._size, self._doubt
        self._doubt = None
        value: Any
        if isinstance(event, events.ScalarEvent):
            self._grow(len(event.value) + 1)
            value = _scalar(event)
            if _is_plain(event):
                self._watch_for_a_cut(event, event.end_mark.index, event.value)
        elif isinstance(event, events.SequenceStartEvent):
            self._grow(2)
            value = [self._value(item, depth + 1) for item in self._items(event)]
        else:
            self._grow(2)
            value = {}
            for key, item in self._entries(event, value):
                value[key] = self._value(item, depth + 1)
            value = self._merged(value)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - before, self._doubt)
        self._doubt = earlier_doubt or self._doubt
        return value

    def _key(self, event: Any, entries: dict[str, Any]) -> str:
        if not isinstance(event, events.ScalarEvent):
            raise _fault(event, "a key is not text. If the value starts with a brace, put it in quotes")
        key = _MERGE if event.value == "<<" and not event.style else str(event.value)
        if key in entries:
            raise _fault(event, f"the key {quote(event.value)} occurs twice in one mapping. Keep one")
        self._value(event, 0)
        return key

    def _merged(self, entries: dict[str, Any]) -> dict[str, Any]:
        bases = entries.pop(_MERGE, [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise Unreadable(
                    self.line, f"<< merges mappings, not {quote(base)}. If it is text, put << in quotes"
                )
            entries = base | entries
        return entries

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_CASE_BYTES:
            raise Unreadable(self.line, f"with its aliases written out, {TOO_LARGE}")

    def _check_tag(self, event: Any) -> None:
        if event.tag not in _TAGS:
            tag = quote(event.tag.replace(_STANDARD, "!!"))
            raise _fault(event, f"the tag {tag} is not supported. If it is text, put the value in quotes")


def _is_plain(event: Any) -> bool:
    return isinstance(event, events.ScalarEvent) and not event.style


def _scalar(event: Any) -> object:
    text: str = event.value
    if event.tag in ("!", _STANDARD + "str") or (event.style and event.tag is None):
        return text
    if _INTEGER.fullmatch(text):
        try:
            return int(text)
        except ValueError:
            raise _fault(event, TOO_LONG) from None
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)


def _fault(event: Any, cause: str) -> Unreadable:
    return Unreadable(event.start_mark.line + 1, cause)
