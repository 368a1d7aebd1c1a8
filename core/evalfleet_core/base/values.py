"""Users' values and exceptions, made fit to store: strict JSON, bounded in size, free of known secrets."""

import dataclasses
import enum
import functools
import json
import math
import os
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import islice
from typing import Any, NamedTuple

MAX_DEPTH = 100
MAX_INT_BITS = 14_000
"""Python neither writes nor reads integers of more than 4,300 digits."""

REDACTED = "[redacted]"
_ERROR_CHARS = 2_000
_TRACEBACK_CHARS = 16_000
_PLUMBING = (
    "evalfleet",
    "evalfleet_cli",
    "evalfleet_core",
    "evalfleet_orchestrator",
    "evalfleet_registry",
    "evalfleet_workers",
    "importlib",
    "asyncio",
    "concurrent",
)

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_secrets: tuple[str, ...] = ()
"""The longest first. Searching for each is faster than one pattern of them all."""
_changing = threading.RLock()


def to_json(value: object) -> str:
    """Write compact, strict JSON in ASCII, so that NUL and lone surrogates survive any transport or store."""
    return _encode(value)


def hide(secrets: Iterable[str]) -> None:
    """Have `redact` replace these values from now on, in the whole process."""
    global _secrets
    with _changing:
        _secrets = tuple(sorted({*_secrets, *filter(None, secrets)}, key=len, reverse=True))


def forget(secrets: Set[str]) -> None:
    global _secrets
    with _changing:
        _secrets = tuple(secret for secret in _secrets if secret not in secrets)


def holds_secret(text: str) -> bool:
    if _secrets and len(text) >= len(_secrets[-1]):
        for secret in _secrets:
            if secret in text:
                return True
    return False


def replace_secrets(text: str, replacement: Callable[[str], str]) -> str:
    """Replace each known secret in the text, and each `REDACTED`, by what the function gives for it."""
    # Matching the marker itself makes redacting twice the same as redacting once.
    found = sorted((one for one in (*_secrets, REDACTED) if one in text), key=len, reverse=True)
    return (
        re.sub("|".join(map(re.escape, found)), lambda match: replacement(match[0]), text) if found else text
    )


def redact(text: str) -> str:
    return replace_secrets(text, lambda _: REDACTED) if holds_secret(text) else text


def clip(text: str, limit_chars: int) -> str:
    """Redact the text, and cut it to `limit_chars`, which includes a marker that says how much was cut."""
    return _cut(redact(text), limit_chars)


def _cut(text: str, limit_chars: int) -> str:
    if len(text) <= limit_chars:
        return text
    kept = max(0, limit_chars - len(_marker(len(text), "characters")))
    return text[:kept] + _marker(len(text) - kept, "characters")


def _marker(count: int, unit: str) -> str:
    return f"...[truncated {count} {unit}]"


class Stored(NamedTuple):
    """A value as it will be stored, and what storing did to it."""

    value: Any
    exact: bool
    """Whether `value` equals the original and has the same types throughout."""
    truncated: bool


def storable(value: object, limit_bytes: int) -> Stored:
    """Copy anything deeply, as strict JSON data whose `to_json` is at most about `limit_bytes`.

    What JSON lacks is converted or described. A value that is too large keeps its structure, while its
    longest strings and lists are cut. Never raises, and never consumes an iterator.
    """
    return _copy(value, limit_bytes, redacts=True)


def stored_json(data: Any, limit_bytes: int) -> str:
    """Return the `to_json` of what `storable` makes of data that was parsed from JSON. That is seldom a change."""
    try:
        text = _encode(data)
    except (ValueError, RecursionError):
        text = ""
    is_plain = 0 < len(text) <= limit_bytes and text.count("[") + text.count("{") < MAX_DEPTH
    if is_plain and not any(_in_json(one) in text or ('"' in one and one in text) for one in _secrets):
        return text
    return _encode(storable(data, limit_bytes).value)


@functools.lru_cache(maxsize=1024)
def _in_json(text: str) -> str:
    return _encode(text)[1:-1]


def jsonable(value: object, limit_bytes: int = sys.maxsize) -> Any:
    """Copy a value as `storable` does, but with its secrets, for what is scored or answered and not stored."""
    return _copy(value, limit_bytes, redacts=False).value


def _copy(value: object, limit_bytes: int, *, redacts: bool) -> Stored:
    if (whole := _copy_within(value, limit_bytes, sys.maxsize, redacts)) is not None:
        return whole
    best = Stored(f"...[truncated: over {limit_bytes} bytes]", False, True)
    fits, fails = 0, limit_bytes
    # Each try costs up to a limit's worth of work, so the search is geometric and stops within a tenth.
    while fails > fits * 1.1 + 1:
        width = max(fits + 1, math.isqrt(fits * fails))
        if (cut := _copy_within(value, limit_bytes, width, redacts)) is None:
            fails = width
        else:
            fits, best = width, cut
    return best


def _copy_within(value: object, limit_bytes: int, width: int, redacts: bool) -> Stored | None:
    copier = _Copier(limit_bytes, width, redacts)
    try:
        data = copier.copy(value)
        # What was counted as one byte encodes to at most 13, so small values need no encoding.
        if (limit_bytes - copier.room) * 13 > limit_bytes and len(_encode(data)) > limit_bytes:
            return None
    except (_TooLarge, RecursionError, ValueError):
        return None
    return Stored(data, copier.exact and not copier.truncated, copier.truncated)


class _TooLarge(Exception):
    pass


