"""Telling an output that is still to be read, which no scorer can judge."""

import re
from collections.abc import AsyncIterable, Awaitable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from itertools import islice

_LEVELS = 2
_ITEMS = 32
_STORED = r"<((?:async_)?generator|coroutine|[\w.]*\.\w*Stream\w*) object (?:\S+ )?at 0x[0-9a-f]+>"


def unread_stream(output: object) -> str | None:
    """Return the scorers' error if the output is a stream or generator, or has one near its top. It reads none."""
    if (kind := _stream_kind(output, _LEVELS)) is None:
        return None
    return (
        f"The output holds an unread stream or generator ({kind}), so there is no answer to score. "
        'Read it to its end in the task, and return what it gave, as in "".join(chunks).'
    )


def _stream_kind(value: object, levels: int) -> str | None:
    if isinstance(value, str):
        # What storing, or `str()`, has left of one.
        stored = value.startswith("<") and re.fullmatch(_STORED, value)
        return stored[1] if stored else None
    if value is None or isinstance(value, int | float):
        return None
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        for item in islice(items, _ITEMS if levels else 0):
            if kind := _stream_kind(item, levels - 1):
                return kind
        return None
    return type(value).__name__ if _is_stream(value) else None


def _is_stream(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, Iterator | AsyncIterable | Awaitable):
        return True
    if issubclass(kind, AbstractContextManager | AbstractAsyncContextManager):
        # What Anthropic's `messages.stream()` and Pydantic AI's `run_stream()` return, before a `with`.
        return kind.__name__.endswith(("StreamManager", "GeneratorContextManager"))
    if hasattr(kind, "stream_events") or hasattr(kind, "stream_text"):
        # The streamed run of OpenAI Agents or Pydantic AI, which has its answer once it has been read.
        return getattr(value, "is_complete", None) is False
    return kind.__name__ == "StreamingResponse"
