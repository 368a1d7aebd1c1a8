"""The tables. A change here needs a migration, and a test compares the two.

Times are seconds since the epoch, on the database's clock.
"""

import json
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from evalfleet._values import to_json

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


class Json(TypeDecorator[Any]):
    """JSON as ASCII text. PostgreSQL's own types would refuse NUL and lone surrogates, and reorder keys."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


def _artifact() -> list[Any]:
    """What every named thing in a workspace has. `envelope` holds an outside client's descriptive fields."""
    return [
        Column("key", Integer, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("workspace_id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("envelope", Json),
        Column("archived", Boolean, nullable=False, default=False),
        Column("created_at", Double, nullable=False),
        Column("updated_at", Double, nullable=False),
        UniqueConstraint("workspace_id", "name"),
    ]


def _experiment_key() -> Column[int]:
    # No foreign key: checking one for each of an experiment's millions of rows costs more than writing it.
    return Column("experiment_key", Integer, primary_key=True, autoincrement=False)


experiments = Table(
    "experiments",
    metadata,
    *_artifact(),
    Column("title", Text, nullable=False),  # the eval's name, which all its experiments share
    Column("status", Text, nullable=False, index=True),
    Column("config", Json, nullable=False),
    Column("summary", Json),
    Column("finished_at", Double),
    # The fleet's state, which stays out of `config` and `status`.
    Column("driver", Text, nullable=False),
    Column("driver_id", Text),
    Column("plan", Json),
    Column("scorers", Json, nullable=False),
    Column("concurrency", Integer),
    Column("sealed", Boolean, nullable=False, default=False),
    Column("paused", Json),
    Column("failure", Json),
    Column("total", Integer, nullable=False, default=0),
    Column("done", Integer, nullable=False, default=0),
    Column("tally", Json, nullable=False),
    Column("next_number", Integer, nullable=False, default=0),  # every trial below it has a lease or a result
    Column("finalizer_expires_at", Double, nullable=False, default=0),
)

cases = Table(
    "cases",
    metadata,
    _experiment_key(),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("body", Text, nullable=False),  # a CaseBody
    UniqueConstraint("experiment_key", "case_id"),
)

# A trial has a row here from its first dispatch until its result, so the table is as small as the window.
leases = Table(
    "leases",
    metadata,
    _experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),  # position * trials + trial
    Column("case_id", Text, nullable=False),
    Column("trial", Integer, nullable=False),
    Column("state", Text, nullable=False),  # due, sent or leased
    Column("sent_at", Double, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("trace_id", Text),
    Column("worker_id", Text),
    Column("claimed_at", Double),
    Column("expires_at", Double),
    Index(None, "experiment_key", "case_id"),
)

results = Table(
    "results",
    metadata,
    _experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text),  # an outside client may give none
    Column("trial", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("failed", Boolean, nullable=False),  # by its outcome, or by a scorer's error
    Column("attempts", Integer, nullable=False),
    Column("trace_id", Text),
    Column("span_count", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("marks", Json, nullable=False),
    Column("evidence", Text, nullable=False),
    UniqueConstraint("experiment_key", "case_id", "trial"),
)

# One row a trace, since a row for each span would cost more than running a short trial does.
traces = Table(
    "traces",
    metadata,
    _experiment_key(),
    Column("trace_id", Text, primary_key=True),
    # What traces are listed by.
    Column("started_at", Double, nullable=False),
    Column("duration_s", Double, nullable=False),
    Column("cost_usd", Double, nullable=False),
    Column("error_count", Integer, nullable=False),
    Column("spans", Text, nullable=False),  # a list of Spans
)

scorers = Table("scorers", metadata, *_artifact(), Column("version", Integer, nullable=False))

scorer_versions = Table(
    "scorer_versions",
    metadata,
    Column("scorer_key", ForeignKey("scorers.key"), primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("digest", Text, nullable=False),
    Column("definition", Json, nullable=False),
    Column("created_at", Double, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("archive", LargeBinary, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("version", Text, nullable=False),
    Column("standing", Boolean, nullable=False),
    Column("slots", Integer, nullable=False),
    Column("idle_slots", Integer, nullable=False),
    Column("seen_at", Double, nullable=False),
)

load_failures = Table(
    "load_failures",
    metadata,
    _experiment_key(),
    Column("worker_id", Text, primary_key=True),
    Column("error", Json, nullable=False),
)

# One row.
uptime = Table(
    "uptime",
    metadata,
    Column("key", Integer, primary_key=True, autoincrement=False),
    Column("since", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)
