"""Telling the user what a code snapshot lacks: at the start of a run, and when the agent misses a file."""

import errno
import fnmatch
import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet_workers.project.files import Reason
from evalfleet_workers.project.opening import before_programs, wrap_open

MAX_RECORDED = 200
_SHOWN = 4
_LOOKED_AT = 2000
_ENV_FILE = ".env"

_doubts: WeakKeyDictionary[Trial, dict[str, str]] = WeakKeyDictionary()
"""What each trial sought in vain and may be about to make, as a cache or a folder for output, with its name."""


def announcement(left_out: Mapping[str, Reason], eval_path: str) -> str:
    """Say in one line what was left out, or nothing if nothing was."""
    groups = []
    for reason in Reason:
        if names := [name for name, own in left_out.items() if own is reason]:
            more = f" and {len(names) - _SHOWN:,} more" if names[_SHOWN:] else ""
            groups.append(f"{', '.join(_likeliest_missed(names, eval_path)[:_SHOWN])}{more} ({reason})")
    return f"Left out of the code snapshot: {'; '.join(groups)}." if groups else ""


def recorded(left_out: Mapping[str, Reason], root: Path, eval_path: str) -> tuple[list[str], list[str]]:
    """Return the paths that a plan records as left out, and patterns for the wanted ones that find no room.

    Files of an ignored or linked folder take what room remains, so that opening one can be told from any other miss.
    """
    ranked = _likeliest_missed(left_out, eval_path)
    within = {
        name: list(islice(_files_in(root, name), _LOOKED_AT))
        for name in ranked[:MAX_RECORDED]
        if name.endswith("/") and left_out[name] in (Reason.IGNORED, Reason.LINK)
    }
    files = [file for own in within.values() for file in own]
    names = [*ranked, *_likeliest_missed(files, eval_path)][:MAX_RECORDED]
    named = set(names)
    more = {f"{glob.escape(folder)}*" for folder, own in within.items() if not named.issuperset(own)}
    rest = [name for name in ranked[MAX_RECORDED:] if left_out[name] is not Reason.EXCLUDED]
    kinds = {_kind_of(name) for name in rest}
    return names, sorted(more | (kinds if len(kinds) <= MAX_RECORDED else {"*"}))


def _kind_of(name: str) -> str:
    if name.endswith("/"):
        return f"{glob.escape(name)}*"
    folder, slash, _ = name.rpartition("/")
    return f"{glob.escape(folder)}{slash}*{glob.escape(PurePosixPath(name).suffix)}"


def left_out_hint(error: BaseException, left_out: Sequence[str]) -> str:
    """Return a sentence that names `files=`, if the error is about something that the snapshot left out."""
    for missing in _missing_paths(error) if left_out else ():
        for name in left_out:
            if _is_about(missing, name):
                return _hint(name)
    return ""


def fail_on_missing(
    root: Path, names: Iterable[str], unwanted: Collection[str], more: Sequence[str]
) -> "_Misses":
    """Fail a trial that opens or looks for a left-out file, even if the agent goes on without it."""
    wanted = [name for name in names if name not in unwanted and PurePosixPath(name).name != _ENV_FILE]
    misses = _Misses(os.path.realpath(root), wanted, unwanted, more)
    if more or any(not name.endswith("/") for name in wanted):
        wrap_open(misses.open)
        for owner, tests in (
            (os.path, ("exists", "isfile", "isdir")),
            (Path, ("exists", "is_file", "is_dir")),
        ):
            for name in tests:
                patches.wrap(owner, name, misses.test)
        for owner, name in ((os, "listdir"), (os, "scandir"), (os, "walk"), (Path, "iterdir")):
            patches.wrap(owner, name, misses.listing)
        patches.wrap(glob, "iglob", misses.iglob)
        patches.wrap(Path, "glob", misses.glob)
        patches.wrap(Path, "rglob", misses.rglob)
        patches.after_import("sqlite3", misses.watch_sqlite)
        before_programs(misses.program)
    return misses


def sought_in_vain(trial: Trial) -> str | None:
    """Return the error of an agent that has ended without making something left out that it had looked for."""
    return _unmade(_doubts.pop(trial, {})) if _doubts else None


def _unmade(doubts: Mapping[str, str]) -> str | None:
    return next((_message(name) for path, name in list(doubts.items()) if not os.access(path, os.F_OK)), None)


def _message(name: str) -> str:
    return f'The eval tried to read {name}. {_hint(name)} To do without it, put "!" before it there.'


