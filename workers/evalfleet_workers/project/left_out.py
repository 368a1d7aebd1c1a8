"""Telling the user what a code snapshot lacks: at the start of a run, and when the agent misses a file."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial
from evalfleet_workers.project.files import Reason
from evalfleet_workers.project.opening import wrap_open

MAX_RECORDED = 200
_SHOWN = 4
_LOOKED_AT = 2000
_ENV_FILE = ".env"


def announcement(left_out: Mapping[str, Reason], eval_path: str) -> str:
    """Say in one line what was left out, or nothing if nothing was."""
    groups = []
    for reason in Reason:
        if names := [name for name, own in left_out.items() if own is reason]:
            more = f" and {len(names) - _SHOWN:,} more" if names[_SHOWN:] else ""
            groups.append(f"{', '.join(_likeliest_missed(names, eval_path)[:_SHOWN])}{more} ({reason})")
    return f"Left out of the code snapshot: {'; '.join(groups)}." if groups else ""


def recorded(left_out: Mapping[str, Reason], root: Path, eval_path: str) -> tuple[list[str], list[str]]:
    """Return the paths that a plan records as left out, and those of them that `files=` excludes.

    Files of a folder that git ignores take what room remains, so that opening one can be told from any other miss.
    """
    names = _likeliest_missed(left_out, eval_path)[:MAX_RECORDED]
    within = [
        file
        for name in names
        if name.endswith("/") and left_out[name] is Reason.IGNORED
        for file in islice(_files_in(root, name), _LOOKED_AT)
    ]
    excluded = [name for name in names if left_out[name] is Reason.EXCLUDED]
    return [*names, *_likeliest_missed(within, eval_path)][:MAX_RECORDED], excluded


def left_out_hint(error: BaseException, left_out: Sequence[str]) -> str:
    """Return a sentence that names `files=`, if the error is about something that the snapshot left out."""
    for missing in _missing_paths(error) if left_out else ():
        for name in left_out:
            if _is_about(missing, name):
                return _hint(name)
    return ""


def fail_on_missing(root: Path, names: Iterable[str]) -> list[str]:
    """Fail a trial that opens or looks for one of these files, even if the agent goes on without it.

    Return a list that gets the error's message for each such try outside a trial, as by an import.
    """
    watched = {
        os.path.realpath(root / name): name
        for name in names
        if not name.endswith("/") and PurePosixPath(name).name != _ENV_FILE
    }
    misses = _Misses(watched)
    if watched:
        wrap_open(misses.open)
        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            patches.wrap(owner, name, misses.test)
        patches.wrap(glob, "iglob", misses.iglob)
        patches.wrap(Path, "glob", misses.glob)
        patches.wrap(Path, "rglob", misses.rglob)
        patches.wrap(os, "walk", misses.walk)
    return misses.outside_trials


class _Misses:
    """Wrappers for the ways of asking for a file, which notice when it is one that was left out."""

    def __init__(self, watched: Mapping[str, str]) -> None:
        self._watched = watched
        self._bare_names = {Path(path).name for path in watched}
        self.outside_trials: list[str] = []

    def open(self, original: Callable[..., Any], file: Any, mode: str, *args: Any, **options: Any) -> Any:
        try:
            return original(file, mode, *args, **options)
        except FileNotFoundError:
            if "r" in mode:
                self._check(file)
            raise

    def test(self, original: Callable[..., bool], path: Any, **options: Any) -> bool:
        if not (found := original(path, **options)) and not isinstance(path, int):
            self._check(path)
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

    def walk(self, original: Callable[..., Any], top: Any, *args: Any, **options: Any) -> Any:
        if not os.access(top, os.F_OK):
            self._check_pattern(top, "**")
        return original(top, *args, **options)

    def _check(self, file: Any) -> None:
        path = os.fsdecode(file)
        is_likely = path.rpartition("/")[2] in self._bare_names
        if is_likely and (name := self._watched.get(os.path.realpath(path))):
            self._fail(name)

    def _check_pattern(self, folder: Any, pattern: Any, recursive: bool = True) -> None:
        whole = Path(glob.escape(os.path.realpath(os.fsdecode(folder))), os.fsdecode(pattern))
        parts = [
            part if recursive else part.replace("**", "*") for part in Path(os.path.normpath(whole)).parts
        ]
        for path, name in self._watched.items():
            if _fits(path.split("/")[1:], parts[1:]) and not os.access(path, os.F_OK):
                return self._fail(name)

    def _fail(self, name: str) -> None:
        message = f'The eval tried to read {name}. {_hint(name)} To do without it, put "!" before it there.'
        if trial := current_trial():
            trial.impose("error", message)
        elif message not in self.outside_trials:
            self.outside_trials.append(message)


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
