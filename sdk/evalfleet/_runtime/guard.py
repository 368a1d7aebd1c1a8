"""The side-effect guard: while it is on, no side-effect tool in this process or its children runs its body.

It is process-wide because threads and child processes do not inherit context variables.
"""

import functools
import os
import subprocess
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalfleet._runtime.trial import Trial, current_trial

if TYPE_CHECKING:
    from evalfleet._runtime.permit_queue import ReservePermits

VARIABLE = "EVALFLEET_GUARD"
"""Holds `1`, and after it the guarded import paths, with commas between."""
_SITE = str(Path(__file__).parents[1] / "_tools" / "site")
_POPEN_ENV_POSITION = 10

inherited = VARIABLE in os.environ
"""Whether this process was started by an eval, or to load one."""

paths: set[str] = set(os.environ.get(VARIABLE, "").split(",")[1:])
"""The import paths of the functions that are guarded without being marked."""
stubbed_paths: set[str] = set()
"""Every import path that has had a stub in this process."""

_lock = threading.Lock()
_holds: "list[Hold]" = []


@dataclass(eq=False)
class Hold:
    """One eval's claim on the guard, and what a call that has lost its trial's context falls back on."""

    stubs: Mapping[str, Any] = field(default_factory=dict)
    trials: set[Trial] = field(default_factory=set)
    permits: "ReservePermits | None" = None
    pid: int = field(default_factory=os.getpid)

    def release(self) -> None:
        with _lock:
            _holds.remove(self)
            if not (_holds or inherited):
                os.environ.pop(VARIABLE, None)
                _forget_paths()


def hold() -> Hold:
    """Switch the guard on until every hold is released."""
    with _lock:
        _guard_subprocesses()
        _holds.append(Hold())
        os.environ.update(_variables(os.environ))
        return _holds[-1]


def guard_paths(more: Iterable[str]) -> None:
    """Guard these functions too, here and in Python child processes, for as long as the guard is on."""
    with _lock:
        if inherited or _holds:
            paths.update(more)
            stubbed_paths.update(paths)
            os.environ.update(_variables(os.environ))


def is_on() -> bool:
    """A thread that a trial left behind stays guarded after its eval has ended."""
    return inherited or bool(_holds) or current_trial() is not None


def sole_hold() -> Hold | None:
    holds = _holds.copy()
    return holds[0] if len(holds) == 1 else None


def shared_permits() -> "ReservePermits | None":
    """Where the caller's eval gets its permits. A forked child cannot use its parent's connection."""
    trial = current_trial()
    holds = [hold for hold in _holds.copy() if hold.permits and hold.pid == os.getpid()]
    return next((hold.permits for hold in holds if trial in hold.trials), holds[0].permits if holds else None)


def _variables(env: Mapping[Any, Any]) -> dict[str, str]:
    """What a child with this environment needs besides."""
    trial = current_trial()
    # A thread that was left behind still passes on its own trial's paths.
    guarded = paths.union(name for name in (trial.stubs if trial else ()) if name in stubbed_paths)
    variables = {VARIABLE: ",".join(["1", *sorted(guarded)])}
    search = os.fsdecode(env.get("PYTHONPATH", ""))
    if guarded and _SITE not in search:
        variables["PYTHONPATH"] = _SITE + (search and os.pathsep + search)
    return variables


def _forget_paths() -> None:
    if paths:
        paths.clear()
        search = [entry for entry in os.environ.pop("PYTHONPATH", _SITE).split(os.pathsep) if entry != _SITE]
        if search:
            os.environ["PYTHONPATH"] = os.pathsep.join(search)


@functools.cache
def _guard_subprocesses() -> None:
    """Pass the guard on even to a child that is given an environment of its own."""
    original: Any = subprocess.Popen.__init__

    def guarded(env: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
        given = os.environ if env is None else env
        return {**given, **_variables(given)}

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
