"""What stands in for the broker and the runners under `Eval.run()`: tasks on the caller's event loop."""

import asyncio
import threading
from concurrent.futures import Future
from functools import partial

from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Dispatch, TrialRef
from evalfleet_core.model.packages import packages_digest
from evalfleet_orchestrator.drive.loop import Watcher, drive
from evalfleet_workers import finalizer, metrics
from evalfleet_workers.execution.executor import Executor
from evalfleet_workers.execution.rescoring import prepare_rescoring
from evalfleet_workers.job import GivenBack, commit_of
from evalfleet_workers.leasing.leases import Lease, Leaseholder
from evalfleet_workers.project.packages import installed, with_packages


class LocalFleet:
    """A pool of slots on the running event loop, which takes trials straight from the dispatch loop."""

    def __init__(self, registry: Registry, leases: Leaseholder, executor: Executor, slots: int) -> None:
        self._registry = registry
        self._leases = leases
        self._executor = executor
        self._slots = asyncio.Semaphore(slots)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop = threading.Event()
        self._error: BaseException | None = None
        self._packages: str | None = None

    async def drive(self, experiment_id: str) -> None:
        """Run the experiment to its end. Cancelling it stops every trial, and commits nothing for them."""
        self._packages = packages_digest(versions := installed())
        await asyncio.to_thread(self._registry.add_packages, experiment_id, versions)
        driver = partial(
            drive, self._registry, experiment_id, self._leases.id, self._publish, Watcher(), self._stop
        )
        driving = asyncio.ensure_future(asyncio.to_thread(driver))
        try:
            await asyncio.shield(driving)
        finally:
            self._halt()
            await asyncio.wait([driving, *self._tasks])
        if self._error:
            raise self._error

    def _halt(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._leases.accepting = False
            for task in self._tasks:
                task.cancel()

    def _publish(self, due: Dispatch) -> None:
        """Hand the due trials to the loop, or finalize. It runs on the driving thread."""
        experiment_id = due["experiment"]["experiment_id"]
        for case_id, trial, _ in due["trials"]:
            self._loop.call_soon_threadsafe(
                self._start, TrialRef(experiment_id=experiment_id, case_id=case_id, trial=trial)
            )
        if due["shards"]:
            registry = self._registry.using(patience_s=600)
            with self._leases.finalizing(experiment_id):
                faults = [finalizer.verify_shard(registry, experiment_id, *shard) for shard in due["shards"]]
                finalizer.conclude(
                    registry, experiment_id, faults, partial(metrics.computed, self._executor.eval)
                )

    def _start(self, trial: TrialRef) -> None:
        if not self._stop.is_set():
            task = asyncio.create_task(self._run_trial(trial))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_trial(self, trial: TrialRef) -> None:
        async with self._slots:
            with self._leases.slot():
                answer: Future[Lease | None] = Future()
                answer.set_running_or_notify_cancel()
                self._leases.claim(trial, answer.set_result)
                lease = await asyncio.wrap_future(answer)
                if lease is None or (task := asyncio.current_task()) is None:
                    return
                lease.on_revoke = lambda: task.done() or self._loop.call_soon_threadsafe(task.cancel)
                try:
                    job = lease.job
                    kept = prepare_rescoring(job, lease.earlier) if lease.earlier else []
                    commit = commit_of(job, await self._executor.execute(job, lease.report), kept)
                    self._leases.commit(lease, with_packages(commit, self._packages, lease.earlier))
                except GivenBack as given_back:
                    self._leases.release(lease, provider_away=str(given_back))
                except Exception as error:
                    self._error = self._error or error
                    self._halt()
                finally:
                    if not lease.finished:
                        self._leases.release(lease)
