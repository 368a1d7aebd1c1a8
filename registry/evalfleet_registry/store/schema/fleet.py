"""What the fleet is doing now. None of it is needed to read an experiment."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, Table, Text, false

from evalfleet_registry.store.schema.base import Json, experiment_key, metadata

# A trial has a row here from its first dispatch until its result, so the table is as small as the window.
leases = Table(
    "leases",
    metadata,
    experiment_key(),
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
    # In this order, so that no planner takes it for a lookup by number.
    Index(None, "case_id", "experiment_key"),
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
)

load_failures = Table(
    "load_failures",
    metadata,
    experiment_key(),
    Column("worker_id", Text, primary_key=True),
    Column("error", Json, nullable=False),
    Column("no_room", Boolean, nullable=False, server_default=false()),
)

rate_limits = Table(
    "rate_limits",
    metadata,
    Column("workspace_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("booked_until", Double, nullable=False),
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
