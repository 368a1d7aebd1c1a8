"""The worker's side of one runner. It judges the runner from outside, since a stuck one may hold the GIL."""

import codecs
import math
import os
import queue
import select
import socket
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalfleet_core.base.values import hide
from evalfleet_core.model.results import ToolCall
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_core.quotas.exchange import News, Provider
from evalfleet_core.quotas.permits import RateLimit
from evalfleet_core.traces.pool import ENTRY_PREFIX
from evalfleet_workers import metrics
from evalfleet_workers.execution.printing import Tail
from evalfleet_workers.job import LAST_REPORT_S, SET_UP, AgentRun, EncodedSpans, Finished, Job, Report
from evalfleet_workers.leasing.permits import Permits
from evalfleet_workers.runners import messages as m
from evalfleet_workers.runners.blame import Death, FailedTry
from evalfleet_workers.runners.child import Child, describe_exit

STALL_S = 30
LOAD_TIMEOUT_S = 600
_PIPE_BYTES = 1 << 20
"""The most that a pipe holds, so one read empties it."""
_POLL_S = 0.02
_SILENCE_S = 1.5
_OVERRUN_S = 5
"""A runner ends a step at its deadline. It is killed if by then it has been silent, or then goes on, for this long."""


@dataclass(eq=False)
class SentJob:
    """One try of a job on a runner, and all that the worker has heard of it."""

    job: Job
    on_progress: Report
    deadline: float = math.inf
    unreported_s: float = 0
    """How long the steps after this one may take, of whose start the worker will not hear."""
    waiting_since: float | None = None
    """Since when it has been waiting for permits or a provider."""
    _ended: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)
    """A queue has a tenth of the cost of an Event, and there is only one waiter."""
    finished: Finished | None = None
    agent_run: AgentRun | None = None
    agent_spans: EncodedSpans = field(default_factory=list)
    has_environment: bool = False
    # Reported only when the job runs alone.
    step_started_at: float | None = None
    scorer: str | None = None
    timeout_s: float = 0
    stack: str | None = None
    spans: dict[str, str] = field(default_factory=dict)
    dropped_spans: int = 0
    calls: dict[int, ToolCall] = field(default_factory=dict)
    # Known only if it did not finish.
    was_executing: bool = False
    exhausted: bool = False
    given_back: str | None = None
    """Why its experiment is to pause."""
    death: Death | None = None

    def end(self) -> None:
        self._ended.put(None)

    def wait(self, timeout_s: float | None = None) -> None:
        """Wait until it has finished, is suspected or revoked, or its runner has died."""
        self._ended.get(timeout=timeout_s)

    def failure(self) -> FailedTry:
        return FailedTry(
            alone=self.job["alone"],
            death=self.death,
            was_executing=self.was_executing,
            on_new_runner=self.job["on_new_runner"],
            agent_ended=self.agent_run is not None,
            step_started=self.step_started_at is not None,
            scorer=self.scorer,
            exhausted=self.exhausted,
        )

    def is_overdue(self, moment: float, heard_at: float) -> bool:
        # A wait is believed only until the runner fell silent, or one stuck in it would never be killed.
        since = self.waiting_since
        return self.deadline + (0 if since is None else max(0, heard_at - since)) < moment

    def note_waiting(self, waiting: bool) -> None:
        moment = time.monotonic()
        if self.waiting_since is not None:
            self.credit(moment - self.waiting_since)
        self.waiting_since = moment if waiting else None

    def credit(self, seconds: float) -> None:
        self.deadline += seconds
        if self.step_started_at is not None:
            self.step_started_at += seconds


