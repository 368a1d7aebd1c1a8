"""Writing a model call's messages as a span's attribute, at the cost of only those that are new."""

import marshal
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, takewhile
from typing import Any

from evalfleet_core.base.values import stored_json, to_json

MAX_MESSAGE_BYTES = 1_000_000
MAX_MESSAGES_BYTES = 8_000_000
_MAX_CACHED_BYTES = 32_000_000

Convert = Callable[[Any], Iterable[Any]]
"""A pure function from one item of a request, as JSON data, to the messages that stand for it."""


class JsonArray:
    """A JSON array as its items' texts, so that a prompt which goes on from the last need never be joined."""

    def __init__(self, items: list[str]) -> None:
        self._items = items
        self._chars = sum(map(len, items)) + max(1, len(items)) + 1
        self._text = ""

    def __len__(self) -> int:
        return self._chars

    def __str__(self) -> str:
        self._text = self._text or f"[{','.join(self._items)}]"
        return self._text

    def after(self, earlier: "JsonArray | str") -> str | None:
        """Return the text from where an earlier array has its closing bracket, if this one starts with its items."""
        known = earlier._items if isinstance(earlier, JsonArray) else None
        if not known or self._items[: len(known)] != known:
            return None
        return ",".join(["", *self._items[len(known) :]]) + "]"


class MessageCache:
    """The messages that one trial has sent, each converted, redacted and serialised once."""

    def __init__(self) -> None:
        self._texts: dict[tuple[Convert, bytes], str] = {}
        self._bytes = 0
        self._latest: dict[Convert, tuple[list[Any], list[str]]] = {}
        """The items of the latest call, and their texts. As a rule the next call starts with them."""

    def attribute(self, items: Sequence[Any], convert: Convert) -> JsonArray:
        """Return the JSON array of all the items' messages. One that is too long loses its middle."""
        known, texts = self._latest.get(convert, ([], []))
        if list(items[: len(known)]) != known:
            known, texts = [], []
        new = items[len(known) :]
        write = _text if known else self._remembered_text
        texts = texts + [text for item in new if (text := write(item, convert))]
        self._latest[convert] = [*known, *new], texts
        return _array(texts)

    def _remembered_text(self, item: Any, convert: Convert) -> str:
        """Return an item's text, for a call that does not go on from the last, as when conversations take turns."""
        # Ten times as fast as JSON. Later versions of the format also depend on objects' identity.
        key = convert, marshal.dumps(item, 2)
        if (text := self._texts.get(key)) is None:
            text = _text(item, convert)
            if self._bytes > _MAX_CACHED_BYTES:
                self._texts, self._bytes = {}, 0
            self._texts[key] = text
            self._bytes += len(key[1]) + len(text)
        return text


def attribute_of(messages: Iterable[Any]) -> JsonArray:
    """Return the JSON array of messages that will not come again."""
    return _array([stored_json(one, MAX_MESSAGE_BYTES) for one in messages])


def _array(texts: list[str]) -> JsonArray:
    if len(whole := JsonArray(texts)) <= MAX_MESSAGES_BYTES:
        return whole
    first, last = _within_half(texts), _within_half(reversed(texts))
    gap = to_json(f"...[truncated {len(texts) - first - last} items]")
    return JsonArray([*texts[:first], gap, *texts[len(texts) - last :]])


def _text(item: Any, convert: Convert) -> str:
    return ",".join([stored_json(one, MAX_MESSAGE_BYTES) for one in convert(item)])


def _within_half(texts: Iterable[str]) -> int:
    """Count the leading texts that fit in half the limit."""
    sizes = accumulate(len(text) + 1 for text in texts)
    return len(list(takewhile(lambda size: size <= MAX_MESSAGES_BYTES // 2, sizes)))
