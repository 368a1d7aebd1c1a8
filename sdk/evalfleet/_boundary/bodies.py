"""Parsing a trial's requests, each of which repeats the conversation so far, at the cost of only what is new."""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

_CONVERSATION = ("messages", "contents", "input")
_JSON = json.JSONDecoder()
_SPACE = r"[ \t\n\r]*"
_MARK = re.compile(f"{_SPACE}([{{:,}}]){_SPACE}")


class _Known(NamedTuple):
    """A body that was parsed, and that is cut where the next messages would go."""

    document: dict[str, Any]
    key: str
    before: bytearray
    """It grows in place, since a copy for each request would push the agent's own data out of the cache."""
    after: bytes


class Bodies:
    """The parser of one trial's JSON bodies. What it returns shares its parts, so nobody may change it."""

    def __init__(self) -> None:
        self._latest: deque[_Known] = deque(maxlen=1)

    def parse(self, body: bytes) -> Any:
        """Do what `json.loads` does."""
        try:
            latest = self._latest.pop()  # Only one thread has it at a time.
        except IndexError:
            latest = None
        known = (latest and _continued(latest, body)) or _read(body)
        if kept := known or latest:
            self._latest.append(kept)
        return known.document if known else json.loads(body)


def _continued(known: _Known, body: bytes) -> _Known | None:
    """Read a body that is the known one with more messages."""
    document, key, before, after = known
    end = len(body) - len(after)
    if not (body.startswith(before) and body.startswith(b",", len(before), end) and body.endswith(after)):
        return None
    try:
        _, *new = json.loads(b"[0%b]" % (added := body[len(before) : end]))
    except ValueError:
        return None
    before += added
    return _Known({**document, key: [*document[key], *new]}, key, before, after)


def _read(body: bytes) -> _Known | None:
    """Read an object that has a conversation."""
    try:
        text = body.decode()
        members = {key: (value, end) for key, value, end in _members(text)}
    except ValueError:
        return None
    for key in _CONVERSATION:
        value, end = members.get(key, (None, 0))
        if value and isinstance(value, list):
            after = text[end - 1 :].encode()
            return _Known(
                {name: each for name, (each, _) in members.items()},
                key,
                bytearray(body[: -len(after)]),
                after,
            )
    return None


def _members(text: str) -> Iterator[tuple[str, Any, int]]:
    """Yield an object's keys and values, and where each value ends. This raises ValueError for anything else."""
    at = _past(text, 0, "{")
    while text.startswith('"', at):
        key, at = _JSON.raw_decode(text, at)
        value, at = _JSON.raw_decode(text, _past(text, at, ":"))
        yield key, value, at
        if (mark := _MARK.match(text, at)) and mark[1] == "}" and mark.end() == len(text):
            return
        at = _past(text, at, ",")
    raise ValueError("A key is missing.")


def _past(text: str, at: int, expected: str) -> int:
    mark = _MARK.match(text, at)
    if mark is None or mark[1] != expected:
        raise ValueError(f"{expected} is missing.")
    return mark.end()
