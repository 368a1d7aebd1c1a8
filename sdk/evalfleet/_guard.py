"""The side-effect guard: while it is on, no side-effect tool in this process or its children runs its body.

It is process-wide because threads and child processes do not inherit context variables.
"""

import functools
import os
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evalfleet._trial import Trial, current

VARIABLE = "EVALFLEET_GUARD"
_POPEN_ENV_POSITION = 10

inherited = VARIABLE in os.environ
"""Whether this process was started by an eval, or to load one."""

_lock = threading.Lock()
_holds: "list[Hold]" = []


@dataclass(eq=False)
class Hold:
    """One eval's claim on the guard, and what a call that has lost its trial's context falls back on."""

    stubs: Mapping[str, Any] = field(default_factory=dict)
    trials: set[Trial] = field(default_factory=set)

    def release(self) -> None:
        with _lock:
            _holds.remove(self)
            if not (_holds or inherited):
                os.environ.pop(VARIABLE, None)


def hold() -> Hold:
    """Switch the guard on until every hold is released."""
    with _lock:
        _guard_subprocesses()
        _holds.append(Hold())
        os.environ[VARIABLE] = "1"
        return _holds[-1]


def is_on() -> bool:
    """A thread that a trial left behind stays guarded after its eval has ended."""
    return inherited or bool(_holds) or current() is not None


def sole_hold() -> Hold | None:
    holds = _holds.copy()
    return holds[0] if len(holds) == 1 else None


@functools.cache
def _guard_subprocesses() -> None:
    """Pass the guard on even to a child that is given an environment of its own."""
    original: Any = subprocess.Popen.__init__

    def guarded(env: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
        return {**(os.environ if env is None else env), VARIABLE: "1"}

    @functools.wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_on() and len(args) > _POPEN_ENV_POSITION:
            args = (
                *args[:_POPEN_ENV_POSITION],
                guarded(args[_POPEN_ENV_POSITION]),
                *args[_POPEN_ENV_POSITION + 1 :],
            )
        elif is_on():
            kwargs["env"] = guarded(kwargs.get("env"))
        original(self, *args, **kwargs)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


if inherited:
    _guard_subprocesses()
