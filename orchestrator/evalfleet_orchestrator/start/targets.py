"""Loading every eval that `evalfleet run` names, each in a child process, and once for all its arms."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from evalfleet_core.base.errors import InputError
from evalfleet_orchestrator.start import sweeps
from evalfleet_orchestrator.start.loader import Loaded, Loader
from evalfleet_orchestrator.start.submission import Submission
from evalfleet_workers.project.loading import SeveralEvals

_SUFFIX = "_eval.py"
_NOT_SEARCHED = "__pycache__", "node_modules", "site-packages"
_AT_ONCE = min(4, os.cpu_count() or 1)
_FAULTS_SHOWN = 10

_Place = tuple[int, ...]
"""An eval's place in the suite: its file's, and then its own within that."""


def expand(paths: Sequence[str]) -> list[str]:
    """Put its eval files in each folder's place. A file that is named twice counts once."""
    targets: dict[str, str] = {}
    for path in paths:
        found = list(_eval_files(path)) if Path(path).is_dir() else [path]
        if not found:
            raise InputError(
                f"There is no file named *{_SUFFIX} in {path}. Rename the evals so, or give their files."
            )
        for target in found:
            targets.setdefault(os.path.realpath(target), target)
    return list(targets.values())


def _eval_files(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, files in os.walk(top, onerror=refuse):
        folders[:] = sorted(name for name in folders if _is_searched(Path(folder, name)))
        names = (name for name in sorted(files) if name.endswith(_SUFFIX) and not name.startswith("."))
        yield from (str(Path(folder, name)) for name in names)


def _is_searched(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists()
    return not (folder.name.startswith(".") or folder.name in _NOT_SEARCHED or is_environment)


class Loading:
    """The evals of some files, a few of which load at a time. The first begin at once."""

    def __init__(self, targets: Sequence[str], load: Callable[[str], Loader]) -> None:
        self._load = load
        self._waiting = deque[tuple[_Place, str]](((index,), target) for index, target in enumerate(targets))
        self._started: deque[tuple[_Place, str, Loader]] = deque()
        self._start_more()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < _AT_ONCE:
            place, target = self._waiting.popleft()
            self._started.append((place, target, self._load(target)))

    def result(self) -> list[Loaded]:
        """Return the evals in order, or refuse them all with what is wrong with each."""
        found: dict[_Place, tuple[str, Loaded]] = {}
        faults: dict[str, str] = {}
        while self._started:
            place, target, loader = self._started.popleft()
            try:
                found[place] = target, loader.loaded()
            except SeveralEvals as several:
                file = target.removesuffix(":")
                self._waiting += (((*place, i), f"{file}:{name}") for i, name in enumerate(several.names))
            except InputError as error:
                faults[target] = str(error)
            sweeps.check_size(len(found) + len(self._started) + len(self._waiting))
            self._start_more()
        if faults:
            raise InputError(_refusal(faults, len(found) + len(faults)))
        return _distinct([found[place] for place in sorted(found)])


def _refusal(faults: dict[str, str], evals: int) -> str:
    if evals == 1:
        return next(iter(faults.values()))
    each = [text if target in text else f"{target}: {text}" for target, text in faults.items()]
    more = [f"And {len(each) - _FAULTS_SHOWN:,} more."] if len(each) > _FAULTS_SHOWN else []
    heading = f"{len(faults):,} of {evals:,} evals cannot run, so nothing was started."
    return "\n\n".join([heading, *each[:_FAULTS_SHOWN], *more])


def _distinct(evals: Sequence[tuple[str, Loaded]]) -> list[Loaded]:
    """Keep one of each eval that several files import, and refuse two that only share a name."""
    by_name: dict[str, tuple[str, Loaded]] = {}
    for target, loaded in evals:
        name = loaded.submission.name
        earlier, first = by_name.setdefault(name, (target, loaded))
        if loaded is not first and not set(loaded.held_by) & set(first.held_by):
            raise InputError(
                f"{earlier} and {target} both declare an eval named {name!r}. Give each its own name, "
                "since a run is held against earlier runs of that name."
            )
    return [loaded for _, loaded in by_name.values()]


def of_each_arm(loaded: Loaded) -> list[Submission]:
    """Return a submission for each arm. Most evals' arms share their spooled cases and their snapshot."""
    if loaded.later_arms:
        return [loaded.submission, *loaded.later_arms]
    return [
        replace(loaded.submission, config=config, plan=deepcopy(loaded.submission.plan))
        for config in loaded.configs
    ]
