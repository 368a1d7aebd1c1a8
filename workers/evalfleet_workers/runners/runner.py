"""The worker's side of one runner. It judges the runner from outside, since a stuck one may hold the GIL."""

import math
import os
import queue
import socket
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalfleet._runtime.permit_queue import ReservePermits
from evalfleet_core.base.values import hide
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.permits import RateLimit
from evalfleet_core.model.results import ToolCall
from evalfleet_workers.job import AgentRun, EncodedSpans, Finished, Job
from evalfleet_workers.runners.channel import MARKER_BYTES, Channel
from evalfleet_workers.runners.child import Child, describe_exit
from evalfleet_workers.runners.output import Output

STALL_S = 30
LOAD_TIMEOUT_S = 600
_SILENCE_S = 1.5
"""A runner enforces deadlines itself. It is killed for one only when it has been silent for this long."""


@dataclass(eq=False)
class Flight:
    """One job on one runner, and all that was heard of it."""

    job: Job
    first: bool = True
    """Whether the runner had run nothing before."""
    deadline: float = math.inf
    waiting_since: float | None = None
    """Since when it has been waiting for permits."""
    _landed: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)
    """A tenth of the cost of an Event, and there is only one waiter."""
    finished: Finished | None = None
    agent_run: AgentRun | None = None
    agent_spans: EncodedSpans = field(default_factory=list)
    # Passed up only when the job runs alone.
    stepped_at: float | None = None
    scorer: str | None = None
    timeout_s: float = 0
    spans: dict[str, str] = field(default_factory=dict)
    calls: dict[int, ToolCall] = field(default_factory=dict)
    # Known only if it did not finish.
    was_executing: bool = False
    death: "Death | None" = None

    def land(self) -> None:
        self._landed.put(None)

    def wait(self) -> None:
        self._landed.get()

    def is_overdue(self, moment: float, heard_at: float) -> bool:
        """A wait is believed only until the runner fell silent, or one stuck in it would never be killed."""
        since = self.waiting_since
        return self.deadline + (0 if since is None else max(0, heard_at - since)) < moment

    def note_waiting(self, waiting: bool) -> None:
        moment = time.monotonic()
        if self.waiting_since is not None:
            self.deadline += moment - self.waiting_since
            if self.stepped_at is not None:
                self.stepped_at += moment - self.waiting_since
        self.waiting_since = moment if waiting else None


@dataclass(frozen=True)
class Death:
    how: str
    """Completes the sentence "The runner ..."."""
    overdue: bool
    from_outside: bool
    """By a signal that the agent is unlikely to have sent: an operator's, or the kernel's when out of memory."""
    printed: str


