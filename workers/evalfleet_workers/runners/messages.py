"""The messages between a worker and its runner, and the socket that carries them.

A message is one line: a JSON array of its type's name and its fields. Spans, evidence and recordings are JSON text
already, so they follow the array as they are, each after a tab.
"""

import asyncio
import json
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, get_args

from evalfleet_core.base.values import to_json
from evalfleet_core.model.exclusions import TroubleKind
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import ToolCall
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_core.quotas.permits import RateLimit
from evalfleet_core.traces.paid import Paid
from evalfleet_workers.job import AgentRun, EncodedSpans, Finished, Job

TRACE_ID_BYTES = 32
"""The size of the file in which a runner keeps the trace id of the trial that it is executing."""
_PULSE_S = 0.25
_LATE_S = 0.1


class Load(NamedTuple):
    """The worker's first message, which names the eval to load."""

    experiment: Experiment
    root: str
    cwd: str
    memory_mb: int | None = None
    watched: str | None = None
    """The user's folder, if an edit there could reach the runner's programs."""


class Run(NamedTuple):
    """A job for the runner to start."""

    job: Job


class Cancel(NamedTuple):
    """An order to stop a job."""

    trace_id: str


class MetricsWanted(NamedTuple):
    """An order to compute the eval's own metrics from this file of results."""

    results: str


class PermitsGranted(NamedTuple):
    """The answer to `PermitsWanted`. The asking thread reads it from a second socket, without the loop."""

    times: list[float]
    error: str | None = None


class ProviderStanding(NamedTuple):
    """The answer to `ProviderNews`, which comes as `PermitsGranted` does."""

    standing: dict[str, Any]
    error: str | None = None


class Ready(NamedTuple):
    """The runner has loaded the eval, which has these deadlines."""

    timeout_s: float
    scorer_timeout_s: float
    scorers: int = 0


class LoadFailed(NamedTuple):
    """The runner cannot load the eval, and is exiting."""

    reason: str
    kind: TroubleKind = "load"


class Pulse(NamedTuple):
    """The runner's event loop is turning."""


class Retire(NamedTuple):
    """The runner should get no more jobs, since it leaks, or code that it has given up on may still run."""


class SecretsFound(NamedTuple):
    """Values that the worker must redact from what the runner prints as it dies."""

    secrets: list[str]


class MetricsComputed(NamedTuple):
    """The answer to `MetricsWanted`."""

    metrics: TaskMetrics


class PermitsWanted(NamedTuple):
    """A request for permits, which the worker passes on, since it has the registry's key."""

    limit: RateLimit
    wanted: int


class ProviderNews(NamedTuple):
    """A `Provider` and the `News` of it, as JSON, which the worker passes on to the registry."""

    provider: Sequence[str]
    news: dict[str, Any]


class Waiting(NamedTuple):
    """A trial has started or stopped waiting for permits or a provider."""

    trace_id: str
    waiting: bool


class Credited(NamedTuple):
    """Some of a trial's time has turned out to be a wait for its provider."""

    trace_id: str
    seconds: float


class StepStarted(NamedTuple):
    """A scorer, a step of the environment's, or with None the agent, is starting or will start again."""

    trace_id: str
    scorer: str | None
    timeout_s: float


class Stuck(NamedTuple):
    """A step of a trial that runs alone blocks the loop past its deadline, with this stack."""

    trace_id: str
    stack: str


class SpanSeen(NamedTuple):
    """A span of a trial that runs alone has started or ended."""

    trace_id: str
    span_id: str
    body: str


class CallSeen(NamedTuple):
    """A tool call of a trial that runs alone has started or ended."""

    trace_id: str
    position: int
    call: ToolCall


class Progressed(NamedTuple):
    """What a trial has paid since it last said so, and the new parts of its recording."""

    trace_id: str
    paid: Paid
    parts: list[str]


class AgentEnded(NamedTuple):
    """The agent has ended. `run` is None if its output or its world cannot be carried to another runner."""

    trace_id: str
    run: AgentRun | None
    spans: EncodedSpans


class TrialEnded(NamedTuple):
    """A trial's result, with the spans that `AgentEnded` did not bring."""

    trace_id: str
    finished: Finished


class Suspected(NamedTuple):
    """A trial has ended without a result, in a way that a neighbour could have caused."""

    trace_id: str
    exhausted: bool = False
    """Whether it found the runner out of descriptors, threads or memory."""