class _Copier:
    """One try at copying a value, with at most `width` items a list and strings in proportion."""

    __slots__ = ("chars", "exact", "parents", "redacts", "room", "truncated", "width")

    def __init__(self, limit_bytes: int, width: int, redacts: bool) -> None:
        self.redacts = redacts
        self.room = limit_bytes
        self.width = width
        self.chars = 64 + 8 * width
        self.exact = True
        self.truncated = False
        self.parents: list[int] = []

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        self.room -= 2
        if self.room < -1:
            raise _TooLarge
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if kind is int and (bits := value.bit_length()) <= MAX_INT_BITS:
            self.room -= bits // 4
            return value
        if id(value) in self.parents:
            self.exact = False
            return self._text("[circular reference]")
        if len(self.parents) >= MAX_DEPTH:
            self.truncated = True
            return self._text(f"...[truncated below {MAX_DEPTH} levels]")
        self.parents.append(id(value))
        try:
            if kind is dict:
                return self._mapping(value)
            return self._sequence(value) if kind is list else self._convert(value)
        except _TooLarge:
            raise
        except Exception:
            self.exact = False
            return self._text(safe_repr(value))
        finally:
            self.parents.pop()

    def _text(self, text: str) -> str:
        if self.redacts and holds_secret(text) and (redacted := redact(text)) != text:
            self.exact, text = False, redacted
        if len(text) > self.chars:
            self.truncated, text = True, _cut(text, self.chars)
        self.room -= len(text) + 2
        if self.room < 0:
            raise _TooLarge
        return text

    def _sequence(self, items: Any) -> list[Any]:
        copied = list(map(self.copy, islice(items, self.width)))
        if len(items) > self.width:
            self.truncated = True
            copied.append(self._text(_marker(len(items) - self.width, "items")))
        return copied

    def _mapping(self, items: Mapping[Any, Any]) -> dict[str, Any]:
        copied: dict[str, Any] = {}
        # A record's fields are its structure, so they outlast list items.
        width = self.width if self.width > 32 else 32
        for key, item in items.items():
            if len(copied) == width:
                self.truncated = True
                copied[self._text(_marker(len(items) - width, "keys"))] = None
                break
            name = self._text(key) if type(key) is str else self._key(key)
            while name in copied:
                name = f"{name} ({len(copied)})"
            if (
                type(item) is str
                and self.redacts
                and "pass" in name.lower()
                and f"password={item}" in _secrets
            ):
                self.exact, item = False, REDACTED  # It reads as a word, and only its key shows what it is.
            copied[name] = self.copy(item)
        return copied

    def _key(self, key: object) -> str:
        self.exact = False
        data = self.copy(key)
        return data if isinstance(data, str) else _encode(data)

    def _convert(self, value: Any) -> Any:
        self.exact = False
        if isinstance(value, enum.Enum):
            return self.copy(value.value)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, list | tuple | deque | range) or (
            hasattr(value, "dtype") and getattr(value, "ndim", 0) > 0
        ):
            return self._sequence(value)
        if isinstance(value, Set):
            return self._sequence(sorted(value, key=safe_repr))
        return self.copy(_simpler(value))


def _simpler(value: Any) -> Any:
    """Return the nearest thing to the value that is closer to JSON."""
    kind = type(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, int):
        return int(value) if value.bit_length() <= MAX_INT_BITS else hex(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, BaseException):
        return real_error(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Methods are looked up on the type, because mocks and proxies answer to every name.
    for method in ("model_dump", "isoformat"):
        if hasattr(kind, method):
            return getattr(value, method)()
    if hasattr(kind, "dtype") and hasattr(kind, "item"):
        item = value.item()
        return str(value) if type(item) is kind else item
    if isinstance(value, os.PathLike) or kind.__module__ in ("decimal", "fractions", "uuid", "datetime"):
        return str(value)
    return safe_repr(value)


def safe_repr(value: object) -> str:
    try:
        return str.__str__(repr(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def describe_error(exc: BaseException) -> str:
    """Describe an error in one short statement, such as `ValueError: boom`."""
    return redact(real_error(exc))


def real_error(exc: BaseException) -> str:
    """Describe an error with its secrets, as scorers see it. One that is cut loses them, or the cut might split one."""
    try:
        message = str(exc)
    except Exception:
        message = "<unprintable message>"
    name = type(exc).__name__
    text = f"{name}: {message}" if message else name
    return text if len(text) <= _ERROR_CHARS else clip(text, _ERROR_CHARS)


def user_traceback(exc: BaseException) -> str:
    """Format the traceback without the frames of evalfleet, the import system and the event loop."""
    hidden = _plumbing()
    try:
        report = traceback.TracebackException.from_exception(exc, lookup_lines=False)
        pending = [report]
        while pending:
            link = pending.pop()
            link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(hidden)]
            chained = (link.__cause__, link.__context__, *(link.exceptions or ()))
            pending.extend(other for other in chained if other is not None)
        return clip("".join(report.format()), _TRACEBACK_CHARS)
    except Exception:
        return describe_error(exc)


def user_stack(stack: traceback.StackSummary) -> str | None:
    """Format the stack of code that is past its deadline as `user_traceback` would, unless no frame is left."""
    hidden = _plumbing()
    lines = traceback.format_list([frame for frame in stack if not frame.filename.startswith(hidden)])
    heading = "Stack at the deadline (most recent call last):\n"
    return clip("".join([heading, *lines]), _TRACEBACK_CHARS) if lines else None


def _plumbing() -> tuple[str, ...]:
    folders = [path for name in _PLUMBING for path in getattr(sys.modules.get(name), "__path__", ())]
    return ("<frozen importlib", *(folder + os.sep for folder in folders))
