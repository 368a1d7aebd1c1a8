"""The runner's process: it loads the pinned eval, and then runs whatever trials the worker sends."""

import asyncio
import contextvars
import faulthandler
import gc
import importlib
import mmap
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from evalfleet._programs.commands import check_program
from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet_core.base.errors import EvalfleetError, InputError
from evalfleet_core.base.values import redact
from evalfleet_core.model.exclusions import TroubleKind
from evalfleet_core.quotas.exchange import News, Provider, Standing
from evalfleet_core.quotas.permits import RateLimit
from evalfleet_core.secrets import known
from evalfleet_core.secrets.references import MissingVariable
from evalfleet_core.traces.paid import Paid
from evalfleet_workers import metrics
from evalfleet_workers.execution import printing, secrets
from evalfleet_workers.execution.executor import Executor
from evalfleet_workers.execution.scoring import OutdatedScorers
from evalfleet_workers.job import Exhausted, Finished, GivenBack, Job, Suspect
from evalfleet_workers.project.live.edits import Edits
from evalfleet_workers.project.live.programs import refuse_after_edits
from evalfleet_workers.project.pinning import load_pinned
from evalfleet_workers.project.unpacked import Unpacked
from evalfleet_workers.runner_process.resources import LeakWatch
from evalfleet_workers.runner_process.subprocesses import end_subprocesses_with_runner
from evalfleet_workers.runners import messages as m
from evalfleet_workers.tracing.sink import start_tracing

_COLLECT_AT = 10_000, 9, 1
"""At Python's own first threshold, trials' spans and messages bring on many collections that find nothing. The other
two are lower than its own, so that ended trials' cycles do not wait as much longer."""

Expected = TypeVar("Expected")

_TROUBLES: dict[type, TroubleKind] = {OutdatedScorers: "outdated_scorers", MissingVariable: "environment"}

_executing: contextvars.ContextVar[bytes] = contextvars.ContextVar("executing")
"""The trace id of the trial that the calling code is part of."""


class _Trials:
    """The trials that this runner is running, each as a task."""

    def __init__(self, worker: m.WorkerChannel, executor: Executor, leaks: LeakWatch) -> None:
        self._leaks = leaks
        self._worker = worker
        self._executor = executor
        self._tasks: dict[str, asyncio.Task[Finished]] = {}

    def on_readable(self) -> None:
        if (messages := self._worker.receive()) is None:
            os._exit(0)
        for message in messages:
            match message:
                case m.Run(job):
                    context = contextvars.copy_context()
                    context.run(_executing.set, job["trace_id"].encode())
                    task = asyncio.create_task(
                        self._executor.execute(job, partial(self._tell_progress, job)), context=context
                    )
                    # A task that is cancelled before its first step runs no code, so it cannot report itself.
                    task.add_done_callback(partial(self._report, job))
                    self._tasks[job["trace_id"]] = task
                case m.Cancel(trace_id) if trace_id in self._tasks:
                    self._tasks[trace_id].cancel()
                case m.MetricsWanted(
                    results
                ):  # The loop must go on turning, or the runner is taken for stuck.
                    threading.Thread(target=self._compute_metrics, args=[Path(results)], daemon=True).start()

    def _compute_metrics(self, results: Path) -> None:
        self._worker.send(m.MetricsComputed(metrics.computed(self._executor.eval, results)))

    def _tell_progress(self, job: Job, paid: Paid, parts: list[str]) -> None:
        self._worker.queue(m.Progressed(job["trace_id"], paid, parts))

    def _report(self, job: Job, task: asyncio.Task[Finished]) -> None:
        trace_id = job["trace_id"]
        del self._tasks[trace_id]
        if self._executor.caller.abandoned or self._leaks.is_running_out():
            self._worker.send(m.Retire())
        try:
            return self._worker.send_soon(m.TrialEnded(trace_id, task.result()))
        except Exhausted:
            return self._worker.send(m.Retire(), m.Suspected(trace_id, exhausted=True))
        except (Suspect, asyncio.CancelledError):
            if job["alone"]:  # The worker cancels no such job, so the user's code did.
                print("The task that runs the trial was cancelled from inside it.", file=sys.__stderr__)
                os._exit(1)
        except GivenBack as given_back:
            return self._worker.send_soon(m.GaveBack(trace_id, str(given_back)))
        except BaseException:
            traceback.print_exc()
        self._worker.send_soon(m.Suspected(trace_id))


