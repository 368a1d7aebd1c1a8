"""Storing results, each with its spans, in the caller's transaction."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, select

from evalfleet_core.analysis.causes import cause
from evalfleet_core.model.working import Commit
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import spending, tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.schema import leases, results
from evalfleet_registry.store.traces import rows as traces

EARLY_ABORT_TRIALS = 20

_INSERT_RESULTS = insert(results)
_INSERT_TRACES = insert(schema.traces)
_END_LEASES = delete(leases).where(
    leases.c.experiment_key == bindparam("key"), leases.c.number.in_(bindparam("numbers", expanding=True))
)


def store(
    conn: Connection,
    experiment: ExperimentRow,
    commits: Sequence[tuple[Row[Any], Commit]],
    moment: float,
) -> None:
    """Trade each lease for its trial's one result. The experiment is locked and running."""
    if not commits:
        return
    key = experiment.key
    result_rows, trace_rows = [], []
    for lease, commit in commits:
        measurements, trace_id = commit["marks"], commit["trace_id"]
        trace_rows.append(traces.row_of(key, commit))
        result_rows.append(
            {
                "experiment_key": key,
                "number": lease.number,
                "case_id": lease.case_id,
                "trial": lease.trial,
                "outcome": measurements["outcome"],
                "failed": measurements["outcome"] != "ok" or bool(measurements["scorer_errors"]),
                "attempts": lease.attempt,
                "trace_id": trace_id,
                "span_count": len(commit["spans"]),
                "trace_bytes": len(trace_rows[-1]["spans"]),
                "created_at": moment,
                "marks": measurements,
                "evidence": commit["evidence"],
            }
        )
        tally.add(experiment.tally, measurements, commit["score_owners"])
    numbers = [lease.number for lease, _ in commits]
    conn.execute(_INSERT_RESULTS, result_rows)
    conn.execute(_INSERT_TRACES, trace_rows)
    conn.execute(_END_LEASES, {"key": key, "numbers": numbers})
    experiments.change(conn, experiment, done=experiment.done + len(commits), tally=experiment.tally)
    hold_to_max_cost(conn, experiment, experiment.done + len(commits))
    if min(numbers) < EARLY_ABORT_TRIALS < experiment.total and experiment.plan.get("early_abort", True):
        _abort_if_hopeless(conn, experiment)


def hold_to_max_cost(conn: Connection, experiment: ExperimentRow, done: int) -> None:
    """Pause at the cap. The pause is lifted if the trials in flight were the last, since only finalizing is left."""
    reason = spending.reason_to_pause(experiment.tally, experiment.max_cost_usd, experiment.total - done)
    if reason and experiment.paused is None:
        lifecycle.pause(conn, experiment, reason)
    elif not reason and spending.is_reason(experiment.paused):
        experiments.change(conn, experiment, paused=None)


def _abort_if_hopeless(conn: Connection, experiment: ExperimentRow) -> None:
    """The first trials are the first in order, not the first to finish, because failures finish sooner."""
    first = (results.c.experiment_key == experiment.key, results.c.number < EARLY_ABORT_TRIALS)
    rows = conn.execute(
        select(results.c.case_id, results.c.marks).where(*first).order_by(results.c.number)
    ).all()
    causes = {cause(row.marks) for row in rows}
    if len(rows) < EARLY_ABORT_TRIALS or len(causes) > 1 or rows[0].marks["outcome"] in ("ok", "lost"):
        return
    reason = (
        f"The first {EARLY_ABORT_TRIALS} trials all failed in the same way, so the rest were not run "
        f"(--no-early-abort runs them): {rows[0].marks['error']}"
    )
    lifecycle.fail(
        conn, experiment, {"reason": reason, "case_ids": list(dict.fromkeys(r.case_id for r in rows))}
    )
