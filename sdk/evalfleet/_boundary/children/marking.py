"""Telling a trial's folder of each process that the trial starts, so that they can be ended with it."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from evalfleet._boundary import origin
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet._world import processes

if TYPE_CHECKING:
    from subprocess import Popen

_SHARED = ("mcp.client.stdio", "multiprocessing.pool", "concurrent.futures.process")
"""The modules whose processes may go on to serve other trials."""


def install_process() -> None:
    patches.wrap(sys.modules["multiprocessing.process"].BaseProcess, "start", _start)


def mark() -> dict[str, str]:
    """Return the variable for a process that is about to start. A trial's child passes on its own."""
    if (trial := _owner()) and trial.folder:
        return {processes.VARIABLE: trial.folder.mark(trial.part)}
    return {processes.VARIABLE: own} if (own := os.environ.get(processes.VARIABLE)) else {}


def note_started(child: "Popen[Any]") -> None:
    if (trial := _owner()) and trial.folder:
        # asyncio waits for its own, and would report a wrong exit code if it came second.
        trial.folder.note(
            trial.part, child.pid, None if origin.called_through("asyncio.unix_events") else child
        )


def _start(start: Callable[[Any], None], process: Any) -> None:
    mark()
    start(process)
    if (trial := _owner()) and trial.folder:
        trial.folder.note(trial.part, process.pid)


def _owner() -> Trial | None:
    return None if scope.get().background or origin.called_through(*_SHARED) else current_trial()
