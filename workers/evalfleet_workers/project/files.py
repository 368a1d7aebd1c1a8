"""Deciding which of a project's files belong in its code snapshot."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_workers.project.gitignore import Rules

_VERSION_CONTROL = frozenset({".git", ".hg", ".svn", ".bzr", ".jj"})
_CLUTTER = frozenset(
    {
        *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".ipynb_checkpoints"),
        *(".tox", ".nox", ".pixi", ".direnv", ".DS_Store"),
    }
)
_CACHES = frozenset({"node_modules", "site-packages", ".cache", ".terraform"})
_CREDENTIAL_FOLDERS = frozenset({".ssh", ".gnupg", ".aws", ".azure", ".gcloud", ".kube", ".secrets"})
_CREDENTIAL_GLOBS = (
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "kubeconfig", "*.tfvars", "*.tfstate*"),
    *("*.env", ".env[-_.~]*", ".envrc*", ".flaskenv", ".dev.vars", ".*_history"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".git-credentials", ".dockercfg"),
    *(".boto", ".s3cfg", ".databrickscfg", ".*token", ".*[-_]key", ".apikey", ".secret", ".secrets"),
    *(
        "credentials",
        ".credentials",
        "secrets",
        "token.json",
        "client_secret*.json",
        "*service[-_]account*.json",
    ),
    *(
        f"{stem}.{suffix}"
        for stem in ("*credentials", "secret", "*secrets", "api[-_]key", "api[-_]keys")
        for suffix in ("json", "yaml", "yml", "toml", "ini", "txt")
    ),
)
_CREDENTIALS = re.compile("|".join(map(fnmatch.translate, _CREDENTIAL_GLOBS)), re.IGNORECASE)
TEMPLATES = (".example", ".sample", ".template", ".dist")
"""How the name ends of a file that shows what a credential file should hold."""


class Reason(StrEnum):
    """Why a file was left out, in the words of the start of a run."""

    CREDENTIALS = "credentials"
    IGNORED = "ignored by git"
    CACHE = "caches"
    LINK = "linked from elsewhere"
    UNREADABLE = "unreadable"
    EXCLUDED = "excluded in files="


class _Walk(NamedTuple):
    """What holds all the way down from one folder."""

    excluded: Collection[Path]
    within: Path | None
    """Where links may lead. None for a folder that `files=` names, of which git's view is not asked either."""
    keeps_modules: bool = False


