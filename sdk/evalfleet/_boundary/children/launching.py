"""Guarding the programs that an eval starts. A Python is given the guard itself."""

import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import block
from evalfleet._boundary.children import detour, landlock, programs
from evalfleet._boundary.children.handover import for_the_caller
from evalfleet._boundary.children.marking import mark, note_started
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial
from evalfleet._tools import holds
from evalfleet_core.base.settings import FLEET_VARIABLES

SITE = str(Path(__file__).with_name("site"))
"""The folder of the start-up hook, which goes first on a child's PYTHONPATH."""

_POPEN_ENV_POSITION = 11
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_FLAGS = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", re.DOTALL)
_ISOLATED_IN_A_SHELL = re.compile(
    r"""(?:[^'"]*?(?:&&|;))?\s*[^\s'"]*python[\d.]*(?= +-\w*[IES]|(?: +-\w+)+ +-\w*[IES])"""
    r"(?: +-[bBdEIOPqRsSuvx]+)+ +(?=-[cm] |(?P<file>[^-<\s]))"
)
_LAUNCH = f"exec(open({SITE + '/evalfleet_launch.py'!r}).read(), {{'site': {SITE!r}}})"

_prepared: ContextVar[dict[str, str] | None] = ContextVar("evalfleet.prepared", default=None)
"""The environment of a program that is being started under a hold, for the `exec` that follows the fork."""


def install_subprocess() -> None:
    patches.wrap(sys.modules["subprocess"].Popen, "__init__", _start)


def install_os() -> None:
    patches.wrap(os, "system", _system)
    for name in vars(os).keys() & {"posix_spawn", "posix_spawnp"}:
        patches.wrap(os, name, _posix_spawn)
    if hasattr(os, "fork"):  # The other `spawn*` and `exec*` functions call these.
        for name in ("spawnv", "spawnve", "spawnvp", "spawnvpe"):
            patches.wrap(os, name, _spawn)
        execve = os.execve
        for name in ("execv", "execve"):
            patches.wrap(os, name, functools.partial(_exec, execve))


def install_pty() -> None:
    patches.wrap(sys.modules["pty"], "spawn", _pty_spawn)


