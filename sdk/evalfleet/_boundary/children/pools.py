"""Telling `multiprocessing`'s workers which trial each job is for. A pool may be shared, or older than the eval."""

import contextvars
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.children.handover import for_the_caller, take_up, working_for
from evalfleet._declare.case import placed, world_of
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial

_SUBMITTING = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


def install_spawn() -> None:
    patches.wrap(sys.modules["multiprocessing.spawn"], "get_preparation_data", _prepare)


def install_pool() -> None:
    for name in _SUBMITTING:
        patches.wrap(sys.modules["multiprocessing.pool"].Pool, name, _submit_to_pool)


def install_executor() -> None:
    patches.wrap(sys.modules["concurrent.futures.process"].ProcessPoolExecutor, "submit", _submit)


class _TakenUp:
    """A value that, as a new process unpickles it, makes that process part of the trial that started it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return take_up, (for_the_caller(),)


def _prepare(prepare: Callable[..., dict[str, Any]], name: str) -> dict[str, Any]:
    return prepare(name) | ({"evalfleet": _TakenUp()} if guard.is_on() else {})


class _Job:
    """A function that runs in another process as part of the trial that submitted it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        trial = current_trial()
        self._fn = fn
        self._handover = for_the_caller()
        case = trial.case if trial else None
        self._case = case and placed(dataclasses.replace(case), world_of(case))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with working_for(self._handover, self._case):
            return self._fn(*args, **kwargs)


def _submit(submit: Callable[..., Any], pool: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return submit(pool, _Job(fn) if guard.is_on() else fn, *args, **kwargs)


def _submit_to_pool(submit: Callable[..., Any], pool: object, func: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        return _submit(submit, pool, func, *args, **kwargs)
    context = contextvars.copy_context()
    return submit(pool, lambda *a, **k: context.copy().run(func, *a, **k), *args, **kwargs)