class Project:
    """A project's files, and those of the code beside it. A link counts as what it leads to."""

    def __init__(self, root: Path, eval_file: Path, patterns: Sequence[str] = ()) -> None:
        self.root = root
        self.left_out: dict[Path, Reason] = {}
        """What has been passed over so far."""
        self._eval_file = eval_file
        self._to_eval = {eval_file, *eval_file.parents}
        self._patterns = patterns
        self._home = Settings.from_env().home.resolve()
        self._exclusions = [self._matches(one[1:], True) if one[0] == "!" else [] for one in patterns]
        self._all_excluded = self._excluded()

    def own(self) -> Iterator[Path]:
        """Yield the project's files, and its folders that have none."""
        yield self._eval_file
        yield from self._walk(self.root, _Walk(self._excluded(), self.root), Rules.above(self.root))

    def beside(self, path: Path) -> Iterator[Path]:
        """Yield the files of an imported package. Its modules count though git ignores them, as built ones are."""
        walk = _Walk(self._excluded(), path.resolve(), keeps_modules=True)
        if not {path, *path.parents}.isdisjoint(walk.excluded):
            self.left_out[path] = Reason.EXCLUDED
        elif path.is_dir():
            yield from self._walk(path, walk, Rules.above(path))
        else:
            yield path

    def is_plain(self, path: Path) -> bool:
        """Say whether a path outside the project would be packed if it were inside."""
        rules = Rules.above(path.parent).entering(path.parent)
        return not (self._is_clutter(path, rules) or self._reason(path, _Walk((), path.parent), rules))

    def excludes(self, path: Path) -> bool:
        """Say whether a `!` pattern names the path itself."""
        return path in self._all_excluded

    def named(self, folders: Collection[Path] = ()) -> Iterator[Path]:
        """Yield what `files=` names, in the project or in these folders. A later `!` pattern overrides it."""
        for index, pattern in enumerate(self._patterns):
            if pattern[0] != "!":
                yield from self._named(pattern, _Walk(self._excluded(index), None), [self.root, *folders])

    def _excluded(self, start: int = 0) -> set[Path]:
        return {path for paths in self._exclusions[start:] for path in paths}

    def _walk(
        self,
        folder: Path,
        walk: _Walk,
        rules: Rules,
        above: tuple[Path, ...] = (),
        passing: Reason | None = None,
    ) -> Iterator[Path]:
        """Yield a folder's files. `passing` is why it would be left out, if it were not on the way to the eval."""
        if (real := folder.resolve()) in above:
            return
        if walk.within:
            rules = rules.entering(folder)
            if folder == self._eval_file.parent:
                passing = None
                if rules.ignores(self._eval_file, False):  # Its siblings are wanted all the same.
                    rules = rules.without_blankets(folder)
        bare = True
        for path in sorted(folder.iterdir()):
            leads_to_eval = walk.within is not None and path in self._to_eval
            if not leads_to_eval and self._is_clutter(path, rules):
                continue
            reason = self._reason(path, walk, rules)
            if passing:
                reason = None if path.name == "__init__.py" else reason or passing
            if reason and not leads_to_eval:
                self.left_out[path] = reason
                continue
            bare = False
            if path.is_dir():
                yield from self._walk(path, walk, rules, (*above, real), passing=reason)
            else:
                yield path
        if bare:
            yield folder

    def _is_clutter(self, path: Path, rules: Rules) -> bool:
        """Say whether no agent could miss it, so that it is not even listed as left out."""
        if path.name in _VERSION_CONTROL or self._is_ours(path):
            return True
        if os.path.isdir(path):  # noqa: PTH112, since Path's own raises for a link into a forbidden folder
            if path.name == ".evalfleet" or _holds(path, "registry.lock") or _holds(path, "snapshots/pieces"):
                return True
            unwanted = path.name in _CLUTTER or _holds(path, "pyvenv.cfg") or _holds(path, "conda-meta")
        elif os.path.isfile(path):  # noqa: PTH113
            unwanted = path.name in _CLUTTER or path.suffix == ".pyc"
        else:
            return True
        return unwanted and not rules.tracks(path)

    def _is_ours(self, path: Path) -> bool:
        if self._home in self._to_eval:
            return path.parent == self._home and path.name.startswith(("registry.", "snapshots"))
        return path == self._home

    def _reason(self, path: Path, walk: _Walk, rules: Rules) -> Reason | None:
        """Return why the path is left out, if it is."""
        real, is_folder = path.resolve() if path.is_symlink() else path, path.is_dir()
        if path in walk.excluded:
            return Reason.EXCLUDED
        if _is_credential(path, is_folder) or (real != path and _is_credential(real, is_folder)):
            return Reason.CREDENTIALS
        if not os.access(path, os.R_OK | os.X_OK if is_folder else os.R_OK):
            return Reason.UNREADABLE
        if walk.within is None:
            return None
        if is_folder and (path.name in _CACHES or _holds(path, "CACHEDIR.TAG")) and not rules.tracks(path):
            return Reason.CACHE
        if rules.ignores(path, is_folder) and not (walk.keeps_modules and _is_module(path)):
            return Reason.IGNORED
        if real != path and not real.is_relative_to(walk.within):
            return Reason.LINK
        if real != path and not (_CREDENTIAL_FOLDERS | _VERSION_CONTROL).isdisjoint(real.parts):
            return Reason.CREDENTIALS
        return None

    def _matches(self, pattern: str, hidden: bool = False) -> list[Path]:
        """Match a pattern from the eval file's folder or, if it matches nothing there, the project's root."""
        for folder in (self._eval_file.parent, self.root):
            if os.access(folder / pattern, os.F_OK):
                return [_normal(folder / pattern)]
            # Unlike Path.glob, this can keep wildcards away from hidden files.
            if found := glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=hidden):  # noqa: PTH207
                return [_normal(folder / match) for match in found]
        return []

    def _named(self, pattern: str, walk: _Walk, allowed: list[Path]) -> Iterator[Path]:
        whole = _normal(self._eval_file.parent / pattern)
        _check_inside(whole, pattern, allowed)
        if not (matches := self._matches(pattern)):
            raise InputError(
                f"files= names {pattern!r}, which matches nothing in the eval file's folder, "
                f"{self._eval_file.parent}."
            )
        literal = matches[0] in (whole, _normal(self.root / pattern)) and len(matches) == 1
        # "Everything here" is no way to name a key.
        sweeping = not Path(pattern).name.strip("*")
        for path in matches:
            _check_inside(path, pattern, allowed)
            if not {path, *path.parents}.isdisjoint(walk.excluded):
                continue
            if not literal and self._is_swept_up(path, whole):
                continue
            if sweeping and not literal and self._reason(path, walk, Rules()):
                continue
            if not os.access(path, os.R_OK):
                raise InputError(f"files= names {path}, which cannot be read.")
            if path.is_dir():
                yield from self._walk(path, walk, Rules())
            elif path.is_file():
                yield path

    def _is_swept_up(self, path: Path, pattern: Path) -> bool:
        """Say whether a wildcard has led into an environment or the like."""
        matched = (
            up for up in (path, *path.parents) if not (pattern.is_relative_to(up) or up in self._to_eval)
        )
        return any(up.name in _CACHES or self._is_clutter(up, Rules()) for up in matched)


def _is_credential(path: Path, is_folder: bool) -> bool:
    # For an eval in the home folder, the hidden files there are its owner's logins and settings.
    if path.name[:1] == "." and path.parent == Path.home():
        return True
    if is_folder:
        return path.name in _CREDENTIAL_FOLDERS
    if path.parts[-2:] == (".docker", "config.json"):
        return True
    return bool(_CREDENTIALS.match(path.name)) and not path.name.endswith(TEMPLATES)


def _is_module(path: Path) -> bool:
    return path.suffix in (".py", ".so", ".dylib") or _holds(path, "__init__.py")


def _holds(folder: Path, name: str) -> bool:
    return os.access(f"{folder}/{name}", os.F_OK)


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _check_inside(path: Path, pattern: str, allowed: list[Path]) -> None:
    if not any(map(path.is_relative_to, allowed)):
        raise InputError(
            f"files= names {pattern!r}, which is outside the project in {allowed[0]}. Move or link it "
            "into the project, or put a pyproject.toml in a folder that holds both."
        )