def install_ptyprocess() -> None:
    """Guard what pexpect starts."""
    kind = sys.modules["ptyprocess"].PtyProcess
    original = kind.spawn.__func__

    def spawn(cls: type, argv: Any, cwd: Any = None, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        def start(argv: Any, env: Any) -> Any:
            return original(cls, argv, cwd, env, *args, **kwargs)

        return _held(start, argv, env, lambda child: child.pid) if guard.is_on() else start(argv, env)

    patches.replace(kind, "spawn", classmethod(spawn))


def variables(env: Mapping[Any, Any]) -> dict[str, str]:
    """Return the variables that pass the guard on to a child with this environment."""
    handover = for_the_caller(on_its_own=origin.called_through("mcp.client.stdio"))
    search = [entry for entry in os.fsdecode(env.get("PYTHONPATH", "")).split(os.pathsep) if entry != SITE]
    return {
        guard.VARIABLE: json.dumps(handover),
        "PYTHONPATH": os.pathsep.join([SITE, *filter(None, search)]),
    }


def without_the_hook(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without what `variables` added."""
    rest = {name: value for name, value in env.items() if name not in (guard.VARIABLE, "PYTHONPATH")}
    search = [entry for entry in env.get("PYTHONPATH", SITE).split(os.pathsep) if entry != SITE]
    return rest | ({"PYTHONPATH": os.pathsep.join(search)} if search else {})


def withdraw_variables() -> None:
    own = {name: os.environ.pop(name) for name in (guard.VARIABLE, "PYTHONPATH") if name in os.environ}
    os.environ.update(without_the_hook(own))


def guarded_environment(env: Mapping[Any, Any] | None) -> tuple[dict[str, str], programs.Hold]:
    """Return a child's environment, and the hold that is part of it."""
    given = _as_text(env)
    if origin.called_through("evalfleet._programs."):  # It has a gateway of its own, for Pythons too.
        return given | mark(), programs.Hold({}, None, [])
    passed = variables(given) | mark()
    hold = programs.hold(given)
    return given | passed | hold.variables, hold


def _as_text(env: Mapping[Any, Any] | None) -> dict[str, str]:
    """Return the environment that a child was given, or else the one that it inherits."""
    if env is None:
        # The caller has the fleet's variables back while a thread that a trial left behind still runs.
        withheld = FLEET_VARIABLES if current_trial() else ()
        env = {name: value for name, value in os.environ.items() if name not in withheld}
    return {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}


def guarded_command(argv: Sequence[Any]) -> Sequence[Any]:
    """Have a launcher start a Python that would ignore the hook, or whose script defines a stubbed function."""
    if not _is_a_python(argv):
        return argv
    words = [os.fsdecode(word) for word in argv]
    options, flags, rest, mode = words[:1], "", words[1:], "file"
    while mode == "file" and rest and rest[0] != "-" and (found := _FLAGS.fullmatch(rest[0])):
        letters, last, value = found.groups()
        flags, rest = flags + letters, [value, *rest[1:]] if value else rest[1:]
        options += [f"-{letters}"] if letters else []
        if last in ("W", "X"):
            options, rest = [*options, f"-{last}", *rest[:1]], rest[1:]
        elif last:
            mode = f"-{last}"
    if mode == "file" and rest[:1] in ([], ["-"]):
        mode, rest = "-", rest or [""]
    if not rest or (mode == "file" and rest[0].startswith("-")) or "i" in flags:
        return argv
    defines_stubbed = mode == "file" and holds.is_held_file_name(Path(rest[0]).name)
    return [*options, "-c", _LAUNCH, mode, *rest] if defines_stubbed or set(flags) & set("IES") else argv


def _guarded_line(line: str) -> str:
    """Do what `guarded_command` does for a shell's line, where no quote comes before the Python."""
    if not (found := _ISOLATED_IN_A_SHELL.match(line)):
        return line
    return f"{found[0]}-c {shlex.quote(_LAUNCH)} {'file ' if found['file'] else ''}{line[found.end() :]}"


def _is_a_python(argv: object) -> bool:
    is_listed = isinstance(argv, list | tuple) and argv
    return bool(is_listed and _PYTHON.fullmatch(Path(os.fsdecode(cast(Any, argv)[0])).name))


def _start(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not guard.is_on():
        return start(*args, **kwargs)
    given = list(args)
    if len(given) > _POPEN_ENV_POSITION:
        given[_POPEN_ENV_POSITION], hold = guarded_environment(given[_POPEN_ENV_POSITION])
    else:
        kwargs["env"], hold = guarded_environment(kwargs.get("env"))
    child, argv = given[0], given[1] if len(given) > 1 else kwargs.get("args")
    if not origin.called_through("evalfleet._programs.") and isinstance(
        argv, str if kwargs.get("shell") else list | tuple
    ):
        kwargs.pop("args", None)
        given[1:2] = [_guarded_line(argv) if isinstance(argv, str) else guarded_command(argv)]
    # A Python guards itself, and its native clients, such as gRPC's, could not go by way of the gateway.
    ports = None if _is_a_python(argv) and not kwargs.get("shell") else hold.ports
    landlock.held_to(ports, lambda: start(*given, **kwargs), lambda _: child.pid)
    child.args = argv
    hold.pids.append(child.pid)
    note_started(child)


def _posix_spawn(spawn: Callable[..., int], path: Any, argv: Any, env: Any, /, **options: Any) -> Any:
    if not guard.is_on() or origin.called_through("subprocess", "evalfleet._world."):
        return spawn(path, argv, env, **options)
    return _held(lambda argv, env: spawn(path, argv, env, **options), argv, env, int)


def _spawn(spawn: Callable[..., int], /, mode: int, file: Any, args: Any, env: Any = None) -> Any:
    def start(argv: Any, _env: Any = None) -> int:
        return spawn(mode, file, argv, *(() if env is None else (env,)))

    if not guard.is_on():
        return start(args)
    return _held(start, args, env, lambda pid: pid if mode == os.P_NOWAIT else None)


def _pty_spawn(spawn: Callable[..., int], /, argv: Any, *args: Any, **kwargs: Any) -> Any:
    if not guard.is_on():
        return spawn(argv, *args, **kwargs)
    words = [argv] if isinstance(argv, str) else argv
    return _held(lambda argv, _: spawn(argv, *args, **kwargs), words, None, lambda _: None)


def _exec(
    execve: Callable[..., Any], original: Callable[..., Any], /, path: Any, argv: Any, env: Any = None
) -> Any:
    """Hold the program that takes this process's place. A gateway of this process's own would end with it."""
    if (prepared := _prepared.get()) is not None:
        return execve(path, argv, prepared)
    # `execvp` tries each folder of the PATH in turn.
    if not guard.is_on() or not (isinstance(path, int) or os.access(path, os.X_OK)):
        return original(path, argv, *(() if env is None else (env,)))
    if detour.inherited:
        return _held(lambda argv, env: execve(path, argv, env), argv, env, lambda _: None)
    if not _is_a_python(argv) and programs.open_ports() is not None:
        name = f"os.exec of {Path(os.fsdecode(argv[0])).name}"
        reason = (
            f"{name} was blocked: the program would replace the process that guards it. "
            "Start it with subprocess, or add the function that starts it to allow."
        )
        block(name, allow=None, reason=reason)
    given = _as_text(env)
    return execve(path, guarded_command(argv), given | variables(given) | mark())


def _held(start: Callable[[Any, Any], Any], argv: Any, env: Any, pid_of: Callable[[Any], int | None]) -> Any:
    """Call `start(argv, env)` as `subprocess` would be called under the guard."""
    env, hold = guarded_environment(env)
    ports = None if _is_a_python(argv) else hold.ports
    token = _prepared.set(env)
    try:
        child = landlock.held_to(ports, lambda: start(guarded_command(argv), env), pid_of)
    finally:
        _prepared.reset(token)
    if pid := pid_of(child):
        hold.pids.append(pid)
    return child


def _system(system: Callable[..., int], command: Any) -> int:
    if not guard.is_on():
        return system(command)
    passed = variables(os.environ) | mark()
    hold = programs.hold(os.environ)
    exported = " ".join(f"{name}={shlex.quote(value)}" for name, value in (passed | hold.variables).items())
    line = f"export {exported}; {_guarded_line(os.fsdecode(command))}"
    return landlock.held_to(hold.ports, lambda: system(line), lambda _: None)
