"""Moving spans' long values into their trace's pool, with only what is new of each.

Values are compared as text, so it makes no difference which library wrote the messages, or in what form. The
format is in `evalfleet_core.traces.pool`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalfleet_core.base.ids import random_bits
from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.messages import FLAT_PROMPTS
from evalfleet_core.traces.pool import ENTRY_PREFIX, Copy, Pooled
from evalfleet_workers.job import EncodedSpans
from evalfleet_workers.tracing.message_cache import JsonArray

MIN_POOLED_CHARS = 1000
_RESULTS = set(attrs.OUTPUTS) - {"gen_ai.output.messages"}
_PROBE_CHARS = 48
_MIN_COPIED_CHARS = 128
_NEARBY_CHARS = 64_000
_ENVELOPE_CHARS = 500
"""About how much a prompt has of a tool's call, before that call's result."""
_FULL_SEARCHES = 32
"""How often one value may search all the sources. After that it looks only just past its latest copy."""
_SOURCES_PER_KEY = 16
_MAX_SOURCES = 64
_ALL_BUT = 0.95
"""A value that has copied this share of a source holds it."""
_MAX_SOURCE_CHARS = 24_000_000


class _Source(NamedTuple):
    """An earlier value, from which later ones may copy."""

    entry: str
    key: str
    value: str | JsonArray
    chars: int

    @property
    def text(self) -> str:
        return str(self.value)


class PoolWriter:
    """The maker of pool entries, which remembers the latest values."""

    def __init__(self) -> None:
        self._sources: list[_Source] = []
        self._prefix = ""
        self._count = 0

    def branch(self) -> "PoolWriter":
        """Return a writer that copies from what this one has written so far, and that this one never copies from."""
        branch = PoolWriter()
        branch._sources = self._sources.copy()
        return branch

    def encode(self, span: Span) -> EncodedSpans:
        """Return the new entries, and then the span, whose long values are taken out of it."""
        encoded, pooled = [], []
        for form, key, value in _take_long_values(span):
            encoded.append(entry := self._enter(key, value))
            pooled.append(Pooled(form, key, entry[0], len(value)))
        encoded.append((span["span_id"], to_json({**span, "pooled": pooled} if pooled else span)))
        return encoded

    def _enter(self, key: str, value: str | JsonArray) -> tuple[str, str]:
        # A trace may have entries of several writers, some in other processes.
        self._prefix = self._prefix or f"{ENTRY_PREFIX}{random_bits(48):012x}"
        self._count += 1
        entry, chars = f"{self._prefix}{self._count}", len(value)
        # A prompt holds tools' results, but it is not worth searching a whole prompt for a short value.
        sources = [one for one in self._sources if one.key == key or one.chars <= 4 * chars]
        steps: list[int | Copy] = []
        copied: defaultdict[str, int] = defaultdict(int)
        # As a rule a prompt is the one before it, with more before its closing bracket.
        before = next((one for one in sources if one.key == key), None)
        if before and (text := _after(before, value)) is not None:
            steps.append(Copy(before.entry, 0, before.chars - 1))
            copied[before.entry] = before.chars - 1
            sources = [one for one in sources if one.key != key]
        else:
            text = str(value)
        new, done = [], 0
        for at, copy in _copies(key, text, sources):
            steps += (at - done, copy) if at > done else (copy,)
            new.append(text[done:at])
            copied[copy.entry] += copy.stop - copy.start
            done = at + copy.stop - copy.start
        if done < len(text):
            steps.append(len(text) - done)
        self._remember(_Source(entry, key, value, chars), copied)
        return entry, "".join((f"[{','.join(map(str, steps))}]", *new, text[done:]))

    def _remember(self, source: _Source, copied: Mapping[str, int]) -> None:
        """Add a source, in place of its forerunner and the small values that it holds, and else of the oldest."""
        kept, by_key, chars = [source], defaultdict(int, {source.key: 1}), source.chars
        for old in self._sources:
            is_lesser = old.key == source.key or 2 * old.chars < source.chars
            is_held = is_lesser and copied.get(old.entry, 0) >= _ALL_BUT * old.chars
            if is_held or by_key[old.key] == _SOURCES_PER_KEY or chars + old.chars > _MAX_SOURCE_CHARS:
                continue
            kept.append(old)
            by_key[old.key] += 1
            chars += old.chars
        if len(kept) > _MAX_SOURCES:
            kept.remove(min(kept[_MAX_SOURCES // 2 :], key=lambda old: old.chars))
        self._sources = kept


def _take_long_values(span: Span) -> Iterator[tuple[Any, str, str | JsonArray]]:
    """Yield the form, key and text of each long value, and empty its place.

    A prompt's JSON is taken as it is, and a result or any other value as its JSON. Either way a tool's result is then
    escaped once, as it is in the trial's tool calls, and so is found again.
    """
    attributes = span["attributes"]
    for prefix, first in FLAT_PROMPTS.items():
        if first in attributes:
            flat = {key: value for key, value in attributes.items() if key.startswith(prefix)}
            if len(text := to_json(flat)) >= MIN_POOLED_CHARS:
                for key in flat.keys() - {first}:
                    del attributes[key]
                yield "attributes", prefix, text
    for key, value in attributes.items():
        if isinstance(value, JsonArray):
            is_long = len(value) >= MIN_POOLED_CHARS
            attributes[key] = "" if is_long else str(value)
            if is_long:
                yield "text", key, value
            continue
        if isinstance(value, str):
            if len(value) < MIN_POOLED_CHARS:
                continue
            form, text = (
                ("text", value) if key not in _RESULTS and _is_json(value) else ("json", to_json(value))
            )
        elif isinstance(value, list | dict) and len(text := to_json(value)) >= MIN_POOLED_CHARS:
            form = "json"
        else:
            continue
        attributes[key] = ""
        yield form, key, text
    if "events" in span and len(text := to_json(span["events"])) >= MIN_POOLED_CHARS:
        span["events"] = []
        yield "events", "", text


def _is_json(text: str) -> bool:
    """Say whether it looks so. It then has none of the characters that part entries, in the pipe or the store."""
    return text[0] in "[{" and text.isascii() and not ("\t" in text or "\n" in text or "\0" in text)


def _after(earlier: _Source, value: str | JsonArray) -> str | None:
    """Return the rest of a value that starts as the earlier one does, up to that one's last character."""
    if isinstance(value, JsonArray):
        return value.after(earlier.value)
    return value[earlier.chars - 1 :] if value.startswith(earlier.text[:-1]) else None


