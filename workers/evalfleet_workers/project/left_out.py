"""Telling the user what a code snapshot lacks: at the start of a run, and when the agent misses a file."""

import builtins
import functools
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial
from evalfleet_workers.project.files import Reason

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


def fail_on_opening(root: Path, names: Iterable[str]) -> list[str]:
    """Fail a trial that tries to read one of these files, even if the agent goes on without it.

    Return a list that gets the error's message for each such try outside a trial, as by an import.
    """
    outside_trials: list[str] = []
    watched = {
        os.path.realpath(root / name): name
        for name in names
        if not name.endswith("/") and PurePosixPath(name).name != _ENV_FILE
    }
    if watched:
        watching = _Open(watched, outside_trials)
        for module in (builtins, io):
            patches.replace(module, "open", watching)
    return outside_trials


class _Open:
    """A stand-in for `open`. It is no function, since a class that holds `open` must not bind it as a method."""

    def __init__(self, watched: Mapping[str, str], outside_trials: list[str]) -> None:
        self._open = open
        self._watched = watched
        self._outside_trials = outside_trials
        functools.update_wrapper(self, open)

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        try:
            return self._open(file, mode, *args, **options)
        except FileNotFoundError:
            if "r" in mode and (name := self._watched.get(os.path.realpath(os.fsdecode(file)))):
                message = (
                    f'The eval tried to read {name}. {_hint(name)} To do without it, put "!" before it there.'
                )
                if trial := current_trial():
                    trial.impose("error", message)
                elif message not in self._outside_trials:
                    self._outside_trials.append(message)
            raise

    def __reduce__(self) -> str:
        return "open"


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