class _Misses:
    """Wrappers for the ways of asking for a file, which notice when it is one that was left out."""

    def __init__(
        self, root: str, names: Sequence[str], unwanted: Collection[str], more: Sequence[str]
    ) -> None:
        self._root = f"{root}/"
        self._watched = {os.path.realpath(self._root + name): name for name in names if name[-1] != "/"}
        self._folders = {str(up) for path in self._watched for up in Path(path).parents}
        self._bare_names = {path.rpartition("/")[2] for path in (*self._watched, *self._folders)}
        self._more = [(re.compile(fnmatch.translate(pattern)), pattern) for pattern in more]
        self._unwanted = unwanted
        self._outside_trials: list[str] = []
        self._doubts_outside_trials: dict[str, str] = {}

    def at_import(self) -> list[str]:
        """Return the error's message for each try outside a trial."""
        return [*self._outside_trials, *filter(None, [_unmade(self._doubts_outside_trials)])]

    def open(self, original: Callable[..., Any], file: Any, mode: str, *args: Any, **options: Any) -> Any:
        try:
            return original(file, mode, *args, **options)
        except FileNotFoundError:
            if "r" in mode:
                self._check(file)
            raise

    def test(self, original: Callable[..., bool], path: Any, **options: Any) -> bool:
        if not (found := original(path, **options)) and not isinstance(path, int):
            self._check(path, may_be_folder=not _is_pythons(_caller()))
        return found

    def iglob(self, original: Callable[..., Any], pathname: Any, **options: Any) -> Any:
        self._check_pattern(options.get("root_dir") or "", pathname, options.get("recursive", False))
        return original(pathname, **options)

    def glob(self, original: Callable[..., Any], folder: Path, pattern: Any, **options: Any) -> Any:
        self._check_pattern(folder, pattern)
        return original(folder, pattern, **options)

    def rglob(self, original: Callable[..., Any], folder: Path, pattern: Any, **options: Any) -> Any:
        self._check_pattern(folder, f"**/{pattern}")
        return original(folder, pattern, **options)

    def listing(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Watch a listing. Libraries list the project for reasons of their own, as to find packages."""
        folder = args[0] if args else options.get("path", options.get("top"))
        if not (isinstance(folder, int) or _is_pythons(caller := _caller())):
            is_projects = os.path.realpath(caller.get("__file__") or "/").startswith(self._root)
            if is_projects or not os.access(folder or ".", os.F_OK):
                is_deep = original.__name__ == "walk" or not os.access(folder or ".", os.F_OK)
                self._check_pattern(folder or ".", "**" if is_deep else "*")
        return original(*args, **options)

    def watch_sqlite(self) -> None:
        for module in ("sqlite3", "sqlite3.dbapi2"):
            patches.wrap(sys.modules[module], "connect", self._connect)

    def _connect(self, original: Callable[..., Any], database: Any, *args: Any, **options: Any) -> Any:
        """Keep SQLite from making an empty database in the place of one that was left out."""
        path = os.fsdecode(database)
        path = os.path.realpath(unquote(urlsplit(path).path) if path.startswith("file:") else path)
        if (name := self._watched.get(path)) and not os.access(path, os.F_OK):
            self._fail(name)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return original(database, *args, **options)

    def program(self, words: Sequence[str], cwd: Path) -> None:
        """Watch a program's arguments. One may name the file that it is to make."""
        for word in (word.rpartition("=")[2].strip("'\";") for word in words):
            if word.rpartition("/")[2] in self._bare_names:
                path = os.path.realpath(cwd / word)
                if name := self._watched.get(path):
                    self._doubt(path, name)

    def _check(self, file: Any, may_be_folder: bool = False) -> None:
        path = os.fsdecode(file).rstrip("/")
        if not (self._more or path.rpartition("/")[2] in self._bare_names):
            return
        if name := self._watched.get(path := os.path.realpath(path)):
            if not os.access(path, os.F_OK):
                self._fail(name)
        elif path not in self._folders:
            self._doubt_if_unrecorded(path, path)
        elif may_be_folder and path.startswith(self._root):
            self._doubt(path, f"{path.removeprefix(self._root)}/")

    def _doubt_if_unrecorded(self, path: str, made: str) -> None:
        name = path.removeprefix(self._root)
        if name != path and name not in self._unwanted and PurePosixPath(name).name != _ENV_FILE:
            for fits, pattern in self._more:
                if fits.match(name):
                    return self._doubt(made, pattern.removesuffix("*") if pattern.endswith("/*") else pattern)

    def _doubt(self, path: str, name: str) -> None:
        trial = current_trial()
        (_doubts.setdefault(trial, {}) if trial else self._doubts_outside_trials)[path] = name

    def _check_pattern(self, folder: Any, pattern: Any, recursive: bool = True) -> None:
        whole = Path(glob.escape(os.path.realpath(os.fsdecode(folder))), os.fsdecode(pattern))
        parts = [
            part if recursive else part.replace("**", "*") for part in Path(os.path.normpath(whole)).parts
        ]
        for path, name in self._watched.items():
            if _fits(path.split("/")[1:], parts[1:]) and not os.access(path, os.F_OK):
                return self._fail(name)
        fixed = Path(*takewhile(lambda part: not glob.has_magic(part), Path(os.path.normpath(whole)).parts))
        self._doubt_if_unrecorded(os.path.normpath(whole), str(fixed))

    def _fail(self, name: str) -> None:
        if trial := current_trial():
            trial.impose("error", _message(name))
        elif _message(name) not in self._outside_trials:
            self._outside_trials.append(_message(name))


def _caller() -> dict[str, Any]:
    """Return the globals of the code that called a wrapped function, from within one of the wrappers."""
    return sys._getframe(3).f_globals


def _is_pythons(module: Mapping[str, Any]) -> bool:
    """Say whether the module is Python's own or evalfleet's, which ask about folders on the way to other things."""
    package = str(module.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package in (
        "evalfleet",
        "evalfleet_core",
        "evalfleet_workers",
    )


def _fits(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match a path's parts against a glob's. Only a pattern that spells out the dot matches a hidden name."""
    if not (path and pattern):
        return not (path or pattern)
    if path[0].startswith(".") and not pattern[0].startswith("."):
        return pattern[0] == "**" and _fits(path, pattern[1:])
    if pattern[0] == "**":
        return _fits(path, pattern[1:]) or _fits(path[1:], pattern) or _fits(path[1:], pattern[1:])
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def _hint(name: str) -> str:
    if PurePosixPath(name).name == _ENV_FILE:
        return f"{name} was left out of the code snapshot. A worker has its variables in os.environ."
    return f"{name} was left out of the code snapshot. To send it to workers, name it in Eval(files=[...])."


def _files_in(root: Path, folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(root / folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        yield from (os.path.relpath(f"{parent}/{name}", root) for name in sorted(files))


def _likeliest_missed(names: Iterable[str], eval_path: str) -> list[str]:
    """Rank one of each kind before a second of any, so that a thousand logs cannot crowd out one module."""
    beside_eval = PurePosixPath(eval_path).parent
    seen: Counter[tuple[PurePosixPath, str]] = Counter()
    ranked = []
    for name in sorted(names):
        path = PurePosixPath(name)
        kind = path.parent, path.suffix
        repeats = 0 if path.suffix == ".py" or name.endswith("/") else seen[kind]
        seen[kind] += 1
        ranked.append((repeats, path.suffix != ".py", path.parent != beside_eval, len(path.parts), name))
    return [rank[-1] for rank in sorted(ranked)]


def _missing_paths(error: BaseException | None) -> Iterator[str]:
    """Yield what the error, or one that led to it, could not find."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, ImportError) and error.name:
            imported = re.match(r"cannot import name '(\w+)'", str(error.msg))
            module = error.name.replace(".", "/") + (f"/{imported[1]}" if imported else "")
            yield from (f"{module}.py", f"{module}/")
        elif isinstance(error, FileNotFoundError):
            # Some libraries give the path only in their message.
            yield from [str(error.filename)] if error.filename else re.findall(r"[^\s'\"]+", str(error))
        error = error.__cause__ or error.__context__


def _is_about(missing: str, left_out: str) -> bool:
    """Say whether the paths overlap, which is enough: `missing` may be relative to a folder unknown here."""
    wanted = tuple(part for part in PurePosixPath(missing).parts if part != "..")
    absent = PurePosixPath(left_out).parts
    is_folder = left_out.endswith("/")
    for end in range(1, len(wanted) + 1) if is_folder else [len(wanted)]:
        shared = min(end, len(absent))
        overlaps = shared and wanted[end - shared : end] == absent[-shared:]
        # A folder that is there, such as the one that holds the snapshots, only shares the name.
        if overlaps and not (missing.startswith("/") and Path(*wanted[:end]).is_dir()):
            return True
    return False