class GaveBack(NamedTuple):
    """A trial has ended without a result, because its provider is away."""

    trace_id: str
    reason: str


ToRunner = Load | Run | Cancel | MetricsWanted | PermitsGranted | ProviderStanding
AboutRunner = (
    Ready | LoadFailed | Pulse | Retire | SecretsFound | MetricsComputed | PermitsWanted | ProviderNews
)
AboutTrial = (
    Waiting
    | Credited
    | StepStarted
    | Stuck
    | SpanSeen
    | CallSeen
    | Progressed
    | AgentEnded
    | TrialEnded
    | Suspected
    | GaveBack
)
Message = ToRunner | AboutRunner | AboutTrial
_TYPES: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> str:
    name = type(message).__name__
    match message:
        case AgentEnded(trace_id, run, spans):
            return "\t".join((to_json((name, trace_id, run)), *chain(*spans)))
        case TrialEnded(trace_id, end):
            array = to_json((name, trace_id, end["marks"], end["score_owners"], end.get("accounted")))
            return "\t".join((array, end["evidence"], *chain(*end["spans"])))
        case Progressed(trace_id, paid, parts):
            return "\t".join((to_json((name, trace_id, paid)), *parts))
    return to_json((name, *message))


def decode(line: str) -> Message:
    array, *texts = line.split("\t")
    match json.loads(array):
        case ["AgentEnded", trace_id, run]:
            return AgentEnded(trace_id, run, _paired(texts))
        case ["TrialEnded", trace_id, measurements, owners, accounted]:
            end = Finished(
                marks=measurements, score_owners=owners, evidence=texts[0], spans=_paired(texts[1:])
            )
            if accounted:
                end["accounted"] = Paid._make(accounted)
            return TrialEnded(trace_id, end)
        case ["Progressed", trace_id, paid]:
            return Progressed(trace_id, Paid._make(paid), texts)
        case ["PermitsWanted", limit, wanted]:
            return PermitsWanted(RateLimit(*limit), wanted)
        case other:
            return _TYPES[other[0]](*other[1:])


def _paired(texts: list[str]) -> EncodedSpans:
    return list(zip(texts[::2], texts[1::2], strict=True))


class Channel:
    """One end of the socket. A process that the agent forks inherits it, and writes nothing to it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._outbox: deque[str] = deque()
        self._partial: list[bytes] = []

    def send(self, *messages: Message) -> None:
        """Write these and whatever is queued, and return once that is done."""
        if os.getpid() == self._pid:
            self._outbox.extend(map(encode, messages))
            with self._sending:
                self._write()

    def post(self, message: Message) -> None:
        """Write it, or leave that to a thread that is posting already. Not for a channel that also `send`s."""
        self._outbox.append(encode(message))
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                self._write()
            finally:
                self._sending.release()

    def receive(self) -> list[Message] | None:
        """Block for more data, and return the messages that it completes, or None once the other side is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        if not data:
            return None
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        self._partial.append(rest)
        return [decode(line.decode()) for line in lines]

    def _write(self) -> None:
        if lines := [self._outbox.popleft() for _ in range(len(self._outbox))]:
            self.connection.sendall("\n".join((*lines, "")).encode())


class WorkerChannel(Channel):
    """The runner's end, through which trials report as they go, so that a crash does not take the evidence."""

    _stalled_s = 0.0
    _pulse_due = math.inf

    def queue(self, message: Message) -> None:
        """Leave it for the next write."""
        self._outbox.append(encode(message))

    def send_soon(self, message: Message) -> None:
        """Send it in one write with whatever else this turn of the loop sends, so the worker is woken once."""
        self.queue(message)
        asyncio.get_running_loop().call_soon(self.send)

    def pulse(self) -> None:
        """Send pulses from the loop, so that silence means a blocked loop or a held GIL."""
        self._stalled_s = self.stalled_s()
        self._pulse_due = time.monotonic() + _PULSE_S
        self.send(Pulse())
        asyncio.get_running_loop().call_later(_PULSE_S, self.pulse)

    def stalled_s(self) -> float:
        """Return how long the event loop has been blocked, in all."""
        late_s = time.monotonic() - self._pulse_due
        return self._stalled_s + (late_s if late_s > _LATE_S else 0)
