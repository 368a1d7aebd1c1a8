"""Reading YAML files. Values are built from the parser's events, so cases stream and are measured as they grow."""

import re
from typing import Any, NamedTuple, TextIO

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from evalfleet_core.base.checks import MAX_CASE_BYTES, quote
from evalfleet_core.base.values import MAX_DEPTH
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
_MERGE = "\0<<"
"""The merge key, kept apart from a quoted "<<", which is an ordinary key."""


def read_yaml(data: DataFile) -> Rows:
    """Yield, for each document, the items of its list or of its `cases`, or else the document as one case."""
    with data.text() as file:
        builder = _Builder(file)
        try:
            yield from builder.rows()
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            since = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            raise Unreadable(mark.line + 1, f"not valid YAML ({error.problem}{since})") from None
        except ReaderError as error:
            line = builder.lines_read + 1 + builder.chunk.partition(chr(error.character))[0].count("\n")
            raise Unreadable(line, f"YAML allows {chr(error.character)!r} only as an escape") from None
        except UnicodeError:
            raise
        except (AssertionError, ValueError, OverflowError) as error:  # An unknown version, or a bad escape.
            raise Unreadable(builder.line, f"not valid YAML ({error})") from None


class _Anchored(NamedTuple):
    """The value that an anchor names, with the size that each alias of it adds."""

    value: object
    size: int


class _Builder:
    """A builder of rows from the parser's events. It is also the parser's input, to see how much is read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._anchors: dict[str, _Anchored] = {}
        self._events = YAML(typ="safe", pure=True).parse(self)
        self._size = self._chars_read = self.lines_read = 0
        self.line = 1
        self.chunk = ""

    def read(self, size: int) -> str:
        """Give the parser more text, refusing a scalar that is too large."""
        self.lines_read += self.chunk.count("\n")
        # The parser copies its buffer at each read, so a long scalar is read in growing chunks.
        self.chunk = self._file.read(max(size, self._chars_read // 8))
        if self._chars_read > MAX_CASE_BYTES:
            raise Unreadable(self.line, TOO_LARGE)
        self._chars_read += len(self.chunk)
        return self.chunk

    def rows(self) -> Rows:
        for event in self._events:
            if isinstance(event, events.SequenceStartEvent):
                yield from self._cases(event)
            elif isinstance(event, events.MappingStartEvent):
                yield from self._document(event)
            elif isinstance(event, events.NodeEvent) and (value := self._case(event)) is not None:
                yield self.line, value

    def _document(self, start: Any) -> Rows:
        self._begin(start)
        entries: dict[str, Any] = {}
        wrapped = False
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            key, event = self._key(event, entries), next(self._events)
            if key == "cases" and isinstance(event, events.SequenceStartEvent):
                wrapped, entries[key] = True, None
                yield from self._cases(event)
            else:
                entries[key] = self._value(event, 1)
        if not wrapped:
            yield self.line, self._merged(entries)

    def _cases(self, start: Any) -> Rows:
        self._check_tag(start)
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            case = self._case(event)
            if isinstance(case, str) and ":\xa0" in case:
                raise Unreadable(self.line, "a no-break space follows a colon. Type a plain space there")
            yield self.line, case

    def _begin(self, event: Any) -> None:
        self.line = event.start_mark.line + 1
        self._size = self._chars_read = 0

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
            return anchored.value
        self._check_tag(event)
        before = self._size
        value: Any
        if isinstance(event, events.ScalarEvent):
            self._grow(len(event.value) + 1)
            value = _scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            self._grow(2)
            value = []
            while not isinstance(item := next(self._events), events.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            self._grow(2)
            value = {}
            while not isinstance(item := next(self._events), events.MappingEndEvent):
                key = self._key(item, value)
                value[key] = self._value(next(self._events), depth + 1)
            value = self._merged(value)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - before)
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
                raise Unreadable(self.line, f"<< merges mappings, not {quote(base)}")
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
