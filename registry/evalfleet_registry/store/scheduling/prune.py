"""Dropping the traces of experiments that ended long ago, beside a fleet that is at work."""

from contextlib import closing
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import delete, func, select, update

from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import PAGE_BYTES, Database, first_page, now, then_rest
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import experiments, pieces, traces
from evalfleet_registry.store.traces.codec import STORED_BYTES

_DAY_S = 86_400
_BATCH_TRACES = 1000
_BATCH_PAGES = 1000


class Prunable(NamedTuple):
    """An ended experiment that still has traces."""

    key: int
    id: str
    workspace_id: str
    name: str
    finished_at: float
    traces: int
    size_bytes: int


def plan(database: Database, older_than_days: float) -> list[Prunable]:
    """List the experiments, of every workspace, that ended before then and still have traces, oldest first.

    One whose replies an unfinished experiment reuses is passed over, or that would have to pay for them.
    """
    c = experiments.c
    with database.read() as conn:
        ended = (c.status != "running", c.finished_at <= now(conn) - older_than_days * _DAY_S)
        query = select(c.key, c.id, c.workspace_id, c.title, c.finished_at).where(*ended)
        candidates = conn.execute(query.order_by(c.finished_at)).all()
        reused = {
            own.get("reuse") for own in conn.scalars(select(c.plan).where(c.status == "running")) if own
        }
    found = []
    for key, experiment_id, workspace_id, name, finished_at in candidates:
        if experiment_id in reused:
            continue
        with database.read() as conn:
            totals = select(func.count(), func.sum(STORED_BYTES))
            count, size = conn.execute(totals.where(traces.c.experiment_key == key)).one()
        if count:
            found.append(Prunable(key, experiment_id, workspace_id, name, finished_at, count, size))
    return found


def drop(database: Database, experiment: Prunable) -> int:
    """Drop an experiment's traces, and count them. It is marked first, so none is ever missing unexplained."""
    with database.write() as conn:
        conn.execute(update(experiments).filter_by(key=experiment.key).values(pruned_at=now(conn)))
    own, trace_id = traces.c.experiment_key == experiment.key, traces.c.trace_id
    # Measuring a trace reads it, so little more than a batch of average traces is measured.
    limit = max(1, min(_BATCH_TRACES, PAGE_BYTES * experiment.traces // experiment.size_bytes))
    dropped, after = 0, ""
    while after is not None:
        with then_rest(database), database.write() as conn:
            rest = select(trace_id, STORED_BYTES).where(own, trace_id >= after).order_by(trace_id)
            batch, after = first_page(conn, rest, limit)
            dropped += conn.execute(delete(traces).where(own, trace_id.in_(batch))).rowcount
    return dropped


def reclaim(database: Database) -> int:
    """Give free space back to the disk, without the long lock of a full rewrite. Return the bytes freed."""
    before = _size_bytes(database)
    if database.file is None:
        database.maintain(f"VACUUM (ANALYZE, SKIP_LOCKED) {traces.name}, {pieces.name}")
    else:
        while _release_pages(database):
            pass
        database.maintain("PRAGMA wal_checkpoint(PASSIVE)")
    return max(0, before - _size_bytes(database))


def explain_missing_trace(experiment: ExperimentRow) -> None:
    """Raise if a trace of this experiment is missing because it was pruned."""
    if experiment.pruned_at is not None:
        day = datetime.fromtimestamp(experiment.pruned_at, UTC).date()
        raise NotFound(
            f"The traces of {experiment.id} were pruned on {day}. Its results are kept: "
            f"`evalfleet export {experiment.id}` gives each trial's output, scores and tool calls.",
            "trace_pruned",
        )


def _release_pages(database: Database) -> bool:
    with then_rest(database), closing(database.engine.raw_connection()) as connection:
        cursor = connection.cursor()
        [free] = cursor.execute("PRAGMA freelist_count").fetchall()
        # Through `execute`, the driver would stop the pragma after its first page.
        cursor.executescript(f"PRAGMA incremental_vacuum({_BATCH_PAGES})")
        [left] = cursor.execute("PRAGMA freelist_count").fetchall()
        return bool(left < free)


def _size_bytes(database: Database) -> int:
    with database.read() as conn:
        if database.file is None:
            sizes = (func.pg_total_relation_size(table.name) for table in (traces, pieces))
            return int(sum(conn.execute(select(*sizes)).one()))
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(conn.exec_driver_sql(size).scalar_one())
