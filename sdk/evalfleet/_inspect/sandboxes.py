"""Inspect's sandboxes under the guard, and clearing what a dead runner's leave behind."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from inspect_ai import Task
from inspect_ai.util import SandboxEnvironment

from evalfleet._inspect import internals
from evalfleet._inspect.running import running_sample
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import inside
from evalfleet._runtime.trial import current_trial
from evalfleet._world import containers
from evalfleet_core.base.errors import InputError

_CALLS = ("exec", "read_file", "write_file", "connection")

_adopted: dict[str, type[SandboxEnvironment]] = {}


def kinds(task: Task) -> set[str]:
    specs = [task.sandbox] if task.sandbox else (sample.sandbox for sample in task.dataset)
    return {spec.type for spec in specs if spec}


def adopt(kind: str) -> type[SandboxEnvironment]:
    """Return the provider of such sandboxes, whose own traffic may from now on pass the guard.

    A `local` one has none. Its commands run on this machine, so they are held as any program of an agent's is.
    """
    if kind in _adopted:
        return _adopted[kind]
    try:
        provider = _adopted[kind] = internals.registry_find_sandboxenv(kind)
    except (ValueError, internals.PrerequisiteError):
        raise InputError(f"The task needs Inspect's sandbox {kind!r}, which is not installed.") from None
    patches.on_removal(_adopted.clear)
    is_local = provider is internals.local_sandbox.LocalSandboxEnvironment
    for name in ("sample_init", "sample_cleanup"):
        patches.replace(provider, name, _in_the_environment(getattr(provider, name), is_local))
    if is_local:
        patches.replace(internals.local_sandbox, "tempfile", SimpleNamespace(TemporaryDirectory=_trials_own))
    else:
        for name in _CALLS:
            patches.wrap(provider, name, _allowed)
        _note_containers()
    return provider


def _in_the_environment(method: Any, is_local: bool) -> Any:
    @functools.wraps(method)
    async def call(provider: type, *args: Any, **kwargs: Any) -> Any:
        if its_run := running_sample():
            its_run.enter()
        with nullcontext() if is_local else inside(allowed=True):
            bound = functools.partial(method.__func__, provider) if hasattr(method, "__func__") else method
            return await bound(*args, **kwargs)

    return classmethod(call)


async def _allowed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with inside(allowed=True):
        return await method(*args, **kwargs)


def _trials_own(**options: Any) -> "tempfile.TemporaryDirectory[str]":
    """Make a local sandbox in its trial's folder, which is removed whatever becomes of the runner."""
    trial = current_trial()
    return tempfile.TemporaryDirectory(dir=trial.folder.make() if trial and trial.folder else None, **options)


@patches.once
def _note_containers() -> None:
    def starting(start: Callable[..., None], project: Any) -> None:
        if running_sample():
            containers.note(guard.folder(), project.name)
        start(project)

    async def cleaning(clean: Callable[..., Any], project: Any, *args: Any, **kwargs: Any) -> None:
        await clean(project, *args, **kwargs)
        if running_sample():
            containers.forget(guard.folder(), project.name)

    patches.wrap(internals.docker_sandbox, "project_startup", starting)
    patches.wrap(internals.docker_sandbox, "project_cleanup", cleaning)
