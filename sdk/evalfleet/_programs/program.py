"""A program as an eval describes it, and finding it on this machine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError


class CannotRun(InputError):
    """This machine cannot run a program, which says nothing of the program."""


class Program(NamedTuple):
    argv: list[str]
    beside: Path
    """The folder of the file that describes it."""
    is_sandboxed: bool
    env: dict[str, str]
    readable: tuple[Path, ...]

    def with_files_beside(self, folder: Path | None) -> "Program":
        """Spell out each argument that names a file beside the eval, and none in the folder that it runs in."""

        def spelled(word: str) -> str:
            is_beside = os.path.isfile(self.beside / word)  # noqa: PTH113
            is_its_own = folder and os.path.lexists(folder / word)
            return os.path.normpath(self.beside / word) if is_beside and not is_its_own else word

        name, *arguments = self.argv
        return self._replace(argv=[spelled(name) if "/" in name else name, *map(spelled, arguments)])

    def find(self, name: str) -> str | None:
        """Return the path of a program by its name. One with a relative path is left to the folder it runs in."""
        import shutil

        if "/" in name and not name.startswith("/"):
            return name
        found = shutil.which(name, path=self.env.get("PATH"))
        return found and os.path.abspath(found)  # noqa: PTH100

    def check_readable(self) -> None:
        for path in self.readable if self.is_sandboxed else ():
            if not path.exists():
                raise CannotRun(f"readable names {path}, which this machine lacks.")

    def executable(self) -> str:
        if found := self.find(name := self.argv[0]):
            return found
        if os.path.isfile(name if "/" in name else self.beside / name):  # noqa: PTH113
            advice = 'Name its interpreter first, as in ["node", "agent.js"], or make it executable'
            raise CannotRun(f"{name} cannot be run. {advice}{'' if '/' in name else f' and write ./{name}'}.")
        advice = (
            "Give each argument as an item of the list" if " " in name else "Install it, or give its path"
        )
        raise CannotRun(f"There is no program {name!r} on this machine's PATH. {advice}.")


def checked_argv(argv: object) -> list[str]:
    is_list = isinstance(argv, Sequence) and not isinstance(argv, str)
    words = list(argv) if is_list and isinstance(argv, Sequence) else []
    if not (words and words[0] and all(map(_is_text, words))):
        raise InputError(f'A command is a list of texts, such as ["node", "agent.js"], not {quote(argv)}.')
    return list(map(os.fspath, words))


def checked_env(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise InputError(f"env must be a dict of variables, not a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and name and _is_text(name) and "=" not in name):
            raise InputError(f"In env, {quote(name)} cannot be a variable's name.")
        if not _is_text(value):
            raise InputError(f"In env, {name} must be text without NUL, and is a {type(value).__name__}.")
    return {name: os.fspath(value) for name, value in (env or {}).items()}


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value)