class _Announcing(Coroutine[Any, Any, Any]):
    """A task's coroutine, which calls `announce` each time that it resumes."""

    def __init__(self, coroutine: Any, announce: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._announce = announce

    def send(self, value: Any) -> Any:
        self._announce()
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._announce()
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


def _announce_executing(loop: asyncio.AbstractEventLoop, fd: int, on_exit: Callable[[], None]) -> None:
    """Keep the executing trial's trace id in a file, where the worker can read it after a crash or a stall.

    That is exact for tasks and for `os._exit`. Any other crash may name the wrong trial, which costs a rerun.
    """
    shared, pid = mmap.mmap(fd, m.TRACE_ID_BYTES), os.getpid()

    def announce() -> None:
        if trace_id := _executing.get(None):
            shared[:] = trace_id

    def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        # What is no coroutine goes as it is, for `Task` to refuse.
        given = _Announcing(coroutine, announce) if asyncio.iscoroutine(coroutine) else coroutine
        return asyncio.Task(given, loop=loop, **options)

    def announce_and_exit(exit_now: Callable[[int], None], status: int) -> None:
        if os.getpid() == pid:
            announce()
            on_exit()
        exit_now(status)

    loop.set_task_factory(create_task)
    patches.wrap(os, "_exit", announce_and_exit)


class _Permits:
    """A `ReservePermits` that asks the worker, which has the same clock."""

    def __init__(self, worker: m.WorkerChannel, answers: m.Channel) -> None:
        self._worker = worker
        self._answers = answers
        self._turn = threading.Lock()

    def __call__(self, limit: RateLimit, count: int) -> list[float]:
        with self._turn:
            self._worker.send(m.PermitsWanted(limit, count))
            granted = _wait_for(m.PermitsGranted, self._answers)
        if granted.error:
            raise EvalfleetError(granted.error)
        return granted.times

    def ask_about_provider(self, provider: Provider, news: News) -> Standing:
        with self._turn:
            self._worker.send(m.ProviderNews(provider, {**vars(news), "error": redact(news.error)}))
            answer = _wait_for(m.ProviderStanding, self._answers)
        if answer.error:
            raise EvalfleetError(answer.error)
        return Standing(**answer.standing)


def _wait_for(kind: type[Expected], channel: m.Channel) -> Expected:
    """Return the one message that the worker sends before it waits in turn."""
    while (messages := channel.receive()) == []:
        pass
    if messages is None:
        os._exit(0)
    (message,) = messages
    assert isinstance(message, kind)
    return message


def _load(worker: m.WorkerChannel, run: guard.GuardedRun, load: m.Load) -> Executor:
    experiment, root, cwd = load.experiment, load.root, load.cwd
    os.chdir(cwd)
    importlib.invalidate_caches()  # Packages may have been installed while it was the spare.
    code = experiment["plan"] and experiment["plan"]["code"]
    assert code, "the worker has unpacked it"
    if load.watched:
        refuse_after_edits(Edits(Path(load.watched), Unpacked.at(Path(root), code)))
    try:
        ev = load_pinned(Path(root), code)
        source = experiment["plan"] and experiment["plan"].get("source")
        if not source or source["calls_agent"]:
            check_program(ev.task)
        return Executor(ev, experiment, run, worker)
    except InputError as error:
        worker.send(m.LoadFailed(redact(str(error)), _TROUBLES.get(type(error), "load")))
        os._exit(1)


def main(channel_fd: int, executing_fd: int, permits_fd: int) -> None:
    faulthandler.enable()
    gc.set_threshold(*_COLLECT_AT)
    with suppress(OSError):  # When memory runs out, Linux should pick a runner and not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for fd in (channel_fd, executing_fd, permits_fd):
        os.set_inheritable(fd, False)
    worker = m.WorkerChannel(socket.socket(fileno=channel_fd))
    run = guard.switch_on()
    run.permits = permits = _Permits(worker, m.Channel(socket.socket(fileno=permits_fd)))
    run.ask_about_provider = permits.ask_about_provider
    start_tracing()
    known.listeners.append(lambda found: worker.send(m.SecretsFound(found)))
    secrets.hide_environment_secrets()
    end_subprocesses_with_runner()
    with printing.routed(shared=True):
        load = _wait_for(m.Load, worker)
        executor = _load(worker, run, load)
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        _announce_executing(loop, executing_fd, executor.reporter.close)
        loop.add_reader(channel_fd, _Trials(worker, executor, LeakWatch(load.memory_mb)).on_readable)
        loop.call_soon(worker.pulse)
        ev = executor.eval
        worker.send(m.Ready(ev.timeout_s, ev.scorer_timeout_s, len(ev.scorers)))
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
