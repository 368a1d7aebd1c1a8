"""A trace's pool, which holds each long text once however many spans repeat it.

An *entry* is the recipe for one text: a JSON array of steps, followed at once by its new characters. A step is
either a count of those characters to take, or `[id, start, stop]` to copy from an earlier entry's text. So a prompt
that has grown by one message costs that message:

    ~a0    [19][{"content":"one"}]
    ~a1    [["~a0",0,18],19],{"content":"two"}]

A pooled span has an empty text in each such value's place, and says under `pooled` where the value is. All else about
it is true, so only a reader that shows or passes on values needs `Pool.whole`.
"""

import json
import operator
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, Literal, NamedTuple, cast

from evalfleet_core import recordings
from evalfleet_core.model.results import Span

ENTRY_PREFIX = "~"
"""How an entry's id starts, which tells it from a span's where the two travel in one list."""
MAX_TEXT_CHARS = 32_000_000
_REMEMBERED_CHARS = 16_000_000
_REMEMBERED_TEXTS = 16

_read_steps = json.JSONDecoder().raw_decode


class Pooled(NamedTuple):
    """Where one of a span's values is."""

    form: Literal["text", "json", "attributes", "events"]
    """Whether the entry's text is an attribute, an attribute's JSON, an object of attributes, or the events."""
    key: str
    """The attribute's name, or the start of those in the object."""
    entry: str
    chars: int


class Copy(NamedTuple):
    """A stretch of an entry's text."""

    entry: str
    start: int
    stop: int

    def __str__(self) -> str:
        """Write it as a step of a recipe. An entry's id needs no escapes."""
        return f'["{self.entry}",{self.start},{self.stop}]'


class _Recipe(NamedTuple):
    parts: list[str | Copy]
    offsets: list[int]
    """Where each part starts in the text, and where the last one ends."""


def pooled_values(span: Span) -> list[Pooled]:
    listed = span.get("pooled")
    return [Pooled(*value) for value in listed] if listed else []


def pooled_chars(span: Span) -> int:
    """Return how much longer the span is when it is whole."""
    return sum(value.chars for value in pooled_values(span))


def split(items: Iterable[tuple[str, str]]) -> tuple[list[str], dict[str, str]]:
    """Part a commit's ids and texts into its spans' JSON and its pool's entries."""
    spans, entries = [], {}
    for name, text in items:
        if name.startswith(ENTRY_PREFIX):
            entries[name] = text
        else:
            spans.append(text)
    return spans, entries


class Pool:
    """The reader of one trace's entries. It holds a few texts at a time, though all of them may be gigabytes."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = entries
        self._recipes: dict[str, _Recipe] = {}
        self._recent: dict[str, str] = {}

    def whole(self, span: Span) -> Span:
        """Return the span as it was made."""
        if not (values := pooled_values(span)):
            return span
        whole: dict[str, Any] = {**span, "attributes": dict(span["attributes"])}
        del whole["pooled"]
        for form, key, entry, _ in values:
            value = self._text(entry) if form == "text" else json.loads(self._text(entry))
            if form == "events":
                whole["events"] = value
            else:
                whole["attributes"] |= value if form == "attributes" else {key: value}
        return cast(Span, whole)

    def needed_by(self, spans: Iterable[Span]) -> dict[str, str]:
        """Return the entries without which these spans cannot be made whole, and those of the recording."""
        needed = {value.entry for span in spans for value in pooled_values(span)}
        needed.update(entry for entry in self.entries if entry.startswith(recordings.ENTRY_PREFIX))
        for entry in reversed(list(self.entries)):
            if entry in needed:
                needed.update(part.entry for part in self._recipe(entry).parts if isinstance(part, Copy))
        return {entry: text for entry, text in self.entries.items() if entry in needed}

    def is_sound(self, spans: Iterable[Span]) -> bool:
        """Say whether every text that the entries and the spans refer to is there, without making any."""
        sizes: dict[str, int] = {}
        try:
            for entry, text in self.entries.items():
                (steps, at), size = _read_steps(text), 0
                for step in steps:
                    if isinstance(step, list):
                        earlier, start, stop = step
                        room = sizes[earlier]
                    else:
                        start, stop, room = at, (at := at + operator.index(step)), len(text)
                    if not 0 <= start <= stop <= room or (start == stop and isinstance(step, list)):
                        return False
                    size += stop - start
                sizes[entry] = size
            values = (value for span in spans for value in pooled_values(span))
            return all(sizes[value.entry] == value.chars <= MAX_TEXT_CHARS for value in values)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False

    def _recipe(self, entry: str) -> _Recipe:
        if entry not in self._recipes:
            steps, at = _read_steps(text := self.entries[entry])
            parts: list[str | Copy] = []
            for step in steps:
                parts.append(Copy(*step) if isinstance(step, list) else text[at : (at := at + step)])
            sizes = (len(part) if isinstance(part, str) else part.stop - part.start for part in parts)
            self._recipes[entry] = _Recipe(parts, list(accumulate(sizes, initial=0)))
        return self._recipes[entry]

    def _text(self, entry: str) -> str:
        made: list[str] = []
        # A stack, since a chain of copies is as long as the conversation.
        pending: list[str | Copy] = [Copy(entry, 0, self._recipe(entry).offsets[-1])]
        while pending:
            part = pending.pop()
            if isinstance(part, str):
                made.append(part)
            elif part.entry in self._recent:
                made.append(self._recent[part.entry][part.start : part.stop])
            else:
                pending += reversed(self._parts_of(part))
        text = self._recent[entry] = "".join(made)
        recent = self._recent
        while len(recent) > _REMEMBERED_TEXTS or sum(map(len, recent.values())) > _REMEMBERED_CHARS:
            del recent[next(iter(recent))]
        return text

    def _parts_of(self, copy: Copy) -> list[str | Copy]:
        """Return the parts of the copied entry that the copy covers, cut to it."""
        parts, offsets = self._recipe(copy.entry)
        covered: list[str | Copy] = []
        index = bisect_right(offsets, copy.start) - 1
        while offsets[index] < copy.stop:
            part, offset = parts[index], offsets[index]
            start, stop = max(0, copy.start - offset), min(offsets[index + 1], copy.stop) - offset
            if isinstance(part, str):
                covered.append(part[start:stop])
            else:
                covered.append(Copy(part.entry, part.start + start, part.start + stop))
            index += 1
        return covered
