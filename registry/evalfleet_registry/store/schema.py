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

from evalfleet_core.base.values import to_json

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


class Json(TypeDecorator[Any]):
    """A column of JSON as ASCII text. PostgreSQL's types would refuse NUL and lone surrogates, and reorder keys."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


def artifact() -> list[Any]:
    """Return the columns of every named thing in a workspace. `envelope` holds an outside harness's labels."""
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


def experiment_key() -> Column[int]:
    # No foreign key: checking one for each of an experiment's millions of rows costs more than writing it.
    return Column("experiment_key", Integer, primary_key=True, autoincrement=False)


# Experiments, and all that they leave behind.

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
    Column(
        "next_number", Integer, nullable=False, default=0
    ),  # every trial before it has a lease or a result
    Column("finalizer_expires_at", Double, nullable=False, default=0),
    Column("pause_kind", Text),  # set whenever `paused`, the message, is
    Column("verdict", Json),
    Column("standing", Json),  # as a baseline, once one has been wanted
    Column("driven_at", Double, nullable=False, server_default="0"),  # about when it was last dispatched
    Column("broker_error", Json),  # why its driver could not publish, then
    Column("finalizer_tries", Integer, nullable=False, server_default="0"),
    Column("finalizer_error", Json),
    Column("health", Json, nullable=False, server_default="{}"),  # see `health.state`
    Column("provider_wait", Json),
    Column("provider_wait_at", Double, nullable=False, server_default="0"),
    Column("probe", Json),  # see `scheduling.probing`
    Column("suite_id", Text, index=True),  # `concurrency` and `max_cost_usd` then count the whole suite
    Column("looks", Json),  # only of a run that may stop early
    Column("parent_id", Text, index=True),  # for fresh trials, the experiment that they are about
    Column("explanation", Json),
)

suites = Table(
    "suites",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("sealed", Boolean, nullable=False),  # whether all its experiments are stored
    Column("announced", Boolean, nullable=False),  # whether its webhook has been owed
    Column("verdict", Json),  # only once one of the experiments that it follows from has been deleted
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
    Column("evidence", Text, nullable=False),  # for these three, see `traces.codec`
    Column("evidence_rest", LargeBinary),
    Column("evidence_bytes", Integer),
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
    # See `traces.codec`.
    Column("spans", Text, nullable=False),
    Column("packed", LargeBinary),
    Column("whole_bytes", BigInteger),
    Column("result_number", Integer),  # the result against whose evidence it is compressed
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
    Column("listing", Json, nullable=False),  # the digests of the pieces that list its files
    Column("offered_at", Double),  # until an experiment is created with it
)

pieces = Table(
    "pieces",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),  # see `evalfleet_core.snapshots`
)

package_lists = Table(
    "package_lists",
    metadata,
    experiment_key(),
    Column("digest", Text, primary_key=True),
    Column("packages", Json, nullable=False),
)

# What comparing two ended experiments found. Any row can be derived again.
comparisons = Table(
    "comparisons",
    metadata,
    Column("baseline_key", Integer, primary_key=True, autoincrement=False),
    Column("candidate_key", Integer, primary_key=True, autoincrement=False),
    Column("form", Text, primary_key=True),  # a release reads only what it wrote
    Column("findings", Json, nullable=False),
)

# Cases, and where they come from.

# A case has either a body of its own, or points at a record's version.
cases = Table(
    "cases",
    metadata,
    experiment_key(),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("body", Text),  # a CaseBody
    Column("record_version_key", Integer),
    UniqueConstraint("experiment_key", "case_id"),
)

datasets = Table(
    "datasets",
    metadata,
    *artifact(),
    Column("input_key", Json, nullable=False),
    Column("extra", Json),
    Column("version", Integer, nullable=False),  # counts changes to the two columns above
    Column("revision", Integer, nullable=False),  # counts those, and changes to its records
    Column("record_count", Integer, nullable=False),
)

