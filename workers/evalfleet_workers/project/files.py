"""Deciding which of a project's files belong in its code snapshot."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_UNNAMED_FILE_BYTES = 1_000_000

_CLUTTER = frozenset({".git", "__pycache__", "node_modules", "site-packages"})
_CREDENTIAL_GLOBS = (
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "kubeconfig", "*.env", "*.tfvars", "*.tfstate*"),
    *("credentials", "secrets", "token.json", "client_secret*.json", "*service[-_]account*.json"),
    *(
        f"{stem}.{suffix}"
        for stem in ("*credentials", "secret", "*secrets", "api[-_]key", "api[-_]keys")
        for suffix in ("json", "yaml", "yml", "toml", "ini", "txt")
    ),
)
_CREDENTIALS = re.compile("|".join(map(fnmatch.translate, _CREDENTIAL_GLOBS)), re.IGNORECASE)


class _Gitignore(NamedTuple):
    """The rules of one `.gitignore` file."""

    prefix: str
    """Its folder, with a closing slash."""
    spec: "GitIgnoreSpec"


class Project:
    """A project's files. A link counts as what it leads to, and one that leads out of it needs `files=`."""

    def __init__(self, root: Path, eval_file: Path) -> None:
        self.left_out: list[str] = []
        """The paths that `files` has passed over so far."""
        self._root = root
        self._eval_file = eval_file
        self._home = Settings.from_env().home.resolve()

    def files(self, patterns: Sequence[str]) -> Iterator[tuple[str, int]]:
        """Yield the relative path and size of each file to pack, some more than once."""
        yield self._sized(self._eval_file)
        for pattern in patterns:
            yield from map(self._sized, self._named(pattern))
        yield from map(self._sized, self._walk(self._root, _inherited_rules(self._root), ()))

    def _walk(
        self, folder: Path, rules: list[_Gitignore] | None, above: tuple[Path, ...], passing: bool = False
    ) -> Iterator[Path]:
        """Yield a folder's files. One that `files=` names has no `rules`. `passing` heads only for the eval's."""
        real = folder.resolve()
        if real in above:
            return
        if rules is not None:
            rules = [*rules, *_read_gitignore(folder)]
            if folder == self._eval_file.parent:
                passing = False
                if _is_ignored(self._eval_file, rules):  # Its siblings are wanted all the same.
                    rules = _without_blankets(rules, folder)
        try:
            entries = sorted(folder.iterdir())
        except OSError:
            self._leave_out(folder)
            return
        for path in entries:
            leads_to_eval = rules is not None and self._eval_file.is_relative_to(path)
            if not leads_to_eval and self._is_clutter(path):
                continue
            wanted = (not passing or path.name == "__init__.py") and self._is_wanted(path, rules)
            if not (wanted or leads_to_eval):
                self._leave_out(path)
            elif path.is_dir():
                yield from self._walk(path, rules, (*above, real), passing=not wanted)
            else:
                yield path

    def _is_clutter(self, path: Path) -> bool:
        """Say whether no agent could miss it, so that it is not even listed as left out."""
        if path.name in _CLUTTER or path.suffix == ".pyc" or not path.name.isprintable():
            return True
        if not os.access(path, os.R_OK) or self._is_ours(path):
            return True
        if path.is_dir():
            return any(os.access(path / mark, os.F_OK) for mark in ("pyvenv.cfg", "conda-meta"))
        return not path.is_file()

    def _is_ours(self, path: Path) -> bool:
        if self._eval_file.is_relative_to(self._home):
            return path.parent == self._home and path.name.startswith("registry.db")
        return path.is_relative_to(self._home)

    def _is_wanted(self, path: Path, rules: list[_Gitignore] | None) -> bool:
        real = path.resolve() if path.is_symlink() else path
        is_file = path.is_file()
        if any(name[:1] == "." or (is_file and _CREDENTIALS.match(name)) for name in (path.name, real.name)):
            return False
        if rules is None:
            return True
        if not real.is_relative_to(self._root) or _is_ignored(path, rules):
            return False
        return not is_file or path.stat().st_size <= MAX_UNNAMED_FILE_BYTES

    def _named(self, pattern: str) -> Iterator[Path]:
        """Yield a pattern's files, from the eval file's folder or, if it matches none there, the project's root."""
        for folder in (self._eval_file.parent, self._root):
            self._inside(folder / pattern, pattern)
            literal = os.access(folder / pattern, os.F_OK)
            # Unlike Path.glob, this keeps wildcards away from hidden files.
            if matches := [pattern] if literal else glob.glob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
                break
        else:
            raise InputError(
                f"files= names {pattern!r}, which matches nothing in the eval file's folder, "
                f"{self._eval_file.parent}."
            )
        # "Everything here" is no way to name a key.
        sweeping = not Path(pattern).name.strip("*")
        for match in matches:
            path = self._inside(folder / match, pattern)
            if not literal and (self._is_clutter(path) or _CLUTTER.intersection(Path(match).parts)):
                continue
            if path.is_dir():
                yield from self._walk(path, None, ())
            elif path.is_file() and (not sweeping or self._is_wanted(path, None)):
                yield path

    def _inside(self, path: Path, pattern: str) -> Path:
        path = Path(os.path.normpath(path))
        if not path.is_relative_to(self._root):
            raise InputError(
                f"files= names {pattern!r}, which is outside the project in {self._root}. Move or link it "
                "into the project, or put a pyproject.toml in a folder that holds both."
            )
        return path

    def _sized(self, path: Path) -> tuple[str, int]:
        return path.relative_to(self._root).as_posix(), path.stat().st_size

    def _leave_out(self, path: Path) -> None:
        self.left_out.append(path.relative_to(self._root).as_posix() + ("/" if path.is_dir() else ""))


def _inherited_rules(root: Path) -> list[_Gitignore]:
    """Return the rules of a repository that holds more than this project."""
    repository = next((up for up in (root, *root.parents) if os.access(up / ".git", os.F_OK)), root)
    folders = [up for up in reversed(root.parents) if up.is_relative_to(repository)]
    rules = [rule for folder in folders for rule in _read_gitignore(folder)]
    return _without_blankets(rules, root) if _is_ignored(root, rules) else rules


def _read_gitignore(folder: Path) -> list[_Gitignore]:
    try:
        lines = (folder / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError, re.error):  # Git skips a malformed line too.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [_Gitignore(folder.as_posix().rstrip("/") + "/", GitIgnoreSpec(patterns))]


def _is_ignored(path: Path, rules: list[_Gitignore]) -> bool:
    name = path.as_posix() + ("/" if path.is_dir() else "")
    for prefix, spec in reversed(rules):
        if (verdict := spec.check_file(name.removeprefix(prefix)).include) is not None:
            return verdict
    return False


def _without_blankets(rules: list[_Gitignore], folder: Path) -> list[_Gitignore]:
    """Drop the patterns that ignore all of a folder. Narrower ones, like `*.log`, still hold within it."""
    any_child = (folder / "\x01").as_posix()
    narrowed = []
    for prefix, spec in rules:
        child = any_child.removeprefix(prefix)
        kept = [pattern for pattern in spec.patterns if not pattern.match_file(child)]
        narrowed.append(_Gitignore(prefix, type(spec)(kept)))
    return narrowed