class Runner:
    """Starts at once, and loads an eval when it is assigned one."""

    _permits: ReservePermits

    def __init__(self) -> None:
        self.loaded = threading.Event()
        """Set when it is ready, and also when it has died."""
        self.load_error: str | None = None
        self.ready = False
        self.retired = False
        self.used = False
        self.death: Death | None = None
        self.heard_at = self._assigned_at = time.monotonic()
        self._timeouts_s = (0.0, 0.0)
        self._flights: dict[str, Flight] = {}
        self._lock = threading.Lock()
        self._killed_for: tuple[str, bool] | None = None
        self._marker = tempfile.TemporaryFile()  # noqa: SIM115
        self._marker.truncate(MARKER_BYTES)
        ours, theirs = socket.socketpair()
        answers, their_answers = socket.socketpair()
        output, their_output = os.pipe()
        fds = (theirs.fileno(), self._marker.fileno(), their_answers.fileno())
        with theirs, their_answers, os.fdopen(their_output, "wb"):
            self._child = Child(
                "evalfleet_workers.runner_process.main", *map(str, fds), output=their_output, pass_fds=fds
            )
        self._channel = Channel(ours)
        self._answers = Channel(answers)
        self._output = Output(output)
        _thread(self._output.follow)
        self._reader = _thread(self._read_messages)
        self._mourner = _thread(self._mourn)

    def assign(self, experiment: Experiment, root: Path, cwd: Path, permits: ReservePermits) -> None:
        self._permits = permits
        self._assigned_at = time.monotonic()
        self._send("assign", experiment, str(root), str(cwd))

    def start(self, flight: Flight) -> None:
        """The flight lands when it finishes, is suspected or cancelled, or the runner dies."""
        with self._lock:
            flight.first, self.used = not self.used, True
            if self.death:
                flight.death = self.death
                flight.land()
                return
            if flight.job["alone"]:
                self._output.forget()
            flight.deadline = time.monotonic() + self._timeouts_s[flight.job["agent_run"] is not None]
            self._flights[flight.job["trace_id"]] = flight
        self._send("run", flight.job)

    def cancel(self, flight: Flight) -> None:
        if self._flights.pop(flight.job["trace_id"], None):
            self._send("cancel", flight.job["trace_id"])

    def check(self, memory_mb: int | None) -> None:
        """Kill it if it is stuck or too large."""
        moment = time.monotonic()
        flights = list(self._flights.values())
        silent_s = moment - self.heard_at
        if memory_mb and self.peak_memory_mb() > memory_mb:
            self.kill(f"went past its memory cap of {memory_mb} MB")
        elif not self.ready:
            if moment - self._assigned_at > LOAD_TIMEOUT_S:
                self.kill(f"did not finish importing the eval within {LOAD_TIMEOUT_S} s")
        elif silent_s > _SILENCE_S and any(flight.is_overdue(moment, self.heard_at) for flight in flights):
            self.kill("was stuck past a deadline", overdue=True)
        elif silent_s > STALL_S and not any(flight.job["alone"] for flight in flights):
            self.kill(f"was stuck for {STALL_S} s")

    def peak_memory_mb(self) -> float:
        return self._child.peak_memory_mb()

    def kill(self, how: str, overdue: bool = False) -> None:
        self.retired = True
        self._killed_for = self._killed_for or (how, overdue)
        self._child.kill()

    def join(self) -> None:
        self._mourner.join()

    def _send(self, *message: Any) -> None:
        with suppress(OSError):  # It has died, which `_mourn` deals with.
            self._channel.post(*message)

    def _read_messages(self) -> None:
        try:
            while (messages := self._channel.receive()) is not None:
                for kind, *content in messages:
                    self._hear(kind, content)
        except (ValueError, TypeError):
            self.kill("wrote over its channel to the worker")

    def _hear(self, kind: str, content: list[Any]) -> None:
        self.heard_at = time.monotonic() if kind in ("pulse", "ready", "finished") else self.heard_at
        if kind == "ready":
            self._timeouts_s, self.ready = (content[0], content[1]), True
            self.loaded.set()
        elif kind == "load_error":
            self.load_error = content[0]
        elif kind == "secrets":
            hide(content[0])
        elif kind == "retire":
            self.retired = True
        elif kind == "permits":
            _thread(self._fetch_permits, RateLimit(*content[0]), content[1])
        elif content and (flight := self._flights.get(content[0])):
            self._hear_of(flight, kind, content[1:])

    def _hear_of(self, flight: Flight, kind: str, content: list[Any]) -> None:
        if kind == "step":
            flight.scorer, flight.timeout_s = content
            flight.stepped_at = time.monotonic()
            flight.deadline = flight.stepped_at + flight.timeout_s
        elif kind == "waiting":
            flight.note_waiting(content[0])
        elif kind == "span":
            flight.spans[content[0]] = content[1]
        elif kind == "call":
            flight.calls[content[0]] = content[1]
        elif kind == "agent_ended":
            flight.agent_run, flight.agent_spans = content[0], _paired(content[1:])
            flight.deadline = time.monotonic() + self._timeouts_s[1]
        else:
            if kind == "finished":
                measurements, owners, evidence, *spans = content
                flight.finished = Finished(
                    marks=measurements, score_owners=owners, evidence=evidence, spans=_paired(spans)
                )
            flight.was_executing = True
            self._flights.pop(flight.job["trace_id"], None)
            flight.land()

    def _fetch_permits(self, limit: RateLimit, count: int) -> None:
        try:
            answer: tuple[list[float], str | None] = self._permits(limit, count), None
        except Exception as error:
            answer = [], f"Cannot get a permit for the rate limit {limit.name!r}. {error}"
        with suppress(OSError):
            self._answers.send(*answer)

    def _mourn(self) -> None:
        code = self._child.wait()
        self.retired = True
        # A process that left the runner's group may still hold this open.
        self._channel.connection.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._channel.connection.close()
        self._answers.connection.close()
        with self._marker:
            executing = os.pread(self._marker.fileno(), MARKER_BYTES, 0).decode()
        how, overdue = self._killed_for or (describe_exit(code), False)
        from_outside = self._killed_for is None and code in (-9, -15)
        with self._lock:
            self.death = Death(how, overdue, from_outside, self._output.text())
            flights, self._flights = self._flights, {}
        for trace_id, flight in list(flights.items()):
            flight.death = self.death
            flight.was_executing = trace_id == executing or len(flights) == 1
            flight.land()
        self.loaded.set()


def _paired(texts: list[str]) -> EncodedSpans:
    return list(zip(texts[::2], texts[1::2], strict=True))


def _thread(target: Any, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="evalfleet-runner", daemon=True)
    thread.start()
    return thread