class Runner:
    """A runner's process, which starts at once, and loads an eval when it is assigned one."""

    _permits: Permits
    _experiment_id: str

    def __init__(self) -> None:
        self.loaded = threading.Event()
        """An event that is set when it is ready, and also when it has died."""
        self.load_failure: m.LoadFailed | None = None
        self.ready = False
        self.packages: str | None = None
        """The digest of its package list, once the registry has that."""
        self.retired = False
        self.used = False
        self.death: Death | None = None
        self.crashed_on: list[str] = []
        """The ids of the cases that it was executing, if it died of what a trial did."""
        self.heard_at = self._assigned_at = self._excused_at = time.monotonic()
        self._memory_mb: int | None = None
        self._timeouts = m.Ready(0, 0)
        self._jobs: dict[str, SentJob] = {}
        self._secrets: list[str] = []
        self._metrics: queue.SimpleQueue[TaskMetrics] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._killed_for: tuple[str, bool] | None = None
        self._executing = tempfile.TemporaryFile()  # noqa: SIM115
        self._executing.truncate(m.TRACE_ID_BYTES)
        ours, theirs = socket.socketpair()
        answers, their_answers = socket.socketpair()
        output, their_output = os.pipe()
        fds = (theirs.fileno(), self._executing.fileno(), their_answers.fileno())
        with theirs, their_answers, os.fdopen(their_output, "wb"):
            self._child = Child(
                "evalfleet_workers.runner_process.main", *map(str, fds), output=their_output, pass_fds=fds
            )
        self._channel = m.Channel(ours)
        self._answers = m.Channel(answers)
        self._output = Output(output)
        _thread(self._output.follow)
        self._reader = _thread(self._read_messages)
        self._waiter = _thread(self._on_exit)

    def assign(self, load: m.Load, permits: Permits) -> None:
        self._permits, self._memory_mb = permits, load.memory_mb
        self._experiment_id, self._assigned_at = load.experiment["experiment_id"], time.monotonic()
        self._send(load)

    def start(self, sent: SentJob) -> None:
        with self._lock:
            sent.job["on_new_runner"], self.used = not self.used, True
            if self.death:
                sent.death = self.death
                sent.end()
                return
            if sent.job["alone"]:
                self._output.forget()
            sent.deadline = time.monotonic() + self._timeouts.timeout_s
            if sent.job["agent_run"]:
                self._expect_scorers(sent)
            self._jobs[sent.job["trace_id"]] = sent
        self._send(m.Run(sent.job))

    def wind_down(self, only: SentJob | None = None, until: float = math.inf) -> None:
        """Stop one job or all, and wait for their environments to be torn down. `check` holds that to its deadline."""
        jobs = [only] if only else list(self._jobs.values())
        trace_ids = [sent.job["trace_id"] for sent in jobs if sent.has_environment]
        for trace_id in trace_ids:
            self._send(m.Cancel(trace_id))
        while any(trace_id in self._jobs for trace_id in trace_ids) and time.monotonic() < until:
            time.sleep(_POLL_S)

    def cancel(self, sent: SentJob) -> None:
        if (trace_id := sent.job["trace_id"]) in self._jobs:
            self._send(m.Cancel(trace_id))
            with suppress(queue.Empty):
                sent.wait(LAST_REPORT_S)
            self._jobs.pop(trace_id, None)

    def compute_metrics(self, results: Path) -> TaskMetrics:
        self._send(m.MetricsWanted(str(results)))
        try:
            return self._metrics.get(timeout=LOAD_TIMEOUT_S)
        except queue.Empty:
            self.retired = True
            return metrics.failed(f"They were not computed within {LOAD_TIMEOUT_S} s.")

    def excuse(self) -> None:
        """Give it time to be heard, since the worker has not been listening."""
        self.heard_at = self._excused_at = time.monotonic()

    def check(self) -> None:
        """Kill it if it is stuck, too large, or has let a deadline pass."""
        moment = time.monotonic()
        jobs = list(self._jobs.values())
        silent_s = moment - self.heard_at
        if self._memory_mb and self.peak_memory_mb() > self._memory_mb:
            self.kill(f"went past its memory cap of {self._memory_mb} MB")
        elif not self.ready:
            if moment - self._assigned_at > LOAD_TIMEOUT_S:
                self.kill(f"did not finish importing the eval within {LOAD_TIMEOUT_S} s")
        elif silent_s > _SILENCE_S and any(sent.is_overdue(moment, self.heard_at) for sent in jobs):
            self.kill("was stuck past a deadline", overdue=True)
        elif silent_s > STALL_S and not any(sent.job["alone"] for sent in jobs):
            self.kill(f"was stuck for {STALL_S} s")
        elif moment - self._excused_at > _OVERRUN_S:
            for sent in jobs:
                if sent.is_overdue(moment - _OVERRUN_S - sent.unreported_s, self.heard_at):
                    sent.was_executing = True
                    self.kill("let a deadline pass", overdue=True)

    def peak_memory_mb(self) -> float:
        return self._child.peak_memory_mb()

    def kill(self, how: str, overdue: bool = False) -> None:
        self.retired = True
        self._killed_for = self._killed_for or (how, overdue)
        self._child.kill()

    def join(self) -> None:
        self._waiter.join()

    def _expect_scorers(self, sent: SentJob) -> None:
        timeouts = self._timeouts
        sent.deadline = time.monotonic() + timeouts.scorer_timeout_s
        sent.unreported_s = 0 if sent.job["alone"] else timeouts.scorers * timeouts.scorer_timeout_s

    def _send(self, message: m.ToRunner) -> None:
        with suppress(OSError):  # It has died, which `_on_exit` deals with.
            self._channel.post(message)

    def _read_messages(self) -> None:
        try:
            while (messages := self._channel.receive()) is not None:
                for message in messages:
                    self._on_message(message)
        except (ValueError, TypeError, LookupError):
            self.kill("wrote over its channel to the worker")

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Pulse | m.Ready | m.TrialEnded):
            self.heard_at = time.monotonic()
        if isinstance(message, m.AboutTrial):
            if sent := self._jobs.get(message.trace_id):
                self._on_progress(sent, message)
            return
        match message:
            case m.Ready():
                self._timeouts, self.ready = message, True
                self.loaded.set()
            case m.LoadFailed():
                self.load_failure = message
            case m.SecretsFound(secrets):
                hide(secrets)
                self._secrets += secrets
            case m.MetricsComputed(computed):
                self._metrics.put(computed)
            case m.Retire():
                self.retired = True
            case m.PermitsWanted(limit, count):
                _thread(self._fetch_permits, limit, count)
            case m.ProviderNews(provider, news):
                _thread(self._ask_about_provider, Provider(*provider), News(**news))

    def _on_progress(self, sent: SentJob, message: m.AboutTrial) -> None:
        match message:
            case m.StepStarted(_, scorer, timeout_s):
                sent.scorer, sent.timeout_s, sent.step_started_at = scorer, timeout_s, time.monotonic()
                sent.deadline = sent.step_started_at + timeout_s
                sent.has_environment |= scorer == SET_UP
                sent.stack = None
            case m.Stuck(_, stack):
                sent.stack = stack
            case m.Waiting(_, waiting):
                sent.note_waiting(waiting)
            case m.SpanSeen(_, span_id, ""):
                del sent.spans[span_id]
                sent.dropped_spans += not span_id.startswith(ENTRY_PREFIX)
            case m.SpanSeen(_, span_id, body):
                sent.spans[span_id] = body
            case m.Progressed(_, paid, parts):
                sent.job["recorded"] += parts
                sent.on_progress(paid, parts)
            case m.Credited(_, seconds):
                sent.credit(seconds)
            case m.GaveBack(_, reason):
                sent.given_back = reason
            case m.CallSeen(_, position, call):
                sent.calls[position] = call
            case m.AgentEnded(_, run, spans):
                sent.agent_run, sent.agent_spans = {**run, "secrets": self._secrets} if run else None, spans
                self._expect_scorers(sent)
            case m.TrialEnded(_, finished):
                sent.finished = finished
            case m.Suspected(_, exhausted):
                sent.was_executing, sent.exhausted = True, exhausted
        if isinstance(message, m.TrialEnded | m.Suspected | m.GaveBack):
            self._jobs.pop(message.trace_id, None)
            sent.end()

    def _fetch_permits(self, limit: RateLimit, count: int) -> None:
        try:
            answer = m.PermitsGranted(self._permits(limit, count))
        except Exception as error:
            answer = m.PermitsGranted([], f"Cannot get a permit for the rate limit {limit.name!r}. {error}")
        with suppress(OSError):
            self._answers.send(answer)

    def _ask_about_provider(self, provider: Provider, news: News) -> None:
        try:
            answer = m.ProviderStanding(
                vars(self._permits.ask_about_provider(self._experiment_id, provider, news))
            )
        except Exception as error:
            answer = m.ProviderStanding({}, str(error))
        with suppress(OSError):
            self._answers.send(answer)

    def _on_exit(self) -> None:
        code = self._child.wait()
        self.retired = True
        # A process that left the runner's group may still hold this open.
        self._channel.connection.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._channel.connection.close()
        self._answers.connection.close()
        with self._executing:
            executing = os.pread(self._executing.fileno(), m.TRACE_ID_BYTES, 0).decode()
        how, overdue = self._killed_for or (describe_exit(code), False)
        from_outside = self._killed_for is None and code in (-9, -15)
        with self._lock:
            jobs, self._jobs = list(self._jobs.values()), {}
            for sent in jobs:
                sent.was_executing |= sent.job["trace_id"] == executing or len(jobs) == 1
                if sent.was_executing and not from_outside:
                    self.crashed_on.append(sent.job["case_id"])
            self.death = Death(how, overdue, from_outside, self._output.text())
        for sent in jobs:
            sent.death = self.death
            sent.end()
        self._metrics.put(metrics.failed(f"The runner {how} while it computed them."))
        self.loaded.set()


class Output:
    """The end of a runner's raw output: native code's, child processes', and a fault's traceback.

    `forget` and `text` are exact however far `follow` lags.
    """

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._pipe = os.fdopen(fd, "rb", buffering=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = Tail()
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Keep the pipe from filling, until its last writer is gone."""
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while not self._pipe.closed:
            readable.poll()
            with self._lock:
                if not self._read():
                    self._pipe.close()

    def forget(self) -> None:
        with self._lock:
            self._read()
            self._decoder.reset()
            self._tail = Tail()

    def text(self) -> str:
        with self._lock:
            self._read()
            return self._tail.text()

    def _read(self) -> bool:
        """Take what is waiting, and say whether more may come."""
        data = b"" if self._pipe.closed else self._pipe.read(_PIPE_BYTES)
        if data:
            self._tail.add(self._decoder.decode(data))
        return data != b""


def _thread(target: Any, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="evalfleet-runner", daemon=True)
    thread.start()
    return thread
