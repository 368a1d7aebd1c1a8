"""Guarding the Python programs that an eval starts, through their environment and their command line."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalfleet._boundary import origin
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


def install_subprocess() -> None:
    patches.wrap(sys.modules["subprocess"].Popen, "__init__", _start)


def install_os() -> None:
    patches.wrap(os, "system", _system)


def variables(env: Mapping[Any, Any]) -> dict[str, str]:
    """Return the variables that pass the guard on to a child with this environment."""
    handover = for_the_caller(on_its_own=origin.called_through("mcp.client.stdio"))
    search = [entry for entry in os.fsdecode(env.get("PYTHONPATH", "")).split(os.pathsep) if entry != SITE]
    return {
        guard.VARIABLE: json.dumps(handover),
        "PYTHONPATH": os.pathsep.join([SITE, *filter(None, search)]),
    }


def withdraw_variables() -> None:
    os.environ.pop(guard.VARIABLE, None)
    search = [entry for entry in os.environ.pop("PYTHONPATH", SITE).split(os.pathsep) if entry != SITE]
    if search:
        os.environ["PYTHONPATH"] = os.pathsep.join(search)


def guarded_environment(env: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
    if env is None:
        # The caller has the fleet's variables back while a thread that a trial left behind still runs.
        withheld = FLEET_VARIABLES if current_trial() else ()
        env = {name: value for name, value in os.environ.items() if name not in withheld}
    return {**env, **variables(env), **mark()}


def guarded_command(argv: Sequence[Any]) -> Sequence[Any]:
    """Have a launcher start a Python that would ignore the hook, or whose script defines a stubbed function."""
    words = [os.fsdecode(word) for word in argv]
    if not (words and _PYTHON.fullmatch(Path(words[0]).name)):
        return argv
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


def _start(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not guard.is_on():
        return start(*args, **kwargs)
    given = list(args)
    if len(given) > _POPEN_ENV_POSITION:
        given[_POPEN_ENV_POSITION] = guarded_environment(given[_POPEN_ENV_POSITION])
    else:
        kwargs["env"] = guarded_environment(kwargs.get("env"))
    argv = given[1] if len(given) > 1 else kwargs.get("args")
    if not isinstance(argv, str if kwargs.get("shell") else list | tuple):
        start(*given, **kwargs)
    else:
        kwargs.pop("args", None)
        guarded = _guarded_line(argv) if isinstance(argv, str) else guarded_command(argv)
        start(given[0], guarded, *given[2:], **kwargs)
        given[0].args = argv
    note_started(given[0])


def _system(system: Callable[..., int], command: Any) -> int:
    if not guard.is_on():
        return system(command)
    passed = variables(os.environ) | mark()
    exported = " ".join(f"{name}={shlex.quote(value)}" for name, value in passed.items())
    return system(f"export {exported}; {_guarded_line(os.fsdecode(command))}")
