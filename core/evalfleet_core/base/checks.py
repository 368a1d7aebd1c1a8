"""Rules for the names and values that users declare, and for the functions that they hand over."""

import enum
import functools
import inspect
import math
import re
import reprlib
from collections.abc import Callable
from typing import Any, cast

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import MAX_DEPTH, MAX_INT_BITS, redact

MAX_NAME_CHARS = 200
MAX_CASE_BYTES = 16_000_000
"""The largest size of a case as JSON text."""

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class _Brief(reprlib.Repr):
    """A short repr, whose text is redacted before the cut can split a secret."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(redact(x), level)

    def repr_instance(self, x: Any, level: int) -> str:
        whole = repr(x)
        return super().repr_instance(x, level) if redact(whole) == whole else redact(whole)[: self.maxother]


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80


def quote(value: object) -> str:
    """Return a short, printable form of a value, for a message."""
    try:
        return _brief.repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def name_fault(name: object) -> str | None:
    """Say why this cannot be a name or an id, in words that follow it in a sentence. Return None if it can."""
    if not isinstance(name, str):
        return "is not text"
    if not name.strip():
        return "is empty"
    if len(name) > MAX_NAME_CHARS:
        return f"is longer than {MAX_NAME_CHARS} characters"
    if _UNPRINTABLE.search(name):
        return "holds a control character or a lone surrogate"
    return None


def check_name(subject: str, name: object) -> str:
    """Return the name, or refuse it in a sentence that starts with `subject`."""
    if fault := name_fault(name):
        raise InputError(f"{subject} {quote(name)} {fault}.")
    return cast(str, name)


def check_amount(name: str, value: Any, *, whole: bool) -> None:
    kind = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be a {'whole ' * whole}number, 0 or more, not {quote(value)}.")


def check_count(name: str, value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {quote(value)}.")
    return value


def json_fault(value: object, *, tuples: bool = True, depth: int = 0) -> str | None:
    """Say what JSON would refuse or alter in the value, in words that follow its name, or return None.

    With `tuples`, it is acceptable that tuples become lists.
    """
    if value is None or type(value) is str:
        return None
    if isinstance(value, dict | list | tuple):
        return _container_fault(value, tuples, depth)
    if isinstance(value, enum.Enum) or not isinstance(value, str | int | float):
        return (
            f" is of type {type(value).__name__}, which JSON cannot carry. "
            "Use text, numbers, booleans, None, lists and dicts, and build other objects where they are used."
        )
    if isinstance(value, float) and not math.isfinite(value):
        return " is NaN or infinite, which JSON cannot carry. Use null (None) or text."
    if isinstance(value, int) and value.bit_length() > MAX_INT_BITS:
        return " is an integer too long for JSON. Write it as text."
    return None


def _container_fault(value: Any, tuples: bool, depth: int) -> str | None:
    if depth >= MAX_DEPTH:
        return f" contains itself or is nested more than {MAX_DEPTH} deep. Flatten it."
    if not tuples and isinstance(value, tuple):
        return " is a tuple, which JSON makes a list, equal to no tuple. Use lists here and in the output."
    keyed = isinstance(value, dict)
    for key, item in value.items() if keyed else enumerate(value):
        if keyed and not isinstance(key, str):
            return f" has the key {quote(key)}, which JSON would turn into text. Use text keys."
        if fault := json_fault(item, tuples=tuples, depth=depth + 1):
            return f"[{quote(key)}]{fault}" if depth < 8 else fault
    return None


def without_partials(fn: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def is_async(fn: Callable[..., Any]) -> bool:
    """Say whether it is an `async def`, directly, behind partials, or as an object's `__call__`."""
    fn = without_partials(fn)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def is_generator(fn: Callable[..., Any]) -> bool:
    fn = without_partials(fn)
    return any(
        inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in (fn, type(fn).__call__)
    )
