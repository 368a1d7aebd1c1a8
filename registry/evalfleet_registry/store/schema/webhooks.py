"""The webhooks that are still owed. Their address is a secret, so it is not stored."""

from sqlalchemy import Column, Double, Integer, Table, Text

from evalfleet_registry.store.schema.base import metadata

webhooks = Table(
    "webhooks",
    metadata,
    Column("experiment_id", Text, primary_key=True),
    Column("attempts", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
)
