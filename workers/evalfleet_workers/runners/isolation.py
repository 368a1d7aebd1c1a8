"""Seeing one attempt through crashes and stalls, so that a bad case costs only itself.

When a runner dies, all its trials are suspects. The one that was executing, and any suspected twice, is run
again alone; the rest are run again as usual. Only a failure when run alone is charged, and one that may have
had another cause gets a second try on a new runner.
"""

import json
import logging
import time

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_core.model.working import Commit
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution.agent import failed_run, overdue
from evalfleet_workers.execution.rescoring import take_up
from evalfleet_workers.job import EncodedSpans, Job, commit_of
from evalfleet_workers.leasing.leases import Lease
from evalfleet_workers.runners.pool import RunnerPool
from evalfleet_workers.runners.runner import Death, Flight

log = logging.getLogger(__name__)

_MAX_UNEXPLAINED = 3


def run_isolated(pool: RunnerPool, lease: Lease) -> Commit | None:
    """None if the lease was revoked, or if runners kept dying outside the user's code."""
    job = lease.job
    agent_spans = take_up(job, lease.earlier) if lease.earlier else []
    suspicions = unexplained = 0
    pardoned = False
    while not lease.revoked and unexplained < _MAX_UNEXPLAINED:
        flight = _fly(pool, lease, fresh=pardoned)
        if job["agent_run"] is None:
            agent_spans = flight.agent_spans
        if flight.finished:
            return commit_of(job, flight.finished, agent_spans)
        if lease.revoked:
            break
        if flight.death and flight.was_executing:
            log.warning("The runner %s.", flight.death.how, extra=lease.log_fields)
        if flight.agent_run or not job["alone"]:
            suspicions += 1
            job["agent_run"] = job["agent_run"] or flight.agent_run
            job["alone"] = job["alone"] or flight.was_executing or suspicions > 1
        elif flight.death is None or flight.stepped_at is None:
            unexplained += 1
        elif _is_doubtful(flight, flight.death) and not pardoned:
            pardoned = True
        else:
            agent_spans = (
                _charge(job, flight, flight.death, time.monotonic() - flight.stepped_at) or agent_spans
            )
            job["alone"], suspicions = False, 0
    return None


def _is_doubtful(flight: Flight, death: Death) -> bool:
    """An earlier trial may have left a thread behind, or the runner near its memory cap."""
    return death.from_outside or not (flight.first or death.overdue)


def _fly(pool: RunnerPool, lease: Lease, fresh: bool) -> Flight:
    flight = Flight(lease.job)
    with pool.runner(lease.workspace_id, lease.job["experiment_id"], lease.job["alone"], fresh) as runner:
        lease.on_revoke = flight.land
        if not lease.revoked:
            runner.start(flight)
            flight.wait()
        if lease.revoked and lease.job["alone"]:
            runner.kill("lost its lease")
        elif lease.revoked:
            runner.cancel(flight)
    return flight


def _charge(job: Job, flight: Flight, death: Death, duration_s: float) -> EncodedSpans:
    """Blame the scorer or the agent that was running, and give the agent's partial trace if it was the agent."""
    who = "The agent" if flight.scorer is None else "The scorer"
    error = overdue(who, flight.timeout_s) if death.overdue else f"{who}'s process {death.how}."
    if flight.scorer is not None:
        job["scorer_errors"][flight.scorer] = error
        return []
    calls = [call for _, call in sorted(flight.calls.items())]
    run = failed_run("timeout" if death.overdue else "crashed", error, duration_s, calls)
    job["agent_run"] = {**run, "printed": death.printed}
    return [(span_id, _cut_short(body, error)) for span_id, body in flight.spans.items()]


def _cut_short(body: str, error: str) -> str:
    span: Span = json.loads(body)
    if attrs.UNFINISHED not in span["attributes"]:
        return body
    return to_json({**span, "end_ns": time.time_ns(), "status": "error", "status_message": error})
