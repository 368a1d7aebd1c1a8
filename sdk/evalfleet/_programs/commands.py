"""`command_agent` and `run_command`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from evalfleet._declare.case import Case
from evalfleet._programs.program import Program, checked_argv, checked_env
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

if TYPE_CHECKING:
    from subprocess import CompletedProcess

Text = str | os.PathLike[str]
Argv = Sequence[Text]
Env = Mapping[str, Text]


def command_agent(
    argv: Argv | Callable[[Case], Argv],
    sandbox: bool = True,
    env: Env | Callable[[Case], Env] | None = None,
    *,
    readable: Iterable[Text] = (),
) -> CommandAgent:
    """Return a task that runs a program in `case.workdir`, with the input on its standard input.

    Its output is `answer` (what the program printed), `exit_code` and `stderr`. A non-zero exit is an error.

    Args:
        argv: The program and its arguments, or a function of the case that gives them. One that names a file
            beside the eval stands for that file.
        sandbox: Whether it can write only its own folder, and reach only models, stubs and what is allowed.
        env: More variables, or a function of the case that gives them. A provider's key or base URL among them
            goes to the gateway, and not to the program.
        readable: More files and folders that it may read in the sandbox.
    """
    folder = _callers_folder()
    return CommandAgent(argv, env, Program([], folder, _is_sandboxed(sandbox), {}, _paths(readable, folder)))


def run_command(
    argv: Argv,
    folder: Text,
    *,
    input: str = "",
    timeout_s: float | None = None,
    sandbox: bool = True,
    env: Env | None = None,
    readable: Iterable[Text] = (),
) -> CompletedProcess[str]:
    """Run a command in the sandbox, with `folder` as the one that it may write, and return how it ended.

    This is for a scorer that runs what the agent wrote. The command reaches no model but one that `env` names.
    One that passes `timeout_s` is killed, and its `returncode` is 124.
    """
    from evalfleet._programs.running import Run

    if not Path(folder).is_dir():
        raise InputError(f"run_command needs a folder to run in, such as case.workdir, not {quote(folder)}.")
    beside = _callers_folder()
    program = Program(
        checked_argv(argv), beside, _is_sandboxed(sandbox), checked_env(env), _paths(readable, beside)
    )
    return Run(program, Path(folder).resolve(), is_agent=False).finish(input, timeout_s)


class CommandAgent:
    """The task that `command_agent` returns."""

    def __init__(
        self, argv: Argv | Callable[[Case], Argv], env: Env | Callable[[Case], Env] | None, program: Program
    ) -> None:
        self._argv, self._env = argv, env
        self._program = program._replace(
            argv=[] if callable(argv) else checked_argv(argv), env={} if callable(env) else checked_env(env)
        )

    async def __call__(self, input: Any, case: Case) -> dict[str, Any]:
        from evalfleet._programs.agent import run_as_agent

        program = self._program
        if callable(self._argv):
            program = program._replace(argv=checked_argv(self._argv(case)))
        if callable(self._env):
            program = program._replace(env=checked_env(self._env(case)))
        return await run_as_agent(program, input, case.workdir)

    def check(self) -> None:
        """Raise `InputError` if this machine cannot run it."""
        from evalfleet._programs.running import check

        check(self._program)


def check_program(task: object) -> None:
    """Refuse a task that is a program which this machine cannot run."""
    if isinstance(task, CommandAgent):
        task.check()


def _callers_folder() -> Path:
    file = sys._getframe(2).f_globals.get("__file__")
    return (Path(file).absolute().parent if file else Path.cwd()).resolve()


def _is_sandboxed(sandbox: object) -> bool:
    if not isinstance(sandbox, bool):
        raise InputError(f"sandbox must be True or False, not {quote(sandbox)}.")
    return sandbox


def _paths(readable: object, folder: Path) -> tuple[Path, ...]:
    is_listed = isinstance(readable, Iterable) and not isinstance(readable, str)
    given: list[Any] = list(cast(Any, readable)) if is_listed else [None]
    if not all(isinstance(each, str | os.PathLike) and each for each in given):
        raise InputError(f'readable must be a list of paths, such as ["~/.nvm"], not {quote(readable)}.')
    return tuple(Path(os.path.normpath(folder / Path(each).expanduser())) for each in given)
