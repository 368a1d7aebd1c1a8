"""The leases that a worker holds, and the one heartbeat that renews them."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.ids import new_span_id, new_trace_id, new_worker_id
from evalfleet_core.base.version import __version__
from evalfleet_core.client.registry import Registry, Retry
from evalfleet_core.model.exclusions import Exclusion, Trouble
from evalfleet_core.model.experiments import Failure, TrialRef
from evalfleet_core.model.working import BEATS_PER_LEASE, WIRE_VERSION, Claim, Commit, Earlier, Grant, Release
from evalfleet_workers.job import LAST_REPORT_S, Job, Report, claim_of
from evalfleet_workers.leasing.uplink import Uplink

log = logging.getLogger(__name__)

_FLUSH_S = 10
_LISTENING_S = 1.5


@dataclass(eq=False)
class Lease:
    """The right to make one attempt at a trial."""

    job: Job
    workspace_id: str
    report: Report
    earlier: "Earlier | None" = None
    finished: bool = False
    revoked: bool = False
    on_revoke: Callable[[], object] = lambda: None

    def revoke(self) -> None:
        self.revoked = True
        self.on_revoke()

    @property
    def log_fields(self) -> dict[str, object]:
        job = self.job
        return {
            "experiment_id": job["experiment_id"],
            "case_id": job["case_id"],
            "trial": job["trial"],
            "attempt": job["attempt"],
        }


class Leaseholder:
    """A worker as the registry knows it, which claims, renews and ends leases.

    A `standing` one serves every fleet experiment; any other, only the experiment that its id drives.
    """

    def __init__(self, registry: Registry, slots: int, standing: bool) -> None:
        self.id = new_worker_id()
        self.accepting = True
        self._closing = False
        self.refusal: RegistryError | None = None
        """Set when the registry will not work with this worker at all."""
        self.on_stored: Callable[[Commit], None] = lambda commit: None
        self.kept_from: set[str] = set()
        """The experiments that turned away this worker's last claim."""
        self._logged: dict[str, Exclusion] = {}
        self._registry = registry.using(patience_s=0)
        self._usual_retry = registry.retry
        self._slots = slots
        self._standing = standing
        self._held: dict[str, Lease] = {}
        self._finalizing: list[str] = []
        self._lock = threading.Lock()
        self._busy = self._busiest = 0
        self._heartbeat_s = 0.0
        self._broker_error: str | None = None
        self._listening_until = math.inf
        self._closed = threading.Event()
        self._uplink = Uplink(registry, self.id, self._settle, self._reject)
        self._heartbeats = threading.Thread(
            target=self._keep_beating, name="evalfleet-heartbeat", daemon=True
        )

    def start(self, retry: Retry | None = None) -> None:
        """Report for work. It raises if the registry refuses, or is away and `retry` gives up.

        By default it waits as the client that it was given does.
        """
        self._busiest = self._slots
        self._beat(retry or self._usual_retry)
        self._heartbeats.start()

    @property
    def running(self) -> int:
        return self._busy

    def note_broker(self, error: str | None) -> None:
        """Keep what the broker has just answered.

        The registry takes an idle worker as proof that tasks were lost, and sends them again. So one that has not
        heard from the broker lately does not say that it is idle.
        """
        self._broker_error = error
        self._listening_until = -math.inf if error else time.monotonic() + _LISTENING_S

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self._lock:
            self._busy += 1
            self._busiest = max(self._busiest, self._busy)
        try:
            yield
        finally:
            with self._lock:
                self._busy -= 1

    def claim(self, trial: TrialRef, answer: Callable[[Lease | None], None]) -> None:
        """Ask for a lease. A trial that is done, leased or paused gets None, so a duplicate task is harmless."""
        claim: Claim = {**trial, "trace_id": new_trace_id()}
        if self.accepting:
            self._uplink.claim(claim, lambda grant: answer(self._accept(claim, grant)))
        else:
            answer(None)

    def commit(self, lease: Lease, commit: Commit) -> None:
        """Send the result, and keep the lease until the registry has it."""
        lease.finished = True
        self._uplink.commit(commit)

    def release(self, lease: Lease, trouble: Trouble | None = None, provider_away: str | None = None) -> None:
        """Hand the trial back, at no cost in attempts. With `trouble`, ask for no more of its experiment."""
        if self._held.pop(lease.job["trace_id"], None):
            release = cast(Release, claim_of(lease.job))
            if trouble:
                release["trouble"] = trouble
            if provider_away:
                release["provider_away"] = provider_away
            self._uplink.release(release)

    def forfeit(self, lease: Lease) -> None:
        """Let the lease run out, which costs the attempt. One that was stopped by `close` is handed back."""
        if lease.revoked and self._closing:
            self.release(lease)
        self._held.pop(lease.job["trace_id"], None)

    @contextmanager
    def finalizing(self, experiment_id: str) -> Iterator[None]:
        """Keep the finalizer from being launched again meanwhile."""
        self._finalizing.append(experiment_id)
        try:
            yield
        finally:
            self._finalizing.remove(experiment_id)

    def close(self) -> None:
        """Hand back what is unfinished, upload what is finished, and sign off."""
        self.accepting, self._closing = False, True
        unfinished = [lease for lease in list(self._held.values()) if not lease.finished]
        for lease in unfinished:
            lease.revoke()
        # A trial's last report goes first, so that whoever takes it over has all its replies.
        deadline = time.monotonic() + LAST_REPORT_S
        while self._busy and time.monotonic() < deadline:
            time.sleep(0.01)
        for lease in unfinished:
            if not lease.finished:
                self.release(lease)
        self._uplink.close(_FLUSH_S)
        self._closed.set()
        if self._heartbeats.is_alive():
            self._heartbeats.join()
            with suppress(RegistryError):
                self._beat()

    def _accept(self, claim: Claim, grant: Grant | Exclusion | None) -> Lease | None:
        if grant is None:
            return None
        if "reason" in grant:
            self._note_exclusion(claim["experiment_id"], cast(Exclusion, grant))
            return None
        self.kept_from.discard(claim["experiment_id"])
        job: Job = {
            **claim,
            "worker_id": self.id,
            "attempt": grant["attempt"],
            "case": grant["case"],
            "root_span_id": new_span_id(),
            "started_ns": time.time_ns(),
            "queue_span": None,
            "alone": grant.get("alone", False),
            "on_new_runner": True,
            "agent_run": None,
            "scorer_errors": {},
            "rescoring": None,
            "recorded": grant.get("recorded", []),
            "reusable": grant.get("reusable", []),
            "exact": None,
        }
        report = partial(self._uplink.report, claim)
        lease = self._held[claim["trace_id"]] = Lease(
            job, grant["workspace_id"], report, grant.get("earlier")
        )
        if not self.accepting:
            self.release(lease)
            return None
        return lease

    def _note_exclusion(self, experiment_id: str, exclusion: Exclusion) -> None:
        if self._standing and self._logged.get(experiment_id) != exclusion:
            fields = {"experiment_id": experiment_id}
            log.warning(
                "This worker is kept from the experiment's trials. %s", exclusion["reason"], extra=fields
            )
        self._logged[experiment_id] = exclusion
        self.kept_from.add(experiment_id)

    def _settle(self, commit: Commit, stored: bool) -> None:
        lease = self._held.pop(commit["trace_id"], None)
        if stored:
            self.on_stored(commit)
        elif lease:
            log.info(
                "The attempt was superseded, or only checked a worker, so its result was discarded.",
                extra=lease.log_fields,
            )

    def _reject(self, commit: Commit, error: RegistryError) -> None:
        failure: Failure = {
            "reason": f"The registry rejected a result: {error}",
            "case_ids": [commit["case_id"]],
        }
        if lease := self._held.get(commit["trace_id"]):
            with suppress(RegistryError):  # Then the lease runs out, and the trial is attempted again.
                self._registry.using(workspace_id=lease.workspace_id).end(commit["experiment_id"], failure)

    def _keep_beating(self) -> None:
        away = False
        while not self._closed.wait(self._heartbeat_s / 4 if away else self._heartbeat_s):
            try:
                # An embedded worker has nothing to say of a delay that its command would sit out.
                self._beat(None if self._standing else self._retry_until_closed)
            except RegistryError as error:
                if error.code == "incompatible_worker":
                    self.refusal = error
                if not away:
                    log.warning("Holding results and claiming nothing until the registry answers. %s", error)
                away = True
            else:
                if away:
                    log.warning("The registry is back.")
                away = False

    def _retry_until_closed(self, error: RegistryError, failing_s: float) -> bool:
        return not self._closed.is_set() and self._usual_retry(error, failing_s)

    def _beat(self, retry: Retry | None = None) -> None:
        with self._lock:
            busiest, self._busiest = self._busiest, self._busy
        slots = self._slots if self.accepting else 0
        renewal = self._registry.using(retry=retry).heartbeat(
            {
                "worker_id": self.id,
                "wire_version": WIRE_VERSION,
                "version": __version__,
                "standing": self._standing,
                "slots": slots,
                "idle_slots": max(0, slots - busiest) if time.monotonic() < self._listening_until else 0,
                "trace_ids": list(self._held),
                "finalizing": self._finalizing.copy(),
                "broker_error": self._broker_error,
            }
        )
        self._heartbeat_s = renewal["lease_s"] / BEATS_PER_LEASE
        for trace_id in renewal["revoked"]:
            if lease := self._held.get(trace_id):
                lease.revoke()
