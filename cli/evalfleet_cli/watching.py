"""Shows a run's progress on standard error: a live bar on a terminal, and periodic lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from evalfleet_cli.output import is_terminal, tell
from evalfleet_cli.render import progress
from evalfleet_cli.render.text import paint, safe
from evalfleet_cli.render.usage import cost_warnings

if TYPE_CHECKING:
    from evalfleet_cli.render.bar import Bar
    from evalfleet_core.model.experiments import Experiment

_WORKER_GRACE_S = 5.0
"""A worker that is starting has not yet sent its first heartbeat."""
_REPEAT_NOTICE_S = 60.0


class ProgressWatcher:
    def __init__(self, resuming: bool, live: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._resuming = resuming
        self._live = live
        self._clock = clock
        self._bar: Bar | None = None
        self._pace = progress.Pace()
        self._noticed: dict[str, float] = {}
        self._warned: set[str] = set()
        self._started_at = self._printed_at = self._staffed_at = clock()

    def started(self, experiment: Experiment) -> None:
        if experiment["status"] != "running":
            return
        self._started_at = self._printed_at = self._staffed_at = self._clock()
        tell("\n".join(progress.opening_lines(experiment, self._resuming)))
        if self._live:
            from evalfleet_cli.render.bar import Bar

            self._bar = Bar(progress.Moment(experiment, running=0, activity="starting"))

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        for warning in cost_warnings(experiment):
            if warning not in self._warned:
                self._warned.add(warning)
                self.notice(warning)
        if experiment["status"] != "running":
            return
        now = self._clock()
        self._pace.record(now, experiment["progress"]["done"])
        if workers or running:
            self._staffed_at = now
        deserted = now - self._staffed_at >= _WORKER_GRACE_S
        if deserted and experiment["driver"] == "fleet":
            self.notice(
                "No workers are running. Start one with `evalfleet worker`; the run waits until then."
            )
        moment = progress.Moment(experiment, running, progress.activity(experiment, self._pace, deserted))
        if self._bar:
            self._bar.moment = moment
        elif now - self._printed_at >= min(60, max(5, (now - self._started_at) / 10)):
            self._printed_at = now
            tell(progress.progress_line(moment))

    def notice(self, text: str) -> None:
        now = self._clock()
        self._noticed = {said: at for said, at in self._noticed.items() if now - at < _REPEAT_NOTICE_S}
        if text not in self._noticed:
            self._noticed[text] = now
            (self._bar.print if self._bar else tell)(paint(safe(text, multiline=True), "warning"))

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None


def watch(*, resuming: bool = False, detached: bool = False) -> closing[ProgressWatcher]:
    return closing(ProgressWatcher(resuming, live=is_terminal(sys.stderr) and not detached))
