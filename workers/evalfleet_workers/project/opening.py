"""Standing between a runner's code and Python's `open`."""

import builtins
import functools
import io
from collections.abc import Callable
from typing import Any

from evalfleet._runtime.patches import patches


def wrap_open(around: Callable[..., Any]) -> None:
    """Have each call of `open` go to `around(original, file, mode, *args, **options)`."""
    stand_in = _Open(around)
    for module in (builtins, io):
        patches.replace(module, "open", stand_in)


class _Open:
    """A stand-in for `open`. It is no function, since a class that holds `open` must not bind it as a method."""

    def __init__(self, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, open)
        self._around = functools.partial(around, open)

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        return self._around(file, mode, *args, **options)

    def __reduce__(self) -> str:
        return "open"
