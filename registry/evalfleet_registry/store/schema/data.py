"""Cases, and where they come from."""

from sqlalchemy import Column, Integer, Table, Text, UniqueConstraint

from evalfleet_registry.store.schema.base import experiment_key, metadata

cases = Table(
    "cases",
    metadata,
    experiment_key(),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("body", Text, nullable=False),  # a CaseBody
    UniqueConstraint("experiment_key", "case_id"),
)
