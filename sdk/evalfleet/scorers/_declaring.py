"""Helpers for the functions that make scorers: checks of their parameters, and default names."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from evalfleet._declare.scorer import Score
from evalfleet_core.base.checks import name_fault, quote
from evalfleet_core.base.errors import InputError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LABEL_CHARS = 48


def named(fn: _Function, kind: str, *details: str) -> _Function:
    """Name it `kind:detail:detail`. Details too long for a report's column are cut, and end in a digest."""
    label = ":".join(filter(None, details))
    if len(label) > _LABEL_CHARS or not label.isprintable():
        head = "".join(filter(str.isprintable, label))[: _LABEL_CHARS - 9]
        label = f"{head}~{short_digest(label)}"
    fn.__name__ = f"{kind}:{label}" if label else kind
    return fn


def short_digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def check_name(name: Any, example: str) -> None:
    if fault := name_fault(name):
        raise InputError(f"A name is needed, as in {example}, and {quote(name)} {fault}.")


def amount(value: Any, parameter: str) -> float:
    """As a float, so that `2` and `2.0` make the same scorer."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InputError(f"{parameter} must be a number, 0 or more, not {quote(value)}.")
    return float(value)


def shown(number: float) -> str:
    return repr(number).removesuffix(".0")


class Noted(Score):
    """A score with a comment, from a scorer that otherwise gives a bare value. It is as true as that value."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value or 0)
