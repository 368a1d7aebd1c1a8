"""Giving the pinned file to code that reads a project's file by its live path, as `open("prompt.txt")` does.

An embedded runner works in the user's own folder, so that what trials write there is kept. Without this, an edit
would reach a resumed run, and the baseline's code would be run again with tonight's prompt. A file that trials write
is their state and no part of the code, so it is read where it is.
"""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.settings import Settings
from evalfleet_core.model.experiments import Code
from evalfleet_workers.project.opening import wrap_open

_CLOCK_LAG_S = 0.02
"""Files are stamped by a coarser clock than `time.time`."""


def lead_to_checkout(root: Path, code: Code) -> None:
    """Have reads of the live project go to the checkout at `root`, unless this process works in that."""
    here = Path.cwd()
    if here == root.resolve():
        return
    nearest = [up for up in (here, *here.parents) if os.path.isfile(up / code["eval_file"])][:1]  # noqa: PTH113
    projects = [*nearest, *([Path(code["origin"])] if "origin" in code else [])]
    above = [".."] * len(Path(code.get("place", ".")).parts)
    tops = (os.path.normpath(project.joinpath(*above)) for project in projects)
    paths = _LivePaths(
        [f"{top.rstrip('/')}/" for top in tops], os.path.normpath(root.resolve().joinpath(*above))
    )
    wrap_open(paths.open)
    for name in ("rename", "replace"):
        patches.wrap(os, name, paths.move)


class _LivePaths:
    def __init__(self, tops: list[str], checkout: str) -> None:
        self._tops, self._checkout = tops, checkout
        self._marks = Settings.from_env().home.absolute() / "snapshots" / "written"
        """A file for each live one that any trial has written, so that no later run builds on an old copy of it."""
        self._changed: set[str] = set()
        self._loaded_at = time.monotonic()

    def open(self, original: Callable[..., Any], file: Any, mode: str, *args: Any, **options: Any) -> Any:
        if not options.get("opener") and (found := self._find(file)):
            live, pinned = found
            if "r" not in mode or "+" in mode:
                self._note_written(live)
            elif not self._is_state(live):
                file = pinned
        return original(file, mode, *args, **options)

    def move(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        original(src, dst, **options)
        for live, _ in filter(None, map(self._find, (src, dst))):
            self._note_written(live)

    def _find(self, file: Any) -> tuple[str, str] | None:
        """Return a file's live path and its pinned one, if it has both."""
        with suppress(TypeError, OSError):  # It is a descriptor, or the working directory is gone.
            live = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
            for top in self._tops:
                if live.startswith(top) and os.path.isfile(pinned := f"{self._checkout}/{live[len(top) :]}"):  # noqa: PTH113
                    return live, pinned
        return None

    def _mark(self, live: str) -> Path:
        return self._marks / hashlib.sha256(os.fsencode(live)).hexdigest()

    def _note_written(self, live: str) -> None:
        if live not in self._changed:
            self._changed.add(live)
            with suppress(OSError):
                self._marks.mkdir(parents=True, exist_ok=True)
                self._mark(live).touch()

    def _is_state(self, live: str) -> bool:
        """Say whether trials write the file. One that changed during this trial may be a program's work."""
        if live in self._changed or os.access(self._mark(live), os.F_OK):
            return True
        trial = current_trial()
        age_s = time.monotonic() - (trial.holds.began_at if trial and trial.holds else self._loaded_at)
        with suppress(OSError):
            witness = Path(live) if os.path.lexists(live) else Path(live).parent
            if witness.stat().st_ctime >= time.time() - age_s - _CLOCK_LAG_S:
                self._changed.add(live)
        return live in self._changed
