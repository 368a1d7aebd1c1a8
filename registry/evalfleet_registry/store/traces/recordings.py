"""The recordings in an experiment's traces, as a replay or a run that reuses them needs them."""

from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice

from sqlalchemy import Connection, select, tuple_

from evalfleet_core.analysis.usage import usages_in
from evalfleet_core.recordings import parts_in
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import listing, results
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling.policy import Lease
from evalfleet_registry.store.traces import rows as traces

_RESULT = schema.results.c
_RESULTS_SEARCHED = 2000
_CASES_SAMPLED = 20


def require(conn: Connection, experiment: ExperimentRow) -> None:
    """Refuse an experiment that has no recordings, and say why."""
    if why := why_unrecorded(experiment):
        raise NotFound(f"{experiment.id} has no recordings, because {why}.", "no_recordings")


def why_unrecorded(experiment: ExperimentRow) -> str | None:
    if experiment.plan is None:
        return "an outside harness ran it"
    if not experiment.plan.get("recorded"):
        return "an earlier release of evalfleet ran it"
    if experiment.pruned_at is not None:
        return f"its traces were pruned on {datetime.fromtimestamp(experiment.pruned_at, UTC).date()}"
    return None


def seems_unrecorded(conn: Connection, experiment: ExperimentRow) -> bool:
    """Say whether the first trials that called a model have no recording, as when content is not captured."""
    early = results.measurements(conn, experiment.key, range(_RESULTS_SEARCHED))
    calling = (case_id for case_id, own in early if any(used["llm_calls"] for used in usages_in(own)))
    if not (case_ids := set(islice(calling, _CASES_SAMPLED))):
        return False
    query = select(_RESULT.trace_id).where(_RESULT.experiment_key == experiment.key)
    trace_ids = conn.scalars(query.where(_RESULT.case_id.in_(case_ids)).limit(_CASES_SAMPLED)).all()
    found = (trace for one in trace_ids for trace in traces.read(conn, experiment.key, [one]).values())
    return not any(parts_in(trace.pool.entries) for trace in found)


def reusable(conn: Connection, experiment: ExperimentRow, leases: Collection[Lease]) -> dict[int, list[str]]:
    """Return by trial number the recording of the same case and trial, in the experiment that this one reuses.

    A retry is there for another draw, so it reuses nothing.
    """
    plan = experiment.required_plan
    if "reuse" not in plan or ("source" in plan and plan["source"]["command"] != "resume"):
        return {}
    numbers = {(lease.case_id, lease.number % plan["trials"]): lease.number for lease in leases}
    parts = {}
    for source in listing.remaining(conn, [plan["reuse"]]):
        query = select(_RESULT.case_id, _RESULT.trial, _RESULT.trace_id)
        own = _RESULT.experiment_key == source.key, _RESULT.case_id.in_({case_id for case_id, _ in numbers})
        rows = conn.execute(
            query.where(*own, tuple_(_RESULT.case_id, _RESULT.trial).in_(list(numbers)))
        ).all()
        found = traces.read(conn, source.key, [row.trace_id for row in rows])
        for case_id, trial, trace_id in rows:
            if trace_id in found and (recording := parts_in(found[trace_id].pool.entries)):
                parts[numbers[case_id, trial]] = recording
    return parts
