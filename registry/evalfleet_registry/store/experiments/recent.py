"""Each eval's latest runs, with only the columns that say what kind of run each was and how it ended."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from evalfleet_core.model.experiments import Plan
from evalfleet_core.model.scalars import Status
from evalfleet_core.model.verdict import Verdict
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.experiments.rows import Standing
from evalfleet_registry.store.schema import experiments


class Run(NamedTuple):
    """Some columns of `schema.experiments`. The `config` is not masked, so it is only for telling runs apart."""

    id: str
    title: str
    created_at: float
    status: Status
    total: int
    done: int
    config: dict[str, Any]
    plan: Plan | None
    verdict: Verdict | None
    standing: Standing | None
    subject_id: str | None
    suite_id: str | None


class Recent(NamedTuple):
    """Runs, oldest first, and the names of the evals that have earlier ones."""

    runs: list[Run]
    cut: set[str]


def read(conn: Connection, workspace_id: str, name: str | None, limit: int) -> Recent:
    """Return at most `limit` runs. Every eval has its latest in them before any has its second."""
    c = experiments.c
    own = artifacts.visible(experiments, workspace_id).where(*([c.title == name] if name else []))
    age = func.row_number().over(partition_by=c.title, order_by=c.key.desc()).label("age")
    count = func.count().over(partition_by=c.title).label("runs")
    chosen = own.with_only_columns(c.key, age, count).order_by(age, c.key.desc()).limit(limit).subquery()
    columns = [c[field] for field in Run._fields]
    query = select(*columns, chosen.c.runs - chosen.c.age).join(chosen, chosen.c.key == c.key).order_by(c.key)
    rows = conn.execute(query).all()
    earlier = {row.title: row[-1] for row in reversed(rows)}
    return Recent([Run._make(row[:-1]) for row in rows], {title for title, left in earlier.items() if left})
