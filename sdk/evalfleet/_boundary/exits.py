"""Guarding what a trial leaves for the process's exit, such as the flush of a mail queue, after `Eval.run()`."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary import origin
from evalfleet._boundary.policy import Policy
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import current_trial


def install() -> None:
    patches.wrap(atexit, "register", _register)


def _register(register: Callable[..., Any], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trial, caller = current_trial(), origin.nearest_caller()
    # The standard library registers once, for the whole process, whoever happens to need it first.
    is_shared = caller and origin.module_of(caller).partition(".")[0] in sys.stdlib_module_names
    if trial and not (is_shared or guard.inherited or scope.get().allowed):
        register(_Guarded(fn, trial.policy), *args, **kwargs)
    else:
        register(fn, *args, **kwargs)
    return fn


class _Guarded:
    """An exit handler that runs under an eval's policy. It equals its function, so it can be unregistered."""

    def __init__(self, fn: Callable[..., Any], policy: Policy) -> None:
        self._fn, self._policy = fn, policy

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        run = guard.switch_on()
        try:
            run.follow(self._policy)
            self._fn(*args, **kwargs)
        finally:
            run.release()

    def __eq__(self, other: object) -> bool:
        return self._fn == other

    def __hash__(self) -> int:
        return hash(self._fn)

    def __repr__(self) -> str:
        return repr(self._fn)
