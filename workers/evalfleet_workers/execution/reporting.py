"""Reporting what trials pay for and record while they run, so that neither dies with them."""

import threading
import time
from collections.abc import Callable
from functools import partial

from evalfleet._runtime import guard
from evalfleet._runtime.trial import Trial
from evalfleet_core.recordings import Asker
from evalfleet_core.traces.paid import Paid
from evalfleet_workers.job import LAST_REPORT_S, Job, Report
from evalfleet_workers.tracing.meter import Meter
from evalfleet_workers.tracing.recorder import Recorder, replies_for

_LOOK_EVERY_S = 0.25
_LONGEST_WAIT_S = 1.0
_IDLE, _BUSY = 0.4, 0.7
"""The shares of a core between which the wait grows from nothing to its longest."""


class Progress:
    """What one try of a job has yet to report."""

    def __init__(self, job: Job, report: Report, on_news: Callable[["Progress"], None]) -> None:
        self._job = job
        self._on_news = on_news
        self.meters: list[Meter] = []
        self.recorders: list[Recorder] = []
        self._report: Report | None = report
        self._reported = Paid()
        self._lock = threading.Lock()

    def follow(self, meter: Meter) -> Meter:
        meter.on_call = partial(self._on_news, self)
        self.meters.append(meter)
        return meter

    def record(self, trial: Trial, asker: Asker, *, may_replay: bool) -> Recorder:
        """Record the trial. A later try is a fresh draw, since it is there to find out what providers say now."""
        job, recorder = self._job, Recorder(asker, partial(self._on_news, self))
        has_replies = may_replay and (job["recorded"] or job["reusable"])
        recorder.watch(trial, job, replies_for(job, asker) if has_replies else [])
        self.recorders.append(recorder)
        return recorder

    def send(self) -> None:
        with self._lock:
            self._send([part for recorder in self.recorders if (part := recorder.take_new())])

    def close(self, *, has_result: bool) -> None:
        """Send the last report. A result brings its recording itself."""
        with self._lock:
            recorders = () if has_result else self.recorders
            self._send([part for recorder in recorders if (part := recorder.take_new())])
            self._report, self.meters, self.recorders = None, [], []

    def _send(self, parts: list[str]) -> None:
        paid = Paid.total(meter.paid() for meter in self.meters)
        if self._report and (parts or paid != self._reported):
            self._report(paid.less(self._reported), parts)
            self._reported = paid


class Reporter:
    """A thread that sends trials' progress, even while their event loop is blocked.

    An idle process reports a call as it ends. A busy one gathers calls first, since that halves their cost.
    `flush` is called after each round of reports.
    """

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._due: dict[Progress, None] = {}
        self._wanted = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalfleet-reporter", daemon=True)
        self._thread.start()

    def note(self, progress: Progress) -> None:
        self._due[progress] = None
        if not self._wanted.is_set():
            self._wanted.set()

    def close(self) -> None:
        """Send what is due, and stop. The wait is bounded, since the caller may hold a lock that the thread needs."""
        self._closed.set()
        self._wanted.set()
        self._thread.join(LAST_REPORT_S)

    def _run(self) -> None:
        since, cpu_s, busy = time.monotonic(), time.process_time(), 0.0
        is_last = False
        while not is_last:
            if self._wanted.wait(_LOOK_EVERY_S):
                self._closed.wait(_LONGEST_WAIT_S * min(1, (busy - _IDLE) / (_BUSY - _IDLE)))
            is_last = self._closed.is_set()
            guard.hear_from_children()
            self._wanted.clear()
            for progress in list(self._due):
                del self._due[progress]
                progress.send()
            self._flush()
            if (elapsed_s := time.monotonic() - since) >= _LOOK_EVERY_S:
                busy = (time.process_time() - cpu_s) / elapsed_s
                since, cpu_s = time.monotonic(), time.process_time()
