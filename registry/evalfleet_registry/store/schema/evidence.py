"""Experiments, and all that they leave behind."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)

from evalfleet_registry.store.schema.base import Json, artifact, experiment_key, metadata

experiments = Table(
    "experiments",
    metadata,
    *artifact(),
    Column("title", Text, nullable=False),  # the eval's name, which all its experiments share
    Column("status", Text, nullable=False, index=True),
    Column("config", Json, nullable=False),
    Column("summary", Json),
    Column("reported_summary", Json),  # an outside harness's own
    Column("finished_at", Double),
    Column("pruned_at", Double),  # when its traces were dropped
    Column("subject_kind", Text),
    Column("subject_id", Text),
    Column("baseline_experiment_id", Text),
    Column("dataset_id", Text),
    Column("dataset_revision", Integer),
    # The fleet's state, which stays out of `config` and `status`.
    Column("driver", Text, nullable=False),
    Column("driver_id", Text),
    Column("plan", Json),
    Column("scorers", Json, nullable=False),
    Column("concurrency", Integer),
    Column("max_cost_usd", Double),
    Column("sealed", Boolean, nullable=False, default=False),
    Column("paused", Json),
    Column("failure", Json),
    Column("total", Integer, nullable=False, default=0),
    Column("done", Integer, nullable=False, default=0),
    Column("tally", Json, nullable=False),
    Column("next_number", Integer, nullable=False, default=0),  # every trial below it has a lease or a result
    Column("finalizer_expires_at", Double, nullable=False, default=0),
    Column("pause_kind", Text),  # set whenever `paused`, the message, is
)

# Apart from the summary, which every list and every dispatch reads.
breakdowns = Table("breakdowns", metadata, experiment_key(), Column("document", Json, nullable=False))

results = Table(
    "results",
    metadata,
    experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text),  # an outside harness may give none
    Column("trial", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("failed", Boolean, nullable=False),  # by its outcome, or by a scorer's error
    Column("attempts", Integer, nullable=False),
    Column("trace_id", Text),
    Column("span_count", Integer, nullable=False),
    Column("trace_bytes", Integer, nullable=False, default=0),
    Column("created_at", Double, nullable=False),
    Column("marks", Json, nullable=False),
    Column("evidence", Text, nullable=False),
    UniqueConstraint("experiment_key", "case_id", "trial"),
)

# What only an outside harness's result has. A table of its own costs the fleet's trials nothing.
outside_results = Table(
    "outside_results",
    metadata,
    experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("workspace_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("dataset_record_id", Text),
    Column("session_id", Text),
    Column("fields", Json, nullable=False),  # the rest of what was sent, apart from the evidence
    UniqueConstraint("workspace_id", "name"),
)

sessions = Table(
    "sessions",
    metadata,
    *artifact(),
    Column("subject_kind", Text),
    Column("subject_id", Text),
    Column("external_session_id", Text),
    Column("status", Text, nullable=False),
)

# One row a trace, since a row for each span would cost more than running a short trial does.
traces = Table(
    "traces",
    metadata,
    experiment_key(),
    Column("trace_id", Text, primary_key=True),
    # What traces are listed by.
    Column("started_at", Double, nullable=False),
    Column("duration_s", Double, nullable=False),
    Column("cost_usd", Double, nullable=False),
    Column("error_count", Integer, nullable=False),
    Column("spans", Text, nullable=False),  # see `traces.codec`
)

scorers = Table("scorers", metadata, *artifact(), Column("version", Integer, nullable=False))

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
