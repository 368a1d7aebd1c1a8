"""The runner's side: load the pinned eval, then run whatever trials the worker sends."""

import asyncio
import faulthandler
import gc
import importlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from evalfleet._runtime import guard
from evalfleet_core.base.errors import EvalfleetError, InputError
from evalfleet_core.base.values import redact
from evalfleet_core.model.experiments import Code
from evalfleet_core.model.permits import RateLimit
from evalfleet_core.model.results import ToolCall
from evalfleet_workers.execution import printing, secrets
from evalfleet_workers.execution.agent import stored_call
from evalfleet_workers.execution.executor import Executor
from evalfleet_workers.job import MAX_VALUE_BYTES, AgentRun, EncodedSpans, Job, Suspect
from evalfleet_workers.project.loading import load_eval
from evalfleet_workers.runner_process.marker import executing, keep_marker
from evalfleet_workers.runner_process.tether import tether_subprocesses
from evalfleet_workers.runners.channel import PULSE_S, Channel
from evalfleet_workers.tracing import recording

_LATE_S = 0.1
_MAX_CALL_BYTES = MAX_VALUE_BYTES // 8


class _Upstream:
    """The `Witness` that tells the worker."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._stalled_s = 0.0
        self._pulse_due = float("inf")
        self._flush_due = False

    def send(self, *message: Any) -> None:
        # A process that the agent forks inherits the socket, and must stay off it.
        if os.getpid() == self._pid:
            self._channel.send(*message)

    def send_soon(self, *message: Any, texts: Iterable[str] = ()) -> None:
        """In one write with whatever else this turn of the loop sends, so that the worker is woken once."""
        self._channel.queue(*message, texts=texts)
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if os.getpid() == self._pid:
            self._channel.flush()

    def step(self, trace_id: str, scorer: str | None, timeout_s: float) -> None:
        self.send("step", trace_id, scorer, timeout_s)

    def span(self, trace_id: str, span_id: str, body: str) -> None:
        self.send("span", trace_id, span_id, body)

    def call(self, trace_id: str, index: int, call: ToolCall) -> None:
        self.send("call", trace_id, index, stored_call(call, _MAX_CALL_BYTES))

    async def agent_ended(self, trace_id: str, run: AgentRun | None, spans: EncodedSpans) -> None:
        self.send_soon("agent_ended", trace_id, run, texts=chain(*spans))
        await asyncio.sleep(0)  # The loop runs callbacks in order, so the write comes first.

    def stalled_s(self) -> float:
        late_s = time.monotonic() - self._pulse_due
        return self._stalled_s + (late_s if late_s > _LATE_S else 0)

    def pulse(self) -> None:
        """Sent from the loop, so that silence means a blocked loop or a held GIL."""
        self._stalled_s = self.stalled_s()
        self._pulse_due = time.monotonic() + PULSE_S
        self.send("pulse")
        asyncio.get_running_loop().call_later(PULSE_S, self.pulse)


class _Permits:
    """A `Source` of permits that asks the worker, which has the registry's key and the same clock."""

    def __init__(self, upstream: _Upstream, answers: Channel) -> None:
        self._upstream = upstream
        self._answers = answers
        self._turn = threading.Lock()

    def __call__(self, limit: RateLimit, count: int) -> list[float]:
        with self._turn:
            self._upstream.send("permits", list(limit), count)
            times, error = _next_message(self._answers)
        if error:
            raise EvalfleetError(error)
        return list(times)


class _Service:
    def __init__(self, channel: Channel, upstream: _Upstream, executor: Executor) -> None:
        self._channel = channel
        self._upstream = upstream
        self._executor = executor
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def on_readable(self) -> None:
        messages = self._channel.receive()
        if messages is None:
            os._exit(0)
        for kind, content in messages:
            if kind == "run":
                self._tasks[content["trace_id"]] = asyncio.create_task(self._run(content))
            elif task := self._tasks.get(content):
                task.cancel()

    async def _run(self, job: Job) -> None:
        trace_id = job["trace_id"]
        executing.set(trace_id.encode())
        finished = None
        try:
            finished = await self._executor.execute(job)
        except (Suspect, asyncio.CancelledError):
            if job["alone"]:  # The worker cancels no such job, so the user's code did.
                print("The task that runs the trial was cancelled from inside it.", file=sys.__stderr__)
                os._exit(1)
        except Exception:
            traceback.print_exc()
        del self._tasks[trace_id]
        if self._executor.caller.abandoned:
            self._upstream.send("retire")
        if finished:
            texts = chain([finished["evidence"]], *finished["spans"])
            self._upstream.send_soon(
                "finished", trace_id, finished["marks"], finished["score_owners"], texts=texts
            )
        else:
            self._upstream.send_soon("suspect", trace_id)


def _next_message(channel: Channel) -> list[Any]:
    """For when the worker sends one message and then waits."""
    while (messages := channel.receive()) == []:
        pass
    if messages is None:
        os._exit(0)
    return messages[0]


def _load(channel: Channel, upstream: _Upstream, permits: _Permits) -> Executor:
    _, experiment, root, cwd = _next_message(channel)
    hold = guard.hold()
    hold.permits = permits
    os.chdir(cwd)
    importlib.invalidate_caches()  # Packages may have been installed while it was the spare.
    code: Code = experiment["plan"]["code"]
    try:
        ev = load_eval(Path(root, code["eval_file"]), code["eval_name"], Path(root), code["left_out"])
        return Executor(ev, experiment, hold, upstream)
    except InputError as error:
        upstream.send("load_error", redact(str(error)))
        os._exit(1)


def main(channel_fd: int, marker_fd: int, permits_fd: int) -> None:
    faulthandler.enable()
    with suppress(OSError):  # When memory runs out, Linux should pick a runner and not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for fd in (channel_fd, marker_fd, permits_fd):
        os.set_inheritable(fd, False)
    keep_marker(marker_fd)
    recording.provider()
    channel = Channel(socket.socket(fileno=channel_fd))
    upstream = _Upstream(channel)
    # What a runner prints as it dies is read by the worker, which must know what to redact from it.
    secrets.listeners.append(partial(upstream.send, "secrets"))
    secrets.hide_environment_secrets()
    tether_subprocesses()
    with printing.routed(shared=True):
        executor = _load(channel, upstream, _Permits(upstream, Channel(socket.socket(fileno=permits_fd))))
        executor.caller.wait_listener = lambda: partial(upstream.send, "waiting", executing.get().decode())
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        loop.add_reader(channel_fd, _Service(channel, upstream, executor).on_readable)
        loop.call_soon(upstream.pulse)
        upstream.send("ready", executor.eval.timeout_s, executor.eval.scorer_timeout_s)
        gc.freeze()  # What was imported stays, so the collector need not go through it again.
        loop.run_forever()


if __name__ == "__main__":
    try:
        # The arguments are taken out, so that an agent that parses its own finds none.
        main(*[int(sys.argv.pop(1)) for _ in range(3)])
    except BaseException:
        traceback.print_exc()
    finally:
        # An orderly exit would wait for the agent's threads.
        os._exit(1)
