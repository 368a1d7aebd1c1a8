"""Whose code is calling: the user's, a library's or evalfleet's."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_OUR_PACKAGES = frozenset(
    {"evalfleet", *(f"evalfleet_{name}" for name in ("cli", "core", "orchestrator", "registry", "workers"))}
)
_FOREIGN_FOLDERS = _OUR_PACKAGES - {"evalfleet"} | {"site-packages", "dist-packages"}
"""A runner's main module is ours, though not by its name. A user's folder may well be called `evalfleet`."""
_ENGINE = ("evalfleet_workers.", "evalfleet_orchestrator.")
_CALLS_USERS_CODE = "evalfleet_workers.execution.calls"
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep

project_root: Path | None = None
"""The folder that the user's lines are shown from, where that is not the working directory."""


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def frames() -> Iterator[FrameType]:
    """Yield the callers, from the nearest outward, as far as the engine's call of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != _CALLS_USERS_CODE:
        yield frame
        frame = frame.f_back


def called_through(*modules: str) -> bool:
    """Say whether one of the callers is in a module whose name starts with one of these."""
    frame = sys._getframe(1) if modules else None  # Not `frames`: this is asked of every request.
    while frame and (module := frame.f_globals.get("__name__")) != _CALLS_USERS_CODE:
        if str(module).startswith(modules):
            return True
        frame = frame.f_back
    return False


def nearest_caller(*skipped: str) -> FrameType | None:
    """Return the nearest caller outside the SDK and these modules."""
    outside = (f for f in frames() if module_of(f).partition(".")[0] not in ("evalfleet", *skipped))
    return next(outside, None)


@functools.lru_cache(maxsize=4096)
def is_users(module: str, file: str) -> bool:
    """Say whether a module is the user's own, and not Python's, an installed library's or ours."""
    if file.startswith("<"):
        return module == "__main__" and not file.startswith("<evalfleet")
    return not (
        module.partition(".")[0] in _OUR_PACKAGES
        or file.startswith(_STANDARD_LIBRARY)
        or not _FOREIGN_FOLDERS.isdisjoint(Path(file).parts)
    )


def is_users_frame(frame: FrameType) -> bool:
    return is_users(module_of(frame), frame.f_code.co_filename)


def users_frames() -> list[FrameType]:
    """Return the user's callers, nearest first. Whoever started the eval is not one of them."""
    found = []
    for frame in frames():
        if module_of(frame).startswith(_ENGINE) and "tracing" not in module_of(frame):
            break
        if is_users_frame(frame):
            found.append(frame)
    return found


def awaiting_frames(coroutine: Any) -> list[FrameType]:
    """Return the user's frames in which a coroutine is suspended, innermost first."""
    found = []
    while frame := getattr(coroutine, "cr_frame", None):
        found.append(frame)
        coroutine = coroutine.cr_await
    return [frame for frame in reversed(found) if is_users_frame(frame)]


def line_of(frame: FrameType) -> str:
    file, root = Path(frame.f_code.co_filename).resolve(), project_root or Path.cwd()
    return f"{file.relative_to(root) if file.is_relative_to(root) else file}:{frame.f_lineno}"