dataset_versions = Table(
    "dataset_versions",
    metadata,
    Column("dataset_key", ForeignKey("datasets.key"), primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("live_from", Integer, nullable=False),
    Column("input_key", Json, nullable=False),
    Column("extra", Json),
    Column("created_at", Double, nullable=False),
)

records = Table(
    "records",
    metadata,
    *artifact(),
    Column("dataset_key", Integer, nullable=False),
    Column("alias", Text, nullable=False),  # the id it had in a pushed file, or else its own id
    Column("source_kind", Text, nullable=False),
    Column("source_ref", Json),
    UniqueConstraint("dataset_key", "alias"),
)

# A row is live at the revisions from `live_from` up to, and without, `live_until`. Nothing else in it ever
# changes. A new `input_key` makes a record another case, so it adds a row with the same `version`.
record_versions = Table(
    "record_versions",
    metadata,
    Column("key", Integer, primary_key=True),
    Column("dataset_key", Integer, nullable=False),
    Column("record_key", Integer, nullable=False),
    Column("version", Integer, nullable=False),
    Column("live_from", Integer, nullable=False),
    Column("live_until", Integer),
    Column("created_at", Double, nullable=False),
    Column("input_key", Json, nullable=False),
    Column("label", Json),
    Column("body", Text),  # a CaseBody, unless the input lacks `input_key`
    Column("content", Json),  # the protocol's form, where it does not follow from the body
    Index(None, "dataset_key", "record_key", "live_from", unique=True),
)

# A file's cases wait here until all have arrived, and then enter the dataset as one revision.
staged_records = Table(
    "staged_records",
    metadata,
    Column("push_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("alias", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("body", Text, nullable=False),
    UniqueConstraint("push_id", "alias"),
)

pushes = Table(
    "pushes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace_id", Text, nullable=False),
    Column("dataset_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("outcome", Json),  # kept, so that a repeated request gets the same answer
)

# What the fleet is doing now. None of it is needed to read an experiment.

# A trial has a row here from its first dispatch until its result, so the table is as small as the window.
leases = Table(
    "leases",
    metadata,
    experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),  # position * trials + trial
    Column("case_id", Text, nullable=False),
    Column("trial", Integer, nullable=False),
    Column("state", Text, nullable=False),  # due, sent, leased or provisional
    Column("sent_at", Double, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("trace_id", Text),
    Column("worker_id", Text),
    Column("claimed_at", Double),
    Column("expires_at", Double),
    Column("provisional", Json),  # a failure that is not a result yet
    Column("reported", Json),  # see `scheduling.progress`
    # In this order, so that no planner takes it for a lookup by number.
    Index(None, "case_id", "experiment_key"),
)

# A trial's recording, until its result brings that in its trace.
recording_parts = Table(
    "recording_parts",
    metadata,
    experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("packed", LargeBinary, nullable=False),  # parts, one to a line
)

# The trials that a retry or a rescore has yet to dispatch, so that dispatch never meets one that was carried over.
backlog = Table(
    "backlog",
    metadata,
    experiment_key(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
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
    Column("broker_error", Json),
)

rate_limits = Table(
    "rate_limits",
    metadata,
    Column("workspace_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("booked_until", Double, nullable=False),
)

# The body of a request that a proxy found too large, until the request itself comes for it.
upload_parts = Table(
    "upload_parts",
    metadata,
    Column("upload_id", Text, primary_key=True),
    Column("start", Integer, primary_key=True, autoincrement=False),
    Column("content", LargeBinary, nullable=False),
    Column("created_at", Double, nullable=False),
)

providers = Table(
    "providers",
    metadata,
    Column("workspace_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),  # a digest of the address, the model and the key's digest
    Column("state", Json, nullable=False),
    Column("asked_at", Double, nullable=False),
)

# One row.
uptime = Table(
    "uptime",
    metadata,
    Column("key", Integer, primary_key=True, autoincrement=False),
    Column("since", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)

# The webhooks that are still owed. Their address is a secret, so it is not stored.
webhooks = Table(
    "webhooks",
    metadata,
    Column("experiment_id", Text, primary_key=True),
    Column("attempts", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
)
