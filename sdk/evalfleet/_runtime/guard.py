"""The side-effect guard: while it is on, no side-effect tool in this process or its children runs its body.

It is process-wide because threads and child processes do not inherit context variables.
"""

import os
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet_core.base.settings import FLEET_VARIABLES

if TYPE_CHECKING:
    from evalfleet._runtime.permit_queue import ReservePermits

VARIABLE = "EVALFLEET_GUARD"
"""The variable that passes the guard on. It holds `1`, and after it the guarded import paths, with commas."""
_SITE = str(Path(__file__).parents[1] / "_tools" / "site")
_POPEN_ENV_POSITION = 11

inherited = VARIABLE in os.environ
"""Whether this process was started by an eval, or to load one."""

paths: set[str] = set(os.environ.get(VARIABLE, "").split(",")[1:])
"""The import paths of the functions that are guarded without being marked."""
stubbed_paths: set[str] = set()
"""Every import path that has had a stub in this process."""

_lock = threading.Lock()
_runs: "list[GuardedRun]" = []


@dataclass(eq=False)
class GuardedRun:
    """An eval that keeps the guard on, with what a call that has lost its trial's context falls back on."""

    stubs: Mapping[str, Any] = field(default_factory=dict)
    trials: set[Trial] = field(default_factory=set)
    permits: "ReservePermits | None" = None
    pid: int = field(default_factory=os.getpid)
    _release_patches: Callable[[], None] = field(default_factory=patches.retain)

    def release(self) -> None:
        with _lock:
            _runs.remove(self)
            if not (_runs or inherited):
                os.environ.pop(VARIABLE, None)
                _forget_paths()
        self._release_patches()


def switch_on() -> GuardedRun:
    """Switch the guard on, and keep the patches in place, until every such run is released."""
    run = GuardedRun()
    _guard_subprocesses()
    with _lock:
        _runs.append(run)
        os.environ.update(_variables(os.environ))
    return run


def guard_paths(more: Iterable[str]) -> None:
    """Guard these functions too, here and in Python child processes, for as long as the guard is on."""
    with _lock:
        if inherited or _runs:
            paths.update(more)
            stubbed_paths.update(paths)
            os.environ.update(_variables(os.environ))


def is_on() -> bool:
    """Say whether the caller is guarded, as a thread that a trial left behind is after its eval has ended."""
    return inherited or bool(_runs) or current_trial() is not None


def sole_run() -> GuardedRun | None:
    runs = _runs.copy()
    return runs[0] if len(runs) == 1 else None


def shared_permits() -> "ReservePermits | None":
    """Return where the caller's eval gets its permits. A forked child cannot use its parent's connection."""
    trial = current_trial()
    runs = [run for run in _runs.copy() if run.permits and run.pid == os.getpid()]
    return next((run.permits for run in runs if trial in run.trials), runs[0].permits if runs else None)


def _variables(env: Mapping[Any, Any]) -> dict[str, str]:
    """Return the variables that pass the guard on to a child with this environment."""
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


@patches.once
def _guard_subprocesses() -> None:
    """Pass the guard on even to a child that is given an environment of its own."""
    patches.wrap(subprocess.Popen, "__init__", _start_guarded)


def _start_guarded(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    at = _POPEN_ENV_POSITION
    if is_on() and len(args) > at:
        args = (*args[:at], _guarded_environment(args[at]), *args[at + 1 :])
    elif is_on():
        kwargs["env"] = _guarded_environment(kwargs.get("env"))
    start(*args, **kwargs)


def _guarded_environment(env: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
    if env is None:
        # The caller has the fleet's variables back while a thread that a trial left behind still runs.
        withheld = FLEET_VARIABLES if current_trial() else ()
        env = {name: value for name, value in os.environ.items() if name not in withheld}
    return {**env, **_variables(env)}


if inherited:
    patches.retain()
    _guard_subprocesses()