def _copies(key: str, text: str, sources: list[_Source]) -> Iterator[tuple[int, Copy]]:
    """Yield stretches of the text that a source has too, in order, each with its place.

    Probes go ever further apart through new text, and a find is extended both ways, so few searches are needed.
    """
    done = at = 0
    stride, searches = _PROBE_CHARS, _FULL_SEARCHES
    latest: tuple[_Source, int] | None = None
    used_up_to: dict[str, int] = {}
    # What a prompt has gained is as a rule the latest tool's result.
    if sources and (newest := sources[0]).key != key:
        place = text.find(newest.text[:_PROBE_CHARS], 0, _ENVELOPE_CHARS)
        if place >= 0 and text.startswith(newest.text, place):
            yield place, Copy(newest.entry, 0, newest.chars)
            done = at = place + newest.chars
    while sources and at + _PROBE_CHARS <= len(text):
        probe, found = text[at : at + _PROBE_CHARS], []
        if latest:
            source, after = latest
            found = _extended(text, done, at, source, source.text.find(probe, after, after + _NEARBY_CHARS))
        if not found and searches:
            searches -= 1
            for one in sources:
                found += _extended(text, done, at, one, one.text.find(probe, used_up_to.get(one.entry, 0)))
        if not found:
            at, stride = at + stride, 3 * stride
            continue
        chars, place, source, start = max(found, key=lambda find: find[0])
        yield place, Copy(source.entry, start, start + chars)
        done = at = place + chars
        # Its forerunner is found, and older ones add nothing.
        if source.key == key and 2 * chars > len(text):
            sources = [one for one in sources if one.key != key or one is source]
        if chars >= _ALL_BUT * source.chars:
            used_up_to[source.entry] = start + chars
        stride, latest = _PROBE_CHARS, (source, start + chars)


def _extended(
    text: str, done: int, at: int, source: _Source, there: int
) -> list[tuple[int, int, _Source, int]]:
    """Return the length and the two starts of the match around a probe, if there is one worth a copy."""
    if there < 0:
        return []
    before = _agreement(text, at, source.text, there, min(at - done, there), -1)
    chars = before + _agreement(
        text, at, source.text, there, min(len(text) - at, len(source.text) - there), 1
    )
    return [(chars, at - before, source, there - before)] if chars >= _MIN_COPIED_CHARS else []


def _agreement(one: str, here: int, other: str, there: int, limit: int, direction: int) -> int:
    """Count the characters on which two texts agree from these places on, forward or back."""
    agreed, step, growing = 0, _MIN_COPIED_CHARS, True
    while step := min(step, limit - agreed):
        offset = agreed if direction > 0 else -agreed - step
        if one.startswith(other[there + offset : there + offset + step], here + offset):
            agreed += step
            step = 4 * step if growing else step
        else:
            step, growing = step // 2, False
    return agreed
