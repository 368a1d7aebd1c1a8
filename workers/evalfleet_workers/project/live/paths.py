"""Giving the pinned file to code that reads a project's file by its live path, as `open("prompt.txt")` does.

Without this, an edit would reach the trials of a run that is under way.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet_core.model.experiments import Code
from evalfleet_workers.project.live.copies import linked_file
from evalfleet_workers.project.live.edits import SOURCE, live_roots
from evalfleet_workers.project.live.written import Written
from evalfleet_workers.project.opening import wrap_open
from evalfleet_workers.project.unpacked import top_of

_CLOCK_LAG_S = 0.02
"""Files are stamped by a coarser clock than `time.time`."""
_BY_HAND = (*SOURCE, ".txt", ".md", ".yaml", ".yml", ".toml", ".j2", ".jinja", ".jinja2", ".prompt")
"""The kinds of file that no native library writes."""


def lead_to_checkout(root: Path, code: Code) -> None:
    """Have reads of the live project go to the checkout at `root`, unless this process works in that."""
    here = Path.cwd()
    if here == root.resolve():
        return
    tops = [os.path.join(top_of(live, code), "") for live in live_roots(code, here)]  # noqa: PTH118
    paths = _LivePaths(tops, str(top_of(root.resolve(), code)))
    wrap_open(paths.open)
    for name in ("rename", "replace"):
        patches.wrap(os, name, paths.move)


class _LivePaths:
    def __init__(self, tops: list[str], checkout: str) -> None:
        self._tops, self._checkout = tops, checkout
        self._written = Written()
        self._changed: set[str] = set()
        self._loaded_at = time.monotonic()

    def open(self, original: Callable[..., Any], file: Any, mode: str, *args: Any, **options: Any) -> Any:
        if not options.get("opener") and (found := self._find(file)):
            live, pinned = found
            if "r" not in mode or "+" in mode:
                self._written.add(live)
            elif not self._is_state(live):
                file = pinned
        return original(file, mode, *args, **options)

    def move(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        target = not any(options.values()) and linked_file(os.path.abspath(os.fsdecode(dst)))  # noqa: PTH100
        if target and not Path(target).is_dir():
            shutil.move(src, target)  # In a copy, it is the user's file that is replaced, and not the link.
        else:
            original(src, dst, **options)
        for live, _ in filter(None, map(self._find, (src, dst))):
            self._written.add(live)

    def _find(self, file: Any) -> tuple[str, str] | None:
        """Return a file's live path and its pinned one, if it has both."""
        with suppress(TypeError, OSError):  # It is a descriptor, or the working directory is gone.
            live = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
            for top in self._tops:
                if live.startswith(top) and os.path.isfile(pinned := f"{self._checkout}/{live[len(top) :]}"):  # noqa: PTH113
                    return live, pinned
        return None

    def _is_state(self, live: str) -> bool:
        """Say whether trials write the file. One that changed during this trial may be a program's work."""
        if live in self._changed or self._written.has(live):
            return True
        trial = current_trial()
        if live.endswith(_BY_HAND) and trial and not _has_programs(trial):
            return False
        age_s = time.monotonic() - (trial.holds.began_at if trial and trial.holds else self._loaded_at)
        with suppress(OSError):
            witness = Path(live) if os.path.lexists(live) else Path(live).parent
            if witness.stat().st_ctime >= time.time() - age_s - _CLOCK_LAG_S:
                self._changed.add(live)
        return live in self._changed


def _has_programs(trial: Trial) -> bool:
    """Say whether the trial has started a program, or this process has one that is running."""
    with suppress(ChildProcessError):
        if sys.platform == "linux":  # Elsewhere, there may be one for all that we know.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return bool(trial.folder and any(map(trial.folder.has_started, ("agent", "scorers", "environment"))))
