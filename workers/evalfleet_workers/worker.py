"""A worker: what the Celery tasks do, whether it stands in a pool or is embedded in `evalfleet run`."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

from evalfleet._world.folders import clear_leftovers
from evalfleet_core.base.errors import EvalfleetError, RegistryError, RegistryUnavailable
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import TrialRef
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_workers import finalizer, metrics
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.forwarding import forwarding
from evalfleet_workers.job import Delivery, GivenBack, queue_span
from evalfleet_workers.leasing.leases import Lease, Leaseholder
from evalfleet_workers.runners.isolation import run_isolated
from evalfleet_workers.runners.pool import LoadError, RunnerPool

log = logging.getLogger(__name__)

_EXCLUDED_PAUSE_S = 0.5
"""Keeps a worker that is excluded from an experiment from taking its tasks faster than the others can."""


class Worker:
    """A number of slots, each of which claims a trial, has a runner run it, and commits the result."""

    def __init__(
        self, registry: Registry, home: Path, slots: int, standing: bool, memory_mb: int | None = None
    ) -> None:
        hide_environment_secrets()
        clear_leftovers()
        self.leases = Leaseholder(registry, slots, standing)
        self._registry = registry.using(retry=self._wait_out)
        self._stopped = False
        self.slots = slots
        self._standing = standing
        self._pool = RunnerPool(
            self._registry, home / "snapshots", None if standing else Path.cwd(), memory_mb
        )
        self._exits = ExitStack()
        self._exits.enter_context(forwarding(self.leases))

    def close(self, grace_s: float = 0) -> None:
        """Claim nothing new, give running trials the grace period, and hand back the rest."""
        self.leases.accepting = False
        deadline = time.monotonic() + grace_s
        try:
            while self.leases.running and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            self._stopped = True
            with self._exits:
                self.leases.close()
                self._pool.close()

    def _wait_out(self, error: RegistryError, failing_s: float) -> bool:
        """Wait for an absent registry until the worker stops, when a waiting slot would keep it from exiting."""
        if self._stopped:
            raise EvalfleetError(str(error))
        return isinstance(error, RegistryUnavailable)

    def run_trial(self, trial: TrialRef, delivery: Delivery, followed_by: str | None = None) -> None:
        """Claim, run and commit a trial. `followed_by` is the next experiment of its suite."""
        with self.leases.slot():
            answer: SimpleQueue[Lease | None] = SimpleQueue()
            self.leases.claim(trial, answer.put)
            if (lease := answer.get()) is None:
                if trial["experiment_id"] in self.leases.kept_from:
                    time.sleep(_EXCLUDED_PAUSE_S)
                return
            lease.job["queue_span"] = queue_span(lease.job, delivery, self.leases.id)
            if followed_by:
                self._pool.prepare(lease.workspace_id, followed_by)
            try:
                if commit := run_isolated(self._pool, lease):
                    self.leases.commit(lease, commit)
                    log.debug("The trial ended: %s.", commit["marks"]["outcome"], extra=lease.log_fields)
            except LoadError as error:
                self.leases.release(lease, error.trouble)
            except GivenBack as given_back:
                self.leases.release(lease, provider_away=str(given_back))
            finally:
                if not lease.finished:
                    self.leases.forfeit(lease)

    def verify_shard(
        self, workspace_id: str, experiment_id: str, start: int, stop: int
    ) -> finalizer.ShardFaults:
        with self.leases.finalizing(experiment_id):
            return finalizer.verify_shard(
                self._registry.using(workspace_id=workspace_id), experiment_id, start, stop
            )

    def conclude(self, workspace_id: str, experiment_id: str, shards: list[finalizer.ShardFaults]) -> None:
        def in_a_runner(results: Path) -> TaskMetrics:
            try:
                with self._pool.runner(workspace_id, experiment_id, alone=False, fresh=False) as runner:
                    return runner.compute_metrics(results)
            except LoadError as error:
                return metrics.failed(f"The worker that ended the experiment cannot load it. {error}")

        with self.leases.finalizing(experiment_id):
            finalizer.conclude(
                self._registry.using(workspace_id=workspace_id), experiment_id, shards, in_a_runner
            )
