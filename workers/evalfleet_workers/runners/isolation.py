"""Seeing one attempt through crashes and stalls: sending its job to runners, and doing as `blame` decides."""

import json
import logging
import time

from evalfleet_core import recordings
from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_core.model.working import Commit
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.pool import ENTRY_PREFIX
from evalfleet_workers.execution.agent_run import failed_run, overdue
from evalfleet_workers.execution.rescoring import prepare_rescoring
from evalfleet_workers.job import SET_UP, TEAR_DOWN, EncodedSpans, GivenBack, commit_of
from evalfleet_workers.leasing.leases import Lease
from evalfleet_workers.project.packages import with_packages
from evalfleet_workers.runners.blame import Action, History, decide
from evalfleet_workers.runners.pool import RunnerPool
from evalfleet_workers.runners.runner import SentJob

log = logging.getLogger(__name__)

_ENVIRONMENTS = {SET_UP: "The set-up", TEAR_DOWN: "The tear-down"}


def run_isolated(pool: RunnerPool, lease: Lease) -> Commit | None:
    """Return the trial's commit, or None if the lease was revoked or runners kept dying outside the user's code."""
    job, history = lease.job, History()
    agent_spans = prepare_rescoring(job, lease.earlier) if lease.earlier else []
    while not lease.revoked:
        job["alone"] |= job["agent_run"] is None and pool.has_crashed(job["experiment_id"], job["case_id"])
        sent = SentJob(job, lease.report)
        packages = _try_once(pool, lease, sent, history.needs_new_runner)
        if job["agent_run"] is None:
            job["agent_run"], agent_spans = sent.agent_run, sent.agent_spans
        if sent.finished:
            return with_packages(commit_of(job, sent.finished, agent_spans), packages, lease.earlier)
        if lease.revoked:
            break
        if sent.given_back:
            raise GivenBack(sent.given_back)
        if sent.death and sent.was_executing:
            log.warning("The runner %s.", sent.death.how, extra=lease.log_fields)
        action, history = decide(sent.failure(), history)
        if action is Action.GIVE_UP:
            break
        if action in (Action.CHARGE_AGENT, Action.CHARGE_SCORER):
            agent_spans = [] if sent.scorer in _ENVIRONMENTS else agent_spans
            agent_spans = _charge(sent) or agent_spans
        job["alone"] = action in (Action.RUN_ALONE, Action.RUN_ON_NEW_RUNNER)
    return None


def _try_once(pool: RunnerPool, lease: Lease, sent: SentJob, fresh: bool) -> str | None:
    """Have a runner try the job, and return the digest of its package list."""
    with pool.runner(lease.workspace_id, lease.job["experiment_id"], lease.job["alone"], fresh) as runner:
        lease.on_revoke = sent.end
        if not lease.revoked:
            runner.start(sent)
            sent.wait()
        if lease.revoked:
            runner.wind_down(sent)
        if lease.revoked and lease.job["alone"]:
            runner.kill("lost its lease")
        elif lease.revoked:
            runner.cancel(sent)
    return runner.packages


def _charge(sent: SentJob) -> EncodedSpans:
    """Put the failure of the step in the job. For the agent, return its partial trace and recording."""
    death, of_environment = sent.death, sent.scorer in _ENVIRONMENTS
    who = _ENVIRONMENTS.get(sent.scorer or "") or ("The agent" if sent.scorer is None else "The scorer")
    assert death and sent.step_started_at, "only a death during a step is charged"
    error = overdue(who, sent.timeout_s) if death.overdue else f"{who}'s process {death.how}."
    if of_environment:
        run = failed_run("lost", error, 0, [])
        sent.job["agent_run"] = {**run, "printed": death.printed, "failed_set_up": sent.scorer == SET_UP}
        return []
    if sent.scorer is not None:
        sent.job["scorer_errors"][sent.scorer] = error
        return []
    calls, duration_s = (
        [call for _, call in sorted(sent.calls.items())],
        time.monotonic() - sent.step_started_at,
    )
    run = failed_run("timeout" if death.overdue else "crashed", error, duration_s, calls)
    run["traceback"] = sent.stack if death.overdue else None
    sent.job["agent_run"] = {**run, "printed": death.printed, "dropped_spans": sent.dropped_spans}
    return [*map(recordings.entry_of, sent.job["recorded"])] + [
        (span_id, body if span_id.startswith(ENTRY_PREFIX) else _cut_short(body, error))
        for span_id, body in sent.spans.items()
    ]


def _cut_short(body: str, error: str) -> str:
    span: Span = json.loads(body)
    if attrs.UNFINISHED not in span["attributes"]:
        return body
    return to_json({**span, "end_ns": time.time_ns(), "status": "error", "status_message": error})
