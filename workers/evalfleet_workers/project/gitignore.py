"""Which files git would not add. Only the index is asked of git, so the rules hold where it is not installed."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# A container often runs as another user than the checkout's owner, whose code is about to be run in any case.
_GIT = ("git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false")


class _Patterns(NamedTuple):
    """The lines of one `.gitignore` file."""

    prefix: str
    """The folder that they start from, with a closing slash."""
    spec: "GitIgnoreSpec"


@dataclass(frozen=True)
class Rules:
    """What holds within one folder. Outside a repository, nothing is ignored."""

    in_repository: bool = False
    tracked: frozenset[str] = frozenset()
    """The paths of the tracked files, and of the folders that lead to them."""
    patterns: tuple[_Patterns, ...] = ()
    in_ignored_folder: bool = False

    @classmethod
    def above(cls, folder: Path) -> Self:
        """Return the rules that a folder is entered with. It is wanted, even if its repository ignores it."""
        top = repository_of(folder)
        if top is None or top == folder:
            return cls()
        parents = [up for up in reversed(folder.parents) if up.is_relative_to(top)]
        patterns = (*_excludes(top), *(each for up in parents for each in _read(up / ".gitignore", up)))
        rules = cls(True, _tracked(folder), patterns)
        return rules.without_blankets(folder) if rules._match(folder, is_folder=True) else rules

    def entering(self, folder: Path) -> Self:
        own = _read(folder / ".gitignore", folder)
        if os.access(folder / ".git", os.F_OK):
            return type(self)(True, _tracked(folder), (*_excludes(folder), *own))
        if not self.in_repository:
            return self
        return replace(self, patterns=(*self.patterns, *own), in_ignored_folder=self._match(folder, True))

    def tracks(self, path: Path) -> bool:
        return str(path) in self.tracked

    def ignores(self, path: Path, is_folder: bool) -> bool:
        return not self.tracks(path) and self._match(path, is_folder)

    def without_blankets(self, folder: Path) -> Self:
        """Drop the patterns that ignore all of a folder. Narrower ones, like `*.log`, still hold within it."""
        any_child = str(folder / "\x01")
        narrowed = []
        for prefix, spec in self.patterns:
            child = any_child.removeprefix(prefix)
            kept = [pattern for pattern in spec.patterns if not pattern.match_file(child)]
            narrowed.append(_Patterns(prefix, type(spec)(kept)))
        return replace(self, patterns=tuple(narrowed), in_ignored_folder=False)

    def _match(self, path: Path, is_folder: bool) -> bool:
        if self.in_ignored_folder:
            return True
        name = f"{path}/" if is_folder else str(path)
        for prefix, spec in reversed(self.patterns):
            if (verdict := spec.check_file(name.removeprefix(prefix)).include) is not None:
                return verdict
        return False


def repository_of(folder: Path) -> Path | None:
    return next((up for up in (folder, *folder.parents) if os.access(up / ".git", os.F_OK)), None)


def _git(folder: Path, *arguments: str) -> str:
    """Return what git prints, which is nothing if it is absent or fails."""
    try:
        return os.fsdecode(subprocess.run([*_GIT, *arguments], cwd=folder, capture_output=True).stdout)
    except OSError:
        return ""


def _tracked(folder: Path) -> frozenset[str]:
    found: set[str] = set()
    for name in _git(folder, "ls-files", "-z").split("\0"):
        while name and name not in found:
            found.add(name)
            name = name.rpartition("/")[0]
    return frozenset(f"{str(folder).rstrip('/')}/{name}" for name in found)


def _excludes(top: Path) -> tuple[_Patterns, ...]:
    """Return the user's own patterns, and those of this clone alone."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    users = _git(top, "config", "--path", "core.excludesFile").strip() or usual
    clones = _git(top, "rev-parse", "--git-path", "info/exclude").strip() or ".git/info/exclude"
    return *_read(top / users, top), *_read(top / clones, top)


def _read(file: Path, folder: Path) -> tuple[_Patterns, ...]:
    try:
        text = file.read_text("utf-8-sig", "surrogateescape")
    except OSError:
        return ()
    if not (lines := [line for line in text.splitlines() if line and line[0] != "#"]):
        return ()
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError, re.error):  # Git skips a malformed line too.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return (_Patterns(str(folder).rstrip("/") + "/", GitIgnoreSpec(patterns)),)
